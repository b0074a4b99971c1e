"""The graph while it is being read: nodes, and labels that name one column of one node.

A node's op is one of a graph file, an element-wise function by its name, or one of these, which no file holds:

- `tokens`: the token ids, mapped through a `table`.
- `wave`: in each column a multiple of the position, or its sine or cosine.
- `turn`: columns that RoPE has turned, before it is known which tensor they make up.
- `top_values`: the largest values in each of several groups.
- `log_sum`: the logarithm of the sum of attention's exponentials.
- `unreadable`: a tensor that no op stands for.

Unless a pattern absorbs them, all but `wave` and `turn` make a gap of the first tap that depends on them.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.graph import vectors
from layerdiff.graph.vectors import Vector
from layerdiff.graph.weights import Indices

# A label is the sum of a node's id, a token's index and a column, each times its unit. Under the id 0, which is
# reserved, the column holds the bits of an f32, so equal numbers have equal labels and the label of zero is 0.
NODE, TOKEN = 1 << 44, 1 << 32
COMMUTATIVE = ("add", "mul", "min", "max", "equal")
#: The ops without inputs whose result depends on the token's position alone.
POSITION_SOURCES = ("position", "wave")
#: The ops without inputs whose result depends on a token id or a weight, or may do so.
DATA_SOURCES = ("tokens", "embed", "position_embed", "log_sum", "gap", "unreadable")


@dataclass(eq=False, repr=False)
class Node:
    """An op and its result, which has a row of `width` columns for each token. `node[key]` is one of its settings."""

    id: int
    op: str
    inputs: tuple["Node", ...]
    width: int
    fields: dict[str, Any]
    #: The innermost module that was running when the node was made.
    module: str
    #: Why no graph file can compute it, if none can.
    problem: str | None
    #: Whether it is the same for every token.
    is_constant: bool
    #: Whether it depends on no token id and no weight.
    is_positional: bool
    #: The taps that hold it, innermost first.
    names: list[str] = field(default_factory=list)
    #: The taps that hold its first input, outermost first.
    fed: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    def __repr__(self) -> str:
        return f"{self.op}{self.id}"

    def is_inner(self, *ops: str) -> bool:
        """Whether it is one of `ops` and no tap, so that a later op may absorb it."""
        return self.op in ops and not self.names

    @property
    def vector(self) -> Vector | None:
        """Its row, if it is a constant."""
        return self.fields["values"] if self.op == "constant" else None

    @property
    def scalar(self) -> float | None:
        """The number in all of its columns, if there is one."""
        return None if self.vector is None else vectors.scalar(self.vector)

    def repeated(self) -> tuple["Node", int]:
        """The node of which this repeats each column some number of times, and that number, which may be 1."""
        if self.op == "select" and self.width % self.inputs[0].width == 0:
            times = self.width // self.inputs[0].width
            if np.array_equal(self["columns"], np.arange(self.width) // times):
                return self.inputs[0], times
        return self, 1


Rewrite = Callable[["Builder", Node], Node | None]


@dataclass(frozen=True)
class Pattern:
    """A function that is shown each new node with one of `ops`, and may give another node to stand for it."""

    ops: tuple[str, ...]
    rewrite: Rewrite


def pattern(*ops: str) -> Callable[[Rewrite], Pattern]:
    return lambda rewrite: Pattern(ops, rewrite)


class Builder:
    """Makes nodes. One that no tap depends on in the end is left out of the file, so none is ever removed."""

    def __init__(self, config: dict[str, Any], patterns: Sequence[Pattern]) -> None:
        """Of the `patterns` that fit a node, the first is taken."""
        self.config = config
        #: The path of the innermost module that is running.
        self.module = ""
        self.nodes: list[Node] = []
        #: The positions from which on the model may do something else than was seen.
        self.limits: set[int] = set()
        self._patterns = patterns
        self._known: dict[Hashable, Node] = {}
        # This takes the id 0, which labels keep for plain numbers.
        self.add("unreadable", [], 1, problem="a tensor that was never written")

    def add(self, op: str, inputs: Sequence[Node], width: int, /, **fields: Any) -> Node:
        """A node that computes `op`. It may be one that exists, or one that a pattern has put in its place.

        The field `problem` says why no graph file can compute it.
        """
        problem = fields.pop("problem", None)
        if op in COMMUTATIVE and inputs[0].is_constant:
            inputs = inputs[::-1]
        has_simple_fields = all(isinstance(each, str | float | int) for each in fields.values())
        may_be_shared = has_simple_fields and problem is None and op != "gap"
        # Two modules that compute the same do so twice, and a fault in one of them does not reach the other.
        owner = None if all(each.is_positional for each in inputs) else self.module
        key = (op, width, owner, *inputs, *fields.items()) if may_be_shared else None
        if key in self._known:
            return self._known[key]
        has_weights = not isinstance(fields["values"], vectors.Numbers) if op == "constant" else "weight" in fields
        node = Node(
            id=len(self.nodes),
            op=op,
            inputs=tuple(inputs),
            width=width,
            fields=fields,
            module=self.module,
            problem=problem or next((each.problem for each in inputs if each.problem), None),
            is_constant=op not in POSITION_SOURCES + DATA_SOURCES and all(each.is_constant for each in inputs),
            is_positional=op not in DATA_SOURCES and not has_weights and all(each.is_positional for each in inputs),
        )
        self.nodes.append(node)
        rewritten = (each.rewrite(self, node) for each in self._patterns if op in each.ops)
        node = next(filter(None, rewritten), node)
        if key:
            self._known[key] = node
        return node

    def like(self, node: Node, **fields: Any) -> Node:
        """`node` with these fields changed."""
        return self.add(node.op, node.inputs, node.width, **(node.fields | fields))

    def apply(self, function: str, first: Node, *others: Node | float) -> Node:
        """An element-wise function."""
        inputs = [first, *(each if isinstance(each, Node) else self.filled(each, first.width) for each in others)]
        constants = [each.vector for each in inputs if each.vector is not None]
        if len(constants) == len(inputs) and function in vectors.FUNCTIONS:
            return self.constant(vectors.formula(function, *constants))
        return self.add(function, inputs, first.width)

    def constant(self, vector: Vector) -> Node:
        if (value := vectors.scalar(vector)) is not None:
            return self.filled(value, len(vector))
        return self.add("constant", [], len(vector), values=vector)

    def filled(self, value: float, width: int) -> Node:
        if (key := ("filled", value, width)) not in self._known:
            self._known[key] = self.add("constant", [], width, values=vectors.filled(value, width))
        return self._known[key]

    def select(self, node: Node, columns: Indices) -> Node:
        return self.node_of(self.labels_of(node)[columns])

    def repeat(self, node: Node, times: int) -> Node:
        """Each column of `node`, that many times in a row."""
        return self.select(node, np.arange(node.width * times) // times)

    def join(self, *nodes: Node) -> Node:
        return self.node_of(np.concatenate([self.labels_of(node) for node in nodes]))

    def labels_of(self, node: Node) -> Indices:
        """For each column, the label of the one that it was computed as, before any copying but that into a tap."""
        if node.is_inner("select"):
            return self.labels_of(node.inputs[0])[node["columns"]]
        if node.is_inner("concat"):
            return np.concatenate([self.labels_of(each) for each in node.inputs])
        return node.id * NODE + np.arange(node.width)

    def sources(self, labels: Indices) -> list[Node]:
        """The nodes that `labels` name, in the order in which they first come."""
        ids = labels // NODE
        starts = ids[np.flatnonzero(np.diff(ids, prepend=-1))]
        return [self.nodes[each] for each in dict.fromkeys(starts.tolist())]

    def node_of(self, labels: Indices) -> Node:
        """The node whose columns have these labels, which name no token."""
        key = ("labels", len(labels), hash(labels.tobytes()))
        if key not in self._known:
            self._known[key] = self._gathered(labels)
        return self._known[key]

    def _gathered(self, labels: Indices) -> Node:
        """Lays the nodes that `labels` name side by side, and selects the columns from those."""
        ids, columns = np.divmod(labels, NODE)
        parts, first = [], 0
        for source in self.sources(labels):
            is_own = ids == source.id
            if source.id == 0:
                source = self.constant(vectors.numbers(columns[is_own].astype(np.uint32).view(np.float32)))
                columns[is_own] = np.arange(source.width)
            columns[is_own] += first
            parts.append(source)
            first += source.width
        whole = parts[0] if len(parts) == 1 else self.add("concat", parts, first)
        if np.array_equal(columns, np.arange(whole.width)):
            return whole
        return self.add("select", [whole], len(columns), columns=columns.astype(np.int32))

    @contextmanager
    def within(self, module: str) -> Iterator[None]:
        """The nodes that are made meanwhile belong to `module`."""
        outer, self.module = self.module, module
        yield
        self.module = outer


def ancestors(nodes: Sequence[Node]) -> list[Node]:
    """`nodes` and all that they depend on, in the order in which they were made."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(pending.pop().inputs) - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.id)
