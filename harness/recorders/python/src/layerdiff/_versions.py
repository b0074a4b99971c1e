"""The oldest versions of the frameworks that each job works with. docs/install.md and pyproject.toml state them too."""

import re
import sys

Version = tuple[int, ...]

MIN_TRANSFORMERS = (4, 51)
#: Earlier versions of transformers 5 give the graphs of many families, but not those with experts or recurrent layers.
MIN_TRANSFORMERS_FOR_GRAPHS = (5, 20)
#: Earlier ones can be recorded, but cannot merge the caches of a batch.
MIN_MLX_LM = (0, 31, 2)


def version_of(module: str) -> Version:
    """That of a module which has been imported."""
    return tuple(map(int, re.findall(r"\d+", sys.modules[module].__version__)[:3]))


def too_old(module: str, oldest: Version) -> str | None:
    """What to tell the user, if the imported `module` is older than `oldest`."""
    if version_of(module) >= oldest:
        return None
    name, needed = module.replace("_", "-"), ".".join(map(str, oldest))
    return f"layerdiff needs {name} {needed} or later for this, and has {sys.modules[module].__version__}; upgrade it"
