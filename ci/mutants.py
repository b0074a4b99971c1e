#!/usr/bin/env python3
"""Plants one small change at a time in the kernels of launch files, and reports which the op suite catches.

A launch file's folder is copied, and each change is made in the copy, so it must hold the sources. CUDA runs through
cuda-on-host. It exits with 1 if the suite kills under 95% of the mutants that change a result.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def swaps(*pairs: str) -> list[tuple[str, str]]:
    """Each pair is a binary operator and its replacement."""
    return [(f"(?<= ){re.escape(old)}(?= )", new) for old, new in map(str.split, pairs)]


CHANGES = {
    "barriers": [(r"(workgroupBarrier|storageBarrier|__syncthreads|threadgroup_barrier)\([^()]*\);", ";")],
    "bounds": swaps("< <=", "<= <", "> >=", ">= >") + [(r"\bmin\(", "max("), (r"\bmax\(", "min(")],
    "indices": [(r"(?<![\w.])(?<![eEp]-)\d+(?=u?\b(?![.\d]))", "{successor}"), (r"\.x\b", ".y"), (r"\.y\b", ".x")],
    "shifts": swaps(">> <<", "<< >>"),
    "operators": swaps("+ -", "- +", "* +", "/ *", "% /", "& |", "| &", "== !=", "&& ||", "|| &&", "+= ="),
}


@dataclass(frozen=True)
class Target:
    """Some lines of a source file, and the launch file that runs them."""

    launch: Path
    source: Path
    lines: range


@dataclass(frozen=True)
class Mutant:
    target: Target
    kind: str
    start: int
    end: int
    new: str

    def text(self) -> str:
        source = self.target.source.read_text()
        return source[: self.start] + self.new + source[self.end :]

    def __str__(self) -> str:
        source = self.target.source.read_text()
        line, column = source.count("\n", 0, self.start) + 1, self.start - source.rfind("\n", 0, self.start)
        return f"{self.target.source.name}:{line}:{column} {source[self.start : self.end]!r} -> {self.new!r}"


def source_of(launch: Path) -> str:
    return str(tomllib.loads(launch.read_text())["source"])


def target_of(argument: str) -> Target:
    found = re.fullmatch(r"(.+)=(.+):(\d+)-(\d+)", argument)
    if found is None:
        return Target(Path(argument), Path(argument).parent / source_of(Path(argument)), range(sys.maxsize))
    return Target(Path(found[1]), Path(found[1]).parent / found[2], range(int(found[3]), int(found[4]) + 1))


def mutants_of(target: Target, kind: str) -> Iterator[Mutant]:
    # Comments, bindings, attributes and directives are blanked, so that places stay as they are.
    inert = r"//.*|^(@group|#|template).*|\[\[.*?\]\]"
    code = re.sub(inert, lambda found: " " * len(found[0]), target.source.read_text(), flags=re.MULTILINE)
    for pattern, new in CHANGES[kind]:
        for found in re.finditer(pattern, code):
            successor = int(found[0]) + 1 if found[0].isdigit() else None
            if code.count("\n", 0, found.start()) + 1 in target.lines:
                yield Mutant(target, kind, found.start(), found.end(), new.format(successor=successor))


def in_turn(lists: list[list[Mutant]]) -> list[Mutant]:
    return [mutant for mutant in chain(*zip_longest(*lists)) if mutant]


def sample(target: Target, seed: int) -> list[Mutant]:
    """The kinds take turns, so that rare ones, such as barriers, are all there."""
    kinds = [list(mutants_of(target, kind)) for kind in CHANGES]
    shuffler = random.Random(f"{seed} {target.launch.name}")
    for mutants in kinds:
        shuffler.shuffle(mutants)
    shuffler.shuffle(kinds)
    return in_turn(kinds)


def run_suite(program: str, target: Target, text: str, more: tuple[str, ...]) -> tuple[str, Any]:
    """What came of the trials with `text` in place of the source, and the digests of their outputs if they passed."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(target.launch.parent, copy, dirs_exist_ok=True)
        (copy / target.source.relative_to(target.launch.parent)).write_text(text)
        backend = ["--backend=cuda-on-host"] if source_of(target.launch).endswith(".cu") else []
        command = [program, "ops", f"--kernel={Path(copy, target.launch.name)}", *backend, *more]
        ran = subprocess.run([*command, "--repeats=1", "--fail-fast", "--json"], capture_output=True, check=False)
    report = json.loads(ran.stdout)
    if ran.returncode == 0:
        return "passed", [trial["digest"] for trial in report["runs"][0]["trials"]]
    if ran.returncode == 1:
        causes = [cause["id"] for cause in report["runs"][0]["faults"][0]["causes"]]
        return f"killed by {', '.join(causes) or 'its values'}", None
    return f"gets no verdict ({report.get('error', 'inconclusive')[-150:]})", None


@cache
def baseline(program: str, target: Target, more: tuple[str, ...]) -> Any:
    outcome, digests = run_suite(program, target, target.source.read_text(), more)
    return digests if outcome == "passed" else sys.exit(f"{target.launch} does not pass as it is: {outcome}")


def try_mutant(program: str, mutant: Mutant) -> str:
    # A kernel that fails unchanged would seem to have every mutant killed.
    unchanged = baseline(program, mutant.target, ())
    outcome, digests = run_suite(program, mutant.target, mutant.text(), ())
    if outcome != "passed":
        return outcome
    if digests != unchanged:
        return "SURVIVED, with other bits within rounding"
    # Equal bits on the default cases may be a gap in them, so other values and more shapes are tried.
    more = ("--seed=1", "--cases=24")
    outcome, digests = run_suite(program, mutant.target, mutant.text(), more)
    if digests != baseline(program, mutant.target, more):
        return f"SURVIVED, and changes a result of other cases ({outcome})"
    return "changes no result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets",
        nargs="*",
        type=target_of,
        metavar="LAUNCH[=SOURCE:FIRST-LAST]",
        help="a launch file, and perhaps the file and the lines that its kernel runs [default: the examples]",
    )
    parser.add_argument("--program", default=str(ROOT / "target/debug/layerdiff"), help="a built layerdiff")
    parser.add_argument("--count", type=int, default=100, help="mutants that change a result")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    examples = [target_of(str(launch)) for launch in sorted(ROOT.glob("examples/kernels/*/*.toml"))]
    tally: Counter[str] = Counter()
    for mutant in in_turn([sample(target, arguments.seed) for target in arguments.targets or examples]):
        outcome = try_mutant(arguments.program, mutant)
        tally[re.split(r" by |,| \(", outcome)[0].lower()] += 1
        print(f"{mutant.kind:10}{mutant}: {outcome}", flush=True)
        if tally["killed"] + tally["survived"] == arguments.count:
            break
    changing = tally["killed"] + tally["survived"]
    print(f"{tally['killed']} of the {changing} mutants that change a result were killed")
    print(f"{tally['changes no result']} more change no result, and {tally['gets no verdict']} get no verdict")
    sys.exit(tally["killed"] < 0.95 * changing or changing == 0)


if __name__ == "__main__":
    main()
