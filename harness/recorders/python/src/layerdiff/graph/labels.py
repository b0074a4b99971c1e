"""Keeps a label for every element of every activation, in a second array beside the tensor's memory.

A view of a tensor then has the same view of the labels, and an op that only moves data can be run on them. So every
split, transpose and concatenation comes down to a list of columns.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from layerdiff.graph import vectors
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.nodes import NODE, TOKEN, Builder, Node
from layerdiff.graph.patterns.rope import with_rope_nodes
from layerdiff.graph.patterns.waves import delayed_wave
from layerdiff.graph.weights import MAX_VECTOR, Indices, StoredTensor, Weight


@dataclass(frozen=True)
class TokenAxis:
    """A tensor's elements in row-major order are `[outer, tokens, inner]`. A constant has one row for all tokens."""

    outer: int
    tokens: int

    def row(self, tensor: Tensor, token: int) -> Indices:
        """The elements of one token."""
        return tensor.reshape(self.outer, self.tokens, -1)[:, token].flatten().numpy().copy()


def of_numbers(values: Tensor) -> Tensor:
    """The label of a plain number is its bits as an f32."""
    return values.float().contiguous().view(torch.int32).long() & (TOKEN - 1)


class Labels:
    """The labels of a forward pass over `tokens` tokens. That is a prime, so that an axis of tokens shows by its size."""

    def __init__(self, graph: Builder, tokens: int) -> None:
        self.graph = graph
        self.tokens = tokens
        self._arrays: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        self._stored: dict[StoredTensor, Node] = {}
        self._delayed: dict[tuple[Node, int], Node] = {}

    def limit(self, thresholds: Iterable[int]) -> None:
        """Ends the graph at each of these positions. One that lies within this pass has shown what it does."""
        self.graph.limits.update(each for each in thresholds if each >= self.tokens)

    def has(self, value: object) -> bool:
        """Whether it is a weight, or was computed from one, from the tokens or from their positions."""
        return isinstance(value, Weight) or isinstance(value, Tensor) and value.untyped_storage() in self._arrays

    def of(self, tensor: Tensor) -> Tensor:
        """A tensor that has no labels gets those of its numbers."""
        if isinstance(tensor, Weight):
            return self._of_weight(tensor)
        array = self._arrays.get(tensor.untyped_storage())
        if array is None:
            return of_numbers(tensor)
        return array.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def writable(self, tensor: Tensor) -> Tensor:
        """The labels of `tensor`, as a view that may be assigned to."""
        memory = tensor.untyped_storage()
        if memory not in self._arrays:
            length = memory.nbytes() // tensor.element_size()
            self._arrays[memory] = of_numbers(tensor.as_strided((length,), (1,), 0))
        return self.of(tensor)

    def assign(self, tensor: Tensor, labels: Tensor) -> None:
        memory = tensor.untyped_storage()
        if memory.nbytes() == tensor.nbytes and memory not in self._arrays:
            # All of it is about to be overwritten, so it needs no labels of its numbers.
            self._arrays[memory] = torch.empty(tensor.numel(), dtype=torch.int64)
        if tensor.numel():
            self.writable(tensor).copy_(labels)

    def define(self, tensor: Tensor, node: Node, axis: TokenAxis) -> None:
        """Says that `tensor` holds `node`."""
        row = torch.from_numpy(self.graph.labels_of(node)).reshape(axis.outer, 1, -1)
        steps = torch.arange(axis.tokens)[:, None] * TOKEN
        if node.op in ("select", "concat", "constant") or node.is_constant:
            steps = steps * torch.from_numpy(~self._are_constant(row.flatten().numpy())).reshape(row.shape)
        self.assign(tensor, (row + steps).reshape(tensor.shape))

    def spoil(self, tensor: Tensor, problem: str) -> None:
        """Says that no node stands for `tensor`."""
        node = self.graph.add("unreadable", [], 1, problem=problem)
        self.assign(torch.view_as_real(tensor) if tensor.is_complex() else tensor, torch.tensor(node.id * NODE))

    def sources(self, tensor: Tensor) -> list[Node]:
        """The nodes of which `tensor` holds any element."""
        ids = (self.of(tensor) // NODE).flatten().numpy()
        return [self.graph.nodes[each] for each in np.flatnonzero(np.bincount(ids)) if each]

    def token_axes(self, shape: Sequence[int]) -> list[int]:
        """The axes that run over the tokens, perhaps with several rows for each."""
        return [axis for axis, size in enumerate(shape) if size and size % self.tokens == 0]

    def read(self, *labels: Tensor) -> tuple[TokenAxis, list[Node]]:
        """The nodes that tensors with these labels hold. All have the tokens where the first has them."""
        shape = labels[0].shape
        if 0 in shape:
            raise Unreadable("a tensor whose size depends on the data")
        match self.token_axes(shape):
            case []:
                candidates = [TokenAxis(1, 1)]
            case [at]:
                # An axis may hold several rows for each token, either together or in turn.
                before = math.prod(shape[:at])
                candidates = [TokenAxis(before * each, self.tokens) for each in sorted({1, shape[at] // self.tokens})]
            case _:
                raise Unreadable("a tensor with two axes of tokens")
        for axis in candidates:
            ends = [(axis.row(each, -1), axis.row(each, max(axis.tokens - 2, 0))) for each in labels]
            if all(self._is_alike(axis, *pair) for pair in ends):
                return axis, [self._node_of_row(last, axis.tokens - 1) for last, _ in ends]
        raise self._why_unlike(torch.stack(labels).flatten().numpy())

    def node(self, tensor: Tensor) -> Node:
        """The node that `tensor` holds."""
        return self.read(self.of(tensor))[1][0]

    def vector(self, tensor: Tensor) -> vectors.Vector:
        """The constant that `tensor` holds."""
        if (vector := self.node(tensor).vector) is None:
            raise Unreadable("a weight that is computed from the tokens")
        return vector

    def node_of_rows(self, last: Indices, previous: Indices) -> Node:
        """The node whose rows for the last two tokens have these labels."""
        if not self._is_alike(TokenAxis(1, self.tokens), last, previous):
            raise self._why_unlike(last)
        return self._node_of_row(last, self.tokens - 1)

    def _why_unlike(self, labels: Indices) -> Unreadable:
        problems = (source.problem for source in self.graph.sources(labels) if source.id)
        return Unreadable(next(filter(None, problems), None) or "data that moves between tokens")

    def _node_of_row(self, row: Indices, token: int) -> Node:
        """The node whose row for `token` has these labels. Columns of earlier tokens come from delayed nodes."""
        tokens = row % NODE // TOKEN
        row = row - tokens * TOKEN
        delays = np.where(self._are_constant(row), 0, token - tokens)
        if delays.min() < 0:
            raise Unreadable("data that moves to earlier tokens")
        for delay in np.unique(delays[delays > 0]).tolist():
            for source in self.graph.sources(row[delays == delay]):
                is_own = (delays == delay) & (row // NODE == source.id)
                row[is_own] = self.graph.labels_of(self._delay(source, delay))[row[is_own] % NODE]
        return self.graph.node_of(with_rope_nodes(self.graph, row))

    def _is_alike(self, axis: TokenAxis, last: Indices, previous: Indices) -> bool:
        """Whether the rows of two successive tokens have the same columns, so that one node can stand for all rows."""
        is_constant = self._are_constant(last)
        return bool(is_constant.all() if axis.tokens == 1 else (last - previous == ~is_constant * TOKEN).all())

    def _are_constant(self, labels: Indices) -> Any:
        is_constant = np.zeros(len(labels), bool)
        for source in self.graph.sources(labels):
            if source.is_constant or source.id == 0:
                is_constant |= labels // NODE == source.id
        return is_constant

    def _delay(self, node: Node, delay: int) -> Node:
        """A node whose row for each token is that of `node` for the token `delay` places before."""
        if (node, delay) not in self._delayed:
            if not (delayed := delayed_wave(self.graph, node, delay)):
                source = self.graph.node_of(with_rope_nodes(self.graph, self.graph.labels_of(node)))
                oldest_only = vectors.numbers(np.repeat(np.arange(delay + 1) == 0, node.width))
                delayed = self.graph.add("conv", [source], node.width, weight=oldest_only)
            self._delayed[node, delay] = delayed
        return self._delayed[node, delay]

    def _of_weight(self, weight: Weight) -> Tensor:
        if weight.numel() > MAX_VECTOR or not weight.is_floating_point():
            raise Unreadable("arithmetic on a whole weight matrix, or on a stored table of integers")
        labels = np.empty(weight.numel(), np.int64)
        for tensor, which, places in weight.locate(np.arange(weight.numel())):
            if tensor not in self._stored:
                self._stored[tensor] = self.graph.constant(vectors.Whole(tensor))
            labels[which] = self._stored[tensor].id * NODE + places
        return torch.from_numpy(labels).reshape(weight.shape)
