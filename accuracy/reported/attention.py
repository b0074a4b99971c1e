"""These faults lie between the rotated queries and keys and the result of attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from reported.planting import Engine, fault

RESULT = "model.layers.0.self_attn.o_proj:in"


@dataclass(frozen=True)
class Call:
    """This is one call of attention. Its tensors are `[1, heads, tokens, channels]`, and its mask is added."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    plain: Callable[..., Tensor]

    @property
    def is_decode(self) -> bool:
        return self.q.shape[2] == 1

    def result(self) -> Tensor:
        """Gives the family's own result, with the heads first."""
        return self.plain(self.q, self.k, self.v, self.mask)

    def parts(self, kv_heads: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gives the masked scores and the values of each query head in f32, from the key heads named or its own."""
        if kv_heads is None:
            kv_heads = torch.arange(self.q.shape[1]) // self.module.num_key_value_groups
        scores = self.q.float() @ self.k[:, kv_heads].float().mT * self.module.scaling + self.mask
        return scores, self.v[:, kv_heads].float()


def attend(engine: Engine, kernel: Callable[[Call], Tensor]) -> None:
    """Puts a kernel in the place of attention in every layer."""

    def wrapper(
        original: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        def plain(*inputs: Tensor) -> Tensor:
            return original(module, *inputs, **options)[0].transpose(1, 2)

        mask = q.new_zeros(1, 1, q.shape[2], k.shape[2]) if mask is None else mask
        return kernel(Call(module, q, k, v, mask, plain)).to(q.dtype).transpose(1, 2).contiguous(), None

    engine.wrap("eager_attention_forward", wrapper)


@fault(
    "sgl-project/sglang#34273",
    "mistral",
    RESULT,
    "In steps of several tokens, each query sees one key more than its window of 8, wherever that key is at hand.",
    settings={"sliding_window": 8},
)
def window_one_too_wide(engine: Engine) -> None:
    attend(engine, lambda call: replace(call, mask=call.mask.maximum(widened(call.mask))).result())


def widened(mask: Tensor) -> Tensor:
    """Gives a mask that admits each key just before one that the given mask admits."""
    return pad(mask[..., 1:], (0, 1), value=torch.finfo(mask.dtype).min)


@fault(
    "huggingface/transformers#45940",
    "mistral",
    RESULT,
    "Until the cache of 24 slots is full, every query also attends to its empty slots, whose keys and values are zero.",
    settings={"sliding_window": 24},
)
def empty_slots_attended(engine: Engine) -> None:
    def kernel(call: Call) -> Tensor:
        empty = max(engine.model.config.sliding_window - call.k.shape[2], 0)
        k, v = (pad(each, (0, 0, 0, empty)) for each in (call.k, call.v))
        return replace(call, k=k, v=v, mask=pad(call.mask, (0, empty))).result()

    attend(engine, kernel)


@fault(
    "modular/modular#6591",
    "gpt_oss",
    RESULT,
    "The sink of a row of scores is picked by (head * tokens + token) modulo the number of heads, "
    "so steps of several tokens use the sinks of other heads.",
)
def sink_of_another_head(engine: Engine) -> None:
    def kernel(call: Call) -> Tensor:
        scores, v = call.parts()
        heads, tokens = scores.shape[1:3]
        sinks = call.module.sinks[torch.arange(heads * tokens) % heads].view(1, heads, tokens, 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v

    attend(engine, kernel)


@fault(
    "sgl-project/sgl-kernel-xpu#491",
    "gemma2",
    RESULT,
    "Attention leaves out the soft cap on its scores.",
    settings={"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
)
def scores_not_capped(engine: Engine) -> None:
    for module in engine.modules("*.self_attn"):
        module.attn_logit_softcapping = None


@fault(
    "sgl-project/sglang#33064",
    "llama",
    RESULT,
    "A step of one token merges attention over the even and the odd keys with weights of 2, not e, "
    "to the power of each shard's natural log-sum-exp.",
)
def shards_merged_in_base_two(engine: Engine) -> None:
    def kernel(call: Call) -> Tensor:
        if not call.is_decode:
            return call.result()
        scores, v = call.parts()
        shards = [(scores[..., rank::2], v[:, :, rank::2]) for rank in range(2)]
        results = torch.stack([own.softmax(-1) @ values for own, values in shards])
        masses = torch.stack([own.logsumexp(-1, keepdim=True) for own, _ in shards])
        return (results * (masses * math.log(2)).softmax(0)).sum(0)

    attend(engine, kernel)


@fault(
    "onnx/onnx#8054",
    "qwen2",
    RESULT,
    "The causal mask ignores the cached length, so the query in row t of a step sees only keys 0 to t.",
)
def causal_mask_from_top_left(engine: Engine) -> None:
    attend(engine, lambda call: replace(call, mask=torch.full_like(call.mask, -torch.inf).triu(1)).result())


@fault(
    "ekzhang/jax-js#180",
    "llama",
    RESULT,
    "Query head h reads key and value head h modulo 2, not h divided by 2.",
)
def key_heads_tiled(engine: Engine) -> None:
    def kernel(call: Call) -> Tensor:
        scores, v = call.parts(torch.arange(call.q.shape[1]) % call.k.shape[1])
        return scores.softmax(-1) @ v

    attend(engine, kernel)


@fault(
    "FlashML-org/FreeToken#177",
    "qwen3",
    RESULT,
    "In steps of one token, a tile of 4 query heads shares the key and value head of its first, "
    "so heads 6 and 7 of 12 read head 0, not head 1.",
    settings={"num_attention_heads": 12},
)
def head_tile_crosses_groups(engine: Engine) -> None:
    def kernel(call: Call) -> Tensor:
        if not call.is_decode:
            return call.result()
        scores, v = call.parts(torch.arange(call.q.shape[1]) // 4 * 4 // call.module.num_key_value_groups)
        return scores.softmax(-1) @ v

    attend(engine, kernel)


@fault(
    "sgl-project/sglang#26203",
    "deepseek_v3",
    RESULT,
    "The scores are multiplied by 2.206, the square of YaRN's factor, in a model that does not ask for it.",
    settings={
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 128.0,
            "original_max_position_embeddings": 32,
            "attention_factor": 1.0,
        }
    },
)
def latent_scores_scaled_for_yarn(engine: Engine) -> None:
    for module in engine.modules("*.self_attn"):
        module.scaling *= (1 + 0.1 * math.log(128)) ** 2


@fault(
    "vllm-project/vllm-ascend#6558",
    "mistral",
    RESULT,
    "In steps of one token, the result of attention is never stored, so the output buffer keeps its zeros.",
)
def decode_result_not_stored(engine: Engine) -> None:
    attend(engine, lambda call: torch.zeros_like(call.q) if call.is_decode else call.result())
