"""Which rows of a trace a transformers cache holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import stored
from layerdiff._cache_records import CacheRecords, Held, around_methods
from layerdiff._rows import UNKNOWN
from layerdiff._torch_calls import has_length

# So many values of a key tell it from all others.
MARK_VALUES = 8

#: For each layer with keys, `[sequences, slots, bytes]` of those. For one with a state, that has one slot.
Marks = list[NDArray[np.uint8]]


def _cropped(held: Held, count: int) -> Held:
    """A negative count drops so many tokens. Older versions also take a positive one, and keep so many."""
    return Held([history[: int(count) or None] for history in held.histories])


# What the methods that move or drop tokens are meant to do.
MOVES: dict[str, Callable[..., Held]] = {
    "reorder_cache": Held.select,
    "batch_select_indices": Held.select,
    "batch_repeat_interleave": lambda held, repeats: held.select(np.repeat(range(len(held.histories)), repeats)),
    "crop": _cropped,
    "reset": lambda _: Held([[]]),
}


class Caches:
    """Follows the caches of one recording.

    Code that accepts a branch of drafts edits a cache's tensors itself. The slots are then told by their keys. An edit
    that leaves some layers as they were cannot be meant, and shows as a fault in the others.
    """

    def __init__(self) -> None:
        self._records = CacheRecords()
        self._row_of_mark: dict[bytes, int] = {}

    def following(self) -> AbstractContextManager[None]:
        from transformers import Cache  # `hooks` needs only torch itself.

        def move(meant: Callable[..., Held], method: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
            held = self._records.get(cache) and Held(self.slots(cache))
            result = method(cache, *args, **kwargs)
            if held:
                self._records.set(cache, Held(meant(held, *args, *kwargs.values()).histories, _marks(cache)))
            return result

        return around_methods(Cache, {name: partial(move, meant) for name, meant in MOVES.items()})

    def slots(self, cache: Any) -> list[list[int]]:
        """For each sequence, the row in each slot. A single list stands for every sequence."""
        held, marks = self._records.get(cache), _marks(cache)
        if held and (not marks and not held.extra or any(map(np.array_equal, marks, held.extra))):
            return [list(history) for history in held.histories]
        length = _length(cache)
        whole = _whole(marks, length)
        if whole is None:
            return [[UNKNOWN] * (length or int(any(layer.any() for layer in marks)))]
        return [[self._row_of_mark.get(mark.tobytes(), UNKNOWN) for mark in own] for own in whole]

    def remember(self, cache: Any, histories: list[list[int]], width: int) -> None:
        """Notes that `cache` now holds `histories`, whose last `width` slots are new."""
        marks = _marks(cache)
        self._records.set(cache, Held(histories, marks))
        whole = _whole(marks, _length(cache))
        for own, history in zip([] if whole is None else whole, histories, strict=False):
            new = zip(own[-width:], history[-width:], strict=False)
            self._row_of_mark |= {mark.tobytes(): row for mark, row in new}


def _length(cache: Any) -> int:
    return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") and has_length(cache) else 0


def _marks(cache: Any) -> Marks:
    length, parts = _length(cache), []
    for layer in getattr(cache, "layers", []):
        keys, states = getattr(layer, "keys", None), getattr(layer, "conv_states", None)
        if getattr(keys, "ndim", 0) == 4 and length > 0:
            parts.append(layer.keys[:, 0, :length, :MARK_VALUES])
        elif keys is None and (state := states.get(0) if isinstance(states, dict) else states) is not None:
            parts.append(state.flatten(1)[:, None, :MARK_VALUES])
    return [np.array(stored(part).values, order="C").view(np.uint8) for part in parts]


def _whole(marks: Marks, length: int) -> NDArray[np.uint8] | None:
    """Those of the last layer that has every key. They depend on a token's whole history."""
    return next((layer for layer in reversed(marks) if layer.shape[1] == length), None)
