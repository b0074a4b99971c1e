"""Activations that a model spells out, such as GELU by its formula, and soft caps."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, pattern

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
#: No activation takes more ops than this, counted along every path.
MAX_OPS = 24


def _as_function(node: Node, x: Tensor) -> Tensor | None:
    """The values of `node` as a function of `x`, if it is element-wise arithmetic on one tensor and plain numbers."""
    roots, budget = set(), iter(range(MAX_OPS))

    def value(each: Node) -> Tensor:
        if each.scalar is not None:
            return torch.tensor(each.scalar, dtype=torch.float64)
        if each.op in vectors.FUNCTIONS and (each is node or not each.names) and next(budget, None) is not None:
            return vectors.apply(each.op, *map(value, each.inputs))
        roots.add(each)
        return x

    values = value(node)
    return values if len(roots) == 1 else None


def _root(node: Node) -> Node:
    while True:
        node = next(each for each in node.inputs if each.scalar is None)
        if node.names or node.op not in vectors.FUNCTIONS:
            return node


@pattern("mul", "add")
def activation(graph: Builder, node: Node) -> Node | None:
    x = torch.linspace(-8, 8, 41, dtype=torch.float64)
    if not any(each.is_inner(*vectors.FUNCTIONS) for each in node.inputs) or (y := _as_function(node, x)) is None:
        return None
    # Constants that are written with eight digits move the curve by less than this, and the two GELUs differ by 5e-4.
    name = next((name for name, function in ACTIVATIONS.items() if (function(x) - y).abs().max() < 1e-7), None)
    return graph.add(name, [_root(node)], node.width) if name else None


@pattern("mul")
def soft_cap(graph: Builder, node: Node) -> Node | None:
    bounded, cap = node.inputs[0], node.inputs[1].scalar
    if not (cap and cap > 0 and bounded.is_inner("tanh") and bounded.inputs[0].is_inner("mul")):
        return None
    x, factor = bounded.inputs[0].inputs
    return graph.add("soft_cap", [x], x.width, cap=cap) if abs((factor.scalar or 0.0) * cap - 1) < 1e-7 else None
