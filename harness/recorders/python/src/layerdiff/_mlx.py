"""Hooks for MLX modules, and steps through an mlx-lm model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from layerdiff import _mlx_calls
from layerdiff._calls import Call, arguments
from layerdiff._taps import Taps, is_tapped

# Narrower products may take kernels that always work in f32.
PROBE_WIDTH = 128


@contextmanager
def _wrapped(module: Any, around: Callable[..., Any]) -> Iterator[None]:
    """MLX has no hooks, so for a while the module gets a subclass that calls `around(call, *args, **kwargs)`."""
    base = type(module)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(partial(base.__call__, self), *args, **kwargs)

    object.__setattr__(module, "__class__", type(base.__name__, (base,), {"__call__": call}))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", base)


@contextmanager
def watched(model: Any, call: Call) -> Iterator[None]:
    """Checks the outermost call of a module that holds layers."""

    def checked(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not call.is_seen:
            call.is_seen = True
            _mlx_calls.check(model, module, arguments(forward, args, kwargs), call)
        return forward(*args, **kwargs)

    with ExitStack() as undo:
        for module in model.modules():
            if callable(module) and hasattr(module, "layers"):
                undo.enter_context(_wrapped(module, partial(checked, module)))
        yield


def declared(model: Any) -> set[str]:
    """On an M5 and on CUDA, MLX multiplies f32 matrices in TF32 by default. One product shows whether it does."""
    weights = dict(tree_flatten(model.parameters())).values()
    if not any(each.ndim > 1 and each.dtype == mx.float32 for each in weights):
        return set()
    values = mx.full((PROBE_WIDTH, PROBE_WIDTH), 1 + 2**-20, mx.float32)
    return set() if mx.array_equal(mx.matmul(values, mx.eye(PROBE_WIDTH)), values) else {"tf32"}


@contextmanager
def tapped(model: Any, taps: Taps) -> Iterator[None]:
    modules = dict(model.named_modules())
    paths = Counter(map(id, modules.values()))
    turned: set[str] = set()

    def plain(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        taps.enter(path, args, kwargs)
        result = call(*args, **kwargs)
        taps.leave(path, result)
        block = path.removesuffix(".switch_mlp")
        # The experts' weights never cross a module's boundary, but their ids do.
        if block != path and f"{block}.gate" in modules and len(args) > 1:
            taps.routing(f"{block}.gate", args[1])
        # Gemma 4's router is a module of its own, which returns the ids and their weights.
        if path.endswith(".router") and isinstance(result, tuple) and mx.issubdtype(result[0].dtype, mx.integer):
            taps.routing(path, *result[:2])
        return result

    def rope(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        attention = path.removesuffix(".rope")
        # One module turns both sides. Gemma 4, whose attention has this flag, turns the keys first.
        first, second = "kq" if getattr(modules[attention], "has_kv", False) else "qk"
        result = call(*args, **kwargs)
        taps.keep(f"{attention}.{second if attention in turned else first}_rope", result, heads_first=True)
        turned.add(attention)
        return result

    taps.trace.allow |= declared(model)
    with ExitStack() as undo:
        for path, module in modules.items():
            # A module that several paths share could not tell which of them is calling.
            if is_tapped(path) and callable(module) and paths[id(module)] == 1:
                undo.enter_context(_wrapped(module, partial(rope if path.endswith(".rope") else plain, path)))
        yield


def engine(_model: Any) -> str:
    return f"mlx-lm on {mx.default_device().type.name}"


class Stepper:
    """Feeds the next tokens through one cache, and gives their logits."""

    has_hidden_state = continues_by_token = False

    def __init__(self, model: Any) -> None:
        from mlx_lm.models.cache import make_prompt_cache  # `tapped` needs only MLX itself.

        self.model = model
        self.cache: Any = make_prompt_cache(model)

    def __call__(self, tokens: list[int]) -> Any:
        return self.model(mx.array([tokens]), cache=self.cache)


@contextmanager
def stepper(model: Any, _tokens: int) -> Iterator[Stepper]:
    yield Stepper(model)
