"""Matrix products and convolutions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.graph import vectors
from layerdiff.graph.attention import attended, scores_of
from layerdiff.graph.calls import Call, reads
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import TokenAxis
from layerdiff.graph.nodes import Node
from layerdiff.graph.operators.indexing import ChosenMatrices
from layerdiff.graph.patterns.mixers import heads_in_a_group
from layerdiff.graph.weights import Experts, Weight, as_weight

#: A product of two activations becomes one column for each term, and may have this many for a token.
MAX_TERMS = 1 << 20


@reads("addmm", "baddbmm")
def with_addend(call: Call) -> Any:
    addend, a, b = call.args
    alpha, beta = (call.kwargs.get(name, 1) for name in ("alpha", "beta"))
    return call.traced(lambda: (a @ b) * alpha + (addend if beta == 1 else addend * beta))


@reads("mv", "dot")
def with_vector(call: Call) -> Any:
    a, b = call.args
    return call.traced(lambda: (a.reshape(-1, len(b)) @ b[:, None]).reshape(a.shape[:-1]))


@reads("mm", "bmm")
def product(call: Call) -> Any:
    a, b = call.args
    a_tokens, b_tokens = (call.labels.token_axes(each.shape) for each in (a, b))
    if (result := attended(call, a, b)) is not None:
        return result
    if a.ndim - 1 in a_tokens:
        raise Unreadable("a product that sums over tokens")
    if a_tokens and b.ndim - 1 in b_tokens:
        return scores_of(call, a, b)
    result = torch.zeros(*a.shape[:-1], b.shape[-1])
    for x, weight, y in ((a, b.mT, result), (b.mT, a, result.mT)):
        if found := _by_weight(call, x, weight):
            call.gives(*found, y)
            return result
    if result.numel() * a.shape[-1] > MAX_TERMS * call.labels.tokens:
        raise Unreadable("a product with a matrix that is not stored as it is used")
    return call.traced(lambda: (a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1))


def _by_weight(call: Call, x: Tensor, weight: Tensor) -> tuple[Node, TokenAxis] | None:
    """`x` times the transpose of `weight`, if that is made of stored matrices."""
    graph, chosen = call.graph, call.marks.get(weight, ChosenMatrices)
    if not (chosen or isinstance(weight, Weight)):
        return None
    axis, (node,) = call.labels.read(call.labels.of(x))
    outputs, inputs = weight.shape[-2:]
    # A token has a slot for each of its experts or heads, and each slot is multiplied by one matrix.
    slots = node.width // inputs
    if chosen:
        # The stack has been indexed with its own axes, so the operand that is the stack tells how they lie.
        stack = chosen.stack if weight is call.args[0] else as_weight(chosen.stack.mT)
        experts, ids = stack.experts(), chosen.ids
    elif weight.ndim == 3 and len(weight) > 1 and weight.stride(0):
        # Every token uses every matrix of the stack.
        experts = as_weight(weight).experts()
        ids = graph.add("expert_ids", [], slots, ids=np.arange(slots) * len(weight) // slots)
    else:
        matrix = as_weight(weight[0] if weight.ndim == 3 else weight).matrix()
        if matrix and slots == 1:
            return graph.add("matmul", [node], outputs, weight=matrix), axis
        # One matrix meets each of a token's heads.
        experts = Experts(1, (matrix,)) if matrix else None
        ids = graph.add("expert_ids", [], slots, ids=np.zeros(slots, int))
    if not experts:
        return None
    if heads_in_a_group(graph.labels_of(node), slots) == slots:
        node = graph.select(node, np.arange(inputs))
    return graph.add("expert_matmul", [node, ids], slots * outputs, expert=experts), axis


@reads("convolution")
def convolution(call: Call) -> Any:
    """A causal convolution of each channel. Its input and its result may be padded along the tokens."""
    x, weight, bias, stride, (padding, *_), (dilation, *_), transposed, _, groups = call.args
    graph, labels, tokens = call.graph, call.labels, call.labels.tokens
    if x.ndim != 3 or transposed or stride != [1] or not groups == x.shape[1] == len(weight):
        raise Unreadable("a convolution that mixes channels")
    # The label of a zero is 0, so the first token is where the padding's zeros end.
    first = int(labels.of(x)[0].any(0).int().argmax())
    node = labels.node(x[..., first : first + tokens])
    spread = torch.zeros((weight.shape[-1] - 1) * dilation + 1, groups, dtype=torch.int64)
    spread[::dilation] = labels.of(weight)[:, 0].T
    kernel = graph.node_of(spread.flatten().numpy()).vector
    start = first + padding - (len(spread) - 1)
    if kernel is None or not 0 <= start <= call.run().shape[-1] - tokens:
        raise Unreadable("a convolution that is not causal")
    if len(spread) > 1:
        node = graph.add("conv", [node], groups, weight=kernel)
    else:
        node = graph.apply("mul", node, graph.constant(kernel))
    if bias is not None:
        node = graph.apply("add", node, graph.constant(vectors.take(labels.vector(bias), np.arange(groups))))
    labels.spoil(call.run(), "the padding of a convolution")
    call.gives(node, TokenAxis(groups, tokens), call.run()[..., start : start + tokens])
    return call.run()
