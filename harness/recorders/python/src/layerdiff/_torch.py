"""Hooks for torch modules, and steps through a transformers model."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from layerdiff._taps import ROUTERS, Taps, is_integer, is_tapped
from layerdiff._torch_calls import STATES, watched

__all__ = ["Stepper", "engine", "stepper", "tapped", "watched"]

# These are names of functions in transformers' modelling files.
ROPE = "apply_rotary_pos_emb"
MAMBA_1, MAMBA_2 = "mamba_selective_scan", "mamba2_chunk_scan"
POOL = "prepare_compression_groups"
# The tokens that a cache of a fixed size has room for, where the length of the run is not known ahead.
DEFAULT_CAPACITY = 8192


def roundings(device: str, dtype: torch.dtype) -> set[str]:
    """What torch's matmuls are set to do to weights of this type on this kind of device."""
    if device != "cuda":
        return set()
    matmul = torch.backends.cuda.matmul
    if dtype == torch.float32:
        # Once `fp32_precision` has been set, reading the older flag is an error.
        is_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        return {"tf32"} if is_tf32 else set()
    is_reduced = {
        torch.float16: matmul.allow_fp16_reduced_precision_reduction,
        torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
    }
    return {"rounded-partial-sums"} if is_reduced.get(dtype) else set()


def declared(model: torch.nn.Module) -> set[str]:
    """The roundings of all its weights."""
    kinds = {(each.device.type, each.dtype) for each in model.parameters() if each.ndim > 1}
    return {rounding for device, dtype in kinds for rounding in roundings(device, dtype)}


def sources(model: torch.nn.Module) -> set[ModuleType]:
    """The Python modules that define the model's classes, and the functions beside those."""
    return set(filter(None, (sys.modules.get(type(module).__module__) for module in model.modules())))


@dataclass
class _Running:
    """A module that has been called and has not returned."""

    path: str
    #: The places that its own last `topk` gave.
    chosen: Any = None
    #: What its `k_proj` returned.
    keys: Any = None
    #: Whether one projection gave its queries and keys, so that nothing shows which of them RoPE is given.
    is_fused: bool = False
    #: The side that RoPE has turned first, where it takes one at a time.
    turned: str = ""
    #: Whether it has pooled groups of tokens, so that its rows are tokens no longer.
    has_pooled: bool = False


