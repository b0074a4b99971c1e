"""These faults are in the state that a gated delta layer carries from one step to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reported.planting import Engine, fault

SCAN = "torch_chunk_gated_delta_rule"
RESULT = "model.layers.0.linear_attn.norm:in"


@fault(
    "gittensor-ai-lab/sparkinfer#604",
    "qwen3_5_text",
    RESULT,
    "A step of several tokens that ends in a short chunk takes that chunk's total log decay as 0 when it stores "
    "the state, so each head's state is too large by the inverse of its decay over the chunk.",
)
def last_chunk_not_decayed(engine: Engine) -> None:
    """The chunks have 8 tokens here."""

    def scan(plain: Callable[..., Any], *inputs: Tensor, g: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        result, state = plain(*inputs, g=g, **options)
        log_decay = g[:, g.shape[1] // 8 * 8 :].sum(1)
        return result, state / log_decay.exp()[..., None, None]

    engine.wrap(SCAN, scan)


@fault(
    "gittensor-ai-lab/sparkinfer#1071",
    "qwen3_5_text",
    RESULT,
    "Every step of several tokens starts the delta rule from a state of zeros, not from the stored one.",
)
def scan_starts_from_zero(engine: Engine) -> None:
    engine.wrap(SCAN, lambda plain, *inputs, **options: plain(*inputs, **options | {"initial_state": None}))


@fault(
    "vllm-project/vllm#56196",
    "qwen3_5_text",
    RESULT,
    "A step of 2 tokens, which is shorter than the convolution's state, stores that state elsewhere, "
    "so the next step convolves with zeros in the place of the earlier inputs.",
)
def short_chunk_loses_conv_state(engine: Engine) -> None:
    def convolve(plain: Callable[..., Tensor], conv: Any, x: Tensor, cache: Any, layer: int, **options: Any) -> Tensor:
        result = plain(conv, x, cache, layer, **options)
        if 1 < x.shape[-1] < conv.kernel_size[0] - 1:
            torch.zero_(cache.get_conv_state(layer, state_idx=0))
        return result

    engine.wrap("causal_conv1d_forward", convolve)
