"""Gives equal arithmetic one spelling, and folds constants and biases."""

import numpy as np

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, pattern

POWERS = {2.0: "square", 0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}
#: With these second operands, a function gives its first.
NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0, "pow": 1.0, "min": np.inf, "max": -np.inf}


@pattern(*NEUTRAL)
def neutral(_: Builder, node: Node) -> Node | None:
    return node.inputs[0] if node.inputs[1].scalar == NEUTRAL[node.op] else None


@pattern("pow")
def power(graph: Builder, node: Node) -> Node | None:
    function = POWERS.get(node.inputs[1].scalar or 0.0)
    return graph.apply(function, node.inputs[0]) if function else None


@pattern("mul")
def square(graph: Builder, node: Node) -> Node | None:
    return graph.apply("square", node.inputs[0]) if node.inputs[0] is node.inputs[1] else None


@pattern("reciprocal")
def reciprocal_root(graph: Builder, node: Node) -> Node | None:
    return graph.apply("rsqrt", node.inputs[0].inputs[0]) if node.inputs[0].is_inner("sqrt") else None


@pattern("div")
def division(graph: Builder, node: Node) -> Node | None:
    """A division by a constant or a root becomes a product. That of a position stays, so that its floor is exact."""
    x, divisor = node.inputs
    if divisor.vector is not None and not x.is_positional:
        return graph.apply("mul", x, graph.apply("reciprocal", divisor))
    root, times = divisor.repeated()
    if not root.is_inner("sqrt"):
        return None
    return graph.apply("mul", x, graph.repeat(graph.apply("reciprocal", root), times))


@pattern("reduce")
def single_term(_: Builder, node: Node) -> Node | None:
    return node.inputs[0] if node["run"] == 1 else None


@pattern("concat")
def joined_constants(graph: Builder, node: Node) -> Node | None:
    parts = [each.vector for each in node.inputs if each.vector is not None]
    return graph.constant(vectors.formula("join", *parts)) if len(parts) == len(node.inputs) else None


@pattern("select")
def selected_constant(graph: Builder, node: Node) -> Node | None:
    vector = node.inputs[0].vector
    return None if vector is None else graph.constant(vectors.take(vector, node["columns"].astype(np.int64)))


@pattern("where")
def known_condition(graph: Builder, node: Node) -> Node | None:
    condition, *branches = node.inputs
    if not isinstance(condition.vector, vectors.Numbers):
        return None
    return graph.node_of(np.where(condition.vector.numbers, *map(graph.labels_of, branches)))


@pattern("add")
def matmul_bias(graph: Builder, node: Node) -> Node | None:
    product, bias = node.inputs
    is_bias = product.is_inner("matmul") and "bias" not in product.fields and bias.vector is not None
    return graph.like(product, bias=bias.vector) if is_bias else None
