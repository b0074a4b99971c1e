"""Counts the families of transformers that layerdiff judges rightly, through the graphs that it reads from them.

Each family gets a tiny random model. It is right if its healthy runs in f32 and bf16 pass with nothing unjudged, and if
two faults in bf16 are each located in their layer: attention scores that are a quarter too large, and a residual that
is 5% too large. The exit code is 1 after a false alarm or a wrong pass, or if fewer are right than --at-least.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any
from unittest.mock import patch

import layerdiff
import torch
import transformers
import zoo
from layerdiff.graph.capture import capture

# The first step is longer than any window, chunk or indexer's budget in the zoo.
STEPS = [list(range(5, 118, 6)), [40], [41], [9, 90, 33, 72, 150]]
ATTENTION = "eager_attention_forward"


class Outcome(Enum):
    RIGHT = "right"
    NOT_COVERED = "not covered"
    FALSE_ALARM = "false alarm"
    WRONG_PASS = "wrong pass"
    ERROR = "error"
    #: The engine is known to compute another model than transformers, and fails where it does so.
    DISAGREES = "disagreeing"
    #: transformers cannot build or run the tiny model, so the family does not count.
    NOT_BUILT = "not built"


Problem = tuple[Outcome, str]


@dataclass(frozen=True)
class Subject:
    """A family's checkpoint, and the program that judges runs of it."""

    program: Path
    folder: Path
    graph: Path
    #: Where each run is recorded in turn.
    trace: Path

    def report(self, command: str, *arguments: str | Path) -> dict[str, Any]:
        line = [self.program, command, self.folder, *arguments, "--graph", self.graph, "--json", "--no-save"]
        return dict(json.loads(subprocess.run(line, capture_output=True, check=False).stdout))

    def verified(self) -> dict[str, Any]:
        """The one run of the report on the trace."""
        report = self.report("verify", self.trace)
        if "error" in report:
            raise RuntimeError(report["error"])
        return dict(report["runs"][0])


def layer_of(path: str) -> str:
    """The first number in the path of a module or a tap."""
    return "".join(re.findall(r"\.(\d+)", path)[:1])


