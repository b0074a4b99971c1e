"""Times torch's side of each row of gpu_rows.py, in bf16, and prints one JSON object."""

import argparse
import json
from collections.abc import Callable
from functools import partial

import torch
from peers import DECODE, PREFILL, Taps, feed, hook, load, median_seconds, seeded_steps, speed

# As in `layerdiff bench`, an op runs this often for each wait on the GPU.
REPEATS = 32
GROUP = 64


def per_second(device: str, work: Callable[[], object]) -> float:
    repeats = 1 if device == "cpu" else REPEATS

    def repeated() -> None:
        for _ in range(repeats):
            work()

    return repeats / median_seconds(repeated)


def random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def copy(device: str, side: int) -> float:
    """Bytes read and written in a second."""
    source, target = random(device, 2, side * side // 2)
    return float(2 * source.nbytes * per_second(device, partial(target.copy_, source)))


def int4(device: str, side: int) -> float:
    """Weights a second, for one token."""
    x, factors = random(device, 1, side), random(device, side // GROUP, side, 2)
    if device == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (side, side), dtype=torch.int32), 8)
        multiply = torch._weight_int4pack_mm_for_cpu
    else:
        codes = torch.randint(256, (side, side // 2), dtype=torch.uint8, device=device)
        packed, multiply = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    return side * side * per_second(device, partial(multiply, x, packed, GROUP, factors))


def matmul(device: str, side: int, tokens: int) -> float:
    """Multiplications and additions a second."""
    work = partial(torch.nn.functional.linear, random(device, tokens, side), random(device, side, side))
    return 2 * tokens * side * side * per_second(device, work)


def attention(device: str, tokens: int) -> float:
    """Tokens a second, with the heads of `layerdiff bench --attention` and the kernel that torch picks."""
    q, k, v = (random(device, 1, heads, tokens, 128) for heads in [32, 8, 8])
    work = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    return tokens * per_second(device, work)


def hooked(device: str, name: str) -> float:
    """Seconds for a run in which each layer and each innermost module copies its output to the host."""
    model = load(name, "bfloat16", device)
    tapped = [each for each in model.named_modules() if not list(each[1].children()) or each[0][-1:].isdigit()]
    hook(tapped, taps := Taps(), with_inputs=False)
    return median_seconds(partial(feed, model, seeded_steps(model, [PREFILL] + [1] * DECODE), taps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["device", "model", "matvec", "matmul", "tokens", "context"]:
        parser.add_argument(f"--{name}", type=str if name in ["device", "model"] else int, required=True)
    sizes = parser.parse_args()
    with torch.no_grad():
        figures = {
            "copy": copy(sizes.device, sizes.matvec),
            "int4": int4(sizes.device, sizes.matvec),
            "matmul": matmul(sizes.device, sizes.matmul, sizes.tokens),
            "attention": attention(sizes.device, sizes.context),
            "decode": speed(sizes.model, "bfloat16", sizes.device)["decode"],
            "hooked": hooked(sizes.device, sizes.model),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
