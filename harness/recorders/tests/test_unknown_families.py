"""Families with no built-in graph: the program captures one by itself, and it also fits MLX's conversions."""

import re
import shutil
from pathlib import Path
from typing import Any

import layerdiff
import mlx.core as mx
import pytest
import torch
from layerdiff.graph.capture import capture
from mlx_lm.models import gpt_oss
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from program import PROGRAM, STEPS, assert_clean, causes, faults, report, verify
from tiny import tiny

FAMILIES: dict[str, dict[str, object]] = {
    "gpt2": {},
    "phi3": {},
    "olmo2": {},
    "granite": {"embedding_multiplier": 12.0, "logits_scaling": 8.0, "residual_multiplier": 0.22},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48},
    "gemma": {"head_dim": 8},
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 12, "qk_rope_head_dim": 4}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
CONVERTED: dict[str, dict[str, Any]] = {
    "gptj": {"rotary_dim": 4},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "deepseek_v3": LATENT | ROUTED | {"qk_nope_head_dim": 32, "moe_intermediate_size": 32},
}


@pytest.fixture(autouse=True)
def program(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("LAYERDIFF_PYTHON", raising=False)
    monkeypatch.chdir(tmp_path)


def saved(family: str, **settings: object) -> Any:
    """Writes the folder `model` and the file `graph`."""
    model = tiny(family, **settings)
    model.save_pretrained("model")
    Path("graph").write_text(capture("model").text, encoding="utf-8")
    return model


def judged(trace: Path, folder: str = "model") -> dict[str, Any]:
    return verify(Path(folder), trace, "--graph", "graph")


def test_the_graph_is_captured_once_and_with_no_code_from_the_current_folder(trace: Path) -> None:
    model = tiny("phi3")
    model.save_pretrained("-model")
    layerdiff.record(model, STEPS, trace)
    for module in ("transformers", "layerdiff", "hashlib", "runpy"):
        Path(f"{module}.py").write_text("raise SystemExit('the current folder was imported')", encoding="utf-8")
    assert layerdiff.verify("-model", trace).startswith("PASS")
    (cached,) = Path("cache/layerdiff/graphs").iterdir()
    written = cached.stat().st_mtime_ns
    assert layerdiff.verify("-model", trace).startswith("PASS")
    assert cached.stat().st_mtime_ns == written

    shutil.copy(cached, "graph")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERDIFF_PYTHON", "no-such-python")
        assert layerdiff.verify("-model", trace, graph="graph").startswith("PASS")
        with pytest.raises(AssertionError, match=r"layerdiff\.graph \./-model -o graph\.json --trust-remote-code"):
            layerdiff.verify("-model", trace, trust_remote_code=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_percent_is_located_in_each_module(trace: Path, family: str) -> None:
    model = saved(family, **FAMILIES[family])
    weighted = {name: module for name, module in model.named_modules() if hasattr(module, "weight")}
    wrong = {name: module for name, module in weighted.items() if not re.search(r"(layers|h)\.[02]\.", name)}
    layerdiff.record(model, STEPS, trace)
    assert_clean(judged(trace))
    for module in wrong.values():
        module.register_forward_hook(lambda _module, _args, result: result * 1.01)
    for dtype in (torch.float32, torch.bfloat16):
        # `model.to` would round RoPE's frequencies too, which is a fault of its own.
        for tensor in model.parameters():
            tensor.data = tensor.data.to(dtype)
        layerdiff.record(model, STEPS * 3, trace)
        assert set(faults(judged(trace))) == set(wrong)


@pytest.mark.parametrize("name", ["transformer.h.0.ln_2", "transformer.ln_f"])
def test_a_wrong_eps_is_named(trace: Path, name: str) -> None:
    model = saved("gpt2")
    model.get_submodule(name).eps = 1e-3
    layerdiff.record(model, STEPS, trace)
    run = judged(trace)
    assert (faults(run), causes(run), run["faults"][0]["op"]) == ([name], ["layer-norm-eps"], "layer_norm")


def test_the_eps_is_that_of_the_code_and_not_of_the_config(trace: Path) -> None:
    model = saved("biogpt", layer_norm_eps=1e-3)  # Its code leaves each norm at PyTorch's own 1e-5.
    layerdiff.record(model, STEPS, trace)
    assert_clean(judged(trace))


@pytest.mark.parametrize("family", CONVERTED)
def test_a_conversion_by_mlx_is_the_same_model(trace: Path, family: str) -> None:
    model = saved(family, **CONVERTED[family])
    layerdiff.record(model, STEPS, trace)
    converted, config = load_model(Path("model"))
    save_model(Path("mlx"), converted)
    shutil.copy("model/config.json", "mlx")
    assert_clean(judged(trace, "mlx"))

    # Each packed matrix must be the original's, apart from the noise of its format.
    converted, config = quantize_model(converted, config, 32, 8)
    save_model(Path("packed"), converted)
    save_config(config, Path("packed/config.json"))
    (run,) = report("weights", "model", "packed", "--graph", "graph")["runs"]
    assert (run["faults"], run["gaps"]) == ([], [])
    assert all(doubt["tap"].endswith("kv_b_proj") for doubt in run["doubts"])


def test_a_gate_that_alternates_with_its_projection_is_put_back(trace: Path) -> None:
    model = saved("gpt_oss", num_local_experts=4, head_dim=8, intermediate_size=32)
    layerdiff.record(model, STEPS, trace)
    # mlx-lm takes only the published layout, which has a row for each output.
    published = {
        f"{name}.weight" if name.endswith("_proj") else name: tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        for name, tensor in dict(mx.load("model/model.safetensors")).items()
    }
    shutil.copytree("model", "mlx")
    mx.save_safetensors("mlx/model.safetensors", gpt_oss.Model.sanitize(None, published), {"format": "mlx"})
    assert_clean(judged(trace, "mlx"))
