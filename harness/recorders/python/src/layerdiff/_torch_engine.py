"""What `ModelEngine` needs of transformers."""

import gc
import inspect
from typing import Any
from unittest.mock import patch

import torch
import transformers

from layerdiff._arrays import coarsest
from layerdiff._torch import fixed_cache_class
from layerdiff._torch_calls import CACHES
from layerdiff._torch_hooks import declared

LOOKUP_TOKENS = 4


def describe(model: Any) -> tuple[int, str, int | None, set[str]]:
    """The vocabulary, the precision, the sliding window and the declared roundings."""
    config = model.config.get_text_config()
    slides = any("sliding" in kind for kind in getattr(config, "layer_types", None) or ["sliding"])
    window = getattr(config, "sliding_window", None) if slides else None
    return config.vocab_size, coarsest(model.parameters()), window, declared(model)


def trim(cache: Any, count: int) -> bool:
    """Drops the last `count` tokens if the cache is a plain one. The others must be told in advance."""
    layers = getattr(cache, "layers", None)
    is_plain = bool(layers) and all(type(layer) is transformers.DynamicLayer for layer in cache.layers)
    if is_plain and count > 0:
        cache.crop(-count)
    return is_plain


def can_batch(model: Any) -> bool:
    """Whether it caches only keys and values, and takes the positions of a padded batch."""
    if not hasattr(transformers, "DynamicLayer") or getattr(model, "_is_stateful", False):
        return False
    parameters, layers = (
        inspect.signature(model.forward).parameters,
        transformers.DynamicCache(config=model.config).layers,
    )
    is_plain = all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers)
    has_indexer = hasattr(model.config.get_text_config(), "index_topk")
    return is_plain and not has_indexer and "position_ids" in parameters and not parameters.keys().isdisjoint(CACHES)


@torch.no_grad()
def feed_batch(model: Any, held: list[tuple[Any, int]], ids: Any, lengths: list[int]) -> tuple[Any, list[Any]]:
    """Feeds each row of `ids` after so many tokens of its `held` cache, and gives the logits and the new caches.

    A sequence's cache is a list of each layer's keys and values. Those are padded on the left, and `ids` on the right.
    """
    starts, width = torch.tensor([start for _, start in held], device=model.device)[:, None], ids.shape[1]
    longest, cache = int(starts.max()), transformers.DynamicCache()
    template: Any = next((own for own, start in held if start > 0), [])
    for layer, sides in enumerate(template):

        def padded(own: Any, start: int, side: int, layer: int = layer, sides: Any = sides) -> Any:
            return torch.nn.functional.pad(
                (own[layer] if start else sides)[side][:, :start], (0, 0, longest - start, 0)
            )

        cache.update(*(torch.stack([padded(*each, side) for each in held]) for side in range(2)), layer)
    positions = torch.arange(longest + width, device=model.device) - longest + starts
    mask = (positions >= 0) & (positions < starts + torch.tensor(lengths, device=model.device)[:, None])
    name = next(name for name in CACHES if name in inspect.signature(model.forward).parameters)
    options = {"attention_mask": mask.long(), "position_ids": (positions * mask)[:, longest:], name: cache}
    logits = model(input_ids=torch.tensor(ids, device=model.device), use_cache=True, **options).logits
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    return logits, [[[side[at][:, kept] for side in sides] for sides in layers] for at, kept in enumerate(mask)]


def reload(model: Any) -> None:
    model.load_state_dict(model.state_dict())


def memory(model: Any) -> int:
    if model.device.type != "cpu":
        return torch.accelerator.memory_allocated()
    # The CPU's allocator keeps no count.
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def generate(model: Any, draft_model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    drafting = {"prompt_lookup_num_tokens": LOOKUP_TOKENS} if draft_model is None else {"assistant_model": draft_model}
    has_fixed_cache = fixed_cache_class(model) is not None
    if draft_model is None and (getattr(model, "_is_stateful", False) or has_fixed_cache):
        drafting = {}  # transformers refuses to speculate with these.
    # A checkpoint's own settings, such as a repetition penalty, would make it other than greedy.
    # Prompt lookup in transformers 4 needs an end token, so it gets one that is never chosen.
    never = model.config.get_text_config().vocab_size
    with patch.object(model, "generation_config", transformers.GenerationConfig(eos_token_id=never, pad_token_id=0)):
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **drafting)
    return tokens[0, len(prompt) :].tolist()
