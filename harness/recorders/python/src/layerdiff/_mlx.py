"""Hooks for MLX modules, and steps through an mlx-lm model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from layerdiff import _mlx_calls
from layerdiff._calls import Call, arguments
from layerdiff._mlx_caches import Caches
from layerdiff._taps import ROUTERS, Taps, is_integer, is_tapped
from layerdiff._writer import Writer

# Narrower products may take kernels that always work in f32.
PROBE_WIDTH = 128
STACKS = ("SwitchGLU", "SwitchMLP")
WRAPPERS = {"model", "model.language_model"}
# MLA applies these halves of `kv_b_proj` to the whole cache in a long step, and to queries and results in a short one.
ABSORBED = (".embed_q", ".unembed_out")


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

    with _around_models(model, checked):
        yield


@contextmanager
def _around_models(model: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Each module that holds layers calls `around(module, call, *args, **kwargs)`."""
    with ExitStack() as undo:
        for module in model.modules():
            if callable(module) and hasattr(module, "layers"):
                undo.enter_context(_wrapped(module, partial(around, module)))
        yield


@contextmanager
def watching(model: Any, trace: Writer) -> Iterator[None]:
    """Records each outermost call of a module that holds layers as a step."""
    caches, is_running = Caches(trace.rows), False

    def record(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return forward(*args, **kwargs)
        named = arguments(forward, args, kwargs)
        batch, embeddings = _mlx_calls.place(model, named, caches, trace.unmodelled)
        trace.begin(batch)
        taps, is_running = Taps(trace, batch), True
        try:
            taps.keep("inputs_embeds", embeddings)
            with tapped(model, taps):
                result = forward(*args, **kwargs)
        finally:
            is_running = False
        taps.keep("logits", getattr(result, "logits", result) if module is model else None)
        return result

    with caches.following(), _around_models(model, record):
        yield


def process_ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    group = mx.distributed.init()
    return group.rank(), group.size()


def split_rank(model: Any) -> tuple[int, int] | None:
    """The same, if the model's matrices are split over the processes."""
    is_split = any("Sharded" in type(module).__name__ for module in model.modules())
    return process_ranks() if is_split and process_ranks()[1] > 1 else None


def declared(model: Any) -> set[str]:
    """On an M5 and on CUDA, MLX multiplies f32 matrices in TF32 by default. One product shows whether it does."""
    weights = dict(tree_flatten(model.parameters())).values()
    if not any(each.ndim > 1 and each.dtype == mx.float32 for each in weights):
        return set()
    values = mx.full((PROBE_WIDTH, PROBE_WIDTH), 1 + 2**-20, mx.float32)
    return set() if mx.array_equal(mx.matmul(values, mx.eye(PROBE_WIDTH)), values) else {"tf32"}


class _Hooks:
    """What runs around the calls of modules, in each step."""

    def __init__(self, modules: dict[str, Any], taps: Taps) -> None:
        self._modules = modules
        self.begin(taps)

    def begin(self, taps: Taps) -> None:
        """Goes on to the step that these taps are for."""
        self._taps = taps
        #: What the projections and norms of queries and of keys have returned, by their attention and their side.
        self._heads: dict[tuple[str, str], list[Any]] = defaultdict(list)
        #: The side that each attention has yet to turn, once it has turned the other.
        self._next_side: dict[str, str] = {}

    def around(self, path: str) -> Callable[..., Any]:
        is_stack = any(each.__name__ in STACKS for each in type(self._modules[path]).__mro__)
        hook = self.experts if is_stack else self.rope if path.endswith(".rope") else self.plain
        return partial(self.absorbed if path.endswith(ABSORBED) else hook, path)

    def plain(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A convolution's input also holds rows of earlier steps.
        if not isinstance(self._modules[path], nn.Conv1d):
            self._taps.enter(path, args, kwargs)
        result = call(*args, **kwargs)
        self._taps.leave(path, result)
        parent, _, name = path.rpartition(".")
        if name.startswith(("q_", "k_")) and isinstance(result, mx.array):
            self._heads[parent, name[0]].append(result)
        if name in ROUTERS and isinstance(result, tuple) and is_integer(result[0]):
            # A `gate` may leave a factor of its weights to its caller.
            self._taps.routing(path, *result[: 2 if name == "router" else 1])
        if name == "indexer" and is_integer(result) and result.shape[:-1] == (1, 1, self._taps.trace.tokens):
            # It fills up its choice with later keys, which the mask then hides.
            later = result > mx.array(self._taps.trace.positions)[:, None]
            self._taps.routing(path, mx.where(later, -1, result.astype(mx.int32)))
        return result

    def absorbed(self, path: str, call: Callable[..., Any], /, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a call on queries or results, which have heads. The cache has only one."""
        result = call(x, *args, **kwargs)
        if x.ndim == 4 and x.shape[1] > 1:
            self._taps.keep(f"{path}:in", x, heads_first=True)
            self._taps.keep(path, result, heads_first=True)
        return result

    def experts(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It gives the chosen experts' results side by side, where transformers' `experts` gives their sum."""
        block = path.rpartition(".")[0]
        self._taps.enter(f"{block}.switch_mlp", args, kwargs)
        result = call(*args, **kwargs)
        self._taps.leave(f"{block}.switch_mlp", result)
        # The experts' weights may never cross a module's boundary, but their ids do.
        router = next((each for name in ROUTERS if (each := f"{block}.{name}") in self._modules), None)
        if router and len(args) > 1:
            self._taps.routing(router, args[1])
        return result

    def rope(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One module turns both sides."""
        attention = path.removesuffix(".rope")
        side = self._next_side.get(attention) or self._first_side(attention, *args[:1])
        self._next_side.setdefault(attention, "q" if side == "k" else "k")
        result = call(*args, **kwargs)
        self._taps.keep(f"{attention}.{side}_rope", result, heads_first=True)
        return result

    def _first_side(self, attention: str, heads: Any = None) -> str:
        """The queries, unless these heads are what a module of the keys returned."""
        tokens = self._taps.width
        # Gemma 4, whose attention has this flag, is known to turn the keys first, even if it has damaged them.
        if getattr(self._modules[attention], "has_kv", False):
            return "k"
        if not isinstance(heads, mx.array) or heads.ndim != 4 or tokens not in heads.shape[1:3]:
            return "q"
        first = heads[0, 0] if heads.shape[2] == tokens else heads[0, :, 0]

        def is_from(side: str) -> bool:
            rows = (it[0].reshape(tokens, -1) for it in self._heads[attention, side] if it[0].size % tokens == 0)
            return any(mx.array_equal(each[:, : first.shape[1]], first) for each in rows)

        return "k" if is_from("k") and not is_from("q") else "q"


@contextmanager
def tapped(model: Any, taps: Taps) -> Iterator[Callable[[Taps], None]]:
    """Gives a function that takes the taps of each further step, so that the hooks can stay."""
    modules = dict(model.named_modules())
    paths, hooks = Counter(map(id, modules.values())), _Hooks(modules, taps)
    # Where both exist they give the logits, and a trace could not tell their names apart.
    wrappers = WRAPPERS if WRAPPERS <= modules.keys() else set()
    taps.trace.allow |= declared(model)
    with ExitStack() as undo:
        for path, module in modules.items():
            if not is_tapped(path) or path in wrappers:
                continue
            # A module that several paths share could not tell which of them is calling.
            if callable(module) and paths[id(module)] == 1:
                undo.enter_context(_wrapped(module, hooks.around(path)))
        yield hooks.begin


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
