"""Runs the program on a case, and holds its answer against the one that the case must get."""

import json
import re
import subprocess
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any


class Outcome(Enum):
    PASSED = "passed"
    LOCATED = "located"
    INCONCLUSIVE = "inconclusive"
    MISSED = "missed"
    FALSE_ALARM = "false alarm"
    MISPLACED = "misplaced"
    ERROR = "error"


@dataclass(frozen=True)
class Case:
    #: The line of the table that counts it.
    row: str
    dtype: str
    name: str
    #: What the program is started with.
    arguments: list[str | Path]
    #: Where the first fault must be reported. A healthy run has none.
    tap: str | None = None
    #: The id of a cause that should be listed.
    cause: str | None = None
    is_in_every_layer: bool = False


@dataclass(frozen=True)
class Result:
    case: Case
    outcome: Outcome
    detail: str = ""
    is_named: bool = False

    @property
    def is_wrong(self) -> bool:
        """Only `diff`, which has no model to replay, may be unsure of a healthy run."""
        if self.outcome is Outcome.INCONCLUSIVE:
            return self.case.tap is None and self.case.arguments[0] != "diff"
        return self.outcome in (Outcome.FALSE_ALARM, Outcome.MISPLACED, Outcome.ERROR)


def layer_of(tap: str) -> list[str]:
    return re.findall(r"layers\.\d+", tap)


def score(program: Path, case: Case) -> Result:
    done = subprocess.run([program, *case.arguments, "--json"], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1, 3):
        return Result(case, Outcome.ERROR, f"exit {done.returncode}: {done.stderr.strip()}")
    (run,) = json.loads(done.stdout)["runs"]
    if done.returncode == 3:
        return Result(case, Outcome.INCONCLUSIVE, run.get("reason") or "")
    if done.returncode == 1:
        return score_faults(case, run["faults"])
    if not run["judged"]:
        return Result(case, Outcome.ERROR, "a pass with nothing judged")
    return Result(case, Outcome.MISSED if case.tap else Outcome.PASSED)


def score_faults(case: Case, faults: list[dict[str, Any]]) -> Result:
    first, causes = faults[0]["tap"], [cause["id"] for cause in faults[0]["causes"]]
    detail = f"{first} {causes}"
    if case.tap is None:
        return Result(case, Outcome.FALSE_ALARM, detail)
    if case.arguments[0] == "diff":  # A small error may stand out only some taps later, so the layer counts.
        return Result(case, Outcome.LOCATED if layer_of(first) == layer_of(case.tap) else Outcome.MISPLACED, detail)
    elsewhere = [fault["tap"] for fault in faults if layer_of(fault["tap"]) != layer_of(first)]
    if elsewhere and not case.is_in_every_layer:
        return Result(case, Outcome.FALSE_ALARM, f"{detail}, and also {elsewhere[0]}")
    if first != case.tap:
        return Result(case, Outcome.MISPLACED, detail)
    return Result(case, Outcome.LOCATED, detail, is_named=case.cause in causes)
