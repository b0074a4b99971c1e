"""Families that have no graph, as transformers computes them."""

import re
from pathlib import Path
from typing import Any

import layerdiff
import pytest
import torch
from program import STEPS, causes, faults, verify
from safetensors import safe_open
from tiny import tiny

FAMILIES: dict[str, dict[str, object]] = {
    "gpt2": {},
    "phi3": {},
    "olmo2": {},
    "cohere": {},
    "granite": {"embedding_multiplier": 12.0, "logits_scaling": 8.0, "residual_multiplier": 0.22},
    "stablelm": {"qk_layernorm": True, "use_qkv_bias": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48},
    "gemma": {"head_dim": 8},
}


def saved(family: str, folder: Path, dtype: torch.dtype) -> Any:
    model = tiny(family, **FAMILIES[family])
    model.save_pretrained(folder)
    return model.to(dtype)


def weighted(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "weight")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_module_with_a_weight_is_judged(trace: Path, family: str, dtype: torch.dtype) -> None:
    model = saved(family, trace.parent, dtype)
    layerdiff.record(model, STEPS, trace)
    run = verify(trace.parent, trace)
    assert (run["verdict"], run["faults"]) == ("inconclusive", [])
    assert not set(weighted(model)) & set(run["unjudged"])
    assert any(name.endswith(":in") for name in run["unjudged"]), "attention's result is not judged"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_percent_is_located_in_each_module(trace: Path, family: str, dtype: torch.dtype) -> None:
    model = saved(family, trace.parent, dtype)
    wrong = {name: module for name, module in weighted(model).items() if not re.search(r"(layers|h)\.[02]\.", name)}
    for module in wrong.values():
        module.register_forward_hook(lambda _module, _args, result: result * 1.01)
    layerdiff.record(model, STEPS * 3, trace)
    assert set(faults(verify(trace.parent, trace))) == set(wrong)


@pytest.mark.parametrize("name", ["transformer.h.0.ln_2", "transformer.ln_f"])
def test_a_wrong_eps_is_named(trace: Path, name: str) -> None:
    model = saved("gpt2", trace.parent, torch.float32)
    model.get_submodule(name).eps = 1e-3
    layerdiff.record(model, STEPS, trace)
    run = verify(trace.parent, trace)
    assert (faults(run), causes(run), run["faults"][0]["op"]) == ([name], ["norm-eps"], "layer_norm")


def test_a_usual_eps_that_is_not_the_configs_is_named_and_not_blamed(trace: Path) -> None:
    model = tiny("biogpt", layer_norm_eps=1e-3)  # Its code leaves each norm at PyTorch's own 1e-5.
    model.save_pretrained(trace.parent)
    layerdiff.record(model, STEPS, trace)
    run = verify(trace.parent, trace)
    assert (run["verdict"], run["faults"]) == ("inconclusive", [])
    assert any("1e-5 and not the config's" in warning for warning in run["warnings"])


def test_rows_that_are_ordered_by_expert_are_not_recorded(trace: Path) -> None:
    layerdiff.record(tiny("llama4_text", num_local_experts=4, intermediate_size_mlp=48, head_dim=8), STEPS, trace)
    names = safe_open(trace, "np").keys()
    assert any(name.endswith(".feed_forward") for name in names)
    assert not any(".experts" in name for name in names)


def test_a_norm_over_groups_is_not_blamed_where_it_passes_in_one_layer(trace: Path) -> None:
    model = saved("olmo2", trace.parent, torch.float32)
    for module in (layer.post_attention_layernorm for layer in model.model.layers[1:]):
        module.forward = lambda x, w=module.weight: (
            w * torch.rms_norm(x.unflatten(-1, (2, -1)), [len(w) // 2]).flatten(-2)
        )
    layerdiff.record(model, STEPS, trace)
    assert verify(trace.parent, trace)["verdict"] == "inconclusive"


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_head_may_cap_its_logits(trace: Path, factor: float) -> None:
    model = saved("phi3", trace.parent, torch.float32)
    model.config.final_logit_softcapping = 30.0
    model.config.save_pretrained(trace.parent)
    model.lm_head.register_forward_hook(lambda _module, _args, result: 30 * torch.tanh(factor * result / 30))
    layerdiff.record(model, STEPS, trace)
    run = verify(trace.parent, trace)
    assert faults(run) == ([] if factor == 1 else ["lm_head"])
    assert "lm_head" not in run["unjudged"]


@pytest.mark.parametrize("form", ["gated", "own eps", "softmax"])
def test_a_form_of_the_models_own_is_not_blamed(trace: Path, form: str) -> None:
    model = saved("olmo2", trace.parent, torch.float32)
    name = "self_attn.v_proj" if form == "softmax" else "self_attn.q_norm"
    for module in (layer.get_submodule(name) for layer in model.model.layers):
        if form == "own eps":
            module.variance_epsilon = 1e-8
        else:
            module.register_forward_hook(
                lambda _module, _args, y: y * y.sigmoid() if form == "gated" else y.softmax(-1)
            )
    layerdiff.record(model, STEPS, trace)
    run = verify(trace.parent, trace)
    assert run["verdict"] == "inconclusive"
    assert any(f"model.layers.0.{name}" in gap["taps"] and "no known form" in gap["reason"] for gap in run["gaps"])
