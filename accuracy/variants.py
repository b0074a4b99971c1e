"""Healthy engines: each computes the same model and rounds in another way."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from patches import Change, Kernel, Patch, matmul, rms_norm, summed_in_blocks, together, wrapped
from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class Variant:
    name: str
    change: Change = lambda _model, _layer: together()
    #: The roundings that it declares.
    allow: tuple[str, ...] = ()
    attention: str = "sdpa"
    needs_f32: bool = False

    def applied(self, model: Any) -> Patch:
        attention = patch.object(model.config, "_attn_implementation_internal", self.attention)
        return together(attention, *(self.change(model, layer) for layer in model.model.layers))


def every_matmul(kernel: Kernel) -> Change:
    def change(model: Any, layer: Any) -> Patch:
        paths = [path for path, module in layer.named_modules() if isinstance(module, torch.nn.Linear)]
        return together(*(matmul(path, kernel)(model, layer) for path in paths))

    return change


def reversed_sum(x: Tensor, weight: Tensor) -> Tensor:
    """One f32 accumulator that starts with the last term is about the least accurate order of a right kernel."""
    total = x.new_zeros(*x.shape[:-1], len(weight))
    for inputs, weights in zip(reversed(x.split(1, -1)), reversed(weight.T.contiguous().unbind()), strict=True):
        total.addcmul_(inputs, weights)
    return total


def q8_0(x: Tensor) -> Tensor:
    """Rounds to 8 bits in blocks of 32 values, each with an f16 scale."""
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scale.clamp_min(1e-30)).round() * scale.half()).flatten(-2)


def tf32(x: Tensor) -> Tensor:
    """Rounds f32 to 10 bits of fraction."""
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def rounded_once(norm: Any, x: Tensor) -> Tensor:
    """transformers rounds before it applies the weight, too."""
    return (rms_norm(x.float(), norm.variance_epsilon) * norm.weight).to(norm.weight.dtype)


def norms_rounded_once(_: Any, layer: Any) -> Patch:
    def changed(norm: Any) -> Patch:
        return wrapped(norm, lambda _, x: rounded_once(norm, x))

    return together(changed(layer.input_layernorm), changed(layer.post_attention_layernorm))


def fused_add_and_norm(_: Any, layer: Any) -> Patch:
    """The norm reads the unrounded sum, while the trace holds the rounded one."""
    norm = layer.post_attention_layernorm

    def forward(_: Any, x: Tensor, **kwargs: Any) -> Tensor:
        total = x.float() + layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)[0]
        x = total.to(x.dtype)
        with wrapped(norm, lambda *_: rounded_once(norm, total)):
            return x + layer.mlp(norm(x))

    return wrapped(layer, forward)


VARIANTS = [
    Variant("eager attention", attention="eager"),
    Variant("SDPA"),
    Variant("split K", every_matmul(summed_in_blocks(128, torch.float32))),
    Variant("reversed sums", every_matmul(reversed_sum)),
    Variant("fused add and norm", fused_add_and_norm),
    Variant("norms rounded once", norms_rounded_once),
    Variant("8-bit activations", every_matmul(lambda x, w: linear(q8_0(x), w)), allow=("int8-activations",)),
    Variant("TF32", every_matmul(lambda x, w: linear(tf32(x), tf32(w))), allow=("tf32",), needs_f32=True),
]
