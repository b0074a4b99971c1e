"""Prints what layerdiff says of each fault in `reported`, beside the truth, for a reader to grade.

Each fault and its healthy twin are recorded in bf16 and given to the program that the variable LAYERDIFF names.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from layerdiff.graph.capture import capture
from reported import FAULTS, Fault
from safetensors import safe_open

#: The names of the families that need no graph start with these.
BUILT_IN = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma4")
#: A fault must change some row of its tap by more than this share of the row's length.
VISIBLE = 0.02


@dataclass(frozen=True)
class Case:
    """This is a recorded run, as the manifest lists it. A healthy twin has an empty tap."""

    name: str
    model: Path
    trace: Path
    graph: Path | None
    tap: str
    truth: str


def build(fault: Fault, folder: Path) -> tuple[Case, Case]:
    """Records the healthy twin and the faulty run, and gives them in that order."""
    model, graph = folder / "model", None
    fault.make(model)
    if not fault.family.startswith(BUILT_IN):
        graph = folder / "graph.json"
        graph.write_text(capture(str(model)).text, encoding="utf-8")
    healthy = Case(f"{fault.name}_healthy", model, folder / "healthy.safetensors", graph, "", "Nothing is wrong.")
    faulty = Case(fault.name, model, folder / "faulty.safetensors", graph, fault.tap, fault.truth)
    fault.record(model, healthy.trace, is_faulty=False)
    fault.record(model, faulty.trace, is_faulty=True)
    return healthy, faulty


def changes(healthy: Case, faulty: Case) -> Iterator[tuple[str, float]]:
    """Gives each tap that differs, in the order of recording, with the relative change of its worst row."""
    with safe_open(healthy.trace, "pt") as right, safe_open(faulty.trace, "pt") as wrong:
        for key in right.offset_keys():
            expected, found = right.get_tensor(key).double(), wrong.get_tensor(key).double()
            if not torch.equal(expected, found):
                errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
                yield key.partition("/")[2], float(errors.max())


def compare(healthy: Case, faulty: Case) -> bool:
    """Prints where a run first leaves its twin, and says whether that is visible and at the fault's tap."""
    found = list(changes(healthy, faulty))
    tap, change = found[0] if found else ("no tap", 0.0)
    is_right = fnmatchcase(tap, faulty.tap) and change > VISIBLE
    print(f"{'ok' if is_right else 'FAIL':5}{faulty.name:34}{change:12.1%} at {tap}", flush=True)
    return is_right


def verify(case: Case) -> tuple[int, dict[str, Any]]:
    """Gives the exit code and the first fault, which is empty if there is none. A refusal's reason is printed."""
    graph: list[str | Path] = ["--graph", case.graph] if case.graph else []
    line = [os.environ["LAYERDIFF"], "verify", case.model, case.trace, "--json", "--no-save", *graph]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    report: dict[str, Any] = json.loads(done.stdout) if done.stdout else {"error": done.stderr.strip()}
    if "error" in report:
        print(f"  error in {case.name}: {report['error']}")
    return done.returncode, next((fault for run in report.get("runs", []) for fault in run["faults"]), {})


def explain(fault: Fault, healthy: Case, faulty: Case) -> None:
    print(f"{fault.name} ({fault.source}, {fault.family})")
    (twin_code, alarm), (code, first) = verify(healthy), verify(faulty)
    print(f"  healthy:  exit {twin_code}" + (f" at {alarm['tap']}" if alarm else ""))
    print(f"  faulty:   exit {code} at {first.get('tap', 'no tap')}; expected {fault.tap}")
    print(f"  truth:    {fault.truth}")
    for kind in ("causes", "observed"):
        for entry in first.get(kind, []):
            print(f"  {kind + ':':10}{entry['text']}")
    print(flush=True)


def main() -> None:
    by_name = {fault.name: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="*", help="a fault; the default is all of them")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here, and list them in manifest.json")
    parser.add_argument("--twins", action="store_true", help="run no program, and check each fault against its twin")
    options = parser.parse_args()
    if unknown := set(options.name) - set(by_name):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if not options.twins and "LAYERDIFF" not in os.environ:
        parser.error("set LAYERDIFF to the program")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    cases, are_visible = list[Case](), True
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).resolve()
        for name in options.name or by_name:
            pair = build(by_name[name], work / name)
            cases += pair
            if options.twins:
                are_visible &= compare(*pair)
            else:
                explain(by_name[name], *pair)
        manifest = json.dumps([asdict(case) for case in cases], indent=2, default=str)
        (work / "manifest.json").write_text(manifest + "\n", encoding="utf-8")
    sys.exit(not are_visible)


if __name__ == "__main__":
    main()
