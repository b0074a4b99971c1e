"""A new user's way from the commands of docs/install.md to a wrong op, in a new environment and with no Rust."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import layerdiff
import pytest
from manual import Page
from program import PROGRAM, ROOT, STEPS
from tiny import tiny

# The tests' build of the program has other cargo features than a wheel's, so cargo would compile for minutes. maturin
# therefore gets this in place of cargo. It answers a request to build with a copy of the program under test.
CARGO = """#!{python}
import json, os, shutil, subprocess, sys

if sys.argv[1] != "rustc":
    os.execv({cargo!r}, [{cargo!r}, *sys.argv[1:]])
metadata = json.loads(subprocess.check_output([{cargo!r}, "metadata", "--no-deps", "--format-version=1"]))
(package,) = (each for each in metadata["packages"] if each["name"] == "layerdiff-cli")
(target,) = (each for each in package["targets"] if each["name"] == sys.argv[sys.argv.index("--bin") + 1])
program = shutil.copy({program!r}, os.path.join(os.path.dirname(__file__), target["name"]))
profile = dict(opt_level="0", debug_assertions=True, overflow_checks=True, test=False)
built = dict(target=target, profile=profile, features=[], filenames=[program], executable=program, fresh=True)
print(json.dumps(dict(reason="compiler-artifact", package_id=package["id"], **built)))
"""


def run(script, folder, code=0, **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("LAYERDIFF", "PYTHONPATH"))}
    # Compiling the bytecode of the installed packages would take most of the time.
    variables = inherited | {"PIP_COMPILE": "0"} | variables
    done = subprocess.run(
        script, shell=True, cwd=folder, env=variables, capture_output=True, encoding="utf-8", check=False
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def documented(page, start):
    """The one command of a page that begins with `start`."""
    (command,) = (block.text for block in Page(ROOT / "docs" / page).blocks if block.text.startswith(start))
    return command


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The folder of programs of a new virtual environment."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True, with_pip=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def in_checkout(scripts, tmp_path_factory):
    """Runs a command beside the repository's `harness`, with Rust. It gives the folder that it ran in."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "harness").symlink_to(ROOT / "harness")
    cargo = folder / "cargo"
    cargo.write_text(CARGO.format(python=sys.executable, cargo=shutil.which("cargo"), program=str(PROGRAM)))
    cargo.chmod(0o755)

    def run_there(command):
        path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
        run(command, folder, PATH=path, CARGO=str(cargo), CARGO_TARGET_DIR=str(folder / "target"))
        return folder

    return run_there


@pytest.fixture(scope="module")
def installed(scripts, in_checkout):
    """The same folder of programs, once the wheels have been built and installed."""
    folder = in_checkout(documented("install.md", "pip wheel"))
    run(documented("install.md", "pip install wheels"), folder, PATH=str(scripts))
    return scripts


def test_the_wheels_alone_find_the_wrong_op_of_the_tutorial(installed, tmp_path):
    shutil.copy(ROOT / "examples" / "gpt2-port" / "port.py", tmp_path)
    run(documented("tutorial.md", "pip install") + "python port.py", tmp_path, PATH=str(installed))
    report = run("layerdiff verify distilbert/distilgpt2 run.npz", tmp_path, code=1, PATH=str(installed))
    assert all(name in report.splitlines()[1] for name in ("attn0", "transformer.h.0.attn.c_proj"))


def test_the_package_finds_the_program_without_the_path(installed, tmp_path):
    judge = "import layerdiff; print(layerdiff.verify('builtin', 'run'))"
    script = f'{installed}/layerdiff record --backend cpu -o run >log && {installed}/python -c "{judge}"'
    assert run(script, tmp_path, PATH=str(tmp_path)).startswith("PASS")


def test_the_program_finds_the_package_without_the_path(installed, tmp_path):
    model = tiny("phi3")
    model.save_pretrained(tmp_path / "model")
    layerdiff.record(model, STEPS, tmp_path / "run")
    verify, variables = f"{installed}/layerdiff verify model run", {"PATH": str(tmp_path)}
    variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    assert run(verify, tmp_path, code=3, **variables).startswith("INCONCLUSIVE")
    # Installing torch would take minutes, so the environment borrows that of the tests.
    assert run(verify, tmp_path, PYTHONPATH=sysconfig.get_path("purelib"), **variables).startswith("PASS")


def test_both_parts_install_straight_from_a_checkout(installed, in_checkout, tmp_path):
    in_checkout("pip uninstall --yes layerdiff layerdiff-cli")
    in_checkout(documented("install.md", "pip install ./"))
    script = "layerdiff --version; python -c \"from importlib.metadata import version; print(version('layerdiff'))\""
    _, program, package = run(script, tmp_path, PATH=str(installed)).split()
    assert program == package
