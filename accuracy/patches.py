"""Ways to change one layer of a Llama model in transformers for as long as a `with` block lasts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import linear

Patch = AbstractContextManager[Any]
# Takes the model and the layer to change.
Change = Callable[[Any, Any], Patch]
# Takes a matmul's input and weights, both in f32.
Kernel = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def together(*patches: Patch) -> Iterator[None]:
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def wrapped(module: Any, forward: Callable[..., Any]) -> Patch:
    """`forward` replaces the module's own, which it gets as its first argument."""
    return patch.object(module, "forward", partial(forward, module.forward))


def output(path: str, change: Callable[[Tensor], Tensor]) -> Change:
    return lambda _, layer: wrapped(layer.get_submodule(path), lambda own, x: change(own(x)))


def matmul(path: str, kernel: Kernel) -> Change:
    def change(_: Any, layer: Any) -> Patch:
        module = layer.get_submodule(path)
        return wrapped(module, lambda _, x: kernel(x.float(), module.weight.float()).to(x.dtype))

    return change


def summed_in_blocks(size: int, accumulator: torch.dtype) -> Kernel:
    """A matmul whose running sums are rounded to `accumulator` after every `size` terms."""

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        total = torch.zeros((), dtype=accumulator)
        for inputs, weights in zip(x.split(size, -1), weight.split(size, -1), strict=True):
            total = (total + linear(inputs, weights)).to(accumulator)
        return total

    return kernel


def mean_square(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (mean_square(x) + eps).rsqrt()


def norm(normalize: Callable[[Tensor, float], Tensor] = rms_norm, weight_offset: float = 0.0) -> Change:
    """Replaces the norm before attention."""

    def change(_: Any, layer: Any) -> Patch:
        module = layer.input_layernorm
        weight = module.weight + weight_offset
        return wrapped(module, lambda _, x: weight * normalize(x.float(), module.variance_epsilon).to(x.dtype))

    return change


@dataclass(frozen=True)
class Rope:
    """Replaces RoPE. With the defaults, it does what the model's own does."""

    theta_factor: float = 1.0
    decode_offset: int = 0
    angle_type: torch.dtype = torch.float32
    rotated_share: float = 1.0
    pairs_neighbours: bool = False

    def __call__(self, model: Any, layer: Any) -> Patch:
        source = sys.modules[type(model).__module__]
        own_rope = source.apply_rotary_pos_emb
        frequencies = model.model.rotary_emb.inv_freq.float()
        share = torch.arange(len(frequencies)) / len(frequencies)
        frequencies = frequencies * self.theta_factor**-share * (share < self.rotated_share)
        # All layers call one function, which knows the positions only while this layer runs.
        running: dict[str, Tensor] = {}

        def forward(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with patch.dict(running, positions=kwargs["position_ids"]):
                return own(*args, **kwargs)

        def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
            if not running:
                return own_rope(q, k, cos, sin)
            positions = running["positions"][..., None] + (self.decode_offset if q.shape[2] == 1 else 0)
            angles = (positions.to(self.angle_type) * frequencies.to(self.angle_type)).float().repeat(1, 1, 2)
            order = torch.arange(q.shape[-1])
            if self.pairs_neighbours:
                order = torch.cat([order[::2], order[1::2]])
            rotated = own_rope(q[..., order], k[..., order], angles.cos().to(q.dtype), angles.sin().to(q.dtype))
            return tuple(side[..., order.argsort()] for side in rotated)

        return together(wrapped(layer, forward), patch.object(source, "apply_rotary_pos_emb", rope))


@dataclass(frozen=True)
class Attention:
    """The operands of one call. `k` and `v` hold the whole cache, as `[1, heads, keys, head]`."""

    k: Tensor
    v: Tensor
    scale: float
    query_heads: int
    #: Each query's position less each key's, as `[queries, keys]`.
    age: Tensor
    is_visible: Tensor


def attention(alter: Callable[[Attention], Attention]) -> Change:
    def change(model: Any, layer: Any) -> Patch:
        source = sys.modules[type(model).__module__]
        registry = source.ALL_ATTENTION_FUNCTIONS

        def attend(own: Callable[..., Any], module: Any, *args: Tensor, scaling: float, **kwargs: Any) -> Any:
            if module is not layer.self_attn:
                return own(module, *args, scaling=scaling, **kwargs)
            q, k, v, _ = args
            keys = torch.arange(k.shape[2])
            age = keys[-q.shape[2] :, None] - keys
            call = alter(Attention(k, v, scaling, q.shape[1], age, age >= 0))
            mask = torch.zeros(age.shape, dtype=q.dtype).masked_fill(~call.is_visible, -torch.inf)
            with patch.object(module, "num_key_value_groups", call.query_heads // call.k.shape[1]):
                return own(module, q, call.k, call.v, mask[None, None], scaling=call.scale, **kwargs)

        patched = SimpleNamespace(get_interface=lambda *args: partial(attend, registry.get_interface(*args)))
        return patch.object(source, "ALL_ATTENTION_FUNCTIONS", patched)

    return change


def residual(choose: Callable[[Tensor, Tensor], Tensor]) -> Change:
    """`choose` gets the residual and its norm, and gives what the MLP's output is added to."""

    def change(_: Any, layer: Any) -> Patch:
        def forward(_: Any, x: Tensor, **kwargs: Any) -> Tensor:
            x = x + layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)[0]
            normed = layer.post_attention_layernorm(x)
            return choose(x, normed) + layer.mlp(normed)

        return wrapped(layer, forward)

    return change
