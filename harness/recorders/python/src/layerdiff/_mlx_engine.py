"""What `ModelEngine` needs of mlx-lm."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

from layerdiff._arrays import coarsest
from layerdiff._mlx import declared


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
