"""Fails unless every crate in Cargo.lock, on every platform, may be shipped under permissive terms."""

import json
import re
import subprocess
import sys
from pathlib import Path

PERMISSIVE = {"Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "CDLA-Permissive-2.0", "ISC", "MIT", "Unicode-3.0", "Zlib"}


def is_permissive(expression: str) -> bool:
    """Of an SPDX expression, in which older crates write `/` for OR."""
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_permissive(inner[1]) else "other")
    choices = re.split(" OR |/", expression)
    return any(all(part.strip() in PERMISSIVE for part in choice.split(" AND ")) for choice in choices)


def main() -> None:
    command = ["cargo", "metadata", "--quiet", "--locked", "--all-features", "--format-version=1"]
    crates = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))["packages"]
    refused = [f"{c['name']} {c['version']}: {c['license']}" for c in crates if not is_permissive(c["license"] or "")]
    if refused:
        sys.exit("\n".join(["these crates have no permissive licence:", *refused]))
    print(f"{len(crates)} crates have permissive licences")


if __name__ == "__main__":
    main()
