"""`layerdiff.check_formula`, as a user's test calls it."""

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import layerdiff
import mlx.core as mx
import pytest
import torch
from framework_ops import judged
from layerdiff.graph.errors import CaptureError
from program import PROGRAM
from torch.nn import functional

ROWS = "tokens, width"


@pytest.fixture(autouse=True)
def program(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.chdir(tmp_path)


def gated_norm(x: Any, gate: Any, weight: Any) -> Any:
    gated = x * functional.silu(gate)
    return gated * (gated.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weight)


def clamped_swiglu(x: Any) -> Any:
    gate, up = x.chunk(2, -1)
    return gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)


def add_and_project(x: Any, residual: Any, matrix: Any) -> Any:
    return x + residual, functional.linear(x + residual, matrix).relu()


GATED = {"x": ROWS, "gate": ROWS, "weight": "width"}
FORMULAS = [
    (gated_norm, GATED),
    (clamped_swiglu, {"x": "tokens, 2 * width"}),
    (add_and_project, {"x": ROWS, "residual": ROWS, "matrix": "outputs, width"}),
]


def rounding_once(formula: Callable[..., Any], factor: float = 1.0) -> Callable[..., Any]:
    @wraps(formula)
    def kernel(**tensors: Any) -> Any:
        results = formula(**{name: each.float() for name, each in tensors.items()})
        return [(factor * each).to(tensors["x"].dtype) for each in (results if type(results) is tuple else [results])]

    return kernel


@pytest.mark.parametrize(("formula", "shapes"), FORMULAS)
def test_a_kernel_may_round_once_or_after_each_op(formula: Any, shapes: dict[str, str]) -> None:
    assert judged(layerdiff.check_formula(formula, rounding_once(formula), shapes, repeats=1, activations="bf16")) >= 15
    assert judged(layerdiff.check_formula(formula, formula, shapes, repeats=1, seed=1)) >= 40


@pytest.mark.parametrize(("formula", "shapes"), FORMULAS)
@pytest.mark.parametrize(("activations", "factor"), [("f32", 1.0001), ("bf16", 1.03)])
def test_a_small_error_is_found(formula: Any, shapes: dict[str, str], activations: str, factor: float) -> None:
    with pytest.raises(AssertionError, match="^FAIL"):
        layerdiff.check_formula(
            formula, rounding_once(formula, factor), shapes, activations=activations, fail_fast=True
        )


def test_a_bug_is_shrunk_and_its_line_reproduces_it() -> None:
    def mine(x: Any, gate: Any, weight: Any, width: int, out: Any) -> None:
        out.copy_(gated_norm(x, gate, weight))
        out[:, 32:width] = gated_norm(x, gate, weight - 1)[:, 32:]

    with pytest.raises(AssertionError, match="shrunk to: gated_norm in f32, 1 token, width 33") as raised:
        layerdiff.check_formula(gated_norm, mine, GATED)
    (line,) = re.findall(r"reproduce: (.*)", str(raised.value))
    with pytest.raises(AssertionError, match="^FAIL.*\n.*1 token, width 33"):
        eval(line)
    assert judged(eval(line, {"layerdiff": layerdiff, "gated_norm": gated_norm, "mine": gated_norm})) == 1


def test_an_mlx_kernel_is_held_against_torch() -> None:
    def formula(x: Any, factor: Any) -> Any:
        return (x * factor).softmax(-1)

    def naive(x: Any, factor: Any) -> Any:
        return mx.exp(x * factor) / mx.exp(x * factor).sum(-1, keepdims=True)

    shapes = {"x": "tokens, 2, width", "factor": "width"}
    layerdiff.check_formula(
        formula, lambda x, factor: mx.softmax(x * factor, -1, precise=True), shapes, framework="mlx"
    )
    with pytest.raises(AssertionError, match="^FAIL"):
        layerdiff.check_formula(formula, naive, shapes, framework="mlx", activations="f32", fail_fast=True)


def test_a_formula_with_no_right_answer_does_not_pass() -> None:
    with pytest.raises(AssertionError, match="(?s)^INCONCLUSIVE.*no right answer"):
        layerdiff.check_formula(lambda x: (-1 - x.abs()).log(), lambda x: x, {"x": ROWS})


@pytest.mark.parametrize(
    ("formula", "shape", "error", "message"),
    [
        (lambda x: x.cumsum(1), ROWS, CaptureError, "as it has torch's cumsum"),
        (lambda x: x - x.mean(0), ROWS, CaptureError, "mean over several tokens"),
        (lambda x: x if x[0, 0] > 0 else -x, ROWS, CaptureError, "no graph can be read"),
        (lambda x: x.argmax(1), ROWS, CaptureError, "no tensor of floats"),
        (lambda x: x @ x, ROWS, CaptureError, "no graph can be read|raised RuntimeError"),
        (lambda x: x / len(x), ROWS, RuntimeError, "does not compute the graph that was read from it"),
        (lambda x: x, "width, tokens", ValueError, "is no shape for x"),
        (lambda x: x, "width", ValueError, "would have no input"),
        (lambda x, eps: x, ROWS, TypeError, "takes `eps`, which has no shape"),
    ],
)
def test_what_cannot_be_captured_is_no_verdict(formula: Any, shape: str, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        layerdiff.check_formula(formula, lambda x: x, {"x": shape})
