"""The recorders' main jobs, written so that they run with every supported version of the frameworks.

ci/recorders runs this file a second time, with the oldest transformers and mlx-lm.
"""

import shlex
import sys

import layerdiff
import mlx.core as mx
import numpy as np
import pytest
import torch
from layerdiff._mlx_engine import feed_batch
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from program import MODELS, STEPS, assert_clean, causes, faults, report, verify
from tiny import tiny

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3_text": {"head_dim": 8},
    "gpt2": {},
}


def saved(folder, family):
    model = tiny(family, **FAMILIES[family]).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_model_passes(tmp_path, trace, family):
    layerdiff.record(saved(tmp_path, family), STEPS, trace)
    assert_clean(verify(tmp_path, trace))


def test_a_fault_is_located(tmp_path, trace):
    model = saved(tmp_path, "qwen3")
    model.model.layers[1].self_attn.k_norm.variance_epsilon = 1e-2
    layerdiff.record(model, STEPS, trace)
    run = verify(tmp_path, trace, "--no-save")
    assert (faults(run), causes(run)) == (["model.layers.1.self_attn.k_norm"], ["norm-eps"])


@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_is_watched(tmp_path, trace, beams):
    model, ids = saved(tmp_path, "llama"), torch.tensor([[5, 9, 13, 17, 21], [0, 0, 9, 90, 33]])
    with layerdiff.watch(model, trace):
        model.generate(ids, attention_mask=ids != 0, num_beams=beams, max_new_tokens=3, pad_token_id=0)
    assert_clean(verify(tmp_path, trace))


def test_mlx_is_recorded_and_watched(trace):
    folder = MODELS / "qwen3-mlx-4bit"
    model = load_model(folder)[0]
    layerdiff.record(model, STEPS, trace)
    assert_clean(verify(folder, trace))
    with layerdiff.watch(model, trace):
        list(generate_step(mx.array(STEPS[0]), model, max_tokens=3))
    assert_clean(verify(folder, trace))


@pytest.mark.parametrize("framework", ["transformers", "mlx"])
def test_a_model_is_served(tmp_path, framework):
    saved(tmp_path, "llama")
    served = [MODELS / "qwen3-mlx-4bit", "--mlx"] if framework == "mlx" else [tmp_path]
    engine = shlex.join([sys.executable, "-m", "layerdiff.engine", *map(str, served)])
    (run,) = report("check", served[0], "--engine", engine, "--no-save")["runs"]
    assert_clean(run)


def test_an_old_mlx_lm_is_refused_for_batches(monkeypatch):
    monkeypatch.setattr("mlx_lm.__version__", "0.31.1")
    with pytest.raises(RuntimeError, match=r"needs mlx-lm 0\.31\.2 or later for this, and has 0\.31\.1"):
        feed_batch(load_model(MODELS / "qwen3-mlx-4bit")[0], [(None, 0)], np.array([[3]]), [1])
