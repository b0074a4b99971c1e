"""Runs docs/metal-port.md as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from program import PROGRAM, ROOT


def test_the_page_prints_what_it_shows(tmp_path: Path) -> None:
    for folder in ("fixtures", "harness"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    search = os.pathsep.join([str(PROGRAM.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    codes = []
    page = (ROOT / "docs" / "metal-port.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        lines = block.splitlines()
        if language in ("c", "python"):
            (tmp_path / lines[0].split()[1]).write_text(block)
        elif language == "console":
            script = "\n".join(line.removeprefix("$ ") for line in lines if line.startswith("$ "))
            environment = {**os.environ, "PATH": search}
            done = subprocess.run(
                ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, check=False
            )
            assert done.stderr == b""
            codes.append(done.returncode)
            # On the page, … stands for figures that depend on the machine, and for lines that are left out.
            shown = " ".join(" ".join(line for line in lines if not line.startswith("$ ")).split())
            printed = " ".join(done.stdout.decode().split())
            assert re.match(".*".join(re.escape(part.strip()) for part in shown.split("…")), printed), (
                done.stdout.decode()
            )
    assert codes == [1, 1, 0]
