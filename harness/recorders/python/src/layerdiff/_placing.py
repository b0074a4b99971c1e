"""Finds each token's parent from the mask and the positions that a transformers model is given."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff._rows import NONE, UNKNOWN, Rows

Mask = tuple[NDArray[np.bool_], int | None]

OTHER_MASK = "the model was given an attention mask under which a token sees other than its own history"
OTHER_POSITIONS = "the model was given position ids that do not count the tokens which its mask shows"


@dataclass
class BatchEntry:
    """One sequence on the batch axis of a call."""

    #: The row in each slot of the cache. `Placer.place` appends those of the call.
    slots: list[int]
    width: int
    #: Its part of each mask, as `[slots]` or `[tokens, slots]`, with the window of the layers that it is for.
    masks: list[Mask]
    #: The position that RoPE is told for each token, unless the model works those out from more than the cache's length.
    told: list[int] | None
    #: Whether each token lies in an image.
    in_image: list[bool]
    rope_offsets: list[int] = field(default_factory=list)
    ignores_window: list[bool] = field(default_factory=list)

    def seen(self, mask: NDArray[np.bool_], at: int, slot: int) -> NDArray[np.bool_]:
        """Which slots up to the end of the call its token number `at` sees, which goes to `slot`."""
        end = slot - at + self.width
        row = mask if mask.ndim == 1 else mask[at]
        # A static cache has room for later keys, and a sliding one has dropped early ones.
        row = np.pad(row[:end], (max(end - len(row), 0), 0))
        return row & (np.arange(end) <= slot) if mask.ndim == 1 else row


class Placer:
    """Adds the tokens of calls to the rows of a trace."""

    def __init__(self, rows: Rows, unmodelled: list[str]) -> None:
        self._rows, self._unmodelled = rows, unmodelled
        # What RoPE adds to each row's position. It is None from an image on, where the judge knows the family's rule.
        self._offsets: dict[int, int | None] = {}

    def place(self, entry: BatchEntry) -> None:
        first = len(entry.slots)
        slots = np.array(entry.slots + [NONE] * entry.width)
        positions = np.array([self._rows.positions[row] if row >= 0 else 0 for row in slots])
        masks = sorted(entry.masks, key=lambda mask: mask[1] is not None) or [(np.ones(len(slots), np.bool_), None)]
        is_told = masks[0][0].ndim == 2
        # Without a mask for each token, a position of 0 starts another request.
        start, history = 0, np.zeros(len(slots), np.bool_)
        for at, slot in enumerate(range(first, len(slots))):
            sees = entry.seen(masks[0][0], at, slot)
            # A token that would see nothing is let see everything, so that its softmax has no NaN.
            is_unmasked = is_told and sees.all() and not entry.seen(masks[0][0], entry.width - 1, len(slots) - 1)[slot]
            if not sees[slot] or is_unmasked:
                entry.rope_offsets.append(0)
                entry.ignores_window.append(False)
                self._rows.add_padding()
                continue
            start = slot if not is_told and at > 0 and entry.told and entry.told[at] == 0 else start
            earlier = start + np.flatnonzero(sees[start:slot] & (slots[start:slot] != NONE))
            parent = int(slots[earlier[-1]]) if len(earlier) else NONE
            slots[slot] = self._rows.add(max(parent, NONE), len(earlier) if parent == UNKNOWN else None)
            positions[slot] = self._rows.positions[-1]
            if parent == NONE or at == 0 or parent != slots[slot - 1]:
                history = np.isin(slots, self._rows.history(parent))
            history[slot] = True
            known = (slots >= 0) | (np.arange(len(slots)) > slot)
            known[:start] = False
            if entry.in_image[at]:
                # How an image's tokens see each other is for the family to say, and for the judge to check.
                known[first:] &= ~np.array(entry.in_image)
            ignores = [
                self._check_mask(entry.seen(mask, at, slot), window, history, positions[slot] - positions, known)
                for mask, window in masks
            ]
            entry.ignores_window.append(any(ignores))
            entry.rope_offsets.append(self._offset(parent, entry.told[at] if entry.told else None, entry.in_image[at]))
        entry.slots = slots.tolist()

    def _check_mask(
        self, sees: NDArray[Any], window: int | None, history: NDArray[Any], age: NDArray[Any], known: NDArray[Any]
    ) -> bool:
        """Whether the token sees past the `window`. Padding that it is let see is left for the judge to find."""
        if np.array_equal(sees[known], (history & (age < (window or len(age) + age.max())))[known]):
            return False
        if not np.array_equal(sees[known], history[known]):
            self._unmodelled.append(OTHER_MASK)
            return False
        return True

    def _offset(self, parent: int, told: int | None, is_in_image: bool) -> int:
        """What the trace must say that RoPE adds to the newest row, which is 0 unless that starts a sequence."""
        row = len(self._rows) - 1
        own = 0 if told is None else told - self._rows.positions[row]
        expected = self._offsets.get(parent, max(own, 0))
        self._offsets[row] = None if is_in_image else expected
        if told is not None and self._offsets[row] not in (None, own):
            self._unmodelled.append(OTHER_POSITIONS)
        return 0 if parent >= 0 else max(own, 0)
