"""RMSNorm and LayerNorm, with their weights and biases."""

from layerdiff.graph import vectors
from layerdiff.graph.nodes import Builder, Node, pattern


@pattern("mul")
def norm(graph: Builder, node: Node) -> Node | None:
    """`x · rsqrt(mean(x²) + eps)`. With a sum for the mean it is an L2 norm, which only differs in its constants."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        root, run = factor.repeated()
        if not root.is_inner("rsqrt"):
            continue
        mean, eps = root.inputs[0], 0.0
        if mean.is_inner("add") and (added := mean.inputs[1].scalar):
            mean, eps = mean.inputs[0], added
        if not (mean.is_inner("reduce") and mean["run"] == run and mean["function"] in ("mean", "sum")):
            continue
        if mean.inputs[0].is_inner("square") and mean.inputs[0].inputs[0] is x:
            terms = run if mean["function"] == "sum" else 1
            weight, uncentred = vectors.filled(terms**-0.5, run), _before_centring(x, run)
            op, x = ("layer_norm", uncentred) if uncentred else ("rms_norm", x)
            return graph.add(op, [x], x.width, weight=weight, eps=eps / terms)
    return None


def _before_centring(node: Node, run: int) -> Node | None:
    """`x`, if `node` is `x − mean(x)` in each run of this many columns."""
    if not node.is_inner("sub"):
        return None
    x, (mean, times) = node.inputs[0], node.inputs[1].repeated()
    is_mean = mean.op == "reduce" and mean["function"] == "mean" and mean["run"] == times == run
    return x if is_mean and mean.inputs[0] is x else None


def _vector_of_run(node: Node) -> vectors.Vector | None:
    """The second input of `node`, if the first is a norm with no bias yet, and the second is the same for each run."""
    normed, vector = node.inputs[0], node.inputs[1].vector
    if normed.is_inner("rms_norm", "layer_norm") and "bias" not in normed.fields and vector is not None:
        return vectors.period(vector, len(normed["weight"]))
    return None


@pattern("mul")
def norm_weight(graph: Builder, node: Node) -> Node | None:
    weight = _vector_of_run(node)
    is_first = weight is not None and vectors.scalar(node.inputs[0]["weight"]) == 1
    return graph.like(node.inputs[0], weight=weight) if is_first else None


@pattern("add")
def norm_bias(graph: Builder, node: Node) -> Node | None:
    bias = _vector_of_run(node) if node.inputs[0].op == "layer_norm" else None
    return None if bias is None else graph.like(node.inputs[0], bias=bias)
