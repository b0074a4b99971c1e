"""Sines and cosines of multiples of the position, as RoPE and sinusoidal embeddings use them.

A `wave` has a record for each column: its value is `amplitude · function(frequency · (position + offset))`. A column
whose function is the empty string holds the angle itself.
"""

import numpy as np
from numpy.typing import NDArray

from layerdiff.graph import vectors
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.nodes import Builder, Node, pattern
from layerdiff.graph.patterns.positions import offset_of

COLUMN = np.dtype([("function", "U3"), ("frequency", "f8"), ("amplitude", "f8"), ("offset", "i8")])
Columns = NDArray[np.void]


def wave(graph: Builder, columns: Columns, **changes: object) -> Node:
    columns = columns.copy()
    for key, value in changes.items():
        columns[key] = value
    return graph.add("wave", [], len(columns), columns=columns)


def delayed_wave(graph: Builder, node: Node, delay: int) -> Node | None:
    return wave(graph, node["columns"], offset=node["columns"]["offset"] - delay) if node.op == "wave" else None


def wave_of_table(graph: Builder, table: NDArray[np.float64], offset: int) -> Node:
    """The wave whose value at a position is row `position + offset` of `table`."""
    positions = np.arange(max(offset, 0), len(table))
    rows, half = table[positions], table.shape[1] // 2
    # The sines and the cosines lie in halves or alternate, and either may come first.
    layouts = ((slice(0, half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2)))
    if table.shape[1] % 2 == 0 and len(rows) > 1:
        for sin, cos in (each for layout in layouts for each in (layout, layout[::-1])):
            angles = np.unwrap(np.arctan2(rows[:, sin], rows[:, cos]), axis=0)
            frequencies = (angles[-1] - angles[0]) / (len(rows) - 1)
            exact = np.exp(1j * positions[:, None] * frequencies)
            # The table was computed in f32, so its angles are off in proportion to the position.
            if (abs(rows[:, cos] + 1j * rows[:, sin] - exact) < 1e-6 * (4 + positions[:, None])).all():
                columns = np.zeros(table.shape[1], COLUMN)
                columns["function"][sin], columns["function"][cos] = "sin", "cos"
                columns["frequency"][sin] = columns["frequency"][cos] = frequencies
                return wave(graph, columns, amplitude=1.0, offset=offset)
    raise Unreadable("a table of positions that is no sinusoid")


@pattern("mul")
def scaled(graph: Builder, node: Node) -> Node | None:
    x, factors = node.inputs[0], node.inputs[1].vector
    if not isinstance(factors, vectors.Numbers):
        return None
    if x.op == "wave":
        columns = x["columns"]
        key = "amplitude" if (columns["function"] != "").all() else "frequency"
        is_one_kind = key == "amplitude" or (columns["function"] == "").all()
        return wave(graph, columns, **{key: columns[key] * factors.numbers}) if is_one_kind else None
    if (offset := offset_of(x.repeated()[0])) is None:
        return None
    return wave(graph, np.zeros(x.width, COLUMN), frequency=factors.numbers, amplitude=1.0, offset=offset)


@pattern("neg")
def negated(graph: Builder, node: Node) -> Node | None:
    return graph.apply("mul", node.inputs[0], -1.0) if node.inputs[0].op == "wave" else None


@pattern("sin", "cos")
def of_angles(graph: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    has_angles = x.op == "wave" and (x["columns"]["function"] == "").all()
    return wave(graph, x["columns"], function=node.op) if has_angles else None


@pattern("select", "concat")
def copied(graph: Builder, node: Node) -> Node | None:
    if not all(each.op == "wave" for each in node.inputs):
        return None
    columns = np.concatenate([each["columns"] for each in node.inputs])
    return wave(graph, columns[node["columns"]] if node.op == "select" else columns)
