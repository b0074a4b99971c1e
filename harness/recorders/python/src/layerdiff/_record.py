"""Recording from a model, whichever framework it belongs to."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from layerdiff._arrays import is_instance
from layerdiff._sink import Names
from layerdiff._taps import Taps
from layerdiff._writer import Writer


def framework_of(model: object) -> ModuleType:
    for name in ("torch", "mlx"):
        if is_instance(model, f"{name}.nn", "Module"):
            return import_module(f"layerdiff._{name}")
    raise TypeError(f"cannot hook a {type(model).__name__}; pass a torch or MLX module, or use Writer.tap")


@contextmanager
def hooks(trace: Writer, model: Any, tokens: Any, start: int | None = None) -> Iterator[None]:
    """Begins a step, and within the block records what every module inside `model` takes and returns.

        with layerdiff.hooks(trace, model, tokens):
            trace.tap("logits", model(tokens))

    `model` is a torch or MLX module, and is as before when the block ends, even by an error.
    """
    framework = framework_of(model)
    trace.step(tokens, start)
    with framework.tapped(model, Taps(trace)):
        yield


def record(
    model: Any,
    steps: Iterable[Sequence[int]],
    path: str | os.PathLike[str],
    *,
    allow: Names = (),
    only: Names = "*",
    layers: Iterable[int] | None = None,
) -> None:
    """Feeds each list of tokens in turn through one cache of a transformers or mlx-lm model, and writes a trace.

        layerdiff.record(model, [[5, 6, 7], [8]], "run.safetensors")

    The options are those of `Writer`.
    """
    framework = framework_of(model)
    writer = Writer(path, engine=framework.engine(model), allow=allow, only=only, layers=layers)
    with writer as trace, framework.stepper(model) as feed:
        for tokens in steps:
            if isinstance(tokens, int):
                raise TypeError("each step is a list of token ids, as in [[5, 6, 7], [8]]")
            with hooks(trace, model, tokens):
                Taps(trace).keep("logits", feed([int(token) for token in tokens]))
