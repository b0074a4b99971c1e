"""Operators that work along an axis within one token: sums, softmax, norms and top-k."""

import math
from typing import Any

import torch
from torch import Tensor

from layerdiff.graph import vectors
from layerdiff.graph.calls import Call, reads
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import TokenAxis
from layerdiff.graph.nodes import Node


def along(call: Call, x: Tensor, axes: int | list[int] | None) -> tuple[TokenAxis, Node, int]:
    """The node that holds `x` with `axes` last, and the length of a run of those."""
    chosen = sorted(axis % x.ndim for axis in ([axes] if isinstance(axes, int) else axes or range(x.ndim)))
    if set(chosen) & set(call.labels.token_axes(x.shape)):
        raise Unreadable(f"{call.name} over several tokens")
    axis, (node,) = call.labels.read(call.labels.of(x).movedim(chosen, list(range(-len(chosen), 0))))
    return axis, node, math.prod(x.shape[each] for each in chosen)


def _reduced(call: Call, x: Node, function: str, run: int) -> Node:
    return call.graph.add("reduce", [x], x.width // run, function=function, run=run)


@reads("sum", "mean", "amax", "amin", "any", "all")
def reduce(call: Call) -> Any:
    axis, x, run = along(call, call.args[0], call.argument(1, "dim"))
    function = {"any": "max", "all": "min"}.get(call.name, call.name.removeprefix("a"))
    return call.gives(_reduced(call, x, function, run), axis)


def _largest(call: Call, x: Node, run: int, count: int) -> Node:
    problem = None if run == x.width else "the places of the largest values in each of several groups"
    return call.graph.add("top_k", [x], x.width // run * count, problem=problem, count=count)


@reads("max", "min", "argmax")
def extreme(call: Call) -> Any:
    axis, x, run = along(call, call.args[0], call.argument(1, "dim"))
    place = _largest(call, call.graph.apply("neg", x) if call.name == "min" else x, run, 1)
    if call.name == "argmax":
        return call.gives(place, axis)
    results = call.run() if isinstance(call.run(), tuple) else [call.run()]
    for result, node in zip(results, (_reduced(call, x, call.name, run), place), strict=False):
        call.gives(node, axis, result)
    return call.run()


@reads("topk")
def top_k(call: Call) -> Any:
    at = call.argument(2, "dim", -1)
    axis, x, run = along(call, call.args[0], at)
    ranked = x if call.argument(3, "largest", default=True) else call.graph.apply("neg", x)
    ids = _largest(call, ranked, run, call.args[1])
    values = (
        call.graph.add("top_values", [x, ids], ids.width, run=run)
        if run < x.width
        else call.graph.add("gather", [x, ids], ids.width)
    )
    for result, node in zip(call.run(), (values, ids), strict=True):
        call.gives(node, axis, result.movedim(at, -1))
    return call.run()


@reads("_softmax", "_safe_softmax")
def softmax(call: Call) -> Any:
    x, at = call.args[:2]
    axis, node, run = along(call, x, at)
    if run < node.width:
        return call.traced(lambda: (powers := (x - x.amax(at, keepdim=True)).exp()) / powers.sum(at, keepdim=True))
    call.gives(call.graph.add("softmax", [node], run), axis, call.run().movedim(at, -1))
    return call.run()


@reads("_log_softmax")
def log_softmax(call: Call) -> Any:
    x, at = call.args[:2]
    return call.traced(lambda: x - x.logsumexp(at, keepdim=True))


@reads("logsumexp")
def log_sum_exp(call: Call) -> Any:
    def spelled_out(x: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
        return (x - x.amax(axes, keepdim=True)).exp().sum(axes, keepdim).log() + x.amax(axes, keepdim)

    return call.traced(spelled_out, *call.args)


@reads("var", "std")
def spread(call: Call) -> Any:
    x, axes = call.args[0], call.argument(1, "dim")
    count, correction = along(call, x, axes)[2], call.kwargs.get("correction")

    def spelled_out() -> Tensor:
        mean_square = (x - x.mean(axes, keepdim=True)).square().mean(axes, call.kwargs.get("keepdim", False))
        variance = mean_square * (count / (count - (1 if correction is None else correction)))
        return variance.sqrt() if call.name == "std" else variance

    return call.traced(spelled_out)


@reads("linalg_vector_norm")
def length(call: Call) -> Any:
    x, power = call.args[0], call.argument(1, "ord", 2)
    axes, keepdim = call.argument(2, "dim"), call.argument(3, "keepdim")
    return call.traced(lambda: (x if power == 2 else x.abs()).pow(power).sum(axes, bool(keepdim)).pow(1 / power))


@reads("native_layer_norm")
def layer_norm(call: Call) -> Any:
    x, shape, weight, bias, eps = call.args
    axis, node, run = along(call, x, list(range(-len(shape), 0)))
    normed = call.graph.add("layer_norm", [node], node.width, weight=vectors.filled(1.0, run), eps=eps)
    result = call.gives(normed, axis, torch.zeros(x.shape))
    result = result if weight is None else call.traced(torch.mul, result, weight)
    result = result if bias is None else call.traced(torch.add, result, bias)
    _, mean, reciprocal_deviation = call.run()
    return result, mean, reciprocal_deviation
