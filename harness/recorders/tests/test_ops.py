"""`layerdiff.check_op`, as a user's test calls it."""

import re
from pathlib import Path
from typing import Any

import framework_ops
import layerdiff
import mlx.core as mx
import pytest
import torch
from framework_ops import OPS, check, judged, mlx_attention, mlx_matmul, torch_attention, torch_matmul, torch_rms_norm
from program import PROGRAM


@pytest.fixture(autouse=True)
def program(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.chdir(tmp_path)


def failure(trial: str, function: Any, **options: Any) -> str:
    """The report of a run that fails, on one line."""
    with pytest.raises(AssertionError, match="^FAIL") as raised:
        layerdiff.check_op(trial, function, **options)
    return " ".join(str(raised.value).split())


@pytest.mark.parametrize(("framework", "op"), OPS)
def test_the_frameworks_own_ops_pass(framework: str, op: str) -> None:
    # With this seed, MLX's attention shows that it rounds its scale to f16, which is no fault.
    assert check(framework, op, repeats=1, seed=2) >= 30


def torch_norm_of_whole_tiles(x: Any, weight: Any, eps: float) -> Any:
    summed = x[:, : max(x.shape[1] // 32 * 32, 32)].float()
    return (x * (summed.square().sum(1, keepdim=True) / x.shape[1] + eps).rsqrt() * weight).to(x.dtype)


def mlx_norm_with_its_own_eps(x: Any, weight: Any, eps: float) -> Any:
    return mx.fast.rms_norm(x, weight, 1e-3)


def torch_attention_with_heads_in_turn(q: Any, k: Any, v: Any, scale: float, mask: Any) -> Any:
    k, v = (each.repeat(1, q.shape[1] // each.shape[1], 1, 1) for each in (k, v))
    return torch_attention(q, k, v, scale, mask)


def mlx_attention_without_a_mask(q: Any, k: Any, v: Any, scale: float) -> Any:
    return mlx_attention(q, k, v, scale, None)


def torch_matmul_of_whole_tiles(x: Any, weight: Any, bias: Any) -> Any:
    end = max(x.shape[1] // 64 * 64, 64)
    return torch_matmul(x[:, :end], weight[:, :end], bias)


def mlx_matmul_without_its_bias(x: Any, weight: Any, bias: Any) -> Any:
    return mlx_matmul(x, weight, None)


@pytest.mark.parametrize(
    ("trial", "function", "smallest"),
    [
        ("rms_norm", torch_norm_of_whole_tiles, "rms_norm in f32, 1 token of 33 values"),
        ("rms_norm", mlx_norm_with_its_own_eps, "rms_norm in f32, 1 token of 1 value"),
        ("attention", torch_attention_with_heads_in_turn, "attention in f32, 1 token of 4 values, heads 4, kv_heads 2"),
        ("attention", mlx_attention_without_a_mask, "attention in f32, 2 tokens of 1 value"),
        ("matmul::f32", torch_matmul_of_whole_tiles, "matmul in f32, 1 token of 65 values, 1 by 65 weights"),
        ("matmul::f32", mlx_matmul_without_its_bias, "matmul in f32, 1 token of 1 value, 1 by 1 weights"),
    ],
)
def test_a_planted_bug_is_shrunk_and_its_line_reproduces_it(trial: str, function: Any, smallest: str) -> None:
    framework = function.__name__.partition("_")[0]
    report = failure(trial, function, framework=framework, repeats=1)
    assert f"shrunk to: {smallest}" in report
    (line,) = re.findall(r'reproduce: (layerdiff.check_op.*?"\))', report)
    with pytest.raises(AssertionError, match="^FAIL"):
        eval(line)
    right = getattr(framework_ops, f"{framework}_{trial.partition('::')[0]}")
    assert judged(eval(line, {"layerdiff": layerdiff, function.__name__: right})) == 1


def leaves_a_value(a: Any, b: Any, out: Any) -> None:
    out[:, :100] = (a + b)[:, :100]


def writes_past_a_row(a: Any, b: Any, out: Any) -> None:
    out.as_strided((len(out), out.shape[1] + 1), out.stride()).zero_()
    torch.add(a, b, out=out)


def writes_far_away(a: Any, b: Any, out: Any) -> None:
    out.copy_(a + b).as_strided((1,), (1,), out.storage_offset() - 5000).zero_()


def writes_to_an_input(a: Any, b: Any, out: Any) -> None:
    out.copy_(a + b)
    b.zero_()


def reads_past_a_row(a: Any, b: Any) -> Any:
    return a + b + 0 * a.as_strided(a.shape, a.stride(), a.storage_offset() + 1)


def ignores_the_stride(a: Any, b: Any) -> Any:
    return a.as_strided(a.shape, (a.shape[1], 1)) + b


def drops_an_axis(a: Any, b: Any) -> Any:
    return (a + b).squeeze()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (leaves_a_value, "of the output never written"),
        (writes_past_a_row, "the kernel writes outside its output"),
        (writes_far_away, "memory before a buffer"),
        (writes_to_an_input, "the kernel writes to an input"),
        (reads_past_a_row, "the kernel reads outside its inputs"),
        (ignores_the_stride, "a stride wider than a row"),
        (drops_an_axis, "returned float32 [132], where float32 [1, 132] is expected"),
    ],
)
def test_a_misuse_of_memory_or_shape_is_a_fault(function: Any, cause: str) -> None:
    assert cause in failure("add", function, fail_fast=True)


def test_a_write_to_a_weight_is_a_fault() -> None:
    def mine(x: Any, weight: Any, eps: float) -> Any:
        return torch_rms_norm(x, weight.neg_(), eps).neg()

    assert "`weight`, or the memory beside it, changed" in failure("rms_norm", mine, fail_fast=True)


def test_an_exception_is_a_fault_with_its_smallest_case_and_its_traceback() -> None:
    def mine(a: Any, b: Any) -> Any:
        assert a.shape[1] <= 40, "too wide"
        return a + b

    report = failure("add", mine)
    assert "shrunk to: add in f32, 1 token of 41 values" in report
    assert re.search(r"test_ops.py.*in mine assert a.shape.*AssertionError: too wide", report)
    assert "function.py" not in report


def test_storage_has_the_type_and_printing_does_no_harm(capfd: pytest.CaptureFixture[str]) -> None:
    def mine(x: Any) -> Any:
        print(x.dtype, x.element_size(), flush=True)
        return torch.nn.functional.silu(x)

    layerdiff.check_op("silu", mine, activations=["f16", "bf16"], cases=0)
    assert {*capfd.readouterr().out.splitlines()} == {"torch.float16 2", "torch.bfloat16 2"}


def test_a_setting_that_is_not_taken_declines_its_cases() -> None:
    def plain(x: Any, theta: float, start: int) -> Any:
        return mx.fast.rope(
            x.swapaxes(0, 1), x.shape[2], traditional=False, base=theta, scale=1, offset=start
        ).swapaxes(0, 1)

    def tables(x: Any, cos: Any, sin: Any, rotary_dim: int) -> Any:
        (a, b), cos, sin = x[..., :rotary_dim].chunk(2, 2), cos[:, None], sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., rotary_dim:]], 2).to(x.dtype)

    some = layerdiff.check_op("rope", plain, framework="mlx", activations="f16", repeats=1)
    every = layerdiff.check_op("rope", tables, activations="f16", repeats=1)
    assert re.match(r"PASS .*\d+ declined", some) and judged(every) >= judged(some) > 0
    assert "no parameter `scaling`" in some and "no parameter `rotary_dim`" in some and "declined" not in every


def test_packed_weights_come_as_they_are_stored() -> None:
    def mine(x: Any, codes: Any, scales: Any, biases: Any, group: int) -> Any:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        return mx.quantized_matmul(x.astype(mx.float32), codes, scales, biases, group_size=group, bits=4).astype(
            x.dtype
        )

    assert judged(layerdiff.check_op("matmul::affine4", mine, framework="mlx", activations="bf16", repeats=1)) >= 4


def test_indices_go_in_and_come_out_as_integers() -> None:
    def weights(logits: Any, ids: Any, renormalise: bool) -> Any:
        chosen = logits.float().softmax(1).gather(1, ids.long())
        return (chosen / chosen.sum(1, keepdim=True) if renormalise else chosen).to(logits.dtype)

    assert judged(layerdiff.check_op("top_k", lambda logits, count: logits.topk(count).indices, cases=0)) > 0
    assert judged(layerdiff.check_op("router_weights", weights, cases=0)) > 0


def test_a_setting_may_be_a_word() -> None:
    def mine(x: Any, function: str, run: int) -> Any:
        return getattr(torch, {"max": "amax", "min": "amin"}.get(function, function))(x.unflatten(1, (-1, run)), 2)

    assert "declined" not in layerdiff.check_op("reduce", mine, activations="f32", cases=0)


def test_a_run_that_judges_nothing_does_not_pass() -> None:
    def declines(x: Any) -> Any:
        raise layerdiff.Declined("every width")

    with pytest.raises(AssertionError, match=r"(?s)^INCONCLUSIVE.*declined for: every width"):
        layerdiff.check_op("silu", declines)
    with pytest.raises(AssertionError, match=r"(?s)^INCONCLUSIVE.*no parameter `eps`"):
        layerdiff.check_op("rms_norm", lambda x, weight: x)


@pytest.mark.parametrize(
    ("trial", "function", "options", "error", "message"),
    [
        ("rms_norm", lambda x, w, eps: x, {}, TypeError, "takes `w`, which rms_norm does not have; it has eps, out, w"),
        ("add", lambda a, y: a, {}, TypeError, "must take `b`"),
        ("silu", lambda x: x.T, {}, TypeError, r"returned float32 \[132, 25\], where float32 \[25, 132\]"),
        ("silu", lambda x: None, {}, TypeError, "returned NoneType"),
        ("silu", lambda x, out: x, {"framework": "mlx"}, TypeError, "cannot write to an array"),
        ("conv", lambda x: x, {}, ValueError, "no op that check_op can call"),
        ("matmul::q9", lambda x: x, {}, RuntimeError, "no trial is named"),
        ("silu", lambda x: x, {"sed": 1}, RuntimeError, "unexpected argument '--sed'"),
        ("silu", lambda x: x, {"backend": "cpu"}, RuntimeError, "cannot be used with"),
    ],
)
def test_a_misuse_is_no_verdict(trial: str, function: Any, options: Any, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        layerdiff.check_op(trial, function, **options)
