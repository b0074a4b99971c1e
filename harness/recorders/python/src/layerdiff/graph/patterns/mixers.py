"""The ops over several tokens that have a more particular form than the one in which they were read."""

import numpy as np

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, pattern
from layerdiff.graph.weights import Indices


def heads_in_a_group(labels: Indices, heads: int) -> int:
    """How many neighbouring heads have the same columns, as keys have once they are repeated for each query head."""
    by_head = labels.reshape(heads, -1)
    sizes = (size for size in range(heads, 0, -1) if heads % size == 0)
    return next(size for size in sizes if (np.repeat(by_head[::size], size, axis=0) == by_head).all())


def one_head_of_each_group(graph: Builder, node: Node, heads: int, group: int) -> Node:
    return graph.select(node, np.arange(node.width).reshape(heads, -1)[::group].ravel())


@pattern("delta_rule")
def gated_delta(graph: Builder, node: Node) -> Node | None:
    """The rule with `beta = σ(b)` and `g = −rate · softplus(a + bias)`."""
    q, k, v, g, beta = node.inputs
    heads = node["heads"]
    if not (node["normalise"] and beta.is_inner("sigmoid") and g.is_inner("mul") and g.width == heads):
        return None
    step, factor = g.inputs[0], g.inputs[1].vector
    if factor is None or not step.is_inner("softplus") or not step.inputs[0].is_inner("add"):
        return None
    a, bias = step.inputs[0].inputs
    if bias.vector is None:
        return None
    group = min(heads_in_a_group(graph.labels_of(each), heads) for each in (q, k))
    qkv = graph.join(*(one_head_of_each_group(graph, each, heads, group) for each in (q, k)), v)
    sizes = {"key_heads": heads // group, "key_dim": node["key_dim"], "value_dim": node["value_dim"]}
    rate = vectors.formula("neg", factor)
    return graph.add("gated_delta", [qkv, beta.inputs[0], a], node.width, rate=rate, bias=bias.vector, **sizes)


@pattern("mul")
def sinks_applied_afterwards(graph: Builder, node: Node) -> Node | None:
    """Attention times `σ(log Σ exp(scores) − sink)` is attention with sinks."""
    attention, share = node.inputs[0], node.inputs[1].repeated()[0]
    if not (attention.is_inner("attention") and share.is_inner("sigmoid") and share.inputs[0].is_inner("sub")):
        return None
    total, sinks = share.inputs[0].inputs
    return graph.like(attention, sinks=sinks.vector) if total.op == "log_sum" and sinks.vector is not None else None
