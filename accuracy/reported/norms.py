"""These faults are in RMS norms, with a gate or without."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from reported.planting import Engine, fault

FIRST = "model.layers.0.input_layernorm"
GATED = "backbone.layers.0.mixer.norm"


def inverse_rms(module: Any, x: Tensor, axes: tuple[int, ...] = (-1,)) -> Tensor:
    return (x.float().square().mean(axes, keepdim=True) + module.variance_epsilon).rsqrt()


def shrink_embedding(model: Any) -> None:
    """Brings the embedding down to the size of a trained one, beside which epsilon matters."""
    model.get_input_embeddings().weight /= 32


@fault(
    "ModelTC/LightLLM#1467",
    "llama",
    FIRST,
    "The norm takes each row's RMS rightly from a column-major input, but then scales values read as if the row's "
    "channels were adjacent in memory, so channel c of row r is element r + c of that memory.",
)
def second_pass_ignores_stride(engine: Engine) -> None:
    def norm(module: Any, _result: Tensor, x: Tensor) -> Tensor:
        misread = x[0].T.contiguous().as_strided(x.shape, (0, 1, 1))
        return module.weight * (misread * inverse_rms(module, x)).to(x.dtype)

    engine.rewrite("*layernorm", norm)


@fault(
    "ggml-org/llama.cpp#26708",
    "llama",
    FIRST,
    "The norm's sum of squares leaves out the last 4 of 132 channels, and is still divided by 132.",
    settings={"hidden_size": 132},
)
def partial_sum_dropped(engine: Engine) -> None:
    def norm(module: Any, _result: Tensor, x: Tensor) -> Tensor:
        summed = x * (torch.arange(x.shape[-1]) < 128)
        return module.weight * (x * inverse_rms(module, summed)).to(x.dtype)

    engine.rewrite("*norm", norm)


@fault(
    "ggml-org/llama.cpp#14545",
    "mistral",
    FIRST,
    "The norm uses an epsilon of 0, not the model's 1e-5.",
    settings={"rms_norm_eps": 1e-5},
    prepare=shrink_embedding,
)
def epsilon_from_another_op(engine: Engine) -> None:
    """The report does not say which value was read. Here it is that of an op without parameters."""
    for module in engine.modules("*norm"):
        module.variance_epsilon = 0.0


@fault(
    "vllm-project/vllm#16311",
    "qwen3",
    "model.layers.0.self_attn.q_norm",
    "The norms of queries and keys take one RMS over all heads of a token, not one for each head.",
)
def head_norm_across_heads(engine: Engine) -> None:
    def norm(module: Any, _result: Tensor, x: Tensor) -> Tensor:
        return module.weight * (x * inverse_rms(module, x, (-2, -1))).to(x.dtype)

    engine.rewrite("*.[qk]_norm", norm)


@fault(
    "vllm-project/vllm-metal#659",
    "hunyuan_v1_dense",
    "model.layers.0.self_attn.query_layernorm",
    "The norms of queries and keys are skipped, so their inputs pass through unchanged.",
)
def head_norm_skipped(engine: Engine) -> None:
    engine.rewrite("*.self_attn.*_layernorm", lambda _module, _result, x: x)


@fault(
    "osaurus-ai/vmlx-swift#188",
    "mamba2",
    GATED,
    "The gated norm takes one RMS over all 128 channels, not one for each of its 2 groups.",
    settings={"n_groups": 2},
)
def gated_norm_ignores_groups(engine: Engine) -> None:
    for module in engine.modules("*.mixer.norm"):
        module.group_size = len(module.weight)


@fault(
    "fla-org/flash-linear-attention#63",
    "mamba2",
    GATED,
    "The gated norm normalizes first and multiplies by SiLU of the gate after, where the model gates first.",
)
def norm_before_gate(engine: Engine) -> None:
    def norm(module: Any, result: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return (module.weight * x * inverse_rms(module, x) * silu(gate.float())).to(result.dtype)

    engine.rewrite("*.mixer.norm", norm)
