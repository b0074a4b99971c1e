"""Turns what modules take and return into taps, in the same way for every framework."""

import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import FLOATS, Stored, stored, type_name
from layerdiff._calls import refuse_batch
from layerdiff._rows import Batch
from layerdiff._sink import Sink

# RoPE's tables are no activations, and inside the experts rows are sorted by expert and not by token. The others have a
# value for each pair of a query and a key, or like RWKV's shift are completed from the cache after they return.
UNTAPPED = (
    "rotary_emb",
    ".experts.",
    ".switch_mlp.",
    "attn_dropout",
    "attention_dropout",
    "position_bias",
    "rel_logits",
    "time_shift",
)
# A convolution's input also holds rows of earlier steps, and a table of positions takes the mask of all of them.
UNTAPPED_INPUTS = (".conv1d", ".embed_positions")
ROUTERS = ("gate", "router")
HAS_HEADS = re.compile("attn|attention|mixer")
# These come after a model has picked the tokens that get logits.
HEADS = ("logits", "lm_head", "embed_out")
# The start of a path up to its first number, which is that of a layer.
LAYER_PATH = re.compile(r".*?\.\d+(?=[.:]|$)")


def is_tapped(path: str) -> bool:
    return path != "" and not any(part in path for part in UNTAPPED)


@lru_cache(maxsize=1 << 16)
def _layer_of(name: str) -> str:
    """The path of the layer that a tap lies in, which is empty outside the layers."""
    layer = LAYER_PATH.match(name)
    return layer[0] if layer else ""


@lru_cache(maxsize=1 << 16)
def plain_input(path: str) -> str:
    """The tap of a module's input, if `Taps.enter` does no more with floats than to keep them. Otherwise it is empty."""
    return "" if _layer_of(path) == path or path.endswith(UNTAPPED_INPUTS) else f"{path}:in"


def is_integer(value: object) -> bool:
    return type_name(value).startswith(("int", "uint"))


