"""GPT-2 in NumPy, with one bug in it. docs/tutorial.md finds the bug and fixes it."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12

weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())


def linear(x: np.ndarray, name: str) -> np.ndarray:
    weight = weights[f"transformer.{name}.weight"]
    weight = weight.T if weight.shape[1] == x.shape[-1] else weight
    return x @ weight + weights[f"transformer.{name}.bias"]


def layer_norm(x: np.ndarray, name: str) -> np.ndarray:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"transformer.{name}.weight"] + weights[f"transformer.{name}.bias"]


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def attention(qkv: np.ndarray) -> np.ndarray:
    tokens, width = len(qkv), qkv.shape[1] // 3
    q, k, v = qkv.reshape(tokens, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
    scores = np.where(np.tri(tokens, dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    return (shares @ v).swapaxes(0, 1).reshape(tokens, width)


def forward(ids: list[int]) -> dict[str, np.ndarray]:
    """Gives the logits, and the activations on the way to them."""
    saved = {}
    x = saved["embedded"] = weights["transformer.wte.weight"][ids] + weights["transformer.wpe.weight"][: len(ids)]
    for i in range(LAYERS):
        qkv = saved[f"qkv{i}"] = linear(layer_norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        heads = saved[f"heads{i}"] = attention(qkv)
        attended = saved[f"attn{i}"] = linear(heads, f"h.{i}.attn.c_proj")
        x = x + attended
        hidden = saved[f"hidden{i}"] = gelu(linear(layer_norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"))
        x = saved[f"out{i}"] = x + linear(hidden, f"h.{i}.mlp.c_proj")
    saved["logits"] = layer_norm(x, "ln_f") @ weights["transformer.wte.weight"].T
    return saved


# These are the tokens of "The ferry left the harbour an hour late, because the".
ids = [464, 26450, 1364, 262, 39720, 281, 1711, 2739, 11, 780, 262]
np.savez("run.npz", tokens=ids, **forward(ids))

for _ in range(6):
    ids.append(int(forward(ids)["logits"][-1].argmax()))
texts = {token: text.replace("Ġ", " ") for text, token in vocabulary.items()}
print("".join(texts[token] for token in ids))
