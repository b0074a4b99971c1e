"""The faults that are planted. They are written apart from the judge's known mistakes, and share no code with them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from patches import (
    Attention,
    Change,
    Kernel,
    Patch,
    Rope,
    attention,
    matmul,
    mean_square,
    norm,
    output,
    residual,
    rms_norm,
    summed_in_blocks,
    wrapped,
)
from torch import Tensor
from torch.nn.functional import gelu, linear


@dataclass(frozen=True)
class Fault:
    name: str
    #: The tap within the layer where it first shows. The layer's own output has the empty name.
    tap: str
    #: The id of the cause that describes it.
    cause: str
    change: Change
    #: Whether it shows only on inputs as small as those of layer 0.
    needs_first_layer: bool = False


def sum_of_squares_in_f16(x: Tensor, eps: float) -> Tensor:
    total = x.square().sum(-1, keepdim=True)
    return x * (total.where(total.half().isfinite(), torch.inf) / x.shape[-1] + eps).rsqrt()


def kv_head_by_modulo(call: Attention) -> Attention:
    heads = torch.arange(call.query_heads) % call.k.shape[1]
    return replace(call, k=call.k[:, heads], v=call.v[:, heads])


def later_chunk_unmasked(call: Attention) -> Attention:
    queries, keys = call.age.shape
    return replace(call, is_visible=torch.ones_like(call.is_visible)) if 1 < queries < keys else call


def stale_row(call: Attention) -> Attention:
    """The newest row that an earlier step wrote still holds the row before it."""
    queries, keys = call.age.shape
    rows = torch.arange(keys)
    if keys - queries > 1:
        rows[keys - queries - 1] -= 1
    return replace(call, k=call.k[:, :, rows], v=call.v[:, :, rows])


def cache_in_fp8(call: Attention) -> Attention:
    k, v = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (call.k, call.v))
    return replace(call, k=k, v=v)


def gate_and_up_swapped(_: Any, layer: Any) -> Patch:
    mlp = layer.mlp
    return wrapped(mlp, lambda _, x: mlp.down_proj(mlp.gate_proj(x) * mlp.act_fn(mlp.up_proj(x))))


def without_last(terms: int) -> Kernel:
    return lambda x, weight: linear(x[..., :-terms], weight[:, :-terms])


def short_sums_in_narrow_steps(x: Tensor, weight: Tensor) -> Tensor:
    return without_last(8)(x, weight) if 2 <= x.shape[1] <= 8 else linear(x, weight)


def truncating(_: Any, layer: Any) -> Patch:
    def forward(_: Any, x: Tensor) -> Tensor:
        exact = linear(x.double(), layer.mlp.down_proj.weight.double())
        rounded = exact.to(x.dtype)
        return torch.where(rounded.abs() > exact.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)

    return wrapped(layer.mlp.down_proj, forward)


def scaled_at(values: Tensor, index: Any, factor: float) -> Tensor:
    values = values.clone()
    values[index] *= factor
    return values


def stray_element(y: Tensor) -> Tensor:
    """One element of the prefill is off by a quarter of its row's RMS."""
    if y.shape[1] > 8:
        y[0, 7, 11] += mean_square(y[0, 7].float()).sqrt().item() / 4
    return y


def stray_nan(y: Tensor) -> Tensor:
    return scaled_at(y, (0, 7, 11), torch.nan) if y.shape[1] > 8 else y


def in_matmul(name: str, path: str, cause: str, kernel: Kernel) -> Fault:
    return Fault(name, path, cause, matmul(path, kernel))


ROPE, NORM, ATTENTION, ACTIVATION = "self_attn.q_rope", "input_layernorm", "self_attn.o_proj:in", "mlp.act_fn"
Q, OUT, UP, DOWN = "self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"

