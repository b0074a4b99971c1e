"""What a transformers model is asked to do, beyond taking the next tokens."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from layerdiff._arrays import is_instance
from layerdiff._calls import Call, arguments, evictions, other_arrays, refuse_batch

CACHES = ("cache", "past_key_values")
STATES = ("cache_params", "state")
POSITIONS = ("position_ids", "cache_position")
# An additive mask hides a key with this value or a lower one. Older code uses -10,000.
MASKED = -1e3


def is_transformers(module: object) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


@contextmanager
def around_forward(modules: Iterable[Any], around: Callable[..., Any]) -> Iterator[None]:
    """For a while, each of `modules` runs `around(module, forward, args, kwargs)` in place of its `forward`.

    A hook would miss the callers of `forward` itself, such as PEFT.
    """

    def wrapped(module: Any) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            return around(module, forward, args, kwargs)

        return call

    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(patch.object(module, "forward", wrapped(module)))
        yield


@contextmanager
def watched(model: torch.nn.Module, call: Call) -> Iterator[None]:
    """Checks the outermost call alone. A wrong mask that the model makes for its own layers is a fault."""

    def checked(module: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not call.is_seen:
            call.is_seen = True
            _check(module, arguments(forward, args, kwargs), call)
        return forward(*args, **kwargs)

    with around_forward(filter(is_transformers, model.modules()), checked):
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
    call.unmodelled += other_arrays(named, known)

    positions = [named[name] for name in POSITIONS if name in named]
    for each in positions:
        call.check_positions(each)
    cache: Any = next((named[name] for name in CACHES if name in named), None)
    if not positions and cache is None and named.keys().isdisjoint(STATES):
        call.check_cache_length(0)
    elif is_instance(cache, "transformers.cache_utils", "Cache") and not positions and has_length(cache):
        call.check_cache_length(int(cache.get_seq_length()))
    if "attention_mask" in named:
        _check_mask(named["attention_mask"], config, call)
    call.unmodelled += lossy(model, cache, call.stop)


def has_length(cache: Any) -> bool:
    """A cache of recurrent states alone has none."""
    layers = getattr(cache, "layers", [])
    return not layers or any(hasattr(layer, "keys") for layer in layers)


def lossy(model: Any, cache: Any, length: int) -> Iterator[str]:
    """What `model` and its `cache` lose on purpose, in a step that leaves this many tokens in that."""
    config, layers = model.config.get_text_config(), getattr(cache, "layers", [])
    for kind in {type(each).__name__ for each in (cache, *layers)}:
        if "Quantized" in kind or "Sink" in kind:
            yield f"a {kind} changed the keys and values that it held"
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    for layer in layers:
        if size := getattr(layer, "sliding_window", None):
            yield from evictions(length, size, 0, window)
    if model.training and getattr(config, "attention_dropout", 0):
        yield "the model ran in training mode, with dropout"


def read_masks(masks: Any, config: Any, unmodelled: list[str]) -> list[tuple[NDArray[np.bool_], int | None]]:
    """Each mask as it shows what is seen, with the window of the layers that it is for. That of a 2D mask is None."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    found = []
    # One mask serves every kind of layer, and a mapping has one for each.
    for kind, mask in (masks if isinstance(masks, Mapping) else dict.fromkeys(kinds, masks)).items():
        if mask is None or not isinstance(mask, torch.Tensor):
            unmodelled += [] if mask is None else [f"the model was given a {type(mask).__name__} as its attention mask"]
        elif mask.ndim == 2 or not mask.is_floating_point():
            found.append((mask.bool().cpu().numpy(), window if mask.ndim > 2 and "sliding" in kind else None))
        else:
            if (mask[mask != 0] > MASKED).any():
                unmodelled.append("the model was given an attention mask that adds a bias to the scores")
            found.append(((mask > MASKED).cpu().numpy(), window if "sliding" in kind else None))
    return found


def _check_mask(masks: Any, config: Any, call: Call) -> None:
    for sees, window in read_masks(masks, config, call.unmodelled):
        if sees.ndim > 2:
            call.check_mask(sees, window)
        elif not sees[:, : call.stop].all():
            call.unmodelled.append("the model was given a padded row, whose attention mask has zeros")
