"""Activations that a model spells out, such as GELU by its formula, and soft caps."""

from collections.abc import Callable
from functools import partial

import numpy as np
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
#: An activation is compared at these inputs. The far ones show a clamp, which the check's small values never reach.
SAMPLES = torch.tensor([*np.linspace(-8, 8, 41), -1e9, -1e3, 1e3, 1e9], dtype=torch.float64)


def _as_function(node: Node) -> tuple[Node, Tensor] | None:
    """If `node` is element-wise arithmetic on one other node and plain numbers: that node, and the values at `SAMPLES`."""
    roots, budget = set[Node](), iter(range(MAX_OPS))

    def value(each: Node) -> Tensor:
        if each.scalar is not None:
            return torch.tensor(each.scalar, dtype=torch.float64)
        if each.is_inner(*vectors.FUNCTIONS) and next(budget, None) is not None:
            return vectors.apply(each.op, *map(value, each.inputs))
        roots.add(each)
        return SAMPLES

    values = value(node)
    return (roots.pop(), values) if len(roots) == 1 else None


@pattern("mul", "add")
def activation(graph: Builder, node: Node) -> Node | None:
    if not any(each.is_inner(*vectors.FUNCTIONS) for each in node.inputs) or not (found := _as_function(node)):
        return None
    x, values = found
    for name, function in ACTIVATIONS.items():
        # Constants with eight digits move the curve by less than this, and the two GELUs differ by 5e-4.
        if torch.allclose(values, function(SAMPLES), rtol=1e-12, atol=1e-7):
            return graph.add(name, [x], node.width)
    return None


@pattern("mul")
def soft_cap(graph: Builder, node: Node) -> Node | None:
    """`cap · tanh(x / cap)`."""
    bounded, cap = node.inputs[0], node.inputs[1].scalar
    if not (cap and cap > 0 and bounded.is_inner("tanh") and bounded.inputs[0].is_inner("mul")):
        return None
    x, factor = bounded.inputs[0].inputs
    return graph.add("soft_cap", [x], x.width, cap=cap) if abs((factor.scalar or 0.0) * cap - 1) < 1e-7 else None