class _Hooks:
    """Hands what modules take and return to the taps, and what RoPE and `topk` give inside them."""

    def __init__(self, taps: Taps) -> None:
        self._taps = taps
        self._running: list[_Running] = []

    @property
    def _has_pooled(self) -> bool:
        return any(each.has_pooled for each in self._running)

    def before(self, path: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(_Running(path))
        if not self._has_pooled:
            self._taps.enter(path, args, kwargs)

    def after(self, path: str, module: torch.nn.Module, _args: object, result: Any) -> None:
        own = self._running.pop()
        if self._has_pooled:
            return
        self._taps.leave(path, result)
        if path.endswith(".k_proj") and self._running:
            self._running[-1].keys = result
        if path.endswith(".qkv_proj") and self._running:
            self._running[-1].is_fused = True
        tensors = [
            each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)
        ]
        # A router or an indexer returns its choice, or else makes it with `topk`.
        ids = next((each for each in (*tensors, own.chosen) if self._is_choice(each)), None)
        if ids is not None:
            weights = [each for each in tensors if each.is_floating_point() and each.shape == ids.shape]
            self._taps.routing(_router(path, module), ids, *weights[-1:])

    def _is_choice(self, value: Any) -> bool:
        """Whether it has a row of integers for each token."""
        return is_integer(value) and value.ndim > 1 and value.shape[:-1].numel() == self._taps.trace.tokens

    def top_k(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._running:
            self._running[-1].chosen = result[1]
        return result

    def pool(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running:
            self._running[-1].has_pooled = True
        return original(*args, **kwargs)

    def rope(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self._running or self._has_pooled:
            return result
        own = self._running[-1]
        if isinstance(result, tuple):
            for side, rotated in zip("qk", result, strict=False):
                self._taps.keep(f"{own.path}.{side}_rope", rotated, heads_first=kwargs.get("unsqueeze_dim", 1) == 1)
        elif not own.is_fused:
            # One call for each side, tokens first. The queries come first, unless it is given a view of the keys.
            if own.turned:
                side = "k" if own.turned == "q" else "q"
            else:
                side = own.turned = "k" if args and _shares_memory(args[0], own.keys) else "q"
            self._taps.keep(f"{own.path}.{side}_rope", result)
        return result


def _router(path: str, module: torch.nn.Module) -> str:
    """A block of experts may choose from the logits of its router, as in transformers 4. The choice is the router's."""
    children = dict(module.named_children())
    return next((f"{path}.{name}" for name in ROUTERS if name in children and "experts" in children), path)


def _shares_memory(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return False


@contextmanager
def tapped(model: torch.nn.Module, taps: Taps) -> Iterator[None]:
    hooks = _Hooks(taps)
    taps.trace.allow |= declared(model)
    with ExitStack() as undo:
        # These are functions beside the model's classes, so no hook sees them.
        for source in sources(model):
            for name, around in ((ROPE, hooks.rope), (POOL, hooks.pool)):
                if hasattr(source, name):
                    undo.enter_context(patch.object(source, name, partial(around, getattr(source, name))))
        undo.enter_context(patch.object(torch, "topk", partial(hooks.top_k, torch.topk)))
        # A `partial` is no method, and would not be given the tensor.
        top_k = partial(hooks.top_k, torch.Tensor.topk)
        undo.enter_context(patch.object(torch.Tensor, "topk", lambda *args, **kwargs: top_k(*args, **kwargs)))
        for path, module in model.named_modules():
            if is_tapped(path):
                undo.enter_context(module.register_forward_pre_hook(partial(hooks.before, path), with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(hooks.after, path)))
        yield


def engine(model: Any) -> str:
    return f"transformers on {model.device.type}"


def fixed_cache_class(model: torch.nn.Module) -> Any:
    """Up to transformers 4.52, Gemma needs a cache of a fixed size, and makes one that holds its first step alone."""
    return next((each.HybridCache for each in sources(model) if hasattr(each, "HybridCache")), None)


class Stepper:
    """Feeds the next tokens through one cache, and gives their logits."""

    def __init__(self, model: Any, capacity: int = DEFAULT_CAPACITY) -> None:
        parameters = inspect.signature(model.forward).parameters
        self._slot = next((name for name in ("cache", *STATES) if name in parameters), "past_key_values")
        self.model = model
        self.cache: Any = None
        self._capacity = capacity
        self._fixed_cache = fixed_cache_class(model)
        #: RecurrentGemma keeps its state in its modules, and does not return the cache that it makes.
        self.has_hidden_state = hasattr(model, "_setup_cache")
        #: It and Mamba 1 start again from an empty state in any step of several tokens.
        self.continues_by_token = self.has_hidden_state or any(hasattr(each, MAMBA_1) for each in sources(model))
        # Some hybrids of Mamba 2, such as Bamba, take their positions from `generate` and never from their cache.
        self._needs_positions = "position_ids" in parameters and any(hasattr(it, MAMBA_2) for it in sources(model))

    @torch.no_grad()
    def __call__(self, tokens: list[int]) -> Any:
        ids = torch.tensor([tokens], device=self.model.device)
        options = self._positions(len(tokens)) if self._fixed_cache or self.has_hidden_state else {}
        if self._needs_positions and not options and self.cache is not None:
            options = {"position_ids": torch.arange(len(tokens), device=ids.device)[None] + self.cache.get_seq_length()}
        result = self.model(input_ids=ids, use_cache=True, **{self._slot: self.cache}, **options)
        if not self.has_hidden_state:
            self.cache = getattr(result, self._slot)
        return getattr(result, "logits", None)

    def _positions(self, count: int) -> dict[str, torch.Tensor]:
        """These models' caches cannot count tokens. The count is kept on the cache, so that a copy has it too."""
        if self.cache is None:
            self.cache = self._new_cache()
            self.cache.length = 0
        positions = torch.arange(self.cache.length, self.cache.length + count, device=self.model.device)
        self.cache.length += count
        if self.has_hidden_state:
            return {"position_ids": positions[None]}
        if self.cache.length > self._capacity:
            raise ValueError(f"this model's cache holds {self._capacity} tokens; use transformers 4.53 or later")
        return {"cache_position": positions}

    def _new_cache(self) -> Any:
        config, device, dtype = self.model.config.get_text_config(), self.model.device, self.model.dtype
        if self._fixed_cache:
            # It starts to drop tokens one position before it is full.
            return self._fixed_cache(config, 1, self._capacity + 1, device=device, dtype=dtype)
        from transformers import DynamicCache  # `tapped` needs only torch itself.

        self.model._setup_cache(config, 1, device, dtype)
        return DynamicCache(config=config)


@contextmanager
def stepper(model: Any, tokens: int) -> Iterator[Stepper]:
    """A `Stepper` for a run of so many tokens, with dropout off for as long as it is used."""
    with ExitStack() as undo:
        for module in model.modules():
            if module.training:
                undo.callback(setattr, module, "training", True)
        model.eval()
        yield Stepper(model, tokens)
