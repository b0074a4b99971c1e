"""`layerdiff.verify`, as a user's test calls it."""

import shutil
from pathlib import Path

import layerdiff
import numpy as np
import pytest
from program import MODELS, PROGRAM
from safetensors.numpy import load_file, save_file

MODEL = MODELS / "qwen3"
HEALTHY = MODEL / "f32.trace.safetensors"


@pytest.fixture(autouse=True)
def program(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))


def test_a_healthy_trace_gives_the_report(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    shutil.copy(HEALTHY, "-my trace")
    report = layerdiff.verify(MODEL, "-my trace", allow=["tf32", "f16-cache"], layers=range(1), html="my.html")
    assert report.startswith("PASS")
    assert "f16-cache, tf32" in report
    assert "layer 0 of 2" in report.partition("\n")[0]
    assert "PASS" in Path("my.html").read_text(encoding="utf-8")


def test_a_fault_is_an_assertion_that_leads_with_the_answer(trace: Path) -> None:
    tensors = load_file(HEALTHY)
    save_file({key: 1.5 * value if key.endswith("/logits") else value for key, value in tensors.items()}, trace)
    with pytest.raises(AssertionError, match=r"^FAIL .*\n  logits") as raised:
        layerdiff.verify(MODEL, trace)
    assert "inherited" not in str(raised.value)


def test_a_trace_that_proves_nothing_does_not_pass(trace: Path) -> None:
    save_file({"0/tokens": np.array([1, 2]), "0/unknown": np.zeros((2, 4), np.float32)}, trace)
    with pytest.raises(AssertionError, match="^INCONCLUSIVE"):
        layerdiff.verify(MODEL, trace)


def test_a_tap_that_cannot_be_judged_must_be_ignored(trace: Path) -> None:
    save_file(load_file(HEALTHY) | {"0/debug": np.ones((13, 4), np.float32)}, trace)
    with pytest.raises(AssertionError, match="^INCONCLUSIVE .*debug"):
        layerdiff.verify(MODEL, trace)
    assert "ignored: debug" in layerdiff.verify(MODEL, trace, ignore=["deb*"])


def test_no_verdict_is_no_assertion(trace: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(RuntimeError, match="^cannot read .*trace.safetensors"):
        layerdiff.verify(MODEL, trace)
    monkeypatch.setenv("LAYERDIFF", str(trace))
    with pytest.raises(RuntimeError, match="install layerdiff-cli"):
        layerdiff.verify(MODEL, HEALTHY)
