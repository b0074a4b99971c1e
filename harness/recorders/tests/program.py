"""The `layerdiff` program and the fixtures, as the tests use them."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
MODELS = ROOT / "fixtures" / "models"
PROGRAM = Path(os.environ.get("LAYERDIFF", ROOT / "target" / "debug" / "layerdiff")).resolve()

# The steps of four and two tokens are as wide as the fixtures have query and key heads.
STEPS = [[3, 41, 59, 26, 53, 58, 9, 79, 32, 38, 46, 27, 43], [83], [27, 95, 2, 88], [41, 9]]


def report(*arguments: str | Path) -> dict[str, Any]:
    """The JSON of a command that reaches a verdict."""
    done = subprocess.run([PROGRAM, *arguments, "--json"], capture_output=True, text=True, check=False)
    assert done.returncode != 2, done.stderr
    return json.loads(done.stdout)


def verify(model: Path, trace: Path, *options: str) -> dict[str, Any]:
    """The one run of the report."""
    (run,) = report("verify", model, trace, *options)["runs"]
    return run


def faults(run: dict[str, Any]) -> list[str]:
    return [fault["tap"] for fault in run["faults"]]


def causes(run: dict[str, Any]) -> list[str]:
    return [cause["id"] for fault in run["faults"] for cause in fault["causes"]]


def said(run: dict[str, Any]) -> str:
    """What the first fault is consistent with, and what was observed of it."""
    return "\n".join(each["text"] for each in run["faults"][0]["causes"] + run["faults"][0]["observed"])


def assert_clean(run: dict[str, Any]) -> None:
    assert (run["verdict"], run["faults"], run["unjudged"]) == ("pass", [], [])
