"""What `layerdiff --engine` needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from layerdiff._arrays import Stored
from layerdiff._sink import Names, Sink


class Unsupported(Exception):
    """The engine does not offer this. It is no `NotImplementedError`, which torch raises for a missing kernel."""


class NotReady(Exception):
    """Raise it from `Engine.step` until enough of the set-up has run."""


class Step(Sink):
    """Tokens to run, and the place for their activations: `step.tap("model.layers.0", hidden)`.

    `start` is the first token's position, and `path` is `prefill`, `decode` or `verify`.
    """

    def __init__(
        self, ids: list[int], start: int, path: str, rows: int, only: Names = "*", layers: Iterable[int] | None = None
    ) -> None:
        super().__init__((), only, layers)
        self.ids, self.start, self.path = ids, start, path
        self.taps: dict[str, Stored] = {}
        self._rows, self._positions = rows, range(start, start + len(ids))

    @property
    def wants_taps(self) -> bool:
        """Whether more than the logits are wanted."""
        return self._rows > 0

    def selects(self, name: str) -> bool:
        """Whether this tap is wanted."""
        return name == "logits" or self.wants_taps and super().selects(name)

    def has(self, name: str) -> bool:
        """Whether the step holds this tap."""
        return name in self.taps

    def _write(self, name: str, tensor: Stored) -> None:
        if self.has(name):
            raise ValueError(f"the step already has {name}; record it once")
        dtype, values = tensor
        if name.endswith((".k_cache", ".v_cache")):
            return  # Its rows are positions, and not this step's tokens.
        if name.endswith((".conv_state", ".state")):
            values = values.reshape(1, -1)
        if name != "logits" or self.path == "prefill":
            values = values[-max(self._rows, 1) :]
        if dtype == "I64":
            dtype, values = "F32", values.astype(np.float32)
        self.taps[name] = Stored(dtype, values.copy())


class Append(NamedTuple):
    """Consecutive tokens that a batch adds to one slot, which drops what it holds from `start` on."""

    slot: int
    start: int
    ids: list[int]
    #: The slot whose first `start` tokens they follow. It is another one where a sequence forks, and an earlier
    #: `Append` of the same batch may have filled it.
    source: int


class BatchStep(Step):
    """A step with several `sequences`. Its taps and logits have a row for each token of each, in order."""

    def __init__(self, sequences: list[Append], only: Names = "*", layers: Iterable[int] | None = None) -> None:
        ids = [token for each in sequences for token in each.ids]
        super().__init__(ids, sequences[0].start, "verify", len(ids), only, layers)
        self.sequences = sequences
        self._positions = [each.start + at for each in sequences for at in range(len(each.ids))]


class Engine(ABC):
    """A model with one sequence's cache, and perhaps with slots for several. Set `vocabulary` and `precision`, and write `step` and `reset`.

    A check that needs another method is listed as not run.
    """

    name = "python"
    #: It takes the token ids below this.
    vocabulary: int
    #: The coarsest type that its activations pass through: f32, f16 or bf16.
    precision: str
    #: Its sliding window, which the default inputs then cross.
    window: int | None = None
    #: How many sequences it can hold for `batch`. With 0, it takes no batches.
    slots = 0
    #: The roundings that it does on purpose, as `--allow` names them.
    allow: Iterable[str] = ()
    #: Its set-up steps, in their usual order. Each must leave the cache empty.
    actions: Mapping[str, Callable[[], object]] = MappingProxyType({})

    @abstractmethod
    def step(self, step: Step) -> Any:
        """Appends `step.ids` to the cache, and returns their logits. In a prefill, the last token's are enough."""

    @abstractmethod
    def reset(self) -> None:
        """Empties the cache."""

    def batch(self, step: BatchStep) -> Any:
        """Runs several sequences at once, and returns every token's logits. `reset` comes between steps and batches."""
        raise Unsupported

    def free(self, slot: int) -> None:
        """Empties a slot, whose sequence has ended."""
        raise Unsupported

    def snapshot(self) -> None:
        """Makes ready for rollbacks to the present position or a later one."""
        raise Unsupported

    def rollback(self, position: int) -> int:
        """Drops the tokens from `position` on, or all since the snapshot, and says how many are left."""
        raise Unsupported

    def memory(self) -> int:
        """The bytes in use."""
        raise Unsupported

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """Guesses up to `count` tokens after `tokens`, of which the cache holds all but the last, and still must."""
        raise Unsupported

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Up to `count` greedy tokens after `prompt`, from the engine's own loop."""
        raise Unsupported
