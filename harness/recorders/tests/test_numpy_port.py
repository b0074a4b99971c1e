"""The start of a port in NumPy, with the mistakes that people make in RoPE, dumped as people dump it."""

import layerdiff
import numpy as np
import pytest
from program import MODELS, PROGRAM, assert_clean, causes, faults, said, verify
from safetensors.numpy import load_file

MODEL, ATTENTION = MODELS / "mistral", "model.layers.0.self_attn"
HEADS, HEAD = 6, 8
# The first step has as many tokens as there are heads.
STEPS = [[4, 8, 15, 16, 23, 42], [7], [9]]
FORMULAS = {
    None: lambda a, b, cos, sin: (a * cos - b * sin, b * cos + a * sin),
    "swapped": lambda a, b, cos, sin: (a * sin - b * cos, b * sin + a * cos),
    "no minus": lambda a, b, cos, sin: (a * cos + b * sin, b * cos + a * sin),
    "in place": lambda a, b, cos, sin: (a := a * cos - b * sin, b * cos + a * sin),
}


def queries(tokens, start, mistake=None):
    """Before and after RoPE, in float64, as [tokens, heads, head]."""
    weights = {name: w.astype(np.float64) for name, w in load_file(MODEL / "model.safetensors").items()}
    x = weights["model.embed_tokens.weight"][tokens]
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 2e-5) * weights["model.layers.0.input_layernorm.weight"]
    q = (x @ weights[f"{ATTENTION}.q_proj.weight"].T).reshape(len(tokens), HEADS, HEAD)
    angles = (start + np.arange(len(tokens)))[:, None, None] / 2.5 * 3000 ** -(np.arange(0, HEAD, 2) / HEAD)
    return q, np.concatenate(FORMULAS[mistake](*np.split(q, 2, -1), np.cos(angles), np.sin(angles)), -1)


def judged(trace, steps, layout=np.asarray, mistake=None, is_restarting=False):
    with layerdiff.Writer(trace) as writer:
        for index, tokens in enumerate(steps):
            writer.step(tokens)
            q, rotated = queries(tokens, 0 if is_restarting else sum(map(len, steps[:index])), mistake)
            writer.tap(f"{ATTENTION}.q_proj", layout(q))
            writer.tap(f"{ATTENTION}.q_rope", layout(rotated))
    return verify(MODEL, trace)


@pytest.mark.parametrize("steps", [STEPS, [[1, 2, 3], [4]]])
@pytest.mark.parametrize(
    "layout", [np.asarray, lambda x: x[None], lambda x: x.swapaxes(0, 1), lambda x: x.swapaxes(0, 1)[None].copy()]
)
def test_heads_may_come_before_or_after_tokens(trace, steps, layout):
    assert_clean(run := judged(trace, steps, layout))
    assert run["judged"] == 2 * len(steps)


def test_an_order_that_no_step_shows_is_not_guessed(trace):
    run = judged(trace, STEPS[:1], lambda x: x.swapaxes(0, 1))
    assert (run["verdict"], len(run["unjudged"])) == ("inconclusive", 2)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [("swapped", "have changed places"), ("no minus", "which it should subtract"), ("in place", "is overwritten")],
)
def test_a_wrong_formula_is_named(trace, mistake, words):
    run = judged(trace, STEPS, mistake=mistake)
    assert faults(run) == [f"{ATTENTION}.q_rope"]
    assert words in said(run)


def test_no_factor_is_fitted_where_nothing_is_rotated(trace):
    assert set(causes(judged(trace, STEPS, is_restarting=True))) == {"rope-positions-restart", "rope-skipped"}


def test_verify_takes_what_an_archive_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.chdir(tmp_path)
    q, rotated = queries([1, 2, 3], 0, "no minus")
    np.savez("run.npz", q0=q.reshape(3, -1), rope0=rotated, prompt="abc")
    names = {"q{N}": "layers.{N}.self_attn.q_proj", "rope{N}": "layers.{N}.self_attn.q_rope"}
    with pytest.raises(AssertionError, match="which it should subtract"):
        layerdiff.verify(MODEL, "run.npz", tokens=np.array([1, 2, 3]), steps=[3], names=names)
