"""Takes the taps of a step as rows, for a trace or for a reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import Stored, stored

LAYER = re.compile(r"\.(\d+)(?=[.:#]|$)")

Names = str | Iterable[str]


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class Sink(ABC):
    """Where an engine puts its activations."""

    # Whether it takes `[1, heads, tokens, head]`. With as many heads as tokens, only other steps show the order.
    _keeps_heads = False

    def __init__(self, allow: Names, only: Names, layers: Iterable[int] | None) -> None:
        self.allow = set(listed(allow))
        self.unmodelled: list[str] = []
        #: The width that each tap has had, which is 0 for a tensor that had no row for each token.
        self.widths: dict[str, int] = {}
        #: Whether a tensor of four axes has had its heads before its tokens, in a step whose shape showed that.
        self.heads_first: dict[str, bool] = {}
        self._patterns = listed(only)
        self._layers = None if layers is None else set(layers)
        self._selected: dict[str, bool] = {}
        self._positions: Sequence[int] = ()
        #: How many rows a tensor has that holds only the step's outputs.
        self.outputs = 1

    @property
    def tokens(self) -> int:
        """How many tokens the current step has, padding included."""
        return len(self._positions)

    @property
    def positions(self) -> list[int]:
        """Those of the current step's tokens."""
        return list(self._positions)

    @property
    def _row_counts(self) -> tuple[int, ...]:
        """The rows that a tensor with an axis for the sequences of a batch may have in all."""
        return ()

    def selects(self, name: str) -> bool:
        """Whether `only` and `layers` keep this tap."""
        if name not in self._selected:
            self._selected[name] = self._matches(name)
        return self._selected[name]

    def _matches(self, name: str) -> bool:
        layer = LAYER.search(name)
        is_in_layers = self._layers is None or layer is None or int(layer[1]) in self._layers
        # Nothing can be replayed without the embeddings that a model was given.
        return name == "inputs_embeds" or is_in_layers and any(fnmatchcase(name, it) for it in self._patterns)

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the current step holds this tap."""

    def drop_if_changed(self, name: str, earlier: NDArray[Any]) -> None:
        """Takes the rows of earlier steps as this step has computed them again. Only a whole trace can drop a tap."""

    def tap(self, name: str, array: Any) -> None:
        """Records a NumPy, torch or MLX array in its own type, at once, so it may be overwritten afterwards.

        It has one row a token, or only those of the step's outputs. It may have a batch axis of one, and split heads.
        """
        if not isinstance(name, str):
            raise TypeError("a tap takes its name first, and then the array")
        if self.tokens == 0:
            raise ValueError(f"{name} belongs to no step; call step() first")
        if not self.selects(name):
            return
        dtype, values = array if isinstance(array, Stored) else stored(array)
        if values.ndim >= 3 and values.shape[0] == 1:
            values = values[0]
        elif values.ndim >= 3 and len(values) < self.tokens and len(values) * values.shape[1] in self._row_counts:
            values = values.reshape(-1, *values.shape[2:])
        values = np.atleast_2d(values)
        is_state = name.endswith((".k_cache", ".v_cache", ".conv_state", ".state"))
        rows = self._positions[-1] + 1 if name.endswith("_cache") else self.tokens
        may_have_heads_first = values.ndim == 3 and values.shape[1] == rows and not name.endswith("state")
        if self._keeps_heads and may_have_heads_first and values.size > 0:
            self._write(name, Stored(dtype, values[np.newaxis]))
            return
        if self.tokens == 1 and not is_state:
            values = values.reshape(1, -1)
        if values.size == 0 or len(values) not in (self.outputs, self.tokens) and not is_state:
            raise ValueError(f"{name} has shape {values.shape}; record one row for each of {self.tokens} tokens")
        self.widths[name] = values[0].size
        self._write(name, Stored(dtype, values.reshape(len(values), -1)))

    @abstractmethod
    def _write(self, name: str, tensor: Stored) -> None:
        """Takes `[rows, width]` values, which may change once this returns."""
