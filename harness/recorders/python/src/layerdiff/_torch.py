"""Steps through a transformers model, and all else that the recorders need of torch."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from layerdiff._torch_calls import STATES, watched
from layerdiff._torch_hooks import process_ranks, sources, tapped
from layerdiff._torch_watch import watching

__all__ = ["Stepper", "engine", "process_ranks", "split_rank", "stepper", "tapped", "watched", "watching"]

# These are names of functions in transformers' modelling files.
MAMBA_1, MAMBA_2 = "mamba_selective_scan", "mamba2_chunk_scan"
# The tokens that a cache of a fixed size has room for, where the length of the run is not known ahead.
DEFAULT_CAPACITY = 8192


def engine(model: Any) -> str:
    return f"transformers on {model.device.type}"


def split_rank(model: Any) -> tuple[int, int] | None:
    """This process's rank among those that a tensor-parallel model is split over, and their number."""
    count = getattr(model, "_tp_size", None) or 1
    return (process_ranks()[0] % count, count) if count > 1 else None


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
