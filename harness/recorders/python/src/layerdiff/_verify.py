"""Judging a trace from a test, through the `layerdiff` program."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping

from layerdiff._sink import Names, listed

Path = str | os.PathLike[str]

FAULT, INCONCLUSIVE = 1, 3


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(str(int(number)) for number in numbers)


def find_program() -> str:
    """The program that LAYERDIFF names, or else the one that pip installed for this Python, or else that on the PATH."""
    chosen = os.environ.get("LAYERDIFF")
    folders = None if chosen else os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    name = chosen or "layerdiff"
    program = shutil.which(name, path=folders)
    if program is None:
        remedy = "install layerdiff-cli with pip or cargo, or set LAYERDIFF to the program's path"
        raise RuntimeError(f"cannot find the program {name}; {remedy}")
    return program


def environment() -> dict[str, str]:
    """Makes the program capture graphs with this interpreter and this package, unless the user has chosen another."""
    variables = dict(os.environ)
    if not variables.get("LAYERDIFF_PYTHON") and sys.executable:
        variables["LAYERDIFF_PYTHON"] = sys.executable
        # The package may be on `sys.path` without being installed.
        folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        if not folder.endswith(("site-packages", "dist-packages")):
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, variables.get("PYTHONPATH")]))
    return variables


def verify(
    model: Path,
    trace: Path | Iterable[Path] | None = None,
    *,
    graph: Path | None = None,
    trust_remote_code: bool = False,
    allow: Names = (),
    ignore: Iterable[str] = (),
    activations: str | None = None,
    layers: range | None = None,
    html: Path | None = None,
    tokens: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
    names: Mapping[str, str] | None = None,
    greedy: bool = False,
    generated_from: int | None = None,
    prompt: str | Iterable[int] | None = None,
    generated: Iterable[int] | None = None,
    search_seconds: float | None = None,
) -> str:
    """Judges every op in `trace`, and returns the report if all are right.

        layerdiff.verify("./checkpoint", "run.safetensors")

    A wrong op, or a tap that cannot be judged, raises AssertionError with the report. If there is no verdict at
    all, as for a missing file, it raises RuntimeError. The options are those of `layerdiff verify`, and
    `names` is its `--map`, as in `{"blk{N}": "model.layers.{N}"}`. The program is the one that the variable
    LAYERDIFF names, or else the one in this Python's environment or on the PATH.

    A tensor-parallel run has a list of traces, one for each rank. With no trace, it judges the ids that an engine has `generated` greedily after `prompt`, which is a text or ids:

        layerdiff.verify("./checkpoint", prompt=[504, 3575, 282], generated=[4649, 314, 7042])

    For a family with no built-in graph, this interpreter reads one from transformers, unless `graph` names a file.
    It runs a checkpoint's own code only with `trust_remote_code`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    program = find_program()
    if layers is not None and layers.step != 1:
        raise ValueError(f"layers must be consecutive, and {layers} is not")
    if (trace is None) == (generated is None) or (prompt is None) != (generated is None):
        raise ValueError("give either a trace, or both prompt and generated")
    if prompt is not None and not isinstance(prompt, str):
        tokens, prompt = prompt, None
    options = {
        "allow": ",".join(listed(allow)),
        "graph": graph and os.fspath(graph),
        "activations": activations,
        "layers": None if layers is None else f"{layers.start}..{layers.stop}",
        "html": html and os.fspath(html),
        "tokens": None if tokens is None else _joined(tokens),
        "steps": None if steps is None else _joined(steps),
        "prompt": prompt,
        "generated": None if generated is None else _joined(generated),
        "generated-from": None if generated_from is None else str(generated_from),
        "search-seconds": None if search_seconds is None else str(search_seconds),
    }
    flags = [f"--{flag}={value}" for flag, value in options.items() if value]
    flags += [f"--ignore={pattern}" for pattern in ([ignore] if isinstance(ignore, str) else ignore)]
    flags += [f"--map={theirs}={ours}" for theirs, ours in (names or {}).items()]
    flags += ["--trust-remote-code"] if trust_remote_code else []
    flags += ["--greedy"] if greedy else []
    traces: list[Path] = [trace] if isinstance(trace, str | os.PathLike) else list(trace or ())
    command = [program, "verify", *flags, "--", *(os.fspath(path) for path in (model, *traces))]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", env=environment(), check=False
    )
    if done.returncode in (FAULT, INCONCLUSIVE):
        # The answer ends at the first empty line. The figures after it would push it off the screen.
        raise AssertionError(done.stdout.partition("\n\n")[0])
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip().removeprefix("error: ") or f"{program} ended with {done.returncode}")
    return done.stdout
