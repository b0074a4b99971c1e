"""Recording from a model, whichever framework it belongs to."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from layerdiff._arrays import is_instance
from layerdiff._calls import Call
from layerdiff._sink import Names
from layerdiff._taps import Taps, is_tapped
from layerdiff._versions import MIN_TRANSFORMERS, too_old
from layerdiff._writer import Writer


def framework_of(model: object) -> ModuleType:
    is_transformers = is_instance(model, "transformers.modeling_utils", "PreTrainedModel")
    if is_transformers and (problem := too_old("transformers", MIN_TRANSFORMERS)):
        raise RuntimeError(problem)
    for name in ("torch", "mlx"):
        if is_instance(model, f"{name}.nn", "Module"):
            return import_module(f"layerdiff._{name}")
    raise TypeError(f"cannot hook a {type(model).__name__}; pass a torch or MLX module, or use Writer.tap")


@contextmanager
def hooks(trace: Writer, model: Any, tokens: Any, start: int | None = None) -> Iterator[None]:
    """Begins a step, and within the block records what every module inside `model` takes and returns.

        with layerdiff.hooks(trace, model, tokens):
            trace.tap("logits", model(tokens))

    `model` is a torch or MLX module, and is as before when the block ends, even by an error. A batch raises
    ValueError. Padding, images and whatever else the step does not describe go into `trace.unmodelled`. `watch` takes
    those.
    """
    framework = framework_of(model)
    trace.step(tokens, start)
    call = Call(trace.ids, trace.start, has_own_cache=True, unmodelled=trace.unmodelled)
    with framework.watched(model, call), framework.tapped(model, Taps(trace)):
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

    The options are those of `Writer`. transformers' Mamba 1 and RecurrentGemma cannot go on from a cache with several
    tokens at once, so each token after their first step becomes a step of its own.
    """
    framework, steps = framework_of(model), list(steps)
    if any(isinstance(tokens, int) for tokens in steps):
        raise TypeError("each step is a list of token ids, as in [[5, 6, 7], [8]]")
    with (
        _writer(model, path, allow=allow, only=only, layers=layers) as trace,
        framework.stepper(model, sum(map(len, steps))) as feed,
    ):
        if feed.continues_by_token:
            steps[1:] = [[token] for tokens in steps[1:] for token in tokens]
        trace._expect((path for path, _ in model.named_modules() if is_tapped(path)), len(steps))
        call = Call([], 0, has_own_cache=False, unmodelled=trace.unmodelled)
        with framework.watched(model, call), framework.tapped(model, Taps(trace)) as begin:
            for tokens in steps:
                trace.step(tokens)
                call.begin(trace.ids, trace.start)
                begin(Taps(trace))
                Taps(trace).keep("logits", feed(trace.ids))


@contextmanager
def watch(
    model: Any,
    path: str | os.PathLike[str],
    *,
    allow: Names = (),
    only: Names = "*",
    layers: Iterable[int] | None = None,
) -> Iterator[Writer]:
    """Records whatever a transformers or mlx-lm model is asked to do within the block, with a step for each call.

        with layerdiff.watch(model, "run.safetensors"):
            model.generate(**padded_batch, num_beams=3)

    Ids, positions and masks come from the calls themselves, and each token's history from the cache that it goes to.
    The options are those of `Writer`. Where several processes run, rank 0 writes `run.rank0.safetensors`, and so on.
    """
    with _writer(model, path, allow=allow, only=only, layers=layers) as trace:
        with framework_of(model).watching(model, trace):
            yield trace
        if len(trace.rows) == 0:
            raise ValueError("the model was not called inside the block, so there is nothing to record")


def _writer(model: Any, path: str | os.PathLike[str], **options: Any) -> Writer:
    framework, own = framework_of(model), Path(path)
    rank, processes = framework.process_ranks()
    own = own.with_stem(f"{own.stem}.rank{rank}") if processes > 1 else own
    return Writer(own, engine=framework.engine(model), rank=framework.split_rank(model), **options)
