"""What `ModelEngine` needs of mlx-lm."""

import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import KVCache, can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

from layerdiff._arrays import coarsest
from layerdiff._mlx import declared
from layerdiff._versions import MIN_MLX_LM, too_old


def _weights(model: Any) -> dict[str, Any]:
    return dict(tree_flatten(model.parameters()))


def describe(model: Any) -> tuple[int, str, int | None, set[str]]:
    """The vocabulary, the precision, the sliding window and the declared roundings."""
    cache = make_prompt_cache(model)
    window = max((layer.max_size for layer in cache if hasattr(layer, "max_size")), default=None)
    # Every family keeps its vocabulary somewhere else. Nothing is computed, as only the shape is read.
    vocabulary = model(mx.array([[0]]), cache=cache).shape[-1]
    return vocabulary, coarsest(_weights(model).values()), window, declared(model)


def trim(cache: Any, count: int) -> bool:
    """Drops the last `count` tokens if the cache says that it can."""
    is_trimmable = bool(can_trim_prompt_cache(cache))
    if is_trimmable:
        trim_prompt_cache(cache, count)
    return is_trimmable


def can_batch(model: Any) -> bool:
    """Whether it keeps every key and value and nothing else, so that any prefix of a sequence can be shared."""
    return all(type(layer) is KVCache for layer in make_prompt_cache(model))


def feed_batch(model: Any, held: list[tuple[Any, int]], ids: Any, lengths: list[int]) -> tuple[Any, list[Any]]:
    """Feeds each row of `ids` after so many tokens of its `held` cache, and gives the logits and the new caches.

    It merges, pads and splits the caches as mlx-lm's batch generator does.
    """
    if problem := too_old("mlx_lm", MIN_MLX_LM):
        raise RuntimeError(problem)
    caches = [copy.deepcopy(own) if start else make_prompt_cache(model) for own, start in held]
    for own, (_, start) in zip(caches, held, strict=True):
        trim_prompt_cache(own, own[0].offset - start)
    merged = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    for layer in merged:
        layer.prepare(lengths=lengths, right_padding=[max(lengths) - length for length in lengths])
    logits = model(mx.array(ids.tolist()), cache=merged)
    for layer in merged:
        layer.finalize()
    return logits, [[layer.extract(at) for layer in merged] for at in range(len(held))]


def reload(model: Any) -> None:
    model.load_weights(list(_weights(model).items()))


def memory(_model: Any) -> int:
    return mx.get_active_memory()


def generate(model: Any, draft_model: Any, prompt: list[int], count: int) -> list[int]:
    if draft_model is None:
        steps = generate_step(mx.array(prompt), model, max_tokens=count)
    else:
        steps = speculative_generate_step(mx.array(prompt), model, draft_model, max_tokens=count)
    return [token for token, *_ in steps]
