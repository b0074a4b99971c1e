"""Every op of a graph file in plain f64, with stand-ins for its weights. The check holds these against the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from layerdiff.graph import masks, vectors
from layerdiff.graph.nodes import Node
from layerdiff.graph.patterns.activations import ACTIVATIONS
from layerdiff.graph.patterns.frequencies import frequencies
from layerdiff.graph.patterns.positions import computed
from layerdiff.graph.weights import Matrix

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(1),
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


@dataclass(frozen=True)
class Run:
    """One sequence from its first token on. RoPE and the like may be given later `positions`."""

    tokens: Tensor
    positions: Tensor


def evaluate(node: Node, inputs: list[Tensor], run: Run) -> Tensor:
    """The node's result as `[tokens, width]`."""
    if node.op in OF_RUN:
        return OF_RUN[node.op](node, run, *inputs)
    return OF_INPUTS[node.op](node, *inputs)


def _vector(node: Node, key: str) -> Tensor:
    """The values of a setting, or zero if the node lacks it."""
    return vectors.values(node[key]) if key in node.fields else torch.zeros(1, dtype=torch.float64)


def _rows(node: Node, ids: Tensor) -> Tensor:
    matrix: Matrix = node["weight"]
    return matrix.lookup(ids).double().flatten(1)


def _matmul(node: Node, x: Tensor) -> Tensor:
    matrix: Matrix = node["weight"]
    return matrix.product(x) + _vector(node, "bias")


def _norm(node: Node, x: Tensor) -> Tensor:
    runs = x.unflatten(1, (-1, len(node["weight"])))
    runs = runs - runs.mean(2, keepdim=True) if node.op == "layer_norm" else runs
    normed = runs * (runs.square().mean(2, keepdim=True) + float(node["eps"])).rsqrt()
    return (normed * _vector(node, "weight") + _vector(node, "bias")).flatten(1)


def _function(node: Node, *operands: Tensor) -> Tensor:
    return vectors.apply(node.fields.get("function", node.op), *operands)


def _scale(node: Node, x: Tensor) -> Tensor:
    return x * (_vector(node, "factor") if isinstance(node["factor"], vectors.Vector) else float(node["factor"]))


