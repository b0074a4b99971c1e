"""The published distilgpt2: transformers' runs of it, and a port in NumPy."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import layerdiff
import numpy as np
import pytest
import torch
import transformers
from program import assert_clean, faults, verify
from safetensors.numpy import load_file

LAYERS, HEADS = 6, 12
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted and the pilot would not be hurried. "
    "On the upper deck a woman in a green coat counted 14 gulls, and wrote the number in her diary."
)


@pytest.fixture(scope="module")
def folder():
    files = ["config.json", "model.safetensors", "tokenizer*"]
    return Path(huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files))


@pytest.fixture(scope="module")
def steps(folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    return [ids[:-4], ids[-4:-3], ids[-3:]]


@pytest.fixture(scope="module")
def judged(folder):
    return lambda trace: verify(folder, trace, "--no-save")


@pytest.fixture(scope="module")
def weights(folder):
    return load_file(folder / "model.safetensors")


class Port:
    """GPT-2 with a cache, in f32. It makes the `mistake` in every layer, as a port does."""

    def __init__(self, weights, writer, mistake=None):
        self.weights, self.writer, self.mistake = weights, writer, mistake
        self.cache = {}
        self.length = 0

    def tap(self, name, x):
        self.writer.tap(name, x)
        return x

    def linear(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if self.mistake == "a square weight transposed" and weight.shape[0] == weight.shape[1]:
            weight = weight.T
        if self.mistake == "a dropped bias" and name.endswith("c_fc"):
            bias = 0
        return self.tap(name, x @ weight + bias)

    def norm(self, name, x):
        if self.mistake != "RMSNorm for LayerNorm":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return self.tap(name, x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"])

    def gelu(self, x):
        if self.mistake == "the wrong GELU":
            return x / 2 * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2)))
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def attention(self, name, x):
        q, k, v = self.linear(f"{name}.c_attn", x).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        if name in self.cache:
            k, v = (np.concatenate(pair, axis=1) for pair in zip(self.cache[name], (k, v), strict=True))
        self.cache[name] = k, v
        scores = q @ k.swapaxes(1, 2)
        if self.mistake != "no score scale":
            scores /= math.sqrt(x.shape[-1] if self.mistake == "scores scaled by the width" else q.shape[-1])
        if self.mistake != "no mask":
            scores = np.where(np.tri(len(x), k.shape[1], self.length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        return self.linear(f"{name}.c_proj", self.tap(f"{name}.c_proj:in", mixed))

    def layer(self, name, x):
        normed = self.norm(f"{name}.ln_1", x)
        residual = normed if self.mistake == "the wrong residual" else x
        x = self.tap(f"{name}.ln_2:in", residual + self.attention(f"{name}.attn", normed))
        hidden = self.gelu(self.linear(f"{name}.mlp.c_fc", self.norm(f"{name}.ln_2", x)))
        return self.tap(name, x + self.linear(f"{name}.mlp.c_proj", self.tap(f"{name}.mlp.act", hidden)))

    def step(self, tokens):
        self.writer.step(tokens)
        positions = self.length + np.arange(len(tokens)) + (2 if self.mistake == "positions off by two" else 0)
        table = self.weights["transformer.wte.weight"]
        x = self.tap("transformer.wte", table[tokens])
        x = x + self.tap("transformer.wpe", self.weights["transformer.wpe.weight"][positions])
        for layer in range(LAYERS):
            x = self.layer(f"transformer.h.{layer}", x)
        self.tap("logits", self.norm("transformer.ln_f", x)[-1:] @ table.T)
        self.length += len(tokens)


def record_port(weights, steps, trace, mistake=None):
    with layerdiff.Writer(trace) as writer:
        port = Port(weights, writer, mistake)
        for tokens in steps:
            port.step(tokens)


@pytest.mark.parametrize(
    ("dtype", "attention"), [(torch.float32, "eager"), (torch.float16, "sdpa"), (torch.bfloat16, "eager")]
)
def test_transformers_passes(folder, steps, judged, trace, dtype, attention):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    layerdiff.record(model, steps, trace)
    assert_clean(judged(trace))


def test_the_port_passes(weights, steps, judged, trace):
    record_port(weights, steps, trace)
    assert_clean(judged(trace))


# The taps at which each mistake is made, the first of them first, and its cause.
MISTAKES = {
    "a square weight transposed": ("h.0.attn.c_proj", "matmul-transposed"),
    "a dropped bias": ("h.0.mlp.c_fc", "matmul-bias"),
    "RMSNorm for LayerNorm": ("h.0.ln_1 h.0.ln_2 ln_f", "layer-norm-not-centred"),
    "positions off by two": ("wpe", "position-offset"),
    "no score scale": ("h.0.attn.c_proj:in", "attention-scale"),
    "no mask": ("h.0.attn.c_proj:in", "attention-unmasked"),
    "the wrong residual": ("h.0.ln_2:in", "wrong-input"),
    "the wrong GELU": ("h.0.mlp.act", "activation-other-gelu"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_port_is_located_and_named(weights, steps, judged, trace, mistake):
    places, cause = MISTAKES[mistake]
    record_port(weights, steps, trace, mistake)
    run, taps = judged(trace), [f"transformer.{place}" for place in places.split()]
    assert (faults(run)[0], run["faults"][0]["causes"][0]["id"]) == (taps[0], cause)
    assert {re.sub(r"h\.\d+", "h.0", tap) for tap in faults(run)} == set(taps)


@pytest.mark.parametrize("mistake", [None, "scores scaled by the width"])
def test_a_mild_mistake_in_every_layer_is_located_under_other_names(weights, steps, judged, tmp_path, mistake):
    """Each layer's output is then nearer to the next layer's first residual sum than to its own replay."""
    taps, tokens = {}, steps[0][:11]
    Port(weights, SimpleNamespace(tap=taps.__setitem__, step=len), mistake).step(tokens)
    ends = {"qkv": ".attn.c_attn", "heads": ".attn.c_proj:in", "mid": ".ln_2:in", "act": ".mlp.act", "out": ""}
    saved = {
        f"{own}{layer}": taps[f"transformer.h.{layer}{end}"] for own, end in ends.items() for layer in range(LAYERS)
    }
    np.savez(tmp_path / "run.npz", tokens=tokens, **saved)
    run = judged(tmp_path / "run.npz")
    assert (faults(run), run["unjudged"]) == ([f"heads{layer}" for layer in range(LAYERS) if mistake], [])
