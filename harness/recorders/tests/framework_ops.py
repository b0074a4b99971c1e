"""torch's and MLX's own ops, as `layerdiff.check_op` calls them. Run this file to test them on many seeds."""

import re
import sys
from typing import Any

import layerdiff
import mlx.core as mx
from torch.nn import functional


def torch_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    return functional.rms_norm(x, weight.shape, weight, eps)


def torch_layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def torch_attention(q: Any, k: Any, v: Any, scale: float, mask: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def torch_matmul(x: Any, weight: Any, bias: Any) -> Any:
    return functional.linear(x, weight, bias)


def mlx_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    return mx.fast.rms_norm(x, weight, eps)


def mlx_layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return mx.fast.layer_norm(x, weight, bias, eps)


def mlx_attention(q: Any, k: Any, v: Any, scale: float, mask: Any) -> Any:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


def mlx_matmul(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


OPS = [(framework, op) for framework in ("torch", "mlx") for op in ("rms_norm", "layer_norm", "attention", "matmul")]


def judged(report: str) -> int:
    """The number of cases that a pass has judged."""
    found = re.match(r"(?s)PASS .*?([\d,]+) cases?", report)
    assert found, report
    return int(found[1].replace(",", ""))


def check(framework: str, op: str, **options: Any) -> int:
    return judged(layerdiff.check_op(op, globals()[f"{framework}_{op}"], framework=framework, no_save=True, **options))


if __name__ == "__main__":
    for framework, op in OPS:
        cases = sum(check(framework, op, seed=seed, repeats=1) for seed in range(int(sys.argv[1])))
        print(framework, op, cases, flush=True)
