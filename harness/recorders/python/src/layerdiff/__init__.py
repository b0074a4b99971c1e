"""Records an engine's activations as a trace that `layerdiff verify` can judge.

`record` runs a transformers or mlx-lm model, `hooks` taps any torch or MLX module, and `Writer` takes plain
arrays. No framework is imported until one of its objects is passed in. `verify` judges a trace in a test.
"""

from layerdiff._record import hooks, record
from layerdiff._verify import verify
from layerdiff._writer import Writer

__all__ = ["Writer", "hooks", "record", "verify"]
