"""Hooks for torch modules."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from layerdiff._taps import ROUTERS, Taps, is_integer, is_tapped, plain_input
from layerdiff._writer import Writer

# These are names of functions in transformers' modelling files.
ROPE = "apply_rotary_pos_emb"
POOL = "prepare_compression_groups"

STORED_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

#: Takes the name of a method of `Events`, and its arguments.
Emit = Callable[..., None]


def roundings(device: str, dtype: torch.dtype) -> set[str]:
    """What torch's matmuls are set to do to weights of this type on this kind of device."""
    if device != "cuda":
        return set()
    matmul = torch.backends.cuda.matmul
    if dtype == torch.float32:
        # Once `fp32_precision` has been set, reading the older flag is an error.
        is_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        return {"tf32"} if is_tf32 else set()
    is_reduced = {
        torch.float16: matmul.allow_fp16_reduced_precision_reduction,
        torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
    }
    return {"rounded-partial-sums"} if is_reduced.get(dtype) else set()


def declared(model: torch.nn.Module) -> set[str]:
    """The roundings of all its weights."""
    kinds = {(each.device.type, each.dtype) for each in model.parameters() if each.ndim > 1}
    return {rounding for device, dtype in kinds for rounding in roundings(device, dtype)}


def sources(model: torch.nn.Module) -> set[ModuleType]:
    """The Python modules that define the model's classes, and the functions beside those."""
    return set(filter(None, (sys.modules.get(type(module).__module__) for module in model.modules())))


@dataclass(slots=True)
class _Running:
    """A module that has been called and has not returned."""

    path: str
    #: The places that its own last `topk` gave.
    chosen: Any = None
    #: What its `k_proj` returned.
    keys: Any = None
    #: Whether one projection gave its queries and keys, so that nothing shows which of them RoPE is given.
    is_fused: bool = False
    #: The side that RoPE has turned first, where it takes one at a time.
    turned: str = ""
    #: Whether it has pooled groups of tokens, so that its rows are tokens no longer.
    has_pooled: bool = False


class Events:
    """Hands what modules take and return to the taps, and what RoPE and `topk` give inside them."""

    def __init__(self, taps: Taps) -> None:
        self.begin(taps)

    def begin(self, taps: Taps) -> None:
        """Goes on to the step that these taps are for."""
        self._taps = taps
        self._running: list[_Running] = []
        # How many of those have pooled.
        self._pooled = 0
        self._writer = taps.trace if isinstance(taps.trace, Writer) else None

    def take(self, event: str, *values: Any) -> None:
        getattr(self, event)(*values)

    def before(self, path: str, value: Any) -> None:
        self._running.append(_Running(path))
        if self._pooled:
            return
        name = plain_input(path)
        if not (name and self._keep_plain(name, value)):
            self._taps.enter(path, (value,), {})

    def after(self, path: str, router: str, result: Any) -> None:
        own = self._running.pop()
        self._pooled -= own.has_pooled
        if self._pooled:
            return
        is_tuple = isinstance(result, tuple)
        is_plain = self._keep_plain(path, result[0] if is_tuple and result else result)
        if not is_plain:
            self._taps.leave(path, result)
        if path.endswith(".k_proj") and self._running:
            self._running[-1].keys = result
        if path.endswith(".qkv_proj") and self._running:
            self._running[-1].is_fused = True
        if is_tuple or not is_plain or own.chosen is not None:
            self._routing(router, result, own.chosen)

    def _keep_plain(self, name: str, value: Any) -> bool:
        """Writes a tensor straight from its memory if that holds the tap's rows in order, and says whether it does.

        Nearly all tensors are such. In a step of one token, `Taps.keep` would take as long as a small model itself.
        """
        taps = self._taps
        if type(value) is not torch.Tensor or self._writer is None or not taps.is_simple:
            return False
        shape, dtype = value.shape, STORED_TYPES.get(value.dtype)
        if len(shape) == 3:
            batch, tokens, width = shape
        elif len(shape) == 4 and shape[2] == 1 and name in self._writer.heads_first:
            # The heads of a single token have only one order.
            batch, tokens, width = shape[0], 1, shape[1] * shape[3]
        else:
            return False
        if not (batch == 1 and tokens == taps.width and width and dtype and value.is_cpu and value.is_contiguous()):
            return False
        if not (address := value.data_ptr()) or value.is_neg():  # Then its memory does not hold its values.
            return False
        self._writer._offer(name, dtype, (tokens, width), _bytes_type(value.nbytes).from_address(address))
        return True

    def _routing(self, router: str, result: Any, chosen: Any) -> None:
        tensors = [
            each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)
        ]
        # A router or an indexer returns its choice, or else makes it with `topk`.
        ids = next((each for each in (*tensors, chosen) if self._is_choice(each)), None)
        if ids is not None:
            weights = [each for each in tensors if each.is_floating_point() and each.shape == ids.shape]
            self._taps.routing(router, ids, *weights[-1:])

    def _is_choice(self, value: Any) -> bool:
        """Whether it has a row of integers for each token."""
        return is_integer(value) and value.ndim > 1 and value.shape[:-1].numel() == self._taps.trace.tokens

    def top_k(self, chosen: Any) -> None:
        if self._running:
            self._running[-1].chosen = chosen

    def keep(self, name: str, value: Any) -> None:
        self._taps.keep(name, value)

    def pool(self) -> None:
        if self._running and not self._running[-1].has_pooled:
            self._running[-1].has_pooled = True
            self._pooled += 1

    def all_reduce(self, part: Any) -> None:
        if self._running:
            self._taps.keep(f"{self._running[-1].path}:partial", part)

    def rope(self, first: Any, result: Any, heads_first: bool) -> None:
        if not self._running or self._pooled:
            return
        own = self._running[-1]
        if isinstance(result, tuple):
            for side, rotated in zip("qk", result, strict=False):
                if not self._keep_plain(name := f"{own.path}.{side}_rope", rotated):
                    self._taps.keep(name, rotated, heads_first=heads_first)
        elif not own.is_fused:
            # One call for each side, tokens first. The queries come first, unless it is given a view of the keys.
            if own.turned:
                side = "k" if own.turned == "q" else "q"
            else:
                side = own.turned = "k" if _shares_memory(first, own.keys) else "q"
            self._taps.keep(f"{own.path}.{side}_rope", result)


