"""Gives each node that a tap depends on the op and the settings that it has in a graph file."""

import numpy as np

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, ancestors
from layerdiff.graph.patterns.activations import ACTIVATIONS
from layerdiff.graph.patterns.frequencies import settings_for
from layerdiff.graph.patterns.positions import position

#: Stands for infinity in a constant. Every type holds it, and the exponential of its negative is zero.
LARGE = 32_768.0
GATES = (*ACTIVATIONS, "sigmoid")
GENERAL_ATTENTION = ("chunk", "sinks", "slopes", "distances", "chosen_keys")


def lower(graph: Builder, taps: list[Node]) -> None:
    """Changes the nodes in place. Those that become several go first, as these must be lowered in turn."""
    for node in ancestors(taps):
        if spelled_out := {"wave": _wave, "top_values": _top_values}.get(node.op):
            with graph.within(node.module):
                other = spelled_out(graph, node)
            node.op, node.inputs, node.fields = other.op, other.inputs, dict(other.fields)
    for node in ancestors(taps):
        _lower(node)


def _lower(node: Node) -> None:
    match node.op:
        case "mul" if (factor := node.inputs[1].scalar) is not None:
            node.op, node.inputs, node.fields = "scale", node.inputs[:1], {"factor": factor}
        case "mul" if (stored := node.inputs[1].vector) is not None and (one := vectors.period(stored, 1)) is not None:
            node.op, node.inputs, node.fields = "scale", node.inputs[:1], {"factor": one}
        case "mul" if (factors := node.inputs[1].vector) is not None:
            node.op, node.inputs, node.fields = "rescale", node.inputs[:1], {"column_factors": factors}
        case "mul":
            _product(node)
        case "add" if _is_computed_from(*node.inputs):
            # The mistakes of `add` expect the residual first.
            node.inputs = node.inputs[::-1]
        case "add" | "sigmoid":
            pass
        case function if function in vectors.FUNCTIONS:
            node.op, node.fields = "unary" if function in vectors.UNARY else "binary", {"function": function}
        case "constant" if isinstance(node.vector, vectors.Numbers):
            values = node.vector.numbers
            node.fields = {"values": vectors.numbers(np.where(abs(values) > 1e30, np.sign(values) * LARGE, values))}
        case "attention" if node["value_dim"] != node["head_dim"] or node.fields.keys() & GENERAL_ATTENTION:
            node.op = "general_attention"
        case "attention":
            del node.fields["value_dim"]


def _is_computed_from(node: Node, source: Node) -> bool:
    seen, pending = set[Node](), [node]
    while pending and source not in seen:
        new = {each for each in pending.pop().inputs if each.id >= source.id} - seen
        seen |= new
        pending += new
    return source in seen


def _product(node: Node) -> None:
    """The mistakes of `mul` expect a gate first. A gate of one column is the weight of a single expert."""
    if node.inputs[1].op in GATES and node.inputs[0].op not in GATES:
        node.inputs = node.inputs[::-1]
    for gate, x in (node.inputs, node.inputs[::-1]):
        weight, times = gate.repeated()
        if gate.is_inner("select") and weight.op == "sigmoid" and times == node.width:
            node.op, node.inputs = "weighted_sum", (x, weight)
            return


def _top_values(graph: Builder, node: Node) -> Node:
    """A choice within each group."""
    x, parts = node.inputs[0], []
    count = node.width * node["run"] // x.width
    for columns in np.arange(x.width).reshape(-1, node["run"]):
        group = graph.select(x, columns)
        parts.append(graph.add("gather", [group, graph.add("top_k", [group], count, count=count)], count))
    return graph.add("concat", parts, node.width)


def _wave(graph: Builder, node: Node) -> Node:
    """A sinusoid is the pairs (1, 0) after RoPE, which keeps its angles exact in any type."""
    columns = node["columns"]
    offset = int(columns["offset"][0])
    # No op stands for columns of several kinds. Those are taken for angles too, and the check makes a gap of them.
    if (columns["function"] == "").any() or (columns["offset"] != offset).any():
        positions = graph.repeat(position(graph, (("add", float(offset)),)), node.width)
        return graph.add("rescale", [positions], node.width, column_factors=vectors.numbers(columns["frequency"]))
    distinct, pairs = np.unique(-columns["frequency"], return_inverse=True)
    half = len(distinct)
    ones = graph.constant(vectors.numbers(np.arange(2 * half) < half))
    settings = settings_for(-distinct, {}) | {"head_dim": 2 * half, "rotary_dim": 2 * half, "amplitude": 1.0}
    turned = graph.add("general_rope", [ones], 2 * half, adjacent=False, first=0, offset=offset, **settings)
    picked = graph.select(turned, pairs + half * (columns["function"] == "sin"))
    return graph.apply("mul", picked, graph.constant(vectors.numbers(columns["amplitude"])))