def _rescale(node: Node, run: Run, x: Tensor, ids: Tensor | None = None) -> Tensor:
    if ids is not None:
        return x * _vector(node, "expert_factors")[ids.long()].repeat_interleave(node.width // ids.shape[1], 1)
    if "column_factors" in node.fields:
        return x * _vector(node, "column_factors")
    return x * (1 + float(node["beta"]) * (run.positions // int(node["period"])).double().log1p()[:, None])


def _expert_matmul(node: Node, x: Tensor, ids: Tensor) -> Tensor:
    experts, y = node["expert"], torch.empty(*ids.shape, node.width // ids.shape[1], dtype=torch.float64)
    x = x.unflatten(1, (-1, experts[0].parts[0].inputs)).expand(*ids.shape, -1)
    for expert in ids.long().unique().tolist():
        y[ids == expert] = experts[expert].product(x[ids == expert])
    return y.flatten(1)


def _expert_weights(node: Node, logits: Tensor, ids: Tensor) -> Tensor:
    weights = SCORES[node.fields.get("score", "softmax")](logits).gather(1, ids.long())
    weights = weights / weights.sum(1, keepdim=True) if node["renormalise"] else weights
    return weights * float(node.fields.get("factor", 1))


def _conv(node: Node, x: Tensor) -> Tensor:
    weight = _vector(node, "weight").reshape(-1, node.width)
    return (functional.pad(x, (0, 0, len(weight) - 1, 0)).unfold(0, len(weight), 1) * weight.T).sum(2)


def ranking(node: Node, *inputs: Tensor) -> Tensor:
    """For a choice, the score of each expert or of each position. One that cannot be chosen has minus infinity."""
    if node.op == "top_k":
        return inputs[0]
    if node.op == "choose_experts":
        groups = (SCORES[node["score"]](inputs[0]) + _vector(node, "bias")).unflatten(1, (node["groups"], -1))
        kept = groups.topk(node["group_top"]).values.sum(2).topk(node["kept_groups"]).indices
        is_kept = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, kept, True)
        return groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    (q, k, weights), group, positions = inputs, node["group"], torch.arange(len(inputs[0]))
    scores = (weights[..., None] * (q.unflatten(1, (node["heads"], -1)) @ k.T).relu()).sum(1)
    # A position has the score of the last one in its group. Those after the last whole group are always chosen.
    last = positions // group * group + group - 1
    scores = scores[:, last.clamp(max=len(k) - 1)].masked_fill(last > positions[:, None], scores.abs().max() + 1)
    return scores.masked_fill(positions > positions[:, None], -torch.inf)


def _choice(node: Node, logits: Tensor) -> Tensor:
    return ranking(node, logits).topk(node.width).indices.double()


def _chosen_keys(node: Node, *inputs: Tensor) -> Tensor:
    scores = ranking(node, *inputs)
    best, places = functional.pad(scores, (0, node.width), value=-math.inf).sort(dim=1, descending=True, stable=True)
    counts = node["count"] // node["group"] * node["group"] + (torch.arange(len(scores)) + 1) % node["group"]
    is_chosen = best.isfinite() & (torch.arange(best.shape[1]) < counts[:, None])
    return torch.where(is_chosen, places, -1)[:, : node.width].double()


def _rope(node: Node, run: Run, x: Tensor) -> Tensor:
    half, first, positions = node["rotary_dim"] // 2, node.fields.get("first", 0), run.positions
    factors = "long_factors" if positions[-1] >= node.fields.get("long_from", math.inf) else "factors"
    turns = torch.from_numpy(frequencies(node.fields, half, factors))
    angles = (positions + node.fields.get("offset", 0))[:, None, None] * turns
    cos, sin, pairs = angles.cos() * node["amplitude"], angles.sin() * node["amplitude"], torch.arange(half)
    if node.fields.get("adjacent"):
        a, b = first + 2 * pairs, first + 2 * pairs + 1
    else:
        a, b = first + pairs, first + half + pairs
    x = x.unflatten(1, (-1, node["head_dim"]))
    y = x.clone()
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return y.flatten(1)


def _attention(node: Node, q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Tensor:
    """`more` has the bias by distance and then the chosen keys, where the node has those."""
    heads, kv_heads, positions, setting = node["heads"], node["kv_heads"], torch.arange(len(q)), node.fields.get
    k, v = (each.unflatten(1, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.unflatten(1, (heads, -1)), k) * node["scale"]
    scores = (scores / cap).tanh() * cap if (cap := setting("soft_cap")) else scores
    distances = (positions[:, None] - positions)[:, None].expand(scores.shape)
    scores = scores - _vector(node, "slopes")[:, None] * distances
    if extent := setting("distances"):
        scores += more[0].unflatten(1, (heads, -1)).gather(2, distances.clamp(0, extent - 1)) * (distances < extent)
    sees = masks.sees(positions, positions, setting("window"), setting("chunk"))
    sees = sees & (more[-1][..., None] == positions).any(1) if setting("chosen_keys") else sees
    sinks = _vector(node, "sinks") if "sinks" in node.fields else torch.tensor([-torch.inf])
    scores = torch.cat([scores.masked_fill(~sees[:, None], -torch.inf), sinks[:, None].expand(len(q), heads, 1)], 2)
    return torch.einsum("qhk,khd->qhd", scores.softmax(2)[..., :-1], v).flatten(1)


def _selective_scan(node: Node, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
    heads, groups, dt = node["heads"], node["groups"], dt + _vector(node, "dt_bias")
    dt = functional.softplus(dt) if node["softplus"] else dt
    dt = dt.clamp(node.fields.get("dt_min", -math.inf), node.fields.get("dt_max"))
    b, c = (each.unflatten(1, (groups, 1, -1)).repeat_interleave(heads // groups, 1) for each in (b, c))
    x, rate, state, y = x.unflatten(1, (heads, -1)), _vector(node, "rate").reshape(heads, 1, -1), torch.zeros(()), []
    for token, step in enumerate(dt[..., None, None]):
        state = state * (-rate * step).exp() + step * x[token, ..., None] * b[token]
        y.append((state * c[token]).sum(2))
    return (torch.stack(y) + _vector(node, "skip")[:, None] * x).flatten(1)


def _delta_rule(*inputs: Tensor, heads: int, normalise: bool) -> Tensor:
    q, k, v, g, beta = (each.unflatten(1, (heads, -1)) for each in inputs)
    if normalise:
        q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    state, y = torch.zeros(heads, v.shape[2], k.shape[2], dtype=torch.float64), []
    for token, key in enumerate(k[:, :, None]):
        state = state * g[token, :, None].exp()
        state = state + (beta[token] * (v[token] - (state * key).sum(2)))[..., None] * key
        y.append((state * q[token, :, None]).sum(2))
    return torch.stack(y).flatten(1) / math.sqrt(k.shape[2])


def _gated_delta(node: Node, qkv: Tensor, b: Tensor, a: Tensor) -> Tensor:
    heads, key_heads, keys = b.shape[1], node["key_heads"], node["key_heads"] * node["key_dim"]
    q, k = (
        qkv[:, at : at + keys].unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1)
        for at in (0, keys)
    )
    g = -_vector(node, "rate") * functional.softplus(a + _vector(node, "bias"))
    return _delta_rule(q.flatten(1), k.flatten(1), qkv[:, 2 * keys :], g, b.sigmoid(), heads=heads, normalise=True)


#: The ops that need the tokens or their positions. Each takes the node, the run and the inputs.
OF_RUN: dict[str, Callable[..., Tensor]] = {
    "constant": lambda node, run: _vector(node, "values").expand(len(run.tokens), -1),
    "embed": lambda node, run: _rows(node, run.tokens),
    "expert_ids": lambda node, run: torch.from_numpy(node["ids"]).double().expand(len(run.tokens), -1),
    "position": lambda node, run: computed(node["formula"], run.positions.double())[:, None],
    "position_embed": lambda node, run: _rows(node, run.positions + node["offset"]),
    "rescale": _rescale,
    **dict.fromkeys(("rope", "general_rope"), _rope),
}
#: The other ops. Each takes the node and the inputs.
OF_INPUTS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(ACTIVATIONS, lambda node, x: ACTIVATIONS[node.op](x)),
    **dict.fromkeys(("add", "mul", "sigmoid", "unary", "binary"), _function),
    **dict.fromkeys(("attention", "general_attention"), _attention),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    **dict.fromkeys(("router_weights", "expert_weights"), _expert_weights),
    **dict.fromkeys(("top_k", "choose_experts"), _choice),
    "choose_keys": _chosen_keys,
    "concat": lambda _, *parts: torch.cat(parts, 1),
    "conv": _conv,
    "delta_rule": lambda node, *inputs: _delta_rule(*inputs, heads=node["heads"], normalise=node["normalise"]),
    "expert_matmul": _expert_matmul,
    "gated_delta": _gated_delta,
    "gather": lambda _, x, ids: x.gather(1, ids.long()),
    "lookup": _rows,
    "matmul": _matmul,
    "reduce": lambda node, x: REDUCTIONS[node["function"]](x.unflatten(1, (-1, node["run"])), 2),
    "scale": _scale,
    "scatter": lambda _, x, ids, values: x.scatter(1, ids.long(), values),
    "select": lambda node, x: x[:, node["columns"]],
    "selective_scan": _selective_scan,
    "soft_cap": lambda node, x: (x / node["cap"]).tanh() * node["cap"],
    "softmax": lambda _, x: x.softmax(1),
    "weighted_sum": lambda node, x, weights: (x.unflatten(1, (-1, node.width)) * weights[..., None]).sum(1),
    "where": lambda _, condition, a, b: a.where(condition != 0, b),
}
