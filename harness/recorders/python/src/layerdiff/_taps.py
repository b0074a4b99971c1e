"""Turns what modules take and return into taps, in the same way for every framework."""

from typing import Any

from layerdiff._arrays import FLOATS, Stored, stored, type_name
from layerdiff._calls import refuse_batch
from layerdiff._sink import Sink


def is_tapped(path: str) -> bool:
    """RoPE's tables are no activations, and inside the experts rows are sorted by expert and not by token."""
    return path != "" and not any(part in path for part in ("rotary_emb", ".experts.", ".switch_mlp."))


class Taps:
    """The taps of one step. A module that runs twice in it is recorded the first time."""

    def __init__(self, trace: Sink) -> None:
        self.trace = trace
        self._inputs: dict[str, Any] = {}
        self._has_seen_ids = False
        # The taps whose one row was taken for that of the step's last token.
        self._last_rows: set[str] = set()

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value: Any = args[0] if args else kwargs.get("hidden_states")
        self._inputs[path] = value
        # The first integers that a module takes are the token ids.
        if not self._has_seen_ids and type_name(value).startswith(("int", "uint")):
            self._has_seen_ids = True
            if tuple(value.shape[1:]) == (self.trace.tokens,):
                refuse_batch(tuple(value.shape))
        if not path.endswith(".conv1d"):  # Its input also holds rows of earlier steps.
            self.keep(f"{path}:in", value, heads_first=self._has_heads_first(value))

    def leave(self, path: str, result: Any) -> None:
        value = result[0] if isinstance(result, (tuple, list)) and result else result
        self.keep(path, value, heads_first=self._has_heads_first(self._inputs.pop(path, None)))

    def keep(self, name: str, value: Any, *, heads_first: bool = False) -> None:
        """Records `value` if it is an activation with a row for each token, or for the last.

        `heads_first` tells `[1, heads, tokens, width]` from `[1, tokens, heads, width]` where the shape cannot.
        """
        if name in self._last_rows:
            self.trace.unmodelled.append("a module ran several times in a step, on one token each time")
        if type_name(value) not in FLOATS or not self._wants(name) or 0 in value.shape:
            return
        dtype, values = stored(value)
        tokens = self.trace.tokens
        if values.ndim == 4 and values.shape[2] == tokens and (heads_first or values.shape[1] != tokens):
            values = values.swapaxes(1, 2)
        if values.ndim >= 3 and values.shape[:2] in ((1, tokens), (1, 1), (tokens, 1)):
            self.trace.tap(name, Stored(dtype, values.reshape(values.shape[0] * values.shape[1], -1)))
            if values.shape[0] * values.shape[1] < tokens:
                self._last_rows.add(name)
        elif ".experts" in name and len(values) != tokens:  # Llama 4 gives each expert a copy of every token.
            return
        elif values.ndim >= 2 and len(values) % tokens == 0:  # No batch, and perhaps a row for each head.
            self.trace.tap(name, Stored(dtype, values.reshape(tokens, -1)))

    def routing(self, router: str, ids: Any, weights: Any = None) -> None:
        if self._wants(f"{router}.topk_ids"):
            self.trace.tap(f"{router}.topk_ids", ids.reshape(self.trace.tokens, -1))
        self.keep(f"{router}.topk_weights", weights)

    def _wants(self, name: str) -> bool:
        return not self.trace.has(name) and self.trace.selects(name)

    def _has_heads_first(self, value: Any) -> bool:
        """With as many heads as tokens, only the strides show that a projection has been transposed."""
        tokens = self.trace.tokens
        if type_name(value) not in FLOATS or value.ndim != 4 or tuple(value.shape[1:3]) != (tokens, tokens):
            return False
        strides = stored(value).values.strides
        return strides[1] < strides[2]
