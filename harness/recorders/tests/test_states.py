"""The recurrent states that transformers and mlx-lm keep."""

from pathlib import Path

import layerdiff
import mlx.core as mx
import pytest
import torch
import transformers
from mlx_lm.utils import load_model
from program import MODELS, assert_clean, faults, verify

MODULE = "model.layers.0.linear_attn"
STEPS = [list(range(5, 40, 3)), [7], [30], [4, 4, 19]]


def record(name: str, dtype: torch.dtype, path: Path, only: str = "*", last_factor: float = 1.0) -> None:
    model, cache = transformers.AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=dtype), None
    with layerdiff.Writer(path, only=[only, "*state"]) as trace, torch.no_grad():
        for step, tokens in enumerate(STEPS):
            with layerdiff.hooks(trace, model, tokens):
                cache = model(torch.tensor([tokens]), cache=cache, use_cache=True).cache
            factor = last_factor if step + 1 == len(STEPS) else 1.0
            trace.tap(f"{MODULE}.conv_state", cache.layers[0].conv_states[0])
            trace.tap(f"{MODULE}.state", cache.layers[0].recurrent_states[0] * factor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_those_of_transformers_are_right(trace: Path, name: str, dtype: torch.dtype) -> None:
    record(name, dtype, trace)
    assert_clean(verify(MODELS / name, trace))


@pytest.mark.parametrize("only", ["*", "*[0-9]"])
def test_a_wrong_last_state_is_found(trace: Path, only: str) -> None:
    record("qwen3_next", torch.float32, trace, only, last_factor=1.01)
    run = verify(MODELS / "qwen3_next", trace)
    assert (faults(run), run["faults"][0]["step"]) == ([f"{MODULE}.state"], len(STEPS) - 1)


def test_those_of_mlx_are_right(trace: Path) -> None:
    model = load_model(MODELS / "qwen3_next-mlx-4bit")[0]
    cache = model.make_cache()
    with layerdiff.Writer(trace, only="*linear_attn*") as writer:
        for tokens in STEPS:
            with layerdiff.hooks(writer, model, tokens):
                model(mx.array([tokens]), cache=cache)
            writer.tap(f"{MODULE}.conv_state", cache[0][0])
            writer.tap(f"{MODULE}.state", cache[0][1])
    assert_clean(verify(MODELS / "qwen3_next-mlx-4bit", trace))
