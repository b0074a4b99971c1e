"""Recording mlx-lm models."""

from pathlib import Path
from typing import Any

import layerdiff
import mlx.core as mx
import pytest
import torch
from mlx_lm.models import gemma3_text, qwen3_moe
from mlx_lm.utils import load_model
from program import MODELS, STEPS, assert_clean, causes, faults, verify
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import SIZES

SETTINGS = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-6}
# The smallest fixtures have 48 tokens.
LOW_STEPS = [[token % 48 for token in step] for step in STEPS]


def load(name: str) -> Any:
    return load_model(MODELS / name)[0]


@pytest.mark.parametrize("name", ["qwen3-mlx-4bit", "qwen2-mlx-mixed", "gemma4_moe-mlx-4bit", "mistral3-mlx-4bit"])
def test_a_healthy_model_passes(trace: Path, name: str) -> None:
    layerdiff.record(load(name), LOW_STEPS, trace)
    assert_clean(verify(MODELS / name, trace))


def test_a_planted_fault_is_located(trace: Path) -> None:
    model = load("qwen3-mlx-4bit")
    model.layers[1].self_attn.rope.traditional = True
    layerdiff.record(model, STEPS, trace)
    run = verify(MODELS / "qwen3-mlx-4bit", trace)
    assert faults(run) == [f"model.layers.1.self_attn.{side}_rope" for side in "qk"]
    assert set(causes(run)) == {"rope-adjacent-pairs"}


def test_a_router_without_its_scales_is_located(trace: Path) -> None:
    model = load("gemma4_moe-mlx-4bit")
    model.layers[1].router.per_expert_scale **= 0
    layerdiff.record(model, LOW_STEPS, trace)
    run = verify(MODELS / "gemma4_moe-mlx-4bit", trace)
    assert faults(run) == ["language_model.model.layers.1.router.topk_weights"]
    assert "scale-skipped" in causes(run)


def test_an_error_leaves_the_model_as_it_was_and_no_file(trace: Path) -> None:
    model = load("qwen3-mlx-4bit")
    model.model.norm.eps = "not a number"
    classes = [type(module) for module in model.modules()]
    with pytest.raises(TypeError):
        layerdiff.record(model, STEPS, trace)
    assert [type(module) for module in model.modules()] == classes
    assert not any(trace.parent.iterdir())


def test_norms_that_take_heads_first_are_recorded_by_token(trace: Path) -> None:
    model = gemma3_text.Model(gemma3_text.ModelArgs("gemma3_text", sliding_window_pattern=2, **SETTINGS))
    layerdiff.record(model, STEPS, trace)
    tensors = load_file(trace)
    for attention in (f"{step}/model.layers.0.self_attn" for step in range(len(STEPS))):
        for side in "qk":
            assert torch.equal(tensors[f"{attention}.{side}_norm:in"], tensors[f"{attention}.{side}_proj"])


def test_the_chosen_experts_are_recorded(trace: Path) -> None:
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
    layout = {"decoder_sparse_step": 1, "mlp_only_layers": [], "tie_word_embeddings": False}
    rope = {"rope_theta": 1e4, "max_position_embeddings": 64}
    model = qwen3_moe.Model(qwen3_moe.ModelArgs("qwen3_moe", **SETTINGS, **experts, **layout, **rope))
    layerdiff.record(model, STEPS, trace)
    tensors, router = load_file(trace), "0/model.layers.1.mlp.gate"
    assert torch.equal(tensors[f"{router}.topk_ids"].sort().values, tensors[router].topk(2).indices.sort().values)


def test_tf32_is_declared_where_mlx_uses_it(trace: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    half, full, exact = load("qwen3-mlx-4bit"), load("qwen3-mlx-4bit"), mx.matmul
    full.set_dtype(mx.float32)

    def allowed(model: Any) -> str | None:
        layerdiff.record(model, STEPS[:1], trace)
        return safe_open(trace, "np").metadata().get("allow")

    assert allowed(full) is None
    monkeypatch.setattr(mx, "matmul", lambda a, b: exact((a.view(mx.int32) & ~0x1FFF).view(mx.float32), b))
    assert (allowed(half), allowed(full), layerdiff.ModelEngine(full).allow) == (None, "tf32", {"tf32"})
