"""Which rows of a trace an mlx-lm cache holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from layerdiff._arrays import stored
from layerdiff._lanes import Held, Lanes, around_methods
from layerdiff._rows import UNKNOWN, Rows


class Caches:
    """Follows the caches of one recording, by one layer of each. A lane lists a history, without any padding."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._lanes = rows, Lanes()

    def following(self) -> AbstractContextManager[None]:
        from mlx_lm.models.cache import _BaseCache  # `hooks` needs only MLX itself.

        held = self._held
        # What each method is meant to leave in its cache. `prepare` tells how many of the next tokens are no padding.
        changes: dict[str, Callable[..., Held]] = {
            "filter": lambda cache, batch_indices: held(cache).select(batch_indices),
            "extend": lambda cache, other: Held(held(cache).lanes + held(other).lanes),
            "trim": lambda cache, n: Held([lane[: max(len(lane) - n, 0)] for lane in held(cache).lanes]),
            "prepare": lambda cache, lengths=None, **_: Held(held(cache).lanes, lengths),
            "finalize": lambda cache: Held(held(cache).lanes),
        }
        # What each is meant to return.
        results: dict[str, Callable[..., Held]] = {
            "merge": lambda _, caches: Held([lane for cache in caches for lane in held(cache).lanes]),
            "extract": lambda cache, idx: held(cache).select([idx]),
            "to_quantized": lambda cache, *_, **__: held(cache),
        }

        def follow(name: str, method: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
            meant = (changes | results)[name](cache, *args, **kwargs)
            result = method(cache, *args, **kwargs)
            self._lanes.set(result if name in results else cache, meant)
            return result

        return around_methods(_BaseCache, {name: partial(follow, name) for name in changes | results})

    def _held(self, layer: Any) -> Held:
        held, offset = self._lanes.get(layer), getattr(layer, "offset", None)
        if isinstance(offset, int):
            # A caller may also move the offset itself.
            lanes = held.lanes if held else [[]]
            return Held([lane[:offset] + [UNKNOWN] * (offset - len(lane)) for lane in lanes])
        if held is not None:
            return held
        if offset is not None:
            return Held([[UNKNOWN] * length for length in stored(offset).values.tolist()])
        is_empty = not hasattr(layer, "empty") or layer.empty()
        return Held([[] if is_empty else [UNKNOWN] for _ in range(getattr(layer, "batch_size", 1))])

    def place(self, layers: list[Any], sequences: int, width: int) -> int:
        """Adds the rows of a call with a cache of these `layers`, and gives the length of its longest sequence."""
        layer = next((each for each in layers if hasattr(each, "offset")), layers[0] if layers else None)
        held = Held([[]]) if layer is None else self._held(layer)
        lanes = [list(held.lanes[index % len(held.lanes)]) for index in range(sequences)]
        remaining = [width] * sequences if held.extra is None else list(held.extra)
        for lane, skipped, end in zip(lanes, _left_padding(layer, sequences), remaining, strict=True):
            for at in range(width):
                if at < end and (lane or at >= skipped):
                    self._rows.add_after(lane)
                else:
                    self._rows.add_padding()
        if layer is not None:
            self._lanes.set(layer, Held(lanes, None if held.extra is None else [count - width for count in remaining]))
        return max(map(len, lanes))


def _left_padding(layer: Any, sequences: int) -> list[int]:
    """How many of each sequence's next tokens are padding. A KV cache counts those as negative positions."""
    offset, padding = getattr(layer, "offset", None), getattr(layer, "left_padding", None)
    counts = 0 if padding is None else stored(padding).values if offset is None else -stored(offset).values
    return [*np.broadcast_to(counts, sequences)]
