"""Writes a checkpoint with a published model's sizes and random weights: 4-bit MLX, or a Llama as GGUF."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

GROUP = 64
Shapes = dict[str, list[int]]


def gemma_4_e4b() -> tuple[dict[str, Any], Shapes]:
    layers, shared, hidden, wide, own, vocabulary = 42, 18, 2560, 10240, 256, 262144
    config = {
        "model_type": "gemma4_text",
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": shared,
        "final_logit_softcapping": 30.0,
    }
    shapes = {
        "model.embed_tokens": [vocabulary, hidden],
        "model.embed_tokens_per_layer": [vocabulary, layers * own],
        "model.per_layer_model_projection": [layers * own, hidden],
        "model.per_layer_projection_norm.weight": [own],
        "model.norm.weight": [hidden],
    }
    norms = ["input_layer", "post_attention_layer", "pre_feedforward_layer", "post_feedforward_layer"]
    for layer in range(layers):
        head = 512 if layer % 6 == 5 else 256
        block = {f"{norm}norm.weight": [hidden] for norm in [*norms, "post_per_layer_input_"]} | {
            "layer_scalar": [1],
            "self_attn.q_norm.weight": [head],
            "self_attn.q_proj": [8 * head, hidden],
            "self_attn.o_proj": [hidden, 8 * head],
            "mlp.gate_proj": [wide, hidden],
            "mlp.up_proj": [wide, hidden],
            "mlp.down_proj": [hidden, wide],
            "per_layer_input_gate": [own, hidden],
            "per_layer_projection": [hidden, own],
        }
        if layer < layers - shared:
            block |= {"self_attn.k_norm.weight": [head]} | {f"self_attn.{x}_proj": [2 * head, hidden] for x in "kv"}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return config, shapes


def qwen3_30b_a3b() -> tuple[dict[str, Any], Shapes]:
    layers, hidden, experts, wide, head, vocabulary = 48, 2048, 128, 768, 128, 151936
    config = {"model_type": "qwen3_moe", "num_hidden_layers": layers, "head_dim": head, "norm_topk_prob": True}
    shapes = {name: [vocabulary, hidden] for name in ["model.embed_tokens", "lm_head"]} | {
        "model.norm.weight": [hidden]
    }
    block = {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "self_attn.q_norm.weight": [head],
        "self_attn.k_norm.weight": [head],
        "self_attn.q_proj": [32 * head, hidden],
        "self_attn.k_proj": [4 * head, hidden],
        "self_attn.v_proj": [4 * head, hidden],
        "self_attn.o_proj": [hidden, 32 * head],
        "mlp.gate": [experts, hidden],
        "mlp.switch_mlp.gate_proj": [experts, wide, hidden],
        "mlp.switch_mlp.up_proj": [experts, wide, hidden],
        "mlp.switch_mlp.down_proj": [experts, hidden, wide],
    }
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return config, shapes


def llama(
    layers: int, hidden: int, wide: int, heads: int, kv_heads: int, vocabulary: int
) -> tuple[dict[str, Any], Shapes]:
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }
    shapes = {name: [vocabulary, hidden] for name in ["model.embed_tokens", "lm_head"]}
    block = {f"{norm}_layernorm.weight": [hidden] for norm in ["input", "post_attention"]}
    block |= {f"self_attn.{x}_proj": [hidden, hidden] for x in "qo"}
    block |= {f"self_attn.{x}_proj": [hidden // heads * kv_heads, hidden] for x in "kv"}
    block |= {"mlp.gate_proj": [wide, hidden], "mlp.up_proj": [wide, hidden], "mlp.down_proj": [hidden, wide]}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return config, shapes | {"model.norm.weight": [hidden]}


MODELS: dict[str, Callable[[], tuple[dict[str, Any], Shapes]]] = {
    "gemma-4-e4b": gemma_4_e4b,
    "qwen3-30b-a3b": qwen3_30b_a3b,
    "llama-135m": partial(llama, 30, 576, 1536, 9, 3, 49152),
    "llama-1b": partial(llama, 16, 2048, 8192, 32, 8, 128256),
    "llama-8b": partial(llama, 32, 4096, 14336, 32, 8, 128256),
}
# The f16 factors that each block starts with, for weights of about 1.
FACTORS = {"Q4_0": [0.2], "Q8_0": [0.013], "Q4_K": [0.005, 0.0375]}


def parts(name: str, shape: list[int]) -> list[tuple[str, str, list[int]]]:
    """The name, type and shape of each tensor that stores one weight."""
    *outer, columns = shape
    if not outer:
        return [(name, "BF16", shape)]
    factors = [(f"{name}.{kind}", "BF16", [*outer, columns // GROUP]) for kind in ["scales", "biases"]]
    return [(f"{name}.weight", "U32", [*outer, columns // 8]), *factors]


def bf16(values: np.ndarray) -> bytes:
    return bytes((values.astype(np.float32).view(np.uint32) >> 16).astype("<u2"))


def contents(rng: np.random.Generator, shape: list[int]) -> Iterator[bytes]:
    count = math.prod(shape)
    if len(shape) == 1:
        yield bf16(rng.uniform(0.4, 0.8, count))
        return
    for first in range(0, count // 16, 1 << 22):
        yield rng.bit_generator.random_raw(min(1 << 22, count // 16 - first)).tobytes()
    # A projection's result is then about as large as its input.
    scales = (0.15 + 0.15 * rng.random(count // GROUP, np.float32)) / shape[-1] ** 0.5
    yield bf16(scales)
    yield bf16(-7.5 * scales)


def write_mlx(model: str, folder: Path) -> None:
    config, shapes = MODELS[model]()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4, "group_size": GROUP}}))

    header, end = {}, 0
    for name, dtype, shape in (part for weight in shapes.items() for part in parts(*weight)):
        start, end = end, end + math.prod(shape) * (4 if dtype == "U32" else 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text, rng = json.dumps(header).encode(), np.random.default_rng(0)
    # The file is larger than memory may be, so it is written piece by piece.
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            file.writelines(contents(rng, shape))


def ggml_matrix(rng: np.random.Generator, rows: int, columns: int, kind: str) -> np.ndarray:
    if kind == "F16":
        return np.resize((rng.standard_normal(1_000_003) / columns**0.5).astype(np.float16), (rows, columns))
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (rows, columns // values, size), dtype=np.uint8)
    factors = (np.array(FACTORS[kind]) / columns**0.5).astype(np.float16).view(np.uint8)
    blocks[:, :, : len(factors)] = factors
    return blocks.reshape(rows, -1)


def write_gguf(model: str, path: Path, kind: str) -> None:
    (config, shapes), rng = MODELS[model](), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in shapes.items():
        name = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        if len(shape) == 1:
            writer.add_tensor(name, rng.uniform(0.4, 0.8, shape).astype(np.float32))
        else:
            rows, columns = shape
            writer.add_tensor(name, ggml_matrix(rng, rows, columns, kind), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--gguf", choices=["F16", *FACTORS], help="write a GGUF file with matrices of this type")
    arguments = parser.parse_args()
    if not arguments.gguf:
        write_mlx(arguments.model, arguments.path)
    elif arguments.model.startswith("llama"):
        write_gguf(arguments.model, arguments.path, arguments.gguf)
    else:
        parser.error("only a Llama can be written as GGUF")


if __name__ == "__main__":
    main()
