"""What `ModelEngine` needs of transformers."""

import gc
from typing import Any
from unittest.mock import patch

import torch
import transformers

from layerdiff._arrays import coarsest
from layerdiff._torch import declared, fixed_cache_class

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
