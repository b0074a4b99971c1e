"""Times layerdiff and its peers side by side, and prints the rows of docs/performance.md. It needs Linux."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from processor_time import processor_seconds
from random_model import write_gguf, write_mlx

PREFILL, DECODE = 128, 16
STEPS, WIDTHS = f"{PREFILL},1x{DECODE}", [PREFILL] + [1] * DECODE
THREADS = len(os.sched_getaffinity(0))
INCONCLUSIVE = 3
TAPS = {"all taps": "*", "layer outputs": "*[0-9]", "logits": "lm_head"}
Word = str | int | Path


@dataclass
class Row:
    work: str
    peer: str
    unit: str
    ours: float
    theirs: float

    def __str__(self) -> str:
        """The ratio is above 1 where layerdiff does better."""
        ratio = self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours
        ours, theirs = (f"{float(f'{value:.3g}'):,g} {self.unit}" for value in (self.ours, self.theirs))
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | {ratio:.2f} |"


def output(*command: Word, may_be_inconclusive: bool = False) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    if done.returncode and not (may_be_inconclusive and done.returncode == INCONCLUSIVE):
        sys.exit(f"{command} ended with {done.returncode}:\n{(done.stdout + done.stderr).decode()[-2000:]}")
    return json.loads(done.stdout)


def peer(*arguments: Word) -> list[Word]:
    return [sys.executable, Path(__file__).with_name("peers.py"), *arguments]


def seconds(*command: Word, runs: int = 5, may_be_inconclusive: bool = False) -> float:
    """The median for the whole process, after one run that fills the page cache."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        output(*command, may_be_inconclusive=may_be_inconclusive)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def megabytes(*command: Word) -> float:
    """The peak of the memory that no file backs."""
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.002)
    return peak / 1024


