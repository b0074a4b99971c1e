"""These faults are in the rotation of queries and keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reported.planting import Engine, fault

ROPE = "apply_rotary_pos_emb"
QUERIES = "model.layers.0.self_attn.q_rope"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"] * 2}


def turn_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates each channel of the first half with its twin in the second. The tables have one column a pair."""
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@fault(
    "vllm-project/vllm-metal#44",
    "cohere",
    QUERIES,
    "RoPE rotates adjacent pairs rightly, but stores each head's even channels first and its odd ones after them.",
)
def pairs_not_interleaved_again(engine: Engine) -> None:
    def rotate(plain: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in plain(*inputs))

    engine.wrap(ROPE, rotate)


@fault(
    "vllm-project/vllm-ascend#12765",
    "cohere",
    QUERIES,
    "RoPE pairs channel i with channel i + 8 of a head of 16, where the model pairs adjacent channels.",
)
def halves_for_adjacent_pairs(engine: Engine) -> None:
    def rotate(_plain: object, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(turn_halves(x, cos[:, None, :, ::2], sin[:, None, :, ::2]) for x in (q, k))

    engine.wrap(ROPE, rotate)


@fault(
    "sgl-project/sglang#33558",
    "llama",
    QUERIES,
    "YaRN's attention factor of 1.347 is applied to the cosines and sines twice.",
    settings={"rope_parameters": YARN},
)
def yarn_factor_squared(engine: Engine) -> None:
    engine.model.model.rotary_emb.attention_scaling **= 2


@fault(
    "antonellof/ferrox#39",
    "gemma3_text",
    QUERIES,
    "Sliding layers divide their positions by 8, the linear RoPE factor that only full layers should use.",
    settings=TWO_KINDS
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        }
    },
)
def sliding_layers_scaled(engine: Engine) -> None:
    engine.model.model.rotary_emb.sliding_attention_inv_freq /= 8


@fault(
    "Avarok-Cybersecurity/atlas#276",
    "gemma3_text",
    QUERIES,
    "Sliding layers rotate with the full layers' base of 1,000,000, not with their own of 10,000.",
    settings=TWO_KINDS,
)
def one_frequency_table(engine: Engine) -> None:
    tables = engine.model.model.rotary_emb
    tables.sliding_attention_inv_freq = tables.full_attention_inv_freq


@fault(
    "apple/coreai-models#66",
    "gemma4_text",
    "model.layers.1.self_attn.q_rope",
    "Proportional RoPE rotates only a head's first 8 channels, with the first frequencies and pairs (i, i + 4), "
    "where the model pairs (i, i + 256) in a head of 512 and rotates 64 pairs.",
    settings=TWO_KINDS,
)
def proportional_pairs_in_one_block(engine: Engine) -> None:
    def rotate(plain: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor, **options: int) -> Tensor:
        if x.shape[-1] == 16:  # The sliding layers have smaller heads, and rotate all of each.
            return plain(x, cos, sin, **options)
        return torch.cat([turn_halves(x[..., :8], cos[:, :, None, :4], sin[:, :, None, :4]), x[..., 8:]], -1)

    engine.wrap(ROPE, rotate)


@fault(
    "rajveer43/VeloxQuant-MLX#195",
    "mistral",
    QUERIES,
    "Every step after the first is rotated from position 8, the number of rows that the cache keeps, "
    "not from the number of tokens so far.",
    settings={"sliding_window": 8},
)
def offset_counts_kept_rows(engine: Engine) -> None:
    def tables(module: Any, _result: object, x: Tensor, *_positions: Tensor) -> Any:
        start = next(starts, engine.model.config.sliding_window)
        return module.forward(x, start + torch.arange(x.shape[1])[None])

    starts = iter([0])
    engine.rewrite("model.rotary_emb", tables)
