"""The choice of experts, their weights, their matrices and the sum of their results."""

import numpy as np

from layerdiff.graph.nodes import NODE, Builder, Node, pattern

SCORES = ("softmax", "sigmoid")
#: Models add a small number to a sum of weights to keep it from zero. One up to this size changes no f32 result.
#: A larger one, such as LFM2's, stays in the graph as general ops.
NEGLIGIBLE = 1e-12
#: The ops between the choice of groups and the mask that it becomes are at most this many.
MASK_OPS = 8


def _groups(mask: Node, scores: Node) -> dict[str, int] | None:
    """The settings of the groups of `scores` whose choice `mask` stands for."""
    pending = [mask]
    for _ in range(MASK_OPS):
        pending = [each for node in pending for each in ((node,) if node.op == "top_k" else node.inputs)]
    choice = next((node for node in pending if node.op == "top_k"), None)
    if choice is None or not (ranked := choice.inputs[0]).is_inner("reduce"):
        return None
    best = ranked.inputs[0]
    settings = {"groups": ranked.width, "kept_groups": choice.width}
    if ranked["function"] == "max" and best is scores:
        return settings | {"group_top": 1}
    # With one group, its best scores are those of the whole row.
    is_best = best.op in ("top_values", "gather", "expert_weights", "router_weights")
    return settings | {"group_top": ranked["run"]} if ranked["function"] == "sum" and is_best else None


def _unmasked(masked: Node) -> Node | None:
    """The scores that a `where` keeps, if it puts a plain number in place of the others."""
    kept = [each for each in masked.inputs[1:] if each.scalar is None]
    return kept[0] if len(kept) == 1 else None


@pattern("top_k")
def choice(graph: Builder, node: Node) -> Node | None:
    """Works back from the values that are ranked to the logits: through a mask of groups, a bias and a score."""
    scores, bias, groups = node.inputs[0], None, {"groups": 1, "kept_groups": 1, "group_top": 1}
    if scores.is_inner("where"):
        if not (kept := _unmasked(scores)) or not (found := _groups(scores.inputs[0], kept)):
            return None
        scores, groups = kept, found if found["kept_groups"] < found["groups"] else groups
    if scores.is_inner("add") and scores.inputs[1].vector is not None:
        scores, bias = scores.inputs[0], scores.inputs[1].vector
    score, logits = (scores.op, scores.inputs[0]) if scores.op in SCORES else ("identity", scores)
    if bias is None and groups["groups"] == 1 and score != "sigmoid":
        return None if logits is node.inputs[0] else graph.add("top_k", [logits], node.width, count=node.width)
    settings = groups | ({} if bias is None else {"bias": bias})
    return graph.add("choose_experts", [logits], node.width, count=node.width, score=score, **settings)


@pattern("concat")
def choices_in_turn(graph: Builder, node: Node) -> Node | None:
    """The best expert, and then the best of the others, are one choice. The steps then read that choice."""
    best, *others = node.inputs
    if len(others) != 1 or not all(each.is_inner("top_k") and each.width == 1 for each in node.inputs):
        return None
    scores, rest = best.inputs[0], others[0].inputs[0]
    if rest.op != "scatter" or rest.inputs[:2] != (scores, best) or rest.inputs[2].scalar != -np.inf:
        return None
    both = graph.add("top_k", [scores], 2, count=2)
    for slot, step in enumerate(node.inputs):
        step.op, step.inputs, step.fields = "select", (both,), {"columns": np.array([slot])}
    return both


def _weights(graph: Builder, logits: Node, ids: Node, score: str, renormalise: bool, factor: float = 1.0) -> Node:
    if score == "softmax" and factor == 1:
        return graph.add("router_weights", [logits, ids], ids.width, renormalise=renormalise)
    return graph.add("expert_weights", [logits, ids], ids.width, score=score, renormalise=renormalise, factor=factor)


def _unscaled(node: Node) -> tuple[Node, Node, str] | None:
    """The logits, the ids and the score of weights that have no factor yet."""
    if node.is_inner("router_weights", "expert_weights") and node.fields.get("factor", 1) == 1:
        return node.inputs[0], node.inputs[1], node.fields.get("score", "softmax")
    return None


@pattern("gather")
def chosen_scores(graph: Builder, node: Node) -> Node | None:
    scores, ids = node.inputs
    if scores.is_inner("where") and ids.op in ("top_k", "choose_experts") and ids.inputs[0] is not scores:
        # The mask of the groups hides no expert that was chosen.
        kept = _unmasked(scores)
        return graph.add("gather", [kept, ids], ids.width) if kept else None
    return _weights(graph, scores.inputs[0], ids, scores.op, renormalise=False) if scores.op in SCORES else None


@pattern(*SCORES)
def scores_of_chosen(graph: Builder, node: Node) -> Node | None:
    if not (chosen := node.inputs[0]).is_inner("gather"):
        return None
    return _weights(graph, chosen.inputs[0], chosen.inputs[1], node.op, renormalise=node.op == "softmax")


@pattern("div")
def renormalised(graph: Builder, node: Node) -> Node | None:
    weights, total = node.inputs[0], node.inputs[1].repeated()[0]
    found = _unscaled(weights)
    if found and total.is_inner("add", "max") and 0 < (total.inputs[1].scalar or 0) <= NEGLIGIBLE:
        total = total.inputs[0]
    is_sum = total.op == "reduce" and total["function"] == "sum" and total.width == 1 and total.inputs[0] is weights
    return _weights(graph, *found, renormalise=True) if found and (is_sum or total is weights) else None


@pattern("mul")
def with_factor(graph: Builder, node: Node) -> Node | None:
    (weights, factor), found = node.inputs, _unscaled(node.inputs[0])
    return _weights(graph, *found, weights["renormalise"], factor.scalar) if found and factor.scalar else None


@pattern("mul")
def factor_by_expert(graph: Builder, node: Node) -> Node | None:
    x, factors = node.inputs
    if not (factors.is_inner("gather") and (vector := factors.inputs[0].vector) is not None):
        return None
    return graph.add("rescale", [x, factors.inputs[1]], x.width, expert_factors=vector)


@pattern("select")
def part_of_experts(graph: Builder, node: Node) -> Node | None:
    """A fused product that is only used in parts becomes a product for each, such as the gate and the up projection."""
    fused = node.inputs[0]
    if not fused.is_inner("expert_matmul") or node.width % (slots := fused.inputs[1].width):
        return None
    rows = node["columns"].reshape(slots, -1) - np.arange(slots)[:, None] * (fused.width // slots)
    if node.width >= fused.width or (rows != rows[0]).any() or not 0 <= rows.min() <= rows.max() < fused.width // slots:
        return None
    return graph.add("expert_matmul", fused.inputs, node.width, expert=fused["expert"].take(rows[0]))


@pattern("reduce")
def weighted_sum(graph: Builder, node: Node) -> Node | None:
    """The sum over the chosen experts of each one's result times its weight."""
    labels, count = graph.labels_of(node.inputs[0]), node["run"]
    product = graph.nodes[labels[0] // NODE]
    in_turn = product.id * NODE + np.arange(product.width)
    if node["function"] != "sum" or not product.is_inner("mul") or product.width != len(labels):
        return None
    if np.array_equal(labels, in_turn.reshape(count, -1).T.ravel()):
        for x, factors in (product.inputs, product.inputs[::-1]):
            weights, times = factors.repeated()
            if times == node.width:
                return graph.add("weighted_sum", [x, weights], node.width)
    return None
