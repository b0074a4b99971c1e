"""Reads attention off the model's own arithmetic, from the product of queries and keys to that with the values.

The scores have two axes of tokens, so no node holds them. They carry a mark instead, which gathers what is done to
them. An indexer's scores are read in the same way.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from layerdiff.graph import masks, vectors
from layerdiff.graph.calls import Call
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import TokenAxis
from layerdiff.graph.masks import Positional
from layerdiff.graph.nodes import Builder, Node
from layerdiff.graph.patterns.mixers import heads_in_a_group, one_head_of_each_group

#: A score to which this or less is added is hidden.
HIDDEN = -1e4


@dataclass(frozen=True)
class DistanceBias:
    """The mark of a bias that each query has for each head and each of the first `distances` distances to a key."""

    node: Node
    distances: int
    #: Whether it is known to be zero for keys that are further away.
    ends: bool = False


@dataclass(frozen=True)
class Scores:
    """The mark of `q · k`, with all that has been done to it."""

    q: Node
    k: Node
    head_dim: int
    #: The last step that was not linear. A soft cap is a tanh and then a factor.
    stage: Literal["linear", "tanh", "capped", "rectified", "softmax"] = "linear"
    scale: float = 1.0
    cap: float | None = None
    #: The plain numbers that were added, as `[heads, queries, keys]`.
    addend: Tensor | float = 0.0
    mask: Positional = Positional()  # noqa: RUF009
    bias: DistanceBias | None = None
    sinks: vectors.Vector | None = None
    #: What an indexer multiplies each head's scores by.
    weights: Node | None = None

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim


def scores_of(call: Call, q: Tensor, k: Tensor) -> Tensor:
    """For `q @ k`, where the columns of `k` are the tokens."""
    is_repeated_for_each_query = len(call.labels.token_axes(k.shape)) > 1
    keys = call.labels.node((k[0] if is_repeated_for_each_query else k).mT)
    if k.shape[-1] != call.labels.tokens:
        raise Unreadable("attention over more keys than there are tokens")
    return call.marks.set(call.run(), Scores(call.labels.node(q), keys, q.shape[-1]))


def attended(call: Call, a: Tensor, b: Tensor) -> Tensor | None:
    """The result of `a @ b`, if one of them holds scores."""
    if scores := call.marks.get(b, Scores):
        return call.marks.set(call.run(), replace(scores, weights=call.labels.node(a)))
    if not (scores := call.marks.get(a, Scores)):
        return None
    if scores.stage != "softmax":
        raise Unreadable("attention without a softmax")
    graph, heads, v = call.graph, scores.heads, call.labels.node(b)
    group = min(heads_in_a_group(graph.labels_of(each), heads) for each in (scores.k, v))
    k, v = (one_head_of_each_group(graph, each, heads, group) for each in (scores.k, v))
    mask, bias = scores.mask, scores.bias
    settings = {
        "heads": heads,
        "kv_heads": heads // group,
        "head_dim": scores.head_dim,
        "value_dim": b.shape[-1],
        "scale": scores.scale,
        "soft_cap": scores.cap,
        "window": mask.window,
        "chunk": mask.chunk,
        "sinks": scores.sinks,
        "slopes": _slopes(scores, call.labels.tokens),
        "distances": bias and bias.distances,
        "chosen_keys": mask.keys and mask.keys.width,
    }
    call.labels.limit(mask.thresholds)
    if bias and not bias.ends:
        call.labels.limit([bias.distances])
    inputs = [scores.q, k, v, *([bias.node] if bias else []), *([mask.keys] if mask.keys else [])]
    given = {key: value for key, value in settings.items() if value is not None}
    node = graph.add("attention", inputs, heads * b.shape[-1], **given)
    return call.gives(node, TokenAxis(heads, call.labels.tokens))


def _slopes(scores: Scores, tokens: int) -> vectors.Vector | None:
    """ALiBi's slopes, if the numbers that were added to the scores are more than the mask."""
    addend = torch.as_tensor(scores.addend).double().expand(scores.heads, tokens, tokens)
    positions = torch.arange(tokens)
    sees, distances = scores.mask.sees(positions, positions), positions[:, None] - positions
    # The softmax does not change if all of a query's scores move alike.
    relative = addend - addend.diagonal(dim1=1, dim2=2)[..., None]
    farthest = int(sees[-1].sum()) - 1
    slopes = -relative[:, -1, -1 - farthest] / max(farthest, 1)
    is_linear = torch.allclose(relative[:, sees], -slopes[:, None] * distances[sees], 1e-4, 1e-7)
    if not (is_linear and ((addend > HIDDEN) == sees).all()):
        raise Unreadable("a mask that is not causal, or a bias that is not ALiBi's")
    return vectors.numbers(slopes.float()) if slopes.any() else None


