"""Times each command on a small input and on one ten times as large, through the program, the library and Python."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import layerdiff
import torch
from processor_time import processor_seconds
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"hidden_size": 640, "intermediate_size": 1728, "num_attention_heads": 10, "num_key_value_heads": 2}
Job = Callable[[], object]


@dataclass
class Inputs:
    """Most jobs grow with `size`, which counts tokens or cases. Those that read only a model grow with `deep`'s layers."""

    size: int
    model: Path
    deep: Path
    trace: Path
    output: Path

    def tokens(self) -> list[int]:
        return list(range(1, self.size + 1))

    def steps(self) -> list[list[int]]:
        return [self.tokens()[:-1], self.tokens()[-1:]]


def write_model(folder: Path, layers: int) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2", num_hidden_layers=layers, vocab_size=6000, **SIZES)
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    return folder


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)


def commands(inputs: Inputs) -> dict[str, list[object]]:
    model, cpu, tokens = inputs.model, ["--backend", "cpu"], ["--tokens", ",".join(map(str, inputs.tokens()))]
    steps = [*cpu, *tokens, "--steps", f"{inputs.size - 1},1"]
    return {
        "check": [model, *steps],
        "record": [model, *steps, "-o", inputs.output],
        "verify": [model, inputs.trace],
        "diff": [inputs.trace, inputs.trace],
        "show": [inputs.trace],
        **{f"bisect {kind}": [model, *cpu, *tokens] for kind in ["width", "batch", "speculative", "lifecycle"]},
        "bench": [model, *cpu, "--prefill", inputs.size],
        "ops": ["attention", *cpu, "--cases", inputs.size],
        "weights": [inputs.deep],
        "graph": [inputs.deep, "-o", inputs.output],
    }


def python_jobs(program: str, inputs: Inputs) -> dict[str, Job]:
    def norm(x: Any, weight: Any, eps: float = 1e-5) -> Any:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    def watch() -> None:
        with layerdiff.watch(model, inputs.output), torch.no_grad():
            model(torch.tensor([inputs.tokens()]))

    model = AutoModelForCausalLM.from_pretrained(inputs.model, dtype="bfloat16")
    engine = shlex.join([sys.executable, "-m", "layerdiff.engine", str(inputs.model)])
    return {
        "record": partial(layerdiff.record, model, inputs.steps(), inputs.output),
        "watch": watch,
        "verify": partial(layerdiff.verify, inputs.model, inputs.trace),
        "serve": partial(run, program, "check", inputs.model, "--engine", engine, "--steps", f"{inputs.size - 1},1"),
        "check_op": partial(layerdiff.check_op, "rms_norm", norm, cases=inputs.size),
        "check_formula": partial(
            layerdiff.check_formula, norm, norm, {"x": "tokens, width", "weight": "width"}, cases=inputs.size
        ),
        "graph": partial(run, sys.executable, "-m", "layerdiff.graph", inputs.deep, "-o", inputs.output),
    }


def jobs(options: argparse.Namespace, inputs: Inputs) -> Iterator[tuple[str, Job]]:
    for name, arguments in commands(inputs).items():
        yield f"`{name}` | Program", partial(run, options.layerdiff, *name.split(), *arguments)
        model = inputs.deep if inputs.deep in arguments else inputs.model
        yield (
            f"`{name}` | Library",
            partial(run, options.library, name, model, inputs.size, inputs.trace, inputs.output),
        )
    for name, job in python_jobs(options.layerdiff, inputs).items():
        yield f"`{name}` | Python", job


def timed(job: Job, output: Path) -> float:
    output.unlink(missing_ok=True)
    return processor_seconds(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layerdiff", default="target/release/layerdiff", help="the program")
    parser.add_argument("--library", required=True, help="what `cargo bench --bench library --no-run` names")
    options = parser.parse_args()
    os.environ["LAYERDIFF"] = options.layerdiff
    with tempfile.TemporaryDirectory() as temporary:
        folder, by_size = Path(temporary), []
        model, output = write_model(folder / "model", 3), folder / "output"
        for factor in [1, 10]:
            deep = write_model(folder / f"deep-{factor}", 6 * factor)
            inputs = Inputs(100 * factor, model, deep, folder / f"{factor}.safetensors", output)
            layerdiff.record(AutoModelForCausalLM.from_pretrained(model), inputs.steps(), inputs.trace)
            by_size.append(dict(jobs(options, inputs)))
        print("| Job | Through | Small | Large | Growth |\n|---|---|---|---|---|")
        for name in by_size[0]:
            small, large = (timed(each[name], output) for each in by_size)
            print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
