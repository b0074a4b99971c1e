"""A Llama in the style of fast engines. Each style is a right way to write it, and each mistake is made in layer 1."""

import re

import layerdiff
import pytest
import torch
from program import assert_clean, said, verify
from tiny import tiny

STEPS = [list(range(5, 100, 5)), [40], [41], [9, 90, 33, 72, 15]]
HEADS, KV_HEADS, HEAD = 4, 2, 16
STYLES = {
    "adjacent": "permuted within each head",
    "prescaled": "is multiplied by 0.25",
    "folded": "lacks the norm's weight",
}
# The first wrong tap, and what the report must say.
MISTAKES = {
    "swap_kv": ("self_attn.k_proj", r"right result of model\.layers\.1\.self_attn\.v_proj"),
    "permute_v": ("self_attn.v_proj", "permuted within each head"),
    "wrong_layer": ("self_attn.o_proj", r"uses the weights of model\.layers\.2\.self_attn\.o_proj"),
    "interleave": ("mlp.gate_proj", "columns 0-23 hold columns 0, 2, …, 46 of the right result"),
    "doubled_positions": ("self_attn.q_rope", "position p is rotated as 2p"),
    "reshape_keys": ("self_attn.o_proj:in", "token and head axes of the keys are mixed up"),
    "multiply_mask": ("self_attn.o_proj:in", "later keys are seen, with a score of 0"),
    "skip_keys": ("self_attn.o_proj:in", "keys 8-11 are never seen"),
    "no_rescale": ("self_attn.o_proj:in", "earlier blocks of 8 keys weigh too much"),
    "rope_twice": ("self_attn.o_proj:in", "cached keys are rotated again"),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("llama"), tiny("llama", hidden_size=HEADS * HEAD).to(torch.bfloat16)
    model.save_pretrained(folder)
    return folder, model


def pair_up(matrix):
    return matrix.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


class Layer:
    """It computes each op in f32, and rounds the result to the type of its input."""

    def __init__(self, model, index, ways):
        self.ways, self.eps = ways, model.config.rms_norm_eps
        own, attention = model.model.layers[index], model.model.layers[index].self_attn
        q, k, v = (each.weight.float() for each in (attention.q_proj, attention.k_proj, attention.v_proj))
        k, v = (v, k) if "swap_kv" in ways else (k, pair_up(v) if "permute_v" in ways else v)
        q, k = (pair_up(q), pair_up(k)) if "adjacent" in ways else (q, k)
        self.qkv = torch.cat([q * HEAD**-0.5 if "prescaled" in ways else q, k, v])
        self.gate_up = torch.cat([own.mlp.gate_proj.weight, own.mlp.up_proj.weight]).float()
        self.norms = own.input_layernorm.weight, own.post_attention_layernorm.weight
        if "folded" in ways:
            self.qkv, self.gate_up, self.norms = self.qkv * self.norms[0], self.gate_up * self.norms[1], (1, 1)
        self.out = model.model.layers[index + ("wrong_layer" in ways)].self_attn.o_proj.weight.float()
        self.down = own.mlp.down_proj.weight.float()
        self.keys = self.values = torch.zeros(KV_HEADS, 0, HEAD)

    def norm(self, x, weight):
        return (torch.nn.functional.rms_norm(x.float(), x.shape[1:], eps=self.eps) * weight).to(x.dtype)

    def rope(self, x, positions):
        angles, is_adjacent = (
            positions[:, None, None] * 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD),
            "adjacent" in self.ways,
        )
        a, b = (x[..., 0::2], x[..., 1::2]) if is_adjacent else x.chunk(2, -1)
        turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
        return torch.stack(turned, -1 if is_adjacent else -2).flatten(-2).to(x.dtype)

    def attend(self, q, k, v):
        start = self.keys.shape[1]
        if "rope_twice" in self.ways:
            self.keys = self.rope(self.keys.transpose(0, 1), torch.arange(start)).transpose(0, 1)
        k = k.reshape(KV_HEADS, len(q), HEAD) if "reshape_keys" in self.ways else k.transpose(0, 1)
        self.keys, self.values = torch.cat([self.keys, k], 1), torch.cat([self.values, v.transpose(0, 1)], 1)
        keys, values = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (self.keys, self.values))
        scores = q.float().transpose(0, 1) @ keys.mT * (1 if "prescaled" in self.ways else HEAD**-0.5)
        key = torch.arange(start + len(q))
        sees = (key <= key[start:, None]) & ((key // 4 != 2) | ("skip_keys" not in self.ways))
        scores = scores * sees if "multiply_mask" in self.ways else scores.masked_fill(~sees, -torch.inf)
        weights = scores.softmax(-1)
        if "no_rescale" in self.ways:
            so_far = scores.cummax(-1).values[..., (key // 8 * 8 + 7).clamp(max=len(key) - 1)]
            weights = weights * (scores.amax(-1, keepdim=True) - so_far).exp()
        return (weights @ values).transpose(0, 1).flatten(1).to(q.dtype)

    def taps(self, x):
        def product(x, weights):
            return (x.float() @ weights.T).to(x.dtype)

        positions = (self.keys.shape[1] + torch.arange(len(x))) * (2 if "doubled_positions" in self.ways else 1)
        yield ".input_layernorm", (normed := self.norm(x, self.norms[0]))
        q, k, v = product(normed, self.qkv).unflatten(1, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        yield from ((".self_attn.q_proj", q), (".self_attn.k_proj", k), (".self_attn.v_proj", v))
        yield ".self_attn.q_rope", (q := self.rope(q, positions))
        yield ".self_attn.k_rope", (k := self.rope(k, positions))
        yield ".self_attn.o_proj:in", (attended := self.attend(q, k, v))
        yield ".self_attn.o_proj", (branch := product(attended, self.out))
        yield ".post_attention_layernorm:in", (x := x + branch)
        yield ".post_attention_layernorm", (normed := self.norm(x, self.norms[1]))
        both = product(normed, self.gate_up)
        gate, up = (both[:, 0::2], both[:, 1::2]) if "interleave" in self.ways else both.chunk(2, 1)
        yield from ((".mlp.gate_proj", gate), (".mlp.up_proj", up))
        yield ".mlp.down_proj:in", (gated := torch.nn.functional.silu(gate) * up)
        yield ".mlp.down_proj", (branch := product(gated, self.down))
        yield "", x + branch


@torch.no_grad()
def judged(checkpoint, trace, dtype, styles=(), mistake=None, is_nameless=False):
    """With `is_nameless`, a tap is called after its layer and its place in that, as `b1_t7` is."""
    folder, model = checkpoint
    layers = [Layer(model, index, {*styles, mistake if index == 1 else None}) for index in range(3)]
    with layerdiff.Writer(trace) as writer:
        for tokens in STEPS:
            writer.step(tokens)
            x = model.model.embed_tokens.weight[tokens].to(dtype)
            for index, layer in enumerate(layers):
                taps = dict(layer.taps(x))
                for place, (name, values) in enumerate(taps.items()):
                    name = f"b{index}_t{place}" if is_nameless else f"model.layers.{index}{name}"
                    writer.tap(name, values.flatten(1).contiguous())
                x = taps[""]
    return verify(folder, trace, "--no-save")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_nameless", [False, True])
@pytest.mark.parametrize("styles", [*([style] for style in STYLES), STYLES])
def test_a_style_passes_and_is_reported(checkpoint, trace, dtype, styles, is_nameless):
    assert_clean(run := judged(checkpoint, trace, dtype, styles, is_nameless=is_nameless))
    assert run["judged"] == 3 * 15 * len(STEPS)
    assert all(any(STYLES[style] in form["text"] for form in run["forms"]) for style in styles)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("styles", "is_nameless"), [((), False), (STYLES, False), ((), True)])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_located_and_explained(checkpoint, trace, dtype, mistake, styles, is_nameless):
    run, (tap, words) = judged(checkpoint, trace, dtype, styles, mistake, is_nameless), MISTAKES[mistake]
    assert run["faults"][0]["known_as" if is_nameless else "tap"] == f"model.layers.1.{tap}"
    assert re.search(words, said(run))
