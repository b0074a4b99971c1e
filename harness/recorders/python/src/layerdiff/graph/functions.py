"""The functions of transformers that mix tokens in loops or chunks, and are therefore read by their names.

They are shared by all families that have such a layer. The check holds each node against the function itself.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from layerdiff._torch_hooks import sources
from layerdiff.graph import masks, vectors
from layerdiff.graph.attention import Scores
from layerdiff.graph.errors import Unreadable
from layerdiff.graph.labels import TokenAxis
from layerdiff.graph.masks import Positional
from layerdiff.graph.nodes import Node
from layerdiff.graph.tracer import Tracer


def _holding(tracer: Tracer, node: Node, *shape: int, outer: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor that has the labels of `node`, and no values that matter."""
    result = torch.zeros(shape, dtype=dtype)
    tracer.labels.define(result, node, TokenAxis(outer, tracer.labels.tokens))
    return result


def _scan(tracer: Tracer, inputs: list[Tensor], a: Tensor, groups: int, **settings: Any) -> Node:
    """`inputs` are x, dt, B and C. A setting may be a tensor, or None if the scan has none."""
    labels = tracer.labels
    x, dt, b, _ = nodes = [labels.node(each) for each in inputs]
    fields = {key: labels.vector(each) if isinstance(each, Tensor) else each for key, each in settings.items()}
    fields |= {"heads": dt.width, "head_dim": x.width // dt.width, "groups": groups, "state": b.width // groups}
    fields |= {"rate": vectors.formula("neg", labels.vector(a))}
    given = {key: value for key, value in fields.items() if value is not None}
    return labels.graph.add("selective_scan", nodes, x.width, **given)


# The readers below take the arguments of the functions that they stand for, so they have transformers' names.


def _mamba(
    tracer: Tracer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    node = _scan(tracer, [hidden_states, dt, B, C], A, 1, skip=D, dt_bias=delta_bias, softplus=delta_softplus)
    y = _holding(tracer, node, *hidden_states.shape, outer=node.width)
    gated = y if z is None else tracer.traced(torch.mul, tracer.traced(functional.silu, z), y)
    return (gated, None) if return_last_state else gated


def _mamba2(
    tracer: Tracer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    least, most = map(float, dt_limit)
    limits = {"dt_min": least if least > 0 or not dt_softplus else None, "dt_max": most if most < math.inf else None}
    node = _scan(
        tracer, [hidden_states, dt, B, C], A, B.shape[2], skip=D, dt_bias=dt_bias, softplus=dt_softplus, **limits
    )
    y = _holding(tracer, node, *hidden_states.shape)
    return (y, None) if return_final_states else y


def _delta_rule(
    tracer: Tracer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    heads, value_dim = value.shape[-2:]
    q, k = (tracer.traced(torch.repeat_interleave, each, heads // key.shape[2], 2) for each in (query, key))
    inputs = [tracer.labels.node(each) for each in (q, k, value, g, beta)]
    settings = {"heads": heads, "key_dim": key.shape[-1], "value_dim": value_dim, "normalise": use_qk_l2norm_in_kernel}
    node = tracer.labels.graph.add("delta_rule", inputs, heads * value_dim, **settings)
    return _holding(tracer, node, *value.shape), None


def _groups_of_keys(tracer: Tracer, states: Tensor, attention_mask: Tensor, group_size: int, **_: Any) -> Any:
    """Every token gets the group that ends with it. `choose_keys` looks only at those that the model has."""
    return tracer.traced(lambda: functional.pad(states, (0, 0, group_size - 1, 0)).unfold(1, group_size, 1).mT), None


def _chosen_keys(
    tracer: Tracer, scores: Tensor, attention_mask: Tensor, budget: int, group_size: int = 1, **_: Any
) -> Any:
    seen = tracer.marks.get(scores, Scores)
    if not (seen and seen.weights and seen.stage == "rectified"):
        raise Unreadable("an indexer whose scores are not weighted sums of rectified products")
    # A positive factor on all scores does not change their order, so the scale is left out.
    settings = {"heads": seen.heads, "head_dim": seen.head_dim, "count": budget, "group": group_size}
    node = tracer.labels.graph.add("choose_keys", [seen.q, seen.k, seen.weights], budget + group_size - 1, **settings)
    return _holding(tracer, node, 1, tracer.labels.tokens, node.width, dtype=torch.int32)


def _mask_of_keys(tracer: Tracer, config: object, topk_indices: Tensor, **_: Any) -> Any:
    tokens, keys = tracer.labels.tokens, tracer.labels.node(topk_indices)
    return tracer.marks.set(torch.full((1, 1, tokens, tokens), -torch.inf).triu(1), Positional(keys=keys))


READERS: dict[str, Callable[..., Any]] = {
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "prepare_indexer_keys": lambda _tracer, keys, *_args, **_kwargs: keys,
    "prepare_compression_groups": _groups_of_keys,
    "select_indexer_tokens": _chosen_keys,
    "select_compression_indices": _chosen_keys,
    "build_attention_mask_from_topk": _mask_of_keys,
}


def _read(tracer: Tracer, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `function`. If its reader cannot read this call, it runs, and its result leads to a gap."""
    with tracer.paused():
        try:
            return READERS[name](tracer, *args, **kwargs)
        except Unreadable as error:
            problem = str(error)
        except TypeError:
            problem = f"{name} with other arguments than usual"
        result = tree_map_only(Tensor, Tensor.clone, function(*args, **kwargs))
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                tracer.labels.spoil(each, problem)
        return result


def _mask(tracer: Tracer, original: Callable[..., Any], /, **named: Any) -> Any:
    """Takes the place of the function that makes masks, and marks each with its window or chunk."""
    with tracer.paused():
        if (mask := original(**named)) is None:
            return None
        try:
            tracer.marks.set(mask, masks.of_function(named["mask_function"]))
        except (Unreadable, IndexError):
            tracer.labels.spoil(mask, "a mask that is no causal window or chunk")
        return mask


@contextmanager
def read_by_name(model: torch.nn.Module, tracer: Tracer, names: Collection[str]) -> Iterator[None]:
    """Puts their readers in place of the functions with these `names`, and reads the masks."""
    with ExitStack() as undo:
        for source in sources(model):
            for name in filter(partial(hasattr, source), names):
                undo.enter_context(patch.object(source, name, partial(_read, tracer, name, getattr(source, name))))
        eager = partial(_mask, tracer, ALL_MASK_ATTENTION_FUNCTIONS["eager"])
        undo.enter_context(patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, eager=eager))
        yield
