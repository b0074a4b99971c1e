"""Runs README.md and docs/*.md as a reader would, and follows their links.

The blocks of a page run in order in one empty folder. A page that has `<!-- uses: PATH... -->` finds copies of those
paths of the repository there, under their last names.

| A block | Is |
|---|---|
| `console` | Run. `$ ` starts a command, in a shell of its own, and the other lines are its stderr and then its stdout. `...` stands for any text. Numbers may differ, except in names and the whole ones of a finding. The exit code must be that of the verdict shown, or else 0 |
| `sh` | Run, and must succeed |
| `python` | Run with the names of the page's earlier Python blocks. The `test_` functions that it defines are called |
| `rust` | A doctest, so harness/layerdiff/src/lib.rs must include the page |
| `text`, `json`, `toml` | An illustration |
| After `<!-- file: NAME -->` | Written to that file |
| After `<!-- from: PATH -->` | An excerpt of that file, which another test compiles or runs |
| After `<!-- tested by: PATH... -->` | Left to those tests or scripts, which must name what it calls |
| After `<!-- needs: GPU -->` or `<!-- needs: Mac -->` | Not run |
"""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pytest
from manual import Block, Page, missing
from program import PROGRAM, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTESTS = ROOT / "harness" / "layerdiff" / "src" / "lib.rs"
EXIT_CODES = {r'\bFAIL|"fail"': 1, r"^error: ": 2, r'^INCONCLUSIVE|"inconclusive"': 3}

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """The current folder, which is empty, with `layerdiff` and this Python on the PATH."""
    programs, folder = tmp_path / "bin", tmp_path / "page"
    programs.mkdir()
    folder.mkdir()
    (programs / "layerdiff").symlink_to(PROGRAM)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep)
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    # Two pages may each have a module of the same name.
    for module in folder.glob("*.py"):
        sys.modules.pop(module.stem, None)


def run_shell(block: Block, script: str, shown: str | None) -> None:
    if "$LLAMA_PREFIX" in script and "LLAMA_PREFIX" not in os.environ:
        pytest.skip("the rest of the page needs llama.cpp: install micromamba, or set LLAMA_PREFIX to its folder")
    if "TRITON_INTERPRET" in script:
        pytest.importorskip("triton")
    shell = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=False)
    printed = done.stderr + done.stdout
    context = f"{block.place}: `{script}` exited with {done.returncode} and printed:\n{printed}"
    if shown is not None and (lacking := missing(shown, printed, is_output=True)):
        pytest.fail(f"{context}\nIt differs from the page at: {lacking}", pytrace=False)
    codes = (code for verdict, code in EXIT_CODES.items() if re.search(verdict, shown or "", re.MULTILINE))
    if done.returncode != (expected := next(codes, 0)):
        pytest.fail(f"{context}\nWhat the page shows has the exit code {expected}.", pytrace=False)


def run_python(block: Block, names: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Runs the block in this process, which has already paid for importing the frameworks."""
    # Tracebacks and Triton read a function's source from its file.
    source = folder.parent / f"{block.place.replace(':', '-')}.py"
    source.write_text(block.text, encoding="utf-8")
    defined = runpy.run_path(str(source), names, "__main__")
    for name, test in defined.items():
        if name.startswith("test_") and test is not names.get(name):
            test(*[folder for _ in inspect.signature(test).parameters])
    return defined


@each_page
def test_the_page_runs_as_shown(path: Path, folder: Path) -> None:
    page, names = Page(path), {}
    for used in (ROOT / name for name in page.uses):
        (shutil.copytree if used.is_dir() else shutil.copy)(used, folder / used.name)
    for block in page.blocks:
        if name := block.marks.get("file"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(block.text, encoding="utf-8")
        elif block.marks:
            continue
        elif block.language == "console":
            for command, shown in block.commands():
                run_shell(block, command, shown)
        elif block.language == "sh":
            run_shell(block, block.text, None)
        elif block.language == "python":
            names = run_python(block, names, folder)


def called(block: Block) -> list[str]:
    """The programs that a block of commands starts, or the names of layerdiff that a block of code uses."""
    if block.language not in ("console", "sh"):
        return re.findall(r"(?<=\blayerdiff\.)\w+|\b[A-Z]\w+(?=::)", block.text)
    commands = [command for command, _ in block.commands()] if block.language == "console" else [block.text]
    return re.findall(r"^(?:\w+=\S* )*([\w./-]+)", "\n".join(commands).replace("\\\n", " "), re.MULTILINE)


def problems(path: Path, block: Block) -> Iterator[str]:
    """The reasons why nothing would notice if the block were wrong."""
    for mark, value in block.marks.items():
        if mark == "from":
            # The excerpt may be a doctest, whose lines are comments.
            source = re.sub(r"(?m)^\s*//[/!]", "", (ROOT / value).read_text(encoding="utf-8"))
            if lacking := missing(re.sub(r"(?m)^\s*//[/!]", "", block.text), source, is_output=False):
                yield f"{value} does not have: {lacking}"
        elif mark == "tested by":
            tests = value + "".join((ROOT / name).read_text(encoding="utf-8") for name in value.split())
            yield from (f"{value} never names {name}" for name in called(block) if Path(name).name not in tests)
        elif mark != "file" and (mark, value) not in (("needs", "GPU"), ("needs", "Mac")):
            yield f"`{mark}: {value}` is not a mark"
    if block.marks:
        return
    if block.language == "rust":
        if f'/{path.relative_to(ROOT).as_posix()}")' not in DOCTESTS.read_text(encoding="utf-8"):
            yield f"no doctest runs this; include the page in {DOCTESTS.relative_to(ROOT)}"
    elif block.language in ("text", "json", "toml"):
        if re.search(r"^\$ ", block.text, re.MULTILINE):
            yield "a command belongs in a console block, which is run"
    elif block.language not in ("console", "sh", "python"):
        yield f"a `{block.language}` block cannot be run, so it needs a mark"


@each_page
def test_every_block_is_run_or_marked(path: Path) -> None:
    assert [f"{block.place}: {problem}" for block in Page(path).blocks for problem in problems(path, block)] == []


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_every_link_resolves(path: Path) -> None:
    broken = []
    for link in (urlsplit(link) for link in Page(path).links):
        target = path.parent / unquote(link.path) if link.path else path
        if not link.scheme and (not target.exists() or (link.fragment and link.fragment not in Page(target).anchors)):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize(
    ("shown", "printed", "is_same"),
    [
        ("relative error 1.5e0, 3,755 times", "relative error -2.25e-1,\n  12 times", True),
        ("FAIL  cpu\n...\nend", "FAIL  cpu\nmore\nend", True),
        ("FAIL  cpu", "FAIL  cpu\nmore", False),
        ("FAIL  cpu\n...", "a warning\nFAIL  cpu", False),
        ("FAIL  3 of 6 ops", "FAIL  4 of 6 ops", False),
        ("model.layers.2.mlp in f16", "model.layers.3.mlp in f16", False),
        ("...\nsecond\n...\nfirst\n...", "first\nsecond", False),
        ("", "anything", False),
    ],
)
def test_only_figures_and_ellipses_may_differ(shown: str, printed: str, is_same: bool) -> None:
    assert (missing(shown, printed, is_output=True) is None) == is_same
