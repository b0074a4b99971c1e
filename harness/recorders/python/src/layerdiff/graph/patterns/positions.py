"""Arithmetic on token ids and on positions, which must be exact and so cannot be left to general ops."""

import math
from typing import Any

import torch
from torch import Tensor

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, pattern

#: The steps of a `position` node's formula. Each is a function, with its second operand if it has one.
Steps = tuple[tuple[Any, ...], ...]


def position(graph: Builder, steps: Steps = ()) -> Node:
    """One column that holds the token's position, after these steps."""
    return graph.add("position", [], 1, formula=steps)


def computed(steps: Steps, positions: Tensor) -> Tensor:
    for function, *operand in steps:
        positions = vectors.apply(function, positions.double(), *torch.tensor(operand, dtype=torch.float64))
    return positions


def offset_of(node: Node) -> int | None:
    """What `node` adds to the position, if that is all that it does."""
    if node.op != "position" or any(function not in ("add", "sub") for function, *_ in node["formula"]):
        return None
    offset = float(computed(node["formula"], torch.zeros(())))
    return int(offset) if offset.is_integer() else None


@pattern(*vectors.FUNCTIONS)
def longer_formula(graph: Builder, node: Node) -> Node | None:
    """A function of a position and a plain number is one more step of the position's formula."""
    (source, times), operand = node.inputs[0].repeated(), [each.scalar for each in node.inputs[1:]]
    if source.op != "position" or None in operand:
        return None
    return graph.repeat(position(graph, (*source["formula"], (node.op, *operand))), times)


@pattern("mul")
def whole_position(graph: Builder, node: Node) -> Node | None:
    """A cast to an integer, which is read as `sign(x) · ⌊|x|⌋`, does not change a position that was held in a float."""
    if any(each.op != "position" for each in node.inputs):
        return None
    sign, size = (each["formula"] for each in node.inputs)
    if sign[-1:] != (("sign",),) or size != (*sign[:-1], ("abs",), ("floor",)):
        return None
    before = position(graph, sign[:-1])
    return None if offset_of(before) is None else before


@pattern("mul")
def factor_by_position(graph: Builder, node: Node) -> Node | None:
    """`1 + beta · ln(1 + ⌊position / period⌋)` has an op of its own."""
    x, factor = node.inputs[0], node.inputs[1].repeated()[0]
    steps = factor["formula"] if factor.op == "position" else ()
    if not steps or steps[0][0] != "div" or (period := int(steps[0][1])) < 1:
        return None
    positions = torch.tensor([period, 0, period - 1, 3 * period, 100 * period + 1, 1 << 24]).double()
    factors = computed(steps, positions)
    beta = (float(factors[0]) - 1) / math.log(2)
    is_same = torch.allclose(factors, 1 + beta * (positions // period).log1p(), rtol=1e-12)
    return graph.add("rescale", [x], x.width, beta=beta, period=period) if is_same else None


@pattern(*vectors.FUNCTIONS, "where")
def mapped_tokens(graph: Builder, node: Node) -> Node | None:
    """A function of the token id alone is a table with an entry for each id."""
    sources = [each.repeated()[0] for each in node.inputs]
    if not all(each.op == "tokens" or each.scalar is not None for each in sources):
        return None
    tables = [each["table"] if each.op == "tokens" else torch.tensor(each.scalar).double() for each in sources]
    table = tables[1].where(tables[0] != 0, tables[2]) if node.op == "where" else vectors.apply(node.op, *tables)
    if (table == table.flatten()[0]).all():
        return graph.filled(float(table.flatten()[0]), node.width)
    return graph.repeat(tokens(graph, table), node.width)


def tokens(graph: Builder, table: Tensor) -> Node:
    """One column that holds the table's entry for the token's id."""
    return graph.add("tokens", [], 1, problem="arithmetic on token ids", table=table)
