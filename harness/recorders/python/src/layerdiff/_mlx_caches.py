"""Which rows of a trace an mlx-lm cache holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from layerdiff._arrays import stored
from layerdiff._cache_records import CacheRecords, Held, around_methods
from layerdiff._rows import UNKNOWN, Rows


class Caches:
    """Follows the caches of one recording, by one layer of each. Each sequence lists its history, without any padding."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._records = rows, CacheRecords()

    def following(self) -> AbstractContextManager[None]:
        from mlx_lm.models.cache import _BaseCache  # `hooks` needs only MLX itself.

        held = self._held
        # What each method is meant to leave in its cache. `prepare` tells how many of the next tokens are no padding.
        changes: dict[str, Callable[..., Held]] = {
            "filter": lambda cache, batch_indices: held(cache).select(batch_indices),
            "extend": lambda cache, other: Held(held(cache).histories + held(other).histories),
            "trim": lambda cache, n: Held([history[: max(len(history) - n, 0)] for history in held(cache).histories]),
            "prepare": lambda cache, lengths=None, **_: Held(held(cache).histories, lengths),
            "finalize": lambda cache: Held(held(cache).histories),
        }
        # What each is meant to return.
        results: dict[str, Callable[..., Held]] = {
            "merge": lambda _, caches: Held([history for cache in caches for history in held(cache).histories]),
            "extract": lambda cache, idx: held(cache).select([idx]),
            "to_quantized": lambda cache, *_, **__: held(cache),
        }

        def follow(name: str, method: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
            meant = (changes | results)[name](cache, *args, **kwargs)
            result = method(cache, *args, **kwargs)
            self._records.set(result if name in results else cache, meant)
            return result

        return around_methods(_BaseCache, {name: partial(follow, name) for name in changes | results})

    def _held(self, layer: Any) -> Held:
        held, offset = self._records.get(layer), getattr(layer, "offset", None)
        if isinstance(offset, int):
            # A caller may also move the offset itself.
            histories = held.histories if held else [[]]
            return Held([history[:offset] + [UNKNOWN] * (offset - len(history)) for history in histories])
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
        histories = [list(held.histories[index % len(held.histories)]) for index in range(sequences)]
        remaining = [width] * sequences if held.extra is None else list(held.extra)
        for history, skipped, end in zip(histories, _left_padding(layer, sequences), remaining, strict=True):
            for at in range(width):
                if at < end and (history or at >= skipped):
                    self._rows.add_after(history)
                else:
                    self._rows.add_padding()
        if layer is not None:
            self._records.set(
                layer, Held(histories, None if held.extra is None else [count - width for count in remaining])
            )
        return max(map(len, histories))


def _left_padding(layer: Any, sequences: int) -> list[int]:
    """How many of each sequence's next tokens are padding. A KV cache counts those as negative positions."""
    offset, padding = getattr(layer, "offset", None), getattr(layer, "left_padding", None)
    counts = 0 if padding is None else stored(padding).values if offset is None else -stored(offset).values
    return [*np.broadcast_to(counts, sequences)]