def changed_scores(call: Call, scores: Scores) -> Any:
    """The result of any other operator that takes scores."""
    first, other = call.args[0], call.argument(1, "other")
    is_first = call.marks.of(first) is scores
    number = call.number(other)
    match call.name:
        case "mul" | "div" if is_first and number:
            scores = _scaled(scores, number if call.name == "mul" else 1 / number)
        case "tanh" | "relu" if scores.stage == "linear":
            scores = replace(scores, stage="tanh" if call.name == "tanh" else "rectified")
        case "add" if not call.kwargs:
            scores = _added(call, scores, other if is_first else first)
        case "masked_fill" if is_first and call.args[2] <= HIDDEN:
            scores = _added(call, scores, other, torch.where(other, -torch.inf, 0.0))
        case "where" if (call.number(call.args[2]) or 0) <= HIDDEN:
            scores = _added(call, scores, first, torch.where(first, 0.0, -torch.inf))
        case "cat" if len(first) == 2 and first[1].shape[-1] == 1:
            scores = _with_sinks(call.graph, scores, call.labels.node(first[1]))
        case "_softmax" | "_safe_softmax":
            scores = replace(scores, stage="softmax")
        case "sum" if scores.stage == "rectified":
            scores = replace(scores, weights=call.graph.filled(1.0, scores.heads))
        case "logsumexp":
            node = call.graph.add("log_sum", [], scores.heads, problem="the sum of attention's exponentials")
            return call.gives(node, TokenAxis(scores.heads, call.labels.tokens))
        # A floor at the value of hidden scores changes no probability.
        case "maximum" | "clamp" | "clamp_min" if number and number <= HIDDEN and len(call.args) == 2:
            pass
        # A model may take the largest score off before the softmax, which does that itself.
        case "sub" if call.marks.get(other, Scores):
            pass
        case "clone" | "_to_copy" | "max" | "amax":
            pass
        case _:
            raise Unreadable(f"{call.name} of attention's scores")
    result = call.run()
    call.marks.set(result[0] if isinstance(result, tuple) else result, scores)
    return result


def _scaled(scores: Scores, factor: float) -> Scores:
    if scores.stage == "tanh":
        return replace(scores, stage="capped", cap=factor, scale=scores.scale * factor)
    if scores.stage not in ("linear", "rectified") or scores.bias or factor < 0:
        raise Unreadable("a factor on attention's scores after their bias, cap or softmax")
    return replace(scores, scale=scores.scale * factor, addend=scores.addend * factor)


def _with_sinks(graph: Builder, scores: Scores, sinks: Node) -> Scores:
    if sinks.vector is not None:
        return replace(scores, sinks=sinks.vector)
    # A sink that differs by query is taken off that query's scores.
    moved = _plus_product(graph, scores, graph.apply("neg", sinks), graph.filled(1.0, scores.heads))
    return replace(moved, sinks=vectors.filled(0.0, scores.heads))


def _plus_product(graph: Builder, scores: Scores, by_query: Node, by_key: Node) -> Scores:
    """Adds the product of a query's and a key's value to each head's scores, as one more column of that head."""
    pairs = (scores.q, graph.apply("mul", by_query, 1 / scores.scale)), (scores.k, by_key)
    heads = ([graph.labels_of(each).reshape(scores.heads, -1) for each in pair] for pair in pairs)
    q, k = (graph.node_of(np.hstack(each).ravel()) for each in heads)
    return replace(scores, q=q, k=k, head_dim=scores.head_dim + 1)


def _added(call: Call, scores: Scores, other: Tensor, values: Tensor | None = None) -> Scores:
    """The scores plus `other`. If that is a mask of truth values, `values` has the numbers that it stands for."""
    if bias := call.marks.get(other, DistanceBias):
        return replace(scores, bias=bias)
    tokens, mask = call.labels.tokens, call.marks.get(other, Positional) or masks.of_buffer(other)
    if not all(each.is_positional for each in call.labels.sources(other)):
        if values is not None:
            raise Unreadable("a mask that depends on the tokens")
        # It may be a mask that has a bias for each key in place of its zeros. The last query shows that.
        by_key = call.labels.node(other[..., -1, :])
        scores = _plus_product(call.graph, scores, call.graph.filled(1.0, scores.heads), by_key)
        values = torch.where(other > HIDDEN, 0.0, -torch.inf)
    values = (other if values is None else values).double()
    values = values.expand(*values.shape[:-2], tokens, tokens).reshape(-1, tokens, tokens)
    return replace(scores, addend=scores.addend + values, mask=Positional.joined([scores.mask, mask]))


def distance_bias(call: Call) -> Tensor | None:
    """The result of a `gather`, if that picks a query's value for its distance to each key."""
    x, at, indices = call.args[:3]
    positions = torch.arange(call.labels.tokens)
    distances = (positions[:, None] - positions).clamp(0, x.shape[-1] - 1)
    if at % x.ndim != x.ndim - 1 or indices.shape[-2:] != distances.shape or (indices != distances).any():
        return None
    return call.marks.set(call.run(), DistanceBias(call.labels.node(x), x.shape[-1]))


def changed_bias(call: Call, bias: DistanceBias) -> Any:
    """The result of any operator that takes a bias by distance, other than adding it to the scores."""
    other = call.argument(1, "other")
    mask = call.marks.get(other, Positional)
    if call.name == "masked_fill" and call.args[2] == 0 and mask and bias.distances in mask.thresholds:
        bias = replace(bias, ends=True)
    elif call.name == "mul" and isinstance(other, Tensor) and other.numel() == other.shape[-2] == call.labels.tokens:
        factor = call.graph.repeat(call.labels.node(other), bias.node.width)
        bias = replace(bias, node=call.graph.apply("mul", bias.node, factor))
    elif call.name not in ("clone", "_to_copy"):
        raise Unreadable(f"{call.name} of a bias by distance")
    return call.marks.set(call.run(), bias)
