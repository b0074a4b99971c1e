"""GGUF files as other versions of llama.cpp's converter write them."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import gguf_models
import layerdiff
import numpy as np
import pytest
from gguf_tensors import Layout
from program import PROGRAM, ROOT, STEPS, assert_clean, verify

FIXTURES = ROOT / "fixtures" / "gguf"
Tensors = dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]


def tensors_of(name: str) -> Tensors:
    return {each.name: (each.data, each.tensor_type) for each in gguf.GGUFReader(FIXTURES / f"{name}.gguf").tensors}


def rewritten(name: str, path: Path, tensors: Tensors, architecture: str = "", **sizes: int) -> Path:
    out = gguf.GGUFWriter(path, architecture or name)
    for key, field in gguf.GGUFReader(FIXTURES / f"{name}.gguf").fields.items():
        if key.startswith(f"{name}.") and key.removeprefix(f"{name}.") not in sizes:
            out.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, size in sizes.items():
        out.add_uint32(f"{name}.{key}", size)
    for key, (data, kind) in tensors.items():
        out.add_tensor(key, data, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def weights(*models: Path) -> Any:
    return json.loads(subprocess.run([PROGRAM, "weights", *models, "--json"], capture_output=True, check=False).stdout)


def test_merged_projections_of_qwen3_5(tmp_path: Path) -> None:
    tensors = tensors_of("qwen35")
    for merged, parts in [("attn_qkv_gate", ["attn_qkv", "attn_gate"]), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])]:
        (first, kind), (second, _) = (tensors.pop(f"blk.0.{part}.weight") for part in parts)
        tensors[f"blk.0.{merged}.weight"] = np.concatenate([first, second]), kind
    assert_clean(verify(rewritten("qwen35", tmp_path / "model.gguf", tensors), FIXTURES / "qwen35.trace.safetensors"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, Layout(scales=True)) for name in ("llama", "qwen3next", "qwen35moe")]
    + [(name, Layout(fuse_qkv=True)) for name in ("qwen3next", "qwen35")],
)
def test_scales_and_fused_attention_mean_what_transformers_computes(name: str, layout: Layout, trace: Path) -> None:
    path, checkpoint = trace.with_name("model.gguf"), trace.with_name("checkpoint")
    model = gguf_models.write(name, replace(gguf_models.CASES[name], layout=layout), path)
    layerdiff.record(model, STEPS, trace)
    assert_clean(verify(path, trace))
    model.save_pretrained(checkpoint)
    report = weights(checkpoint, path)
    assert (report["verdict"], report["runs"][0]["unjudged"]) == ("pass", [])


def test_a_shared_expert_of_width_zero_as_in_qwen3_coder(tmp_path: Path) -> None:
    model = rewritten("qwen3moe", tmp_path / "model.gguf", tensors_of("qwen3moe"), expert_shared_feed_forward_length=0)
    assert_clean(verify(model, FIXTURES / "qwen3moe.trace.safetensors"))


def test_the_keys_of_the_vision_tower_as_in_gemma_3_qat(tmp_path: Path) -> None:
    keys = {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.head_count": 16}
    model = rewritten("gemma3", tmp_path / "model.gguf", tensors_of("gemma3"), "gemma3", **keys)
    assert_clean(verify(model, FIXTURES / "gemma3.trace.safetensors"))


@pytest.mark.parametrize(
    ("rows", "kept", "verdict"), [(65536, 65473, "pass"), (320, 257, "inconclusive"), (65536, 65471, "fail")]
)
def test_padding_may_be_trimmed_from_a_vocabulary(rows: int, kept: int, verdict: str, tmp_path: Path) -> None:
    tensors = tensors_of("qwen3")
    table, kind = tensors["token_embd.weight"]
    models = []
    for count in (rows, kept):
        tensors["token_embd.weight"] = table[np.arange(count) % len(table)], kind
        models.append(rewritten("qwen3", tmp_path / f"{count}.gguf", tensors, vocab_size=count))
    assert weights(*models)["verdict"] == verdict


def test_an_unknown_architecture_is_compared_by_name(tmp_path: Path) -> None:
    tensors = tensors_of("qwen2")
    original = rewritten("qwen2", tmp_path / "original.gguf", tensors, "unheard_of")
    values, kind = tensors["output_norm.weight"]
    tensors["output_norm.weight"] = values + 1, kind
    (fault,) = weights(original, rewritten("qwen2", tmp_path / "wrong.gguf", tensors, "unheard_of"))["runs"][0][
        "faults"
    ]
    assert (fault["tap"], fault["causes"][0]["id"]) == ("output_norm.weight", "norm-one-added")
