#!/usr/bin/env python3
"""Plants one small change at a time in our WGSL and CUDA sources, and reports which the op suite catches.

Each mutant is swapped in with `layerdiff ops --kernel`, so nothing is rebuilt. CUDA runs through cuda-on-host.
It exits with 1 if the suite kills under 95% of the mutants that change a result.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Each extension's folder and backend.
LANGUAGES = {"wgsl": ("backends/wgpu/src/kernels", "wgpu"), "cu": ("backends/cuda/src/kernels", "cuda-on-host")}


def swaps(*pairs: str) -> list[tuple[str, str]]:
    """Each pair is a binary operator and its replacement."""
    return [(f"(?<= ){re.escape(old)}(?= )", new) for old, new in map(str.split, pairs)]


CHANGES = {
    "barriers": [(r"(workgroupBarrier|storageBarrier|__syncthreads)\(\);", "")],
    "bounds": swaps("< <=", "<= <", "> >=", ">= >") + [(r"\bmin\(", "max("), (r"\bmax\(", "min(")],
    "indices": [(r"(?<![\w.])(?<![eEp]-)\d+(?=u?\b(?![.\d]))", "{successor}"), (r"\.x\b", ".y"), (r"\.y\b", ".x")],
    "shifts": swaps(">> <<", "<< >>"),
    "operators": swaps("+ -", "- +", "* +", "/ *", "% /", "& |", "| &", "== !=", "&& ||", "|| &&", "+= ="),
}
# The trials that a file's mutants get, where fewer will do than all that run it. A kill there is the suite's.
TRIALS = {
    "common": "rms_norm,soft_cap,silu,gelu,gelu_tanh,sigmoid,scale,mul,select,router_weights,conv,gated_delta,"
    "embed::f16,embed::bf16,attention",
    "embed": "embed::f32,embed::affine3",
    "matmul": "matmul::f32,matmul::q4_0",
    "decoders": "embed",
}
SECONDS = 300


@dataclass(frozen=True)
class Mutant:
    file: Path
    kind: str
    start: int
    end: int
    new: str

    def text(self) -> str:
        source = self.file.read_text()
        return source[: self.start] + self.new + source[self.end :]

    def __str__(self) -> str:
        source = self.file.read_text()
        line, column = source.count("\n", 0, self.start) + 1, self.start - source.rfind("\n", 0, self.start)
        return f"{self.file.relative_to(ROOT)}:{line}:{column} {source[self.start : self.end]!r} -> {self.new!r}"


def mutants_of(file: Path, kind: str) -> Iterator[Mutant]:
    # Comments, bindings and directives are blanked, so that places stay as they are.
    code = re.sub(r"//.*|^(@group|#).*", lambda found: " " * len(found[0]), file.read_text(), flags=re.MULTILINE)
    for pattern, new in CHANGES[kind]:
        for found in re.finditer(pattern, code):
            successor = int(found[0]) + 1 if found[0].isdigit() else None
            yield Mutant(file, kind, found.start(), found.end(), new.format(successor=successor))


def sample(extension: str, count: int, seed: int) -> list[Mutant]:
    """The kinds take turns, so that rare ones, such as barriers, are all there."""
    files = sorted((ROOT / LANGUAGES[extension][0]).rglob(f"*.{extension}"))
    files = [file for file in files if file.stem != "marker"]
    kinds = [[mutant for file in files for mutant in mutants_of(file, kind)] for kind in CHANGES]
    for mutants in kinds:
        random.Random(seed).shuffle(mutants)
    return [mutant for mutant in chain(*zip_longest(*kinds)) if mutant][:count]


def run_suite(program: str, file: Path, text: str, more: tuple[str, ...]) -> tuple[str, Any]:
    """What came of the trials with `text` in place of `file`, and the digests of their outputs if they passed."""
    folder, backend = LANGUAGES[file.suffix[1:]]
    name = file.relative_to(ROOT / folder).with_suffix("").as_posix()
    trials = [TRIALS[key] for key in TRIALS if name.split("/")[0] == key]
    with tempfile.NamedTemporaryFile("w", suffix=file.suffix) as copy:
        copy.write(text)
        copy.flush()
        command = [program, "ops", *trials, "--backend", backend, "--kernel", f"{name}={copy.name}", *more]
        try:
            ran = subprocess.run(
                [*command, "--repeats=1", "--fail-fast", "--json"], capture_output=True, timeout=SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return "killed (hangs)", None
    if ran.returncode < 0:
        return "killed (crashes)", None
    report = json.loads(ran.stdout)
    if ran.returncode == 0:
        return "passed", [trial["digest"] for trial in report["runs"][0]["trials"]]
    if ran.returncode == 1:
        return f"killed by {report['runs'][0]['faults'][0]['tap']}", None
    error = report.get("error", "")
    if re.search(r"\.(wgsl|cu):\d+", error):
        return "does not compile", None
    if "a kernel failed" in error:
        return "killed (fails to run)", None
    sys.exit(f"{' '.join(command)} could not run: {error}")


@cache
def baseline(program: str, file: Path, more: tuple[str, ...]) -> Any:
    outcome, digests = run_suite(program, file, file.read_text(), more)
    return digests if outcome == "passed" else sys.exit(f"{file} does not pass as it is: {outcome}")


def try_mutant(program: str, mutant: Mutant) -> str:
    outcome, digests = run_suite(program, mutant.file, mutant.text(), ())
    if outcome != "passed":
        return outcome
    if digests != baseline(program, mutant.file, ()):
        return "SURVIVED, with other bits within rounding"
    # Equal bits on the default cases may be a gap in them, so other values and more shapes are tried.
    more = ("--seed=1", "--cases=60")
    outcome, digests = run_suite(program, mutant.file, mutant.text(), more)
    if digests != baseline(program, mutant.file, more):
        return f"SURVIVED, and changes a result of other cases ({outcome})"
    return "changes no result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=str(ROOT / "target/debug/layerdiff"), help="a built layerdiff")
    parser.add_argument("--count", type=int, default=80, help="mutants in each language")
    parser.add_argument("--language", choices=LANGUAGES, action="append", help="[default: both]")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    tally: Counter[str] = Counter()
    for extension in arguments.language or LANGUAGES:
        for mutant in sample(extension, arguments.count, arguments.seed):
            outcome = try_mutant(arguments.program, mutant)
            tally[re.split(r" by |,| \(", outcome)[0].lower()] += 1
            print(f"{mutant.kind:10}{mutant}: {outcome}", flush=True)
    changing = tally["killed"] + tally["survived"]
    print(f"{tally['killed']} of the {changing} mutants that change a result were killed")
    print(f"{tally['changes no result']} more change no result, and {tally['does not compile']} do not compile")
    sys.exit(tally["killed"] < 0.95 * changing or changing == 0)


if __name__ == "__main__":
    main()