@dataclass
class Benchmarks:
    options: argparse.Namespace
    folder: Path

    def layerdiff(self, *arguments: Word) -> list[Word]:
        return [self.options.layerdiff, *arguments, "--json"]

    def random(self, model: str, kind: str) -> Path:
        path = self.folder / (f"{model}-mlx" if kind == "MLX 4-bit" else f"{model}-{kind}.gguf")
        if not path.exists():
            write_mlx(model, path) if kind == "MLX 4-bit" else write_gguf(model, path, kind)
        return path

    def trace(self, model: str | Path, widths: list[int], taps: str = "all taps") -> Path:
        path = self.folder / f"{Path(model).name}-{sum(widths)}-{taps}.safetensors"
        if not path.exists():
            output(*peer("record", model, path, TAPS[taps], *widths))
        return path

    def bench(self, backend: str, *arguments: Word) -> Any:
        timing = output(*self.layerdiff("bench", "--backend", backend, *arguments))["timings"][0]
        return timing["speeds"][0] | {"device": timing["device"]}

    def llama(self, program: str, model: Path, prefill: int, decode: int) -> dict[str, float]:
        def speed(*work: Word) -> float:
            tests = output(program, "-m", model, *work, "-r", 3, "-t", THREADS, "-o", "json")
            return float(statistics.median(tests[0]["samples_ts"]))

        return {"prefill": speed("-p", prefill, "-n", 0), "decode": speed("-p", 0, "-n", decode, "-d", prefill)}

    def wgpu_device(self) -> str:
        return str(self.bench("wgpu", "--prefill", 1, "--decode", 1)["device"])

    def verdicts(self) -> Iterator[Row]:
        for model in self.options.models:
            for taps in TAPS:
                name, trace = Path(model).name, self.trace(model, WIDTHS, taps)
                verify, hooks = self.layerdiff("verify", model, trace), peer("hooks", model, trace)
                theirs = statistics.median(output(*hooks)["seconds"] for _ in range(3))
                # In 16 bits, logits alone are often inconclusive.
                took = partial(seconds, *verify, may_be_inconclusive=taps == "logits")
                yield Row(f"`verify`, {name}, {taps}", "Hooks", "s", took(), theirs)
                yield Row("… with `--no-drift`", "Hooks", "s", took("--no-drift"), theirs)
                if taps == "all taps":
                    yield Row("… its memory", "Hooks", "MB", megabytes(*verify), megabytes(*hooks))
                    check = ["check", model, "--backend", "cpu", "--steps", STEPS, "--activations", "bf16"]
                    yield Row(f"`check --backend cpu`, {name}", "Hooks", "s", seconds(*self.layerdiff(*check)), theirs)

    def families(self) -> Iterator[Row]:
        def per_product(family: str) -> float:
            model = self.folder / family
            count = output(*peer("save", family, model))["multiply-adds"] * (PREFILL + DECODE)
            return float(1e12 * seconds(*self.layerdiff("verify", model, self.trace(model, WIDTHS))) / count)

        dense = per_product("qwen3")
        for family, kind in [("qwen3_moe", "experts"), ("qwen3_5_text", "delta layers"), ("olmo2", "a captured graph")]:
            yield Row(f"`verify` with {kind}, a multiply-add", "Dense", "ps", per_product(family), dense)

    def record(self) -> Iterator[Row]:
        for model in self.options.models:
            times = output(*peer("recording", model, self.folder / "recorded.safetensors"))
            yield Row(
                f"`layerdiff.record`, {Path(model).name}", "The plain run", "s", times["recorded"], times["plain"]
            )

    def bisect(self) -> Iterator[Row]:
        model = self.options.models[-1]
        width = self.layerdiff("bisect", "width", model, "--backend", "cpu")
        yield Row(f"`bisect width`, {Path(model).name}", "The aim", "s", seconds(*width, runs=3), 6.5 / 3)
        yield Row("… its memory", "The aim", "MB", megabytes(*width), 2000 / 3)

    def large(self) -> Iterator[Row]:
        check = self.layerdiff("check", self.random("gemma-4-e4b", "MLX 4-bit"), "--backend", "cpu")
        took = processor_seconds(partial(output, *check))
        yield Row("`check`, Gemma 4 E4B's sizes, processor time", "The aim", "s", took, 100)

    def long(self) -> Iterator[Row]:
        model = self.options.models[0]
        verify = self.layerdiff("verify", model, self.trace(model, [2048]))
        theirs = output(*peer("limit", model, 2048))["seconds"]
        yield Row(f"`verify`, {Path(model).name}, 2,048 tokens", "The limit", "s", seconds(*verify, runs=1), theirs)
        yield Row("… with `--no-drift`", "The limit", "s", seconds(*verify, "--no-drift", runs=1), theirs)

    def cpu(self) -> Iterator[Row]:
        for kind in ["F16", "Q8_0", "Q4_0", "Q4_K", "MLX 4-bit"]:
            ours, their_kind = self.bench("cpu", self.random("llama-1b", kind)), kind.replace("MLX 4-bit", "Q4_0")
            theirs = self.llama(self.options.llama_cpu, self.random("llama-1b", their_kind), PREFILL, DECODE)
            for phase, speed in theirs.items():
                yield Row(f"cpu {phase}, 1B, {kind}", f"llama.cpp, {their_kind}", "tok/s", ours[phase], speed)
            if kind == "F16":
                speeds = [output(*peer("speed", "llama-1b", dtype, "cpu")) for dtype in ["float32", "bfloat16"]]
                best = max(speed["decode"] for speed in speeds)
                yield Row("cpu decode, 1B, F16", "transformers' best", "tok/s", ours["decode"], best)

    def llvmpipe(self) -> Iterator[Row]:
        if "llvmpipe" not in self.wgpu_device():
            sys.exit("wgpu's first adapter is not llvmpipe; set VK_ICD_FILENAMES to Mesa's lvp_icd file")
        model = self.random("llama-135m", "Q4_0")
        ours = self.bench("wgpu", model, "--prefill", 32, "--decode", 2)
        # llama.cpp passes over a device that is no GPU unless it is named.
        os.environ["GGML_VK_VISIBLE_DEVICES"] = "0"
        for phase, speed in self.llama(self.options.llama_vulkan, model, 32, 2).items():
            yield Row(f"wgpu {phase}, 135M, Q4_0", "llama.cpp, Vulkan", "tok/s", ours[phase], speed)

    def gpu(self) -> Iterator[Row]:
        from gpu_rows import rows

        return (Row(*row) for row in rows(self))


def main() -> None:
    needs = dict.fromkeys(["verdicts", "long", "record", "bisect"], "models")
    needs |= dict.fromkeys(["families", "large", "gpu"], "layerdiff") | {"cpu": "llama_cpu", "llvmpipe": "llama_vulkan"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=needs)
    parser.add_argument("--layerdiff", default="target/release/layerdiff", help="the program")
    parser.add_argument("--models", nargs="+", metavar="FOLDER", help="checkpoints that transformers can run")
    for backend in ["cpu", "vulkan", "cuda"]:
        parser.add_argument(f"--llama-{backend}", metavar="PROGRAM", help=f"a llama-bench built for {backend}")
    parser.add_argument("--rehearse", action="store_true", help="try the gpu group on the CPU, with small sizes")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the random models and traces there")
    options = parser.parse_args()
    os.environ.update(RAYON_NUM_THREADS=str(THREADS), OMP_NUM_THREADS=str(THREADS))
    for group in options.groups:
        if not getattr(options, needs[group]):
            parser.error(f"{group} needs --{needs[group].replace('_', '-')}")
    with tempfile.TemporaryDirectory() as temporary:
        benchmarks = Benchmarks(options, options.keep or Path(temporary))
        benchmarks.folder.mkdir(parents=True, exist_ok=True)
        print("| Work | layerdiff | Peer | The peer's | Ratio |\n|---|---|---|---|---|")
        for group in options.groups:
            for row in getattr(benchmarks, group)():
                print(row, flush=True)


if __name__ == "__main__":
    main()