@lru_cache(maxsize=256)
def _bytes_type(count: int) -> Any:
    return ctypes.c_char * count


def _router(path: str, module: torch.nn.Module) -> str:
    """A block of experts may choose from the logits of its router, as in transformers 4. The choice is the router's."""
    children = dict(module.named_children())
    return next((f"{path}.{name}" for name in ROUTERS if name in children and "experts" in children), path)


def _shares_memory(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return False


@contextmanager
def hooked(model: torch.nn.Module, emit: Emit, is_wanted: Callable[[str], bool] = bool) -> Iterator[None]:
    """Tells `emit` what happens inside `model`. The hooks do nothing else, so that `torch.compile` can trace them."""

    def before(path: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        emit("before", path, args[0] if args else kwargs.get("hidden_states"))

    def after(path: str, router: str, _module: object, _args: object, result: Any) -> None:
        emit("after", path, router, result)

    def rope(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        emit("rope", args[0] if args else None, result, kwargs.get("unsqueeze_dim", 1) == 1)
        return result

    def pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        emit("pool")
        return original(*args, **kwargs)

    def top_k(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        emit("top_k", result[1])
        return result

    def all_reduce(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        emit("all_reduce", tensor)
        return original(tensor, *args, **kwargs)

    def around(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        # A `partial` is no method, and would not be given the tensor.
        return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

    # No hook sees these functions.
    functions: list[tuple[Any, str, Callable[..., Any]]] = [(torch, "topk", top_k), (torch.Tensor, "topk", top_k)]
    functions += [(source, *each) for source in sources(model) for each in ((ROPE, rope), (POOL, pool))]
    functions += [(torch.distributed, "all_reduce", all_reduce)] if process_ranks()[1] > 1 else []
    with ExitStack() as undo:
        for owner, name, wrapper in functions:
            if hasattr(owner, name):
                undo.enter_context(patch.object(owner, name, around(wrapper, getattr(owner, name))))
        for path, module in model.named_modules():
            if is_tapped(path) and is_wanted(path):
                undo.enter_context(module.register_forward_pre_hook(partial(before, path), with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(after, path, _router(path, module))))
        yield


@contextmanager
def tapped(model: torch.nn.Module, taps: Taps) -> Iterator[Callable[[Taps], None]]:
    """Gives a function that takes the taps of each further step, so that the hooks can stay."""
    taps.trace.allow |= declared(model)
    events = Events(taps)
    with hooked(model, events.take):
        yield events.begin


def process_ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else (0, 1)
