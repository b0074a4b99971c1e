"""The rows of a trace: each token's position and parent, and what else its engine was told about it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The position of a padding row, and the parent of a row that follows none.
NONE = -1
#: Stands for a token that a cache has held since before the recording began.
UNKNOWN = -2


class Rows:
    """All rows so far, counted over all steps, padding included."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self.parents: list[int] = []
        # For each row, the nearest one before it in its sequence. That is its parent unless positions were skipped.
        self._before: list[int] = []
        self._last: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def add(self, parent: int, position: int | None = None) -> int:
        """Gives the new row. Its position is the one after its parent's, unless the trace lacks its history."""
        if not NONE <= parent < len(self):
            raise ValueError(f"row {len(self)} has the parent {parent}; give an earlier row, or -1")
        self.parents.append(parent)
        self._before.append(parent)
        self.positions.append((0 if parent == NONE else self.positions[parent] + 1) if position is None else position)
        return len(self) - 1

    def add_padding(self) -> int:
        self.add(NONE, NONE)
        return NONE

    def append_to(self, sequence: Hashable, position: int | None, parent: int | None) -> None:
        """Adds a row that `sequence` goes on from. Without a `parent`, it drops what that has from `position` on."""
        if position == NONE:
            self.add_padding()
            return
        last = self._last.get(sequence, NONE)
        if parent is None and position is not None:
            last, parent = self.rolled_back(last, position)
        self._last[sequence] = self.add(last if parent is None else parent, position)
        self._before[-1] = last if self.parents[-1] == NONE and position else self.parents[-1]

    def rolled_back(self, last: int, position: int) -> tuple[int, int]:
        """The row that the sequence of `last` ends with before `position`, and the parent of a row at that position."""
        while last != NONE and self.positions[last] >= position:
            last = self._before[last]
        return last, last if last != NONE and self.positions[last] == position - 1 else NONE

    def add_after(self, history: list[int]) -> None:
        """Adds a row that follows `history`, and appends it to that."""
        history.append(self.add(max(history[-1], NONE) if history else NONE, len(history)))

    def history(self, row: int) -> list[int]:
        """`row` and its ancestors, from the last to the first."""
        rows = []
        while row >= 0:
            rows.append(row)
            row = self.parents[row]
        return rows


@dataclass
class Batch:
    """What one call of a model is asked to compute. Its rows have been added to the trace's `Rows`."""

    #: `[sequences, tokens]`.
    ids: NDArray[np.int64]
    #: The tokens of each sequence whose logits are wanted, in the order of those. By default, all are.
    picked: Sequence[int] | None = None
    #: The trace format's further lists, such as `given`, with a row for each token of each sequence.
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def outputs(self) -> list[int] | None:
        """The rows of the step that get logits."""
        sequences, width = self.ids.shape
        picked = sorted(set(self.picked or ()))
        return [index * width + at for index in range(sequences) for at in picked] or None
