"""`diff` on attention that magnifies the rounding of its inputs, computed with NumPy."""

import subprocess
from pathlib import Path

import layerdiff
import numpy as np
import pytest
import torch
from program import PROGRAM

TOKENS, HEAD, TIED = 24, 16, 20


def record(path: Path, nudge: float, lost: bool = False) -> Path:
    """One query has two keys with large and equal scores, and `nudge` tips them."""
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, TOKENS, HEAD)).astype(np.float32)
    k[3], k[7] = 4 * np.eye(HEAD)[:2]
    q[TIED] = 50 * (np.eye(HEAD)[0] * (1 + nudge) + np.eye(HEAD)[1])
    scores = np.where(np.tri(TOKENS), q @ k.T / 4, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    y = (weights / weights.sum(1, keepdims=True) @ v).astype(np.float32)
    taps = {"q_rope": q, "k_rope": k, "v_proj": v, "o_proj:in": y, "o_proj": y[:, ::-1].copy()}
    taps["o_proj"][TIED] *= not lost
    with layerdiff.Writer(path) as trace:
        trace.step(range(TOKENS))
        for name, values in taps.items():
            trace.tap(f"model.layers.0.self_attn.{name}", torch.from_numpy(values).bfloat16())
    return path


@pytest.mark.parametrize("lost", [False, True])
def test_a_tipped_tie_excuses_no_lost_row(tmp_path: Path, lost: bool) -> None:
    runs = record(tmp_path / "a", 0), record(tmp_path / "b", 0.008, lost)
    done = subprocess.run([PROGRAM, "diff", *runs], capture_output=True, text=True, check=False)
    assert (done.returncode == 0) != lost and "magnifies" in done.stdout, done.stdout
