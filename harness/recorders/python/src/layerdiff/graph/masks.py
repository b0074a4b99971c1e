"""Tensors that follow from the positions alone and have no row for each token: masks, distances and lengths.

They stay plain numbers. But a short run does not show what they would be in a long one, so each carries that along.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerdiff.graph.errors import Unreadable
from layerdiff.graph.nodes import Node

#: A window or a chunk of more positions than this counts as none.
FAR = 1 << 21


@dataclass(frozen=True)
class Positional:
    """The mark of such a tensor."""

    window: int | None = None
    chunk: int | None = None
    #: For a mask, the positions of the keys that an indexer chose.
    keys: Node | None = None
    #: The numbers that positions were compared with, shifted or divided by. From each on, it may look different.
    thresholds: frozenset[int] = frozenset()

    @staticmethod
    def joined(marks: Iterable["Positional"]) -> "Positional":
        marks = list(marks)
        return Positional(
            min((each.window for each in marks if each.window), default=None),
            next((each.chunk for each in marks if each.chunk), None),
            next((each.keys for each in marks if each.keys), None),
            frozenset().union(*(each.thresholds for each in marks)),
        )

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return sees(queries, keys, self.window, self.chunk)


def sees(queries: Tensor, keys: Tensor, window: int | None, chunk: int | None) -> Tensor:
    """Which keys each query sees, as `[queries, keys]`, given the positions of both."""
    query, key = queries[:, None], keys[None]
    window, chunk = window or 2 * FAR, chunk or 2 * FAR
    return (key <= query) & (query - key < window) & (query // chunk == key // chunk)


class _ForAnyLength(TorchFunctionMode):
    """Lets a table be read past its end if it is the same for every token, as the one that says which are images."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == args[0].ndim:
            table, index = args
            if all(isinstance(each, Tensor) for each in index) and len(value := table.unique()) == 1:
                return value[0].expand(torch.broadcast_shapes(*(each.shape for each in index)))
        return func(*args, **(kwargs or {}))


def of_function(function: Callable[..., Any]) -> Positional:
    """The mask that one of transformers' mask functions stands for, which is asked about positions far apart."""
    keys, first = torch.arange(FAR + 2), torch.zeros((), dtype=torch.int64)

    def row(query: int) -> Tensor:
        with _ForAnyLength():
            return torch.as_tensor(function(first, first, torch.tensor(query), keys))

    seen, next_seen = (int(row(query).sum()) for query in (FAR - 1, FAR))
    if seen == FAR:
        mask = Positional()
    elif seen == next_seen:
        mask = Positional(window=seen)
    else:
        # The query before the first key that is seen ends a chunk, and sees all of it.
        mask = Positional(chunk=int(row(FAR - 1 - seen).sum()))
    if not all(torch.equal(row(query), mask.sees(torch.tensor([query]), keys)[0]) for query in (seen, FAR // 3)):
        raise Unreadable("a mask that is no causal window or chunk")
    return mask


def of_buffer(mask: Tensor) -> Positional:
    """For a corner of a square table of booleans, whose last row shows a window that the corner may be too small for."""
    size = mask.stride(-2)
    if mask.dtype != torch.bool or size <= mask.shape[-1] or mask.untyped_storage().nbytes() != size * size:
        return Positional()
    last_row = mask.as_strided((size,), (1,), size * (size - 1))
    seen = int((last_row == last_row[-1]).sum())
    return Positional(window=seen if seen < size else None, thresholds=frozenset([size]))