class Taps:
    """The taps of one step.

    A module that runs twice in it is recorded the first time. But a model may loop over its layers, whose later passes
    are recorded as `layers.0#2` and so on.
    """

    def __init__(self, trace: Sink, batch: Batch | None = None) -> None:
        self.trace = trace
        #: The sequences on the batch axis of the model's tensors, and the tokens of each.
        self.sequences, self.width = (1, trace.tokens) if batch is None else batch.ids.shape
        self._picked = None if batch is None else batch.picked
        # Whether each module's input had its heads first.
        self._heads_first: dict[str, bool] = {}
        self._has_seen_ids = batch is not None
        # The taps whose one row was taken for that of the step's last token.
        self._last_rows: set[str] = set()
        # How often each layer has run. It is None once the model has been called a second time.
        self._passes: Counter[str] | None = Counter()
        #: Whether `keep` would take any `[1, tokens, width]` as it stands, under the name that it is given.
        self.is_simple = self.sequences == 1 and (self._picked is None or self.width == 1)

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value: Any = args[0] if args else kwargs.get("hidden_states")
        heads_first = self._heads_first[path] = self._has_heads_first(value)
        # The first integers that a module takes are the token ids.
        if not self._has_seen_ids and is_integer(value):
            self._has_seen_ids = True
            if tuple(value.shape[1:]) == (self.trace.tokens,):
                refuse_batch(tuple(value.shape))
        self._count_pass(path, value)
        if not path.endswith(UNTAPPED_INPUTS):
            self.keep(f"{path}:in", value, heads_first=heads_first)

    def leave(self, path: str, result: Any) -> None:
        value = result[0] if isinstance(result, (tuple, list)) and result else result
        self.keep(path, value, heads_first=self._heads_first.pop(path, False) or self._has_heads_first(value))

    def _count_pass(self, path: str, value: object) -> None:
        if self._passes is None:
            return
        layer = _layer_of(path)
        if self._passes and not layer and is_integer(value):
            # Token ids after the layers start another call of the model, and no further pass of this one.
            self._passes = None
        elif layer == path and f"{path}:in" not in self._last_rows:
            self._passes[path] += 1
            self.is_simple &= self._passes[path] == 1

    def numbered(self, name: str) -> str:
        """`name` with the number of its layer's pass, from the second on."""
        layer = _layer_of(name)
        count = self._passes[layer] if layer and self._passes else 1
        return f"{layer}#{count}{name[len(layer) :]}" if count > 1 else name

    def keep(self, name: str, value: Any, *, heads_first: bool = False) -> None:
        """Records `value` if it is an activation with a row for each token, or for the last.

        `heads_first` tells `[1, heads, tokens, width]` from `[1, tokens, heads, width]` where the shape cannot.
        """
        name = self.numbered(name)
        if name in self._last_rows:
            self.trace.unmodelled.append("a module ran several times in a step, on one token each time")
        if type_name(value) not in FLOATS or not self._wants(name) or 0 in value.shape:
            return
        dtype, values = self._stored(value)
        # In 16 bits, the rounding of the result is far larger than what another order of the sum changes.
        if dtype == "F32" and self._is_from_cache(name, (1, *values.shape[1:])) and len(values) == self.sequences:
            self.trace.drop_if_changed(name, values.reshape(-1, values.shape[-1])[: -self.width])
        if (rows := self._rows(name, values, heads_first=heads_first)) is None:
            self.trace.widths.setdefault(name, 0)
            return
        self.trace.tap(name, Stored(dtype, rows))
        if len(rows) < self.trace.tokens:
            self._last_rows.add(name)
            self.is_simple = False

    def routing(self, module: str, ids: Any, weights: Any = None) -> None:
        """Records the experts, or the keys, that `module` chose for each token."""
        if self._wants(name := self.numbered(f"{module}.topk_ids")):
            dtype, values = self._stored(ids)
            self.trace.tap(name, Stored(dtype, values.reshape(self.trace.tokens, -1)))
        self.keep(f"{module}.topk_weights", weights)

    def _stored(self, value: Any) -> Stored:
        """The capture of a graph overrides this, to learn which element goes where."""
        return stored(value)

    def _rows(self, name: str, values: NDArray[Any], *, heads_first: bool) -> NDArray[Any] | None:
        """A row for each token of the step or for each of its outputs, if the shape shows where the tokens are."""
        picked, sequences = self._picked, self.sequences
        has_outputs = picked is not None and values.ndim == 3 and values.shape[:2] == (sequences, len(picked))
        if (
            picked is not None
            and has_outputs
            and (len(picked) != self.width or name.removesuffix(":in").endswith(HEADS))
        ):
            return values[:, np.unique(picked, return_index=True)[1]].reshape(-1, values.shape[-1])
        is_by_expert = "experts" in name and values.shape[1:2] == (self.trace.tokens,)
        if (
            sequences > 1
            and values.ndim == 4
            and values.shape[1:3] == (sequences, self.width)
            and not HAS_HEADS.search(name)
        ):
            # Several copies of the residual stream come before the batch, unless the shape may also have them after it.
            is_clear = values.shape[:2] != (sequences, self.width)
            rows = np.moveaxis(values, 0, 2).reshape(self.trace.tokens, -1) if is_clear else None
        elif sequences > 1 and values.ndim >= 3 and len(values) == sequences and not is_by_expert:
            parts = [self._rows_of(name, part[np.newaxis], self.width, heads_first) for part in values]
            rows = None if parts[0] is None else np.concatenate([part for part in parts if part is not None])
        else:
            rows = (
                self._rows_of(name, values, self.trace.tokens, heads_first)
                if sequences == 1 or values.ndim < 4
                else None
            )
        return rows if rows is not None and len(rows) in (self.trace.tokens, self.trace.outputs) else None

    def _rows_of(self, name: str, values: NDArray[Any], tokens: int, heads_first: bool) -> NDArray[Any] | None:
        """`[tokens, width]` or `[1, width]`, for a tensor that has no axis for a batch, or one of length 1."""
        shape = values.shape
        # A tensor that had no rows may seem to have them in another step, as any does in a step of one token.
        if self.trace.widths.get(name) == 0:
            return None
        if self._is_from_cache(name, shape):
            return values.reshape(shape[-2:])[-tokens:]
        if values.ndim == 4 and shape[1:3].count(tokens) == 1:
            self.trace.heads_first.setdefault(name, shape[2] == tokens)
        heads_first = self.trace.heads_first.get(name, heads_first)
        if values.ndim == 4 and shape[2] == tokens and (heads_first or shape[1] != tokens or shape[0] > 1):
            # The axes before the tokens are heads, or several copies of the residual stream.
            return np.moveaxis(values, 2, 0).reshape(tokens, -1) if 1 in shape[:2] else None
        if values.ndim >= 3 and shape[:2] in ((1, tokens), (1, 1), (tokens, 1)):
            return values.reshape(shape[0] * shape[1], -1)
        if values.ndim == 3 and shape[1] == tokens and "experts" in name:  # Each of them gets every token.
            return values.swapaxes(0, 1).reshape(tokens, -1)
        if values.ndim < 2 or len(values) % tokens:
            return None
        if ".experts" in name:  # Llama 4 gives each expert in turn a copy of every token.
            values = values.reshape(-1, tokens, shape[-1]).swapaxes(0, 1)
        return values.reshape(tokens, -1)  # No batch, and perhaps a row for each head.

    def _is_from_cache(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it has a row for every position so far, as when MLA expands the compressed keys in its cache."""
        if shape[:-2] not in ((1,), (1, 1)) or shape[-2] <= self.width:
            return False
        if name in self.trace.widths:
            return self.trace.widths[name] == shape[-1]
        # In a step of one token, the rows may also be its heads.
        return len(shape) == 4 and (self.width > 1 or shape[-2] == self.trace.positions[-1] + 1)

    def _wants(self, name: str) -> bool:
        return not self.trace.has(name) and self.trace.selects(name)

    def _has_heads_first(self, value: Any) -> bool:
        """With as many heads as tokens, only the strides show that a projection has been transposed."""
        tokens = self.width
        if (
            getattr(value, "ndim", 0) != 4
            or type_name(value) not in FLOATS
            or tuple(value.shape[1:3]) != (tokens, tokens)
        ):
            return False
        *outer, column = stored(value).values.strides[1:]
        # Heads lie nearer than tokens, except after a convolution, which leaves tokens nearer even than columns.
        first, second = (math.inf if 0 < stride < column else stride for stride in outer)
        return first < second
