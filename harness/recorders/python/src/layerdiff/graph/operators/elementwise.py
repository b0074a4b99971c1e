"""Operators that compute each element from the elements at its own place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerdiff.graph import vectors
from layerdiff.graph.calls import Call, reads
from layerdiff.graph.nodes import Node

Operand = Node | float
Apply = Callable[..., Node]


def _clamp(f: Apply, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else f("max", x, min)
    return x if max is None else f("min", x, max)


def _divide(f: Apply, a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    quotient = f("div", a, b)
    if rounding_mode == "trunc":
        return f("mul", f("sign", quotient), f("floor", f("abs", quotient)))
    return f("floor", quotient) if rounding_mode else quotient


def _scaled(f: Apply, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return f("mul", x, factor) if isinstance(x, Node) else x * factor


def _direct(function: str) -> Apply:
    return lambda f, *operands: f(function, *operands)


#: Each takes a function that applies one of the graph's functions, and then the operator's own arguments.
FORMULAS: dict[str, Apply] = {
    **{name: _direct(name) for name in (*vectors.UNARY, "mul", "pow", "silu", "where")},
    "minimum": _direct("min"),
    "maximum": _direct("max"),
    "eq": _direct("equal"),
    "gt": _direct("greater"),
    "ge": _direct("greater_equal"),
    # A truth value is 0 or 1.
    **dict.fromkeys(("logical_and", "bitwise_and"), _direct("mul")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _direct("max")),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda f, x: f("equal", x, 0.0)),
    "lt": lambda f, a, b: f("greater", b, a),
    "le": lambda f, a, b: f("greater_equal", b, a),
    "ne": lambda f, a, b: f("equal", f("equal", a, b), 0.0),
    "add": lambda f, a, b, alpha=1: f("add", a, _scaled(f, b, alpha)),
    "sub": lambda f, a, b, alpha=1: f("sub", a, _scaled(f, b, alpha)),
    "rsub": lambda f, a, b, alpha=1: f("sub", b, _scaled(f, a, alpha)),
    "addcmul": lambda f, x, a, b, value=1: f("add", x, f("mul", f("mul", a, b), value)),
    "div": _divide,
    "floor_divide": lambda f, a, b: _divide(f, a, b, "floor"),
    "remainder": lambda f, a, b: f("sub", a, f("mul", _divide(f, a, b, "floor"), b)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda f, x, most: _clamp(f, x, None, most),
    "hardtanh": lambda f, x, least=-1.0, most=1.0: _clamp(f, x, least, most),
    "masked_fill": lambda f, x, mask, value: f("where", mask, value, x),
    "gelu": lambda f, x, approximate="none": f("gelu_tanh" if approximate == "tanh" else "gelu", x),
    # Past its threshold torch gives x itself, from which the softplus differs by less than f32 shows.
    "softplus": lambda f, x, beta=1, _threshold=20: f("div", f("softplus", f("mul", x, beta)), beta),
    "leaky_relu": lambda f, x, slope=0.01: f("max", x, f("mul", x, slope)),
    "mish": lambda f, x: f("mul", x, f("tanh", f("softplus", x))),
    "log_sigmoid_forward": lambda f, x: f("neg", f("softplus", f("neg", x))),
}


# The reader of `masked_fill` is among those with indices, and hands most calls on to this one.
@reads(*FORMULAS.keys() - {"masked_fill"})
def elementwise(call: Call) -> Any:
    tensors = [each for each in call.args if isinstance(each, Tensor)]
    if any(each.is_complex() for each in tensors):
        return call.traced(_complex_product, *call.args) if call.name == "mul" else None
    axis, nodes = call.labels.read(*torch.broadcast_tensors(*map(call.labels.of, tensors)))
    width, in_turn = nodes[0].width, iter(nodes)

    def apply(function: str, *operands: Operand) -> Node:
        inputs = (x if isinstance(x, Node) else call.graph.filled(x, width) for x in operands)
        return call.graph.apply(function, *inputs)

    args = [next(in_turn) if isinstance(each, Tensor) else each for each in call.args]
    node, result = FORMULAS[call.name](apply, *args, **call.kwargs), call.run()
    call.gives(node, axis, result[0] if isinstance(result, tuple) else result)
    return result


def _complex_product(a: Tensor, b: Tensor | float) -> Tensor:
    if not isinstance(b, Tensor) or not b.is_complex():
        return torch.view_as_complex(torch.view_as_real(a) * (b[..., None] if isinstance(b, Tensor) else b))
    (a_real, a_imaginary), (b_real, b_imaginary) = (torch.view_as_real(each).unbind(-1) for each in (a, b))
    parts = (a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real)
    return torch.view_as_complex(torch.stack(parts, -1))


@reads("polar")
def polar(call: Call) -> Any:
    size, angle = call.args
    return call.traced(lambda: torch.view_as_complex(torch.stack((angle.cos() * size, angle.sin() * size), -1)))
