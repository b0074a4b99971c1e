"""What a transformers model is asked to do, beyond taking the next tokens."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from layerdiff._arrays import is_instance
from layerdiff._calls import Call, arguments, refuse_batch

CACHES = ("cache", "past_key_values")
STATES = ("cache_params", "state")
POSITIONS = ("position_ids", "cache_position")
# An additive mask hides a key with this value or a lower one. Older code uses -10,000.
MASKED = -1e3


@contextmanager
def watched(model: torch.nn.Module, call: Call) -> Iterator[None]:
    """Checks the outermost call alone. A wrong mask that the model makes for its own layers is a fault."""

    def checking(module: Any) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not call.is_seen:
                call.is_seen = True
                _check(module, arguments(forward, args, kwargs), call)
            return forward(*args, **kwargs)

        return checked

    with ExitStack() as undo:
        # A hook would miss the callers of `forward` itself, such as PEFT.
        for module in model.modules():
            if is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
                undo.enter_context(patch.object(module, "forward", checking(module)))
        yield


def _check(model: Any, named: dict[str, Any], call: Call) -> None:
    config = model.config.get_text_config()
    known = {"input_ids", "attention_mask", "labels", *POSITIONS, *STATES}
    known |= {name for name, value in named.items() if name.endswith("token_type_ids") and not value.any()}
    if "input_ids" in named:
        call.check_ids(named["input_ids"])
    if (embeddings := named.get("inputs_embeds")) is not None:
        refuse_batch(tuple(embeddings.shape[:-1]))
        own = model.get_input_embeddings().forward(torch.tensor([call.ids], device=embeddings.device))
        known |= {"inputs_embeds"} if torch.equal(own, embeddings) else set()
    call.check_others(named, known)

    positions = [named[name] for name in POSITIONS if name in named]
    for each in positions:
        call.check_positions(each)
    cache = next((named[name] for name in CACHES if name in named), None)
    if not positions and cache is None and named.keys().isdisjoint(STATES):
        call.check_cache_length(0)
    elif is_instance(cache, "transformers.cache_utils", "Cache"):
        _check_cache(cache, config, call, has_positions=bool(positions))
    if "attention_mask" in named:
        _check_mask(named["attention_mask"], config, call)
    if model.training and getattr(config, "attention_dropout", 0):
        call.unmodelled.append("the model ran in training mode, with dropout")


def _check_cache(cache: Any, config: Any, call: Call, *, has_positions: bool) -> None:
    layers = getattr(cache, "layers", [])
    for kind in {type(each).__name__ for each in (cache, *layers)}:
        if "Quantized" in kind or "Sink" in kind:
            call.unmodelled.append(f"a {kind} changed the keys and values that it held")
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    for layer in layers:
        if size := getattr(layer, "sliding_window", None):
            call.check_eviction(size, 0, window)
    # A cache of recurrent states alone has no length.
    if not has_positions and (not layers or any(hasattr(layer, "keys") for layer in layers)):
        call.check_cache_length(int(cache.get_seq_length()))


def _check_mask(masks: Any, config: Any, call: Call) -> None:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    # One mask serves every kind of layer, and a mapping has one for each.
    for kind, mask in (masks if isinstance(masks, Mapping) else dict.fromkeys(kinds, masks)).items():
        if mask is None:
            continue
        if not isinstance(mask, torch.Tensor):
            call.unmodelled.append(f"the model was given a {type(mask).__name__} as its attention mask")
        elif mask.ndim == 2:
            if not mask[:, : call.stop].all():
                call.unmodelled.append("the model was given a padded row, whose attention mask has zeros")
        else:
            sees = mask == 0 if mask.is_floating_point() else mask.bool()
            if mask.is_floating_point() and (mask[~sees] > MASKED).any():
                call.unmodelled.append("the model was given an attention mask that adds a bias to the scores")
            else:
                call.check_mask(sees.cpu().numpy(), window if "sliding" in kind else None)
