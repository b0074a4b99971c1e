"""The rows of `compare.py gpu`. With `--rehearse` they run on the CPU with small sizes, and their figures mean nothing."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from compare import DECODE, STEPS, Benchmarks, Word, output, seconds


@dataclass
class Sizes:
    device: str
    model: str
    # The side of the matvec's matrix, which no cache holds.
    matvec: int
    # The side of the prefill's matrix, and its tokens.
    matmul: int
    tokens: int
    # The tokens of attention's prefill.
    context: int


ON_GPU = Sizes("cuda", "llama-8b", matvec=32768, matmul=8192, tokens=512, context=2048)
REHEARSAL = Sizes("cpu", "llama-135m", matvec=256, matmul=256, tokens=9, context=32)


def rows(benchmarks: Benchmarks) -> Iterator[tuple[str, str, str, float, float]]:
    """Each row's work, its peer, the unit, and our figure and the peer's."""
    sizes = REHEARSAL if benchmarks.options.rehearse else ON_GPU
    backend, script = sizes.device, Path(__file__).with_name("gpu_peers.py")
    theirs = output(sys.executable, script, *(f"--{name}={value}" for name, value in asdict(sizes).items()))

    def bench(*arguments: Word) -> Any:
        return benchmarks.bench(backend, "--activations", "bf16", *arguments)

    for kind in ["q4_0", "affine4", "q4_k"]:
        matvec = bench("--formats", kind, "--side", sizes.matvec, "--prefill", 1, "--decode", 4)
        # Each of these takes about 4.5 bits a weight, as torch's does with groups of 64.
        read, work = matvec["decode"] * matvec["weights"] * 4.5 / 8e9, f"{backend} matvec, {kind}"
        yield work, "A copy", "GB/s", read, theirs["copy"] / 1e9
        yield work, "torch's int4 kernel", "GB/s", read, theirs["int4"] * 4.5 / 8e9

    matmul = bench("--formats", "bf16", "--side", sizes.matmul, "--prefill", sizes.tokens, "--decode", 1)
    work = f"{backend} bf16 matmul, {sizes.tokens} tokens"
    yield work, "cuBLAS", "TFLOP/s", 2 * matmul["prefill"] * matmul["weights"] / 1e12, theirs["matmul"] / 1e12
    attention = bench("--attention", "--prefill", sizes.context, "--decode", 1)
    work = f"{backend} bf16 attention, {sizes.context:,} tokens"
    yield work, "torch's SDPA", "tok/s", attention["prefill"], theirs["attention"]

    model, size = benchmarks.random(sizes.model, "Q4_0"), sizes.model.removeprefix("llama-").upper()
    ours = bench(model, "--prefill", sizes.tokens)
    yield f"{backend} decode, {size}, Q4_0", "transformers, bf16", "tok/s", ours["decode"], theirs["decode"]
    options = ["--backend", backend, "--steps", STEPS, "--activations", "bf16"]
    took = seconds(
        *benchmarks.layerdiff("record", model, *options, "-o", benchmarks.folder / "gpu.safetensors"), runs=1
    )
    yield f"{backend} `record`, {size}", "transformers with hooks", "s", took, theirs["hooked"]
    if benchmarks.options.llama_cuda:
        for phase, speed in benchmarks.llama(benchmarks.options.llama_cuda, model, sizes.tokens, DECODE).items():
            yield f"{backend} {phase}, {size}, Q4_0", "llama.cpp, CUDA", "tok/s", ours[phase], speed

    if sizes is ON_GPU and ours["device"].split(",")[0] not in benchmarks.wgpu_device():
        sys.exit(f"wgpu's first adapter is not {ours['device']}; install its Vulkan driver")
    # A short prefill, since only the steps after it are compared.
    short: list[Word] = [model, "--activations", "bf16", "--prefill", sizes.tokens // 4]
    short += ["--decode", DECODE] if sizes is ON_GPU else ["--decode", 1, "--runs", 1]
    on_wgpu, on_cuda = (benchmarks.bench(name, *short)["decode"] for name in ["wgpu", backend])
    yield f"wgpu decode, {size}, Q4_0", backend, "tok/s", on_wgpu, on_cuda
