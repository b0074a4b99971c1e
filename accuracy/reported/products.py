"""These faults are in projections, and in the elementwise ops that follow them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from reported.planting import Engine, fault

GROUP = 32


def product(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x.float(), weight.float()).to(x.dtype)


def groups(module: Any) -> Tensor:
    """Gives a projection's weights in the groups that would share a scale if they were quantized."""
    return module.weight.float().unflatten(1, (-1, GROUP))


@fault(
    "NVIDIA/cutlass#3536",
    "llama",
    "model.layers.0.mlp.down_proj",
    "In steps of one token, the product sums only whole tiles of 64 inputs, and drops the last 16 of 144.",
    settings={"intermediate_size": 144},
)
def tail_of_inputs_dropped(engine: Engine) -> None:
    def project(module: Any, result: Tensor, x: Tensor) -> Tensor:
        whole = x.shape[-1] // 64 * 64
        return product(x[..., :whole], module.weight[:, :whole]) if x.shape[1] == 1 else result

    engine.rewrite("*_proj", project)


@fault(
    "1bit-MONSTER/1bit-MONSTER#1273",
    "llama",
    "model.layers.0.self_attn.q_proj",
    "In steps of one token, every tile of 16 weight columns is multiplied by the first 16 inputs, not by its own.",
)
def first_input_tile_reused(engine: Engine) -> None:
    def project(module: Any, result: Tensor, x: Tensor) -> Tensor:
        return product(x[..., torch.arange(x.shape[-1]) % 16], module.weight) if x.shape[1] == 1 else result

    engine.rewrite("*_proj", project)


@fault(
    "Wenyueh/MinivLLM#80",
    "llama",
    "model.layers.0.self_attn.o_proj",
    "Each of two ranks adds the bias to its part of the product, so their sum has the bias twice.",
    settings={"attention_bias": True},
)
def bias_on_every_rank(engine: Engine) -> None:
    def project(module: Any, _result: Tensor, x: Tensor) -> Tensor:
        first, second = map(linear, x.chunk(2, -1), module.weight.chunk(2, 1), [module.bias] * 2)
        return first + second

    engine.rewrite("*.o_proj", project)


@fault(
    "mit-han-lab/llm-awq#324",
    "llama",
    "model.layers.0.mlp.gate_proj",
    "In steps of 8 tokens or more, each weight of the gate and up projections is too low by 8 times "
    "the 4-bit scale of its group of 32, as the zero point is shifted once too often.",
)
def zero_point_shifted(engine: Engine) -> None:
    """The checkpoint is not quantized here, and the scales are those that its weights would get."""

    def project(module: Any, result: Tensor, x: Tensor) -> Tensor:
        low, high = groups(module).aminmax(dim=-1, keepdim=True)
        return product(x, (groups(module) - 8 * (high - low) / 15).flatten(1)) if x.shape[1] >= 8 else result

    for name in ("gate_proj", "up_proj"):
        engine.rewrite(f"*.{name}", project)


@fault(
    "ml-explore/mlx#3762",
    "qwen3_5_text",
    "model.layers.0.linear_attn.in_proj_b",
    "In steps of one token, a projection with under 8 outputs multiplies each group of 32 weights "
    "by the raw byte of its scale's exponent, not by the power of two that the byte stands for.",
)
def scale_byte_not_decoded(engine: Engine) -> None:
    """The checkpoint is not quantized here, and the scales are those that its weights would get in MXFP4."""

    def project(module: Any, result: Tensor, x: Tensor) -> Tensor:
        exponents = groups(module).abs().amax(-1, keepdim=True).log2().floor() - 2
        weight = groups(module) / exponents.exp2() * (exponents + 127)
        return product(x, weight.flatten(1)) if x.shape[1] == 1 else result

    engine.rewrite("*.in_proj_[ab]", project)


@fault(
    "huggingface/candle#3745",
    "gemma3_text",
    "model.layers.0.mlp.act_fn",
    "The MLP's activation is SiLU, where the model has the tanh form of GELU.",
)
def silu_for_gelu(engine: Engine) -> None:
    engine.rewrite("*.act_fn", lambda _module, _result, x: silu(x))


@fault(
    "ml-explore/mlx-lm#1710",
    "gemma2",
    "logits",
    "The soft cap on the logits is left out.",
    settings={"final_logit_softcapping": 3.0},
)
def logits_not_capped(engine: Engine) -> None:
    """The port in the report also dropped a multiplier, which this family does not have."""
    engine.model.config.final_logit_softcapping = None
