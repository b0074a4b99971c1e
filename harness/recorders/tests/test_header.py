"""The C header, compiled in each language and read back with the safetensors library."""

import resource
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from program import ROOT
from safetensors import safe_open
from safetensors.torch import load_file

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-Wshadow", "-O2"]
COMPILERS = {
    "c": ["cc", "-std=c99", "-fsanitize=address,undefined", "-fno-sanitize-recover"],
    "c++": ["c++", "-std=c++11"],
    "objective-c": ["cc", "-std=c99"],
}


@pytest.fixture(scope="module", params=COMPILERS)
def program(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    compiler = [*COMPILERS[request.param], "-x", request.param]
    probe = subprocess.run([*compiler, "-fsyntax-only", "-"], input=b"int x;", capture_output=True, check=False)
    if request.param == "objective-c" and probe.returncode:
        pytest.skip("cc does not compile Objective-C")
    built, source = tmp_path_factory.mktemp("header") / "header", Path(__file__).with_name("header.c")
    subprocess.run([*compiler, *STRICT, "-I", ROOT / "harness/recorders/c", source, "-o", built], check=True)
    return built


def fill_disk() -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def run(program: Path, scenario: str, trace: Path) -> list[str]:
    """The messages of the last call and of closing."""
    limit = fill_disk if scenario == "large" else None
    return subprocess.check_output([program, scenario, trace], text=True, preexec_fn=limit).splitlines()


def test_a_trace_reads_back(program: Path, trace: Path) -> None:
    assert run(program, "healthy", trace) == ["no error"] * 2
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in load_file(trace).items()} == {
        "0/tokens": (torch.int32, [7, 8]),
        "0/positions": (torch.int32, [0, 1]),
        "0/strided": (torch.float32, [[1, 2], [3, 4]]),
        '0/"\\\né': (torch.float16, [[1], [-2]]),
        "1/tokens": (torch.int32, [9]),
        "1/positions": (torch.int32, [1]),
        "1/strided": (torch.bfloat16, [[1, -2]]),
    }
    assert safe_open(trace, "pt").metadata() == {"layerdiff_version": "1", "engine": 'a "port"', "allow": "f16-cache"}
    assert list(trace.parent.iterdir()) == [trace]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("no step", "no step has begun"),
        ("duplicate", "two taps of one name"),
        ("stride", "an argument"),
        ("overflow", "an argument"),
        ("null", "an argument"),
        ("large", "cannot write"),
    ],
)
def test_an_error_sticks_and_leaves_the_old_file(program: Path, trace: Path, scenario: str, message: str) -> None:
    trace.write_text("old")
    last, closed = run(program, scenario, trace)
    assert message in last
    assert closed == last
    assert [path.read_text() for path in trace.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("path", ["missing/trace", "folder"])
def test_a_bad_path_is_an_error(program: Path, tmp_path: Path, path: str) -> None:
    (tmp_path / "folder").mkdir()
    assert "cannot write" in run(program, "healthy", tmp_path / path)[1]
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_second_run_replaces_the_trace_under_the_rules_of_windows(language: str, trace: Path) -> None:
    """The stand-in replaces a file only when it is told to, and a call of `rename` would not link."""
    stand_in, built = trace.with_name("windows.c"), trace.with_name("header")
    stand_in.write_text("""
        #include <stdio.h>
        #include <unistd.h>
        int MoveFileExA(const char *from, const char *to, unsigned long flags) {
            return (flags & 1 || access(to, F_OK) != 0) && rename(from, to) == 0;
        }""")
    subprocess.run(["cc", "-c", stand_in, "-o", stand_in.with_suffix(".o")], check=True)
    windows = ["-D_WIN32", "-D__declspec(x)=", "-D__stdcall=", "-Drename=no_rename", stand_in.with_suffix(".o")]
    source = ["-I", ROOT / "harness/recorders/c", "-x", language, Path(__file__).with_name("header.c")]
    subprocess.run([*COMPILERS[language], *STRICT, *windows, *source, "-o", built], check=True)
    trace.write_text("old")
    assert run(built, "healthy", trace) == ["no error"] * 2
    assert load_file(trace)["1/tokens"].tolist() == [9]


def test_a_batch_has_its_lists_and_the_second_version(program: Path, trace: Path) -> None:
    assert run(program, "batch", trace) == ["no error"] * 2
    lists = {name[2:]: tensor.tolist() for name, tensor in load_file(trace).items() if name.startswith("2/")}
    assert lists == {"tokens": [7, 8, 9], "positions": [-1, 0, 2], "parents": [-1, -1, 2], "outputs": [1, 2]}
    assert safe_open(trace, "pt").metadata()["layerdiff_version"] == "2"