@contextmanager
def sharper_attention(model: Any) -> Iterator[str | None]:
    """Gives the faulty layer, which is the last that calls transformers' shared attention function, if any does."""
    source, callers = sys.modules[type(model).__module__], list[torch.nn.Module]()
    if not (attend := getattr(source, ATTENTION, None)):
        yield None
        return

    def watched(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        callers.append(module)
        return attend(module, *args, **kwargs)

    def faulty(module: torch.nn.Module, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return attend(module, query * 1.25 if module is callers[-1] else query, *args, **kwargs)

    with patch.object(source, ATTENTION, watched), torch.no_grad():
        model(torch.tensor(STEPS[:1]))
    with patch.object(source, ATTENTION, faulty):
        yield next((layer_of(path) for path, module in model.named_modules() if module in callers[-1:]), None)


@contextmanager
def larger_residual(model: Any) -> Iterator[str | None]:
    def add(_module: object, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        extra = 0.05 * (args[0] if args else kwargs["hidden_states"])
        return (result[0] + extra, *result[1:]) if isinstance(result, tuple) else result + extra

    layer = next(module for path, module in model.named_modules() if re.fullmatch(r"\D*\.1", path))
    with layer.register_forward_hook(add, with_kwargs=True):
        yield "1"


def healthy(subject: Subject, label: str) -> Iterator[Problem]:
    """What is wrong with the verdict on a trace that has no fault."""
    run = subject.verified()
    if run["faults"]:
        yield Outcome.FALSE_ALARM, f"{label}: {run['faults'][0]['tap']}"
    elif run["verdict"] != "pass" or run["unjudged"]:
        yield Outcome.NOT_COVERED, f"{label}: {run['verdict']}, with {len(run['unjudged'])} taps unjudged"


def planted(subject: Subject, label: str, layer: str) -> Iterator[Problem]:
    """What is wrong with the verdict on a trace that has a fault in `layer`."""
    run = subject.verified()
    if run["verdict"] == "pass":
        yield Outcome.WRONG_PASS, label
    elif not run["faults"] or layer_of(run["faults"][0]["tap"]) != layer:
        yield Outcome.NOT_COVERED, f"{label} is not located"


def with_transformers(subject: Subject) -> Iterator[Problem]:
    for dtype in (torch.float32, torch.bfloat16):
        layerdiff.record(model := zoo.load(subject.folder, dtype), STEPS, subject.trace)
        yield from healthy(subject, str(dtype))
    for fault in (sharper_attention, larger_residual):
        with fault(model) as layer:
            if layer is not None:
                layerdiff.record(model, STEPS, subject.trace)
                yield from planted(subject, fault.__name__, layer)


def with_backends(subject: Subject, backends: str) -> Iterator[Problem]:
    report = subject.report("check", "--backend", backends, "--steps", ",".join(str(len(step)) for step in STEPS))
    if report.get("verdict") != "pass":
        yield Outcome.NOT_COVERED, f"check: {report.get('error') or report['verdict']}"
    elif any(run["filled_in"] for run in report["runs"]):
        yield Outcome.NOT_COVERED, "check: the reference fills in for a backend"


def outcome(family: str, seed: int, work: Path, problems: Callable[[Subject], list[Problem]]) -> Problem:
    """A wrong verdict counts before anything that is only not covered."""
    subject = Subject(Path(os.environ["LAYERDIFF"]), work / family, work / "graph.json", work / "run.safetensors")
    try:
        zoo.make(family, seed, subject.folder)
    except Exception as error:  # noqa: BLE001 (each family fails in its own way)
        return Outcome.NOT_BUILT, f"{type(error).__name__}: {error}"
    try:
        subject.graph.write_text(capture(str(subject.folder)).text, encoding="utf-8")
        found = problems(subject)
    except Exception as error:  # noqa: BLE001 (from transformers, the capture, the recorder or the program)
        return Outcome.ERROR, f"{type(error).__name__}: {error}"
    return min(found, key=lambda each: each[0] is Outcome.NOT_COVERED, default=(Outcome.RIGHT, ""))


def main() -> None:
    parser = argparse.ArgumentParser(prog="accuracy/run families", description=__doc__)
    parser.add_argument("family", nargs="*", help="a model_type; the default is all of them")
    parser.add_argument("--seed", type=int, default=0, help="draws the weights and some of the sizes")
    parser.add_argument("--check", metavar="BACKENDS", help="also require that `check` passes on these, as in cpu,wgpu")
    parser.add_argument("--at-least", type=int, default=0, metavar="N", help="the fewest families that must be right")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def problems(subject: Subject) -> list[Problem]:
        found = list(with_transformers(subject))
        return list(with_backends(subject, options.check)) if options.check and not found else found

    chosen = options.family or zoo.families()
    count(chosen, lambda family, work: outcome(family, options.seed, work, problems), options.at_least)


def count(families: list[str], judge: Callable[[str, Path], Problem], at_least: int) -> None:
    """Judges each family in a folder of its own, prints those that are not right and the totals, and exits."""
    counts = Counter[Outcome]()
    for family in families:
        with tempfile.TemporaryDirectory() as work:
            result, detail = judge(family, Path(work))
        counts[result] += 1
        if result is not Outcome.RIGHT:
            print(f"{result.value:13}{family:24}{' '.join(detail.split())[:140]}", flush=True)
    built = counts.total() - counts[Outcome.NOT_BUILT]
    judged = [f"{number} {each.value}" for each, number in counts.most_common() if each is not Outcome.NOT_BUILT]
    print(f"Of {built} families: {', '.join(judged)}")
    sys.exit(counts[Outcome.RIGHT] < at_least or counts[Outcome.FALSE_ALARM] + counts[Outcome.WRONG_PASS] > 0)


if __name__ == "__main__":
    main()
