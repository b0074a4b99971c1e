"""Names nodes after the taps that hold them. The recorder itself decides those, so the two always agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff._arrays import Stored
from layerdiff._sink import Sink
from layerdiff._taps import Taps
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.nodes import TOKEN, Node
from layerdiff.graph.tracer import Tracer
from layerdiff.graph.weights import Weight


class OneStep(Sink):
    """Hands each tap of a single step to a function, as `[tokens, width]`."""

    def __init__(self, tokens: int, take: Callable[[str, Stored], None]) -> None:
        super().__init__((), "*", None)
        self._positions = range(tokens)
        self._take = take
        self._names: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._names

    def _write(self, name: str, tensor: Stored) -> None:
        self._names.add(name)
        self._take(name, tensor)


class Naming(Taps):
    """Records the index of each element in place of its value, and so learns where the recorder puts it."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(OneStep(tracer.labels.tokens, self._name))
        #: The node of each tap.
        self.nodes: dict[str, Node] = {}
        self._tracer = tracer
        #: The tensor that the recorder is taking, whose places it then hands to `_name`.
        self._tensor = torch.empty(0)
        #: The modules that enclose the one that is running.
        self._modules: list[str] = []

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().enter(path, args, kwargs)
        graph = self._tracer.labels.graph
        self._modules.append(graph.module)
        graph.module = self.numbered(path)

    def leave(self, path: str, result: Any) -> None:
        super().leave(path, result)
        self._tracer.labels.graph.module = self._modules.pop()

    def _stored(self, value: Any) -> Stored:
        self._tensor = value
        return Stored("I64", np.arange(value.numel()).reshape(tuple(value.shape)))

    def _name(self, name: str, places: Stored) -> None:
        tensor, labels = self._tensor, self._tracer.labels
        rows, width = places.values.shape
        if rows < labels.tokens or isinstance(tensor, Weight):
            return
        with self._tracer.paused():
            try:
                node = self._node(name, tensor, places)
            except Unreadable as problem:
                node = labels.graph.add("gap", [], width, reason=str(problem))
            # A module's input takes its name only if it is no other module's output.
            if not (name.endswith(":in") and node.names):
                node.names.append(name)
            # These may hold unchanged copies of other nodes' columns.
            if node.op in ("gap", "select", "concat", "rope", "general_rope"):
                self._relabel(tensor, places, node)
        self.nodes[name] = node

    def _node(self, name: str, tensor: Tensor, places: Stored) -> Node:
        if name in self._tracer.branching:
            raise Unreadable("code that branches on its data")
        if self._tracer.marks.of(tensor):
            raise Unreadable("a tensor that has no row for each token")
        all_labels = self._tracer.labels.of(tensor).flatten().numpy()
        node = self._tracer.labels.node_of_rows(all_labels[places.values[-1]], all_labels[places.values[-2]])
        if node.problem:
            raise Unreadable(node.problem)
        return node

    def _relabel(self, tensor: Tensor, places: Stored, node: Node) -> None:
        """Later ops then read the tap, whose values the trace gives, and not what it was made from."""
        labels = self._tracer.labels
        new = np.empty(tensor.numel(), np.int64)
        new[places.values] = labels.graph.labels_of(node) + np.arange(labels.tokens)[:, None] * TOKEN
        is_repeated = any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
        if not is_repeated and not self._tracer.marks.of(tensor):
            labels.assign(tensor, torch.from_numpy(new).reshape(tensor.shape))
