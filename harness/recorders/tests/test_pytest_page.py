"""Runs docs/pytest.md as a reader would, and with it a Triton kernel."""

import re
import runpy
from pathlib import Path
from typing import Any

import layerdiff
import pytest
from framework_ops import judged
from program import PROGRAM, ROOT

PAGE = (ROOT / "docs" / "pytest.md").read_text(encoding="utf-8")
NORM, TRITON, FORMULA = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def program(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.chdir(tmp_path)


def names(*blocks: str) -> dict[str, Any]:
    """Triton reads a kernel's source from its file."""
    Path("page.py").write_text("".join(blocks), encoding="utf-8")
    return runpy.run_path("page.py")


def test_the_torch_examples_pass() -> None:
    page = names(NORM, FORMULA)
    page["test_rms_norm"]()
    page["test_fused"]()


def test_the_triton_kernel_fails_as_shown() -> None:
    pytest.importorskip("triton")
    with pytest.raises(AssertionError) as raised:
        names(NORM, TRITON)["test_triton_norm"]()
    # On the page, … stands for figures that depend on the machine, and for lines that are left out.
    shown = " ".join(PAGE.partition("```text\n")[2].partition("```")[0].split())
    printed = " ".join(str(raised.value).split())
    assert re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("…")), printed), raised.value


def test_the_triton_kernel_passes_without_its_bug() -> None:
    pytest.importorskip("triton")
    repaired = names(NORM, TRITON.replace("max(width // 32 * 32, 32)", "width"))["triton_norm"]
    shape = {"head_dim": 100, "heads": 2, "tokens": 3}
    assert judged(layerdiff.check_op("rms_norm", repaired, activations=["f32", "f16"], shape=shape, repeats=1)) >= 2