FAULTS = [
    Fault("RoPE pairs neighbours", ROPE, "rope-adjacent-pairs", Rope(pairs_neighbours=True)),
    Fault("theta times 10", ROPE, "rope-theta", Rope(theta_factor=10)),
    Fault("theta 1% off", ROPE, "rope-theta", Rope(theta_factor=1.01)),
    Fault("decode position off by one", ROPE, "rope-position-offset", Rope(decode_offset=1)),
    Fault("angles in bf16", ROPE, "rope-angles-bf16", Rope(angle_type=torch.bfloat16)),
    Fault("angles in f16", ROPE, "rope-angles-f16", Rope(angle_type=torch.float16)),
    Fault("half of the pairs rotated", ROPE, "rope-partial", Rope(rotated_share=0.5)),
    Fault("a tenth of eps", NORM, "norm-eps", norm(lambda x, eps: rms_norm(x, eps / 10)), needs_first_layer=True),
    Fault(
        "eps outside the root",
        NORM,
        "norm-eps-outside",
        norm(lambda x, eps: x / (mean_square(x).sqrt() + eps)),
        needs_first_layer=True,
    ),
    Fault("1 + weight", NORM, "norm-one-plus-weight", norm(weight_offset=1.0)),
    Fault("mean subtracted", NORM, "norm-centred", norm(lambda x, eps: rms_norm(x - x.mean(-1, keepdim=True), eps))),
    Fault("squares summed in f16", NORM, "norm-f16-overflow", norm(sum_of_squares_in_f16)),
    Fault("n - 1", NORM, "norm-n-minus-one", norm(lambda x, eps: rms_norm(x, eps) * (1 - 1 / x.shape[-1]) ** 0.5)),
    Fault("KV head by modulo", ATTENTION, "attention-gqa-modulo", attention(kv_head_by_modulo)),
    Fault("scores not scaled", ATTENTION, "attention-scale", attention(lambda call: replace(call, scale=1.0))),
    Fault(
        "scores 2% off", ATTENTION, "attention-scale", attention(lambda call: replace(call, scale=call.scale * 1.02))
    ),
    Fault("later chunk unmasked", ATTENTION, "attention-unmasked", attention(later_chunk_unmasked)),
    Fault(
        "mask off by one",
        ATTENTION,
        "attention-sees-next",
        attention(lambda call: replace(call, is_visible=call.age >= -1)),
    ),
    Fault(
        "window of 32",
        ATTENTION,
        "attention-window",
        attention(lambda call: replace(call, is_visible=call.is_visible & (call.age < 32))),
    ),
    Fault("stale cache row", ATTENTION, "cache-stale-row", attention(stale_row)),
    Fault("cache in FP8", ATTENTION, "undeclared-fp8-cache", attention(cache_in_fp8)),
    Fault("GELU", ACTIVATION, "activation-gelu", lambda _, layer: wrapped(layer.mlp.act_fn, lambda _, x: gelu(x))),
    Fault("gate and up swapped", ACTIVATION, "gate-up-swapped", gate_and_up_swapped),
    in_matmul("last term dropped", DOWN, "matmul-tail-dropped", without_last(1)),
    in_matmul("last 32 terms dropped", DOWN, "matmul-tail-dropped", without_last(32)),
    Fault("last column unwritten", UP, "tail-unwritten", output(UP, lambda y: scaled_at(y, (..., -1), 0))),
    in_matmul("sums in f16", DOWN, "matmul-f16-accumulator", summed_in_blocks(16, torch.float16)),
    in_matmul("sums in bf16", DOWN, "matmul-bf16-accumulator", summed_in_blocks(16, torch.bfloat16)),
    Fault("result truncated", DOWN, "truncated", truncating),
    in_matmul(
        "one group doubled", UP, "matmul-group-scale", lambda x, w: linear(x, scaled_at(w, (5, slice(32, 64)), 2))
    ),
    in_matmul(
        "neighbouring weights swapped",
        UP,
        "matmul-adjacent-swapped",
        lambda x, w: linear(x, w[:, torch.arange(w.shape[1]) ^ 1]),
    ),
    in_matmul("weights transposed", OUT, "matmul-transposed", lambda x, w: x @ w),
    in_matmul("result 1% off", DOWN, "scaled", lambda x, w: linear(x, w) * 1.01),
    in_matmul("result 0.2% off", DOWN, "scaled", lambda x, w: linear(x, w) * 1.002),
    Fault("one stray element", OUT, "stray-element", output(OUT, stray_element)),
    in_matmul("short sums in narrow steps", Q, "matmul-tail-dropped", short_sums_in_narrow_steps),
    Fault("residual dropped", "", "residual-dropped", residual(lambda x, _: torch.zeros_like(x))),
    Fault("residual taken after the norm", "", "wrong-input", residual(lambda _, normed: normed)),
    Fault("one NaN", DOWN, "stray-nan", output(DOWN, stray_nan)),
]
