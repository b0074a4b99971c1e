"""Which rows of a trace a transformers cache holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import stored
from layerdiff._lanes import Held, Lanes, around_methods
from layerdiff._rows import UNKNOWN
from layerdiff._torch_calls import has_length

# So many values of a key tell it from all others.
MARK_VALUES = 8

# What the methods that move whole sequences are meant to do.
MOVES: dict[str, Callable[[Held, Any], Held]] = {
    "reorder_cache": Held.select,
    "batch_select_indices": Held.select,
    "batch_repeat_interleave": lambda held, repeats: held.select(np.repeat(range(len(held.lanes)), repeats)),
}


class Caches:
    """Follows the caches of one recording.

    Code that accepts a branch of drafts edits a cache's tensors itself. The slots are then told by their keys.
    """

    def __init__(self) -> None:
        self._lanes = Lanes()
        self._row_of_mark: dict[bytes, int] = {}

    def following(self) -> AbstractContextManager[None]:
        from transformers import Cache  # `hooks` needs only torch itself.

        def move(meant: Callable[[Held, Any], Held], method: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
            held = self._lanes.get(cache) and Held(self.slots(cache, 1))
            result = method(cache, *args, **kwargs)
            if held:
                self._lanes.set(cache, Held(meant(held, *args, *kwargs.values()).lanes, _marks(cache)))
            return result

        def reset(method: Any, cache: Any) -> Any:
            self._lanes.set(cache, Held([]))
            return method(cache)

        return around_methods(Cache, {"reset": reset} | {name: partial(move, meant) for name, meant in MOVES.items()})

    def slots(self, cache: Any, sequences: int) -> list[list[int]]:
        """For each sequence, the row in each slot. A cache that is new here is taken to have so many `sequences`."""
        held = self._lanes.get(cache) if cache is not None else None
        lanes = held.lanes if held and held.lanes else [[]] * sequences
        if cache is None or not hasattr(cache, "get_seq_length") or not has_length(cache):
            is_used = (
                held is None and getattr(cache, "has_previous_state", None) not in (None, False) and _has_state(cache)
            )
            return [[UNKNOWN] if is_used else list(lane) for lane in lanes]
        length = int(cache.get_seq_length())
        marks, before = _marks(cache), held.extra if held else None
        if marks is not None and before is not None and not np.array_equal(marks, before[:, :length]):
            return [[self._row_of_mark.get(mark.tobytes(), UNKNOWN) for mark in lane] for lane in marks]
        return [lane[:length] + [UNKNOWN] * (length - len(lane)) for lane in lanes]

    def remember(self, cache: Any, lanes: list[list[int]], width: int) -> None:
        """Notes that `cache` now holds `lanes`, whose last `width` slots are new."""
        marks = _marks(cache)
        self._lanes.set(cache, Held(lanes, marks))
        for own, lane in zip([] if marks is None else marks, lanes, strict=False):
            self._row_of_mark |= {mark.tobytes(): row for mark, row in zip(own[-width:], lane[-width:], strict=False)}


def _has_state(cache: Any) -> bool:
    return bool(cache.has_previous_state() if callable(cache.has_previous_state) else cache.has_previous_state)


def _marks(cache: Any) -> NDArray[Any] | None:
    """`[sequences, slots, bytes]` of the last layer that has every key. Those depend on a token's whole history."""
    length = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") and has_length(cache) else 0
    for layer in reversed(getattr(cache, "layers", [])):
        keys = getattr(layer, "keys", None)
        if keys is not None and keys.ndim == 4 and keys.shape[2] >= length > 0:
            return np.array(stored(keys[:, 0, :length, :MARK_VALUES]).values, order="C").view(np.uint8)
    return None
