# layerdiff passes this to `python -c`, with the argument `describe`, or `capture` and those of `layerdiff.graph`.
import sys

# Python would import from the current folder, which may be a checkpoint that brings code of its own.
sys.path[:] = [folder for folder in sys.path if folder]

import hashlib
import importlib.util
import os
import runpy


def describe() -> None:
    """Prints what changes whenever a package that the capture runs does. It imports none of them, as that is slow."""
    digest = hashlib.sha256(sys.version.encode())
    # Each package comes with the part of it that must be there, and the part that is looked at.
    for package, needed, part in (("layerdiff", "graph", ""), ("transformers", "", ""), ("torch", "", "version.py")):
        spec = importlib.util.find_spec(package)
        home = os.path.dirname(spec.origin) if spec and spec.origin else None
        if home is None or not os.path.exists(os.path.join(home, needed)):
            sys.exit(f"it does not have {package}.{needed}".rstrip("."))
        root = os.path.join(home, part)
        paths = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]
        for path in sorted(path for path in [root, *paths] if path.endswith(".py")):
            status = os.stat(path)
            digest.update(ascii((path, status.st_size, status.st_mtime_ns)).encode())
    print(digest.hexdigest())


if sys.argv.pop(1) == "describe":
    describe()
else:
    runpy.run_module("layerdiff.graph", run_name="__main__", alter_sys=True)
