"""Writes a trace tap by tap, so that a long run never has to fit in memory."""

import os
from collections.abc import Hashable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import Stored, stored, type_name
from layerdiff._protected import check_target
from layerdiff._rows import NONE, Batch, Rows
from layerdiff._sink import Names, Sink
from layerdiff._spool import Spool
from layerdiff._taps import is_integer

# The clauses of later steps mostly repeat the first with other numbers.
MAX_UNMODELLED = 3

# The tensors of a step that belong to no module, such as its tokens and the metadata, take about this many entries.
OTHER_ENTRIES = 8

# A step's further lists, each with the value that says nothing.
COLUMNS = {"given": 0, "image_cells": NONE, "rope_offsets": 0, "ignores_window": 0}

AnyWriter = TypeVar("AnyWriter", bound="Writer")


def _flat(values: Any) -> Iterable[Any]:
    return stored(values).values.ravel() if is_integer(values) else values


def _integers(values: Any, what: str) -> NDArray[Any]:
    array = values if hasattr(values, "dtype") else np.array(list(values))
    if type_name(array) == "bool" or 0 in array.shape:
        return np.array(array.tolist(), np.int64)
    if not type_name(array).startswith(("int", "uint")):
        raise ValueError(f"{what} must be integers, and these are {type_name(array)}")
    return stored(array).values


class Writer(Sink):
    """A trace being written. It appears at `path`, whole, when the `with` block ends without an error.

        with layerdiff.Writer("run.safetensors", engine="my port") as trace:
            trace.step([5, 6, 7])
            trace.tap("model.layers.0.input_layernorm", normed)

    `allow` names the roundings that the engine does on purpose, as `--allow` does. `only` keeps just the taps
    that match a shell pattern, such as `*.self_attn.*`. `layers` drops the taps of all other layers. In a
    tensor-parallel engine, each process writes a file of its own, with `rank` as `(0, 2)` for the first of two.
    """

    _keeps_heads = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        engine: str = "python",
        allow: Names = (),
        only: Names = "*",
        layers: Iterable[int] | None = None,
        rank: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(allow, only, layers)
        self.engine = engine
        #: The current step's token ids, and the position of the first.
        self.ids: list[int] = []
        self.start = 0
        #: The rows of all steps so far. `len(trace.rows)` is the number of the next one.
        self.rows = Rows()
        self._rank = rank
        # A run that version 1 can describe is written as that.
        self._version = 1 if rank is None else 2
        self._is_batch = False
        check_target(Path(path))
        self._dropped: set[str] = set()
        self._step = -1
        self._spool = Spool(Path(path))

    def __enter__(self: AnyWriter) -> AnyWriter:  # noqa: PYI019
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with closing(self._spool):
            if error is None:
                self._publish()

    def step(
        self,
        tokens: Any,
        start: int | None = None,
        *,
        positions: Any = None,
        sequences: Iterable[Hashable] | None = None,
        parents: Any = None,
        outputs: Iterable[int] | None = None,
        **columns: Any,
    ) -> None:
        """Begins a step with one token id, or with a list or an array of them.

        They follow the previous step's unless `start` gives the first one's position. A step with several sequences
        gives each token's sequence, by any name, or else the number of its parent row:

            trace.step([5, 6, 9], sequences=["a", "a", "b"])
            trace.step([7, 8], parents=[1, 1])

        Each row of a `[batch, tokens]` array is the sequence of that number. `positions` gives each token's, with -1
        for padding. `outputs` are the tokens that the logits have rows for, if not all or the last. `columns` are the
        trace format's further lists, such as `given`.
        """
        ids = _integers([tokens] if isinstance(tokens, int | np.integer) else tokens, "token ids")
        if ids.size == 0 or ids.min() < 0 or ids.ndim > 2 and ids.size != ids.shape[-1]:
            raise ValueError("a step takes one or more token ids, as a list or as [batch, tokens]")
        if start is not None and (start < 0 or positions is not None or parents is not None):
            raise ValueError(f"a step cannot start at position {start}" + (start >= 0) * " if its rows have their own")
        if unknown := columns.keys() - COLUMNS:
            raise TypeError(f"a step has no option {min(unknown)}; its further lists are {', '.join(COLUMNS)}")
        ids = ids.reshape(-1, ids.shape[-1] if ids.ndim else 1)
        names: list[Hashable] = np.repeat(range(len(ids)), ids.shape[1]).tolist()
        if sequences is not None:
            # An element of a tensor is equal only to itself.
            names = [name.item() if hasattr(name, "item") else name for name in _flat(sequences)]
        if start is not None:
            positions = np.tile(np.arange(start, start + ids.shape[1]), len(ids))
        given = [None] * ids.size if positions is None else _integers(positions, "positions").ravel().tolist()
        followed = [None] * ids.size if parents is None else _integers(parents, "parents").ravel().tolist()
        if not len(names) == len(given) == len(followed) == ids.size:
            raise ValueError(f"this step has {ids.size} tokens; give as many positions, sequences and parents")
        for name, position, parent in zip(names, given, followed, strict=True):
            self.rows.append_to(name, position, parent)
        more = {name: _integers(values, name) for name, values in columns.items()}
        self._begin(ids, None if outputs is None else _integers(outputs, "outputs").tolist() or None, more)

    def _expect(self, modules: Iterable[str], steps: int) -> None:
        """Says which modules will be tapped in how many steps, so that their values need to be written only once."""
        names = filter(self.selects, (path + end for path in modules for end in ("", ":in")))
        self._spool.expect([*names, *["positions"] * OTHER_ENTRIES], steps)

    def begin(self, batch: Batch) -> None:
        """Begins a step whose rows a recorder has already added to `rows`."""
        self._begin(batch.ids, batch.outputs, batch.columns)

    def _begin(self, ids: NDArray[Any], outputs: list[int] | None, columns: dict[str, NDArray[Any]]) -> None:
        first = len(self.rows) - ids.size
        self._step, self._positions, parents = self._step + 1, self.rows.positions[first:], self.rows.parents[first:]
        self.ids, self.start, self._is_batch = ids.ravel().tolist(), self._positions[0], len(ids) > 1
        if outputs is None and self._is_batch:
            outputs = list(range(ids.shape[1] - 1, ids.size, ids.shape[1]))
        self.outputs = 1 if outputs is None else len(outputs)
        lists = {name: values for name, values in columns.items() if (values != COLUMNS[name]).any()}
        if outputs not in (None, [ids.size - 1], list(range(ids.size))):
            lists["outputs"] = np.array(outputs)
        if self._version > 1 or not self._follows_one_cache(first):
            lists["parents"] = np.array(parents)
        self._version = 2 if lists else self._version
        for name, values in {"tokens": ids.ravel(), "positions": np.array(self._positions), **lists}.items():
            self._write(name, Stored("I64", values.astype(np.int64)))

    def _follows_one_cache(self, first: int) -> bool:
        """Whether the rows from `first` on are consecutive, and follow what a single cache with rollbacks holds."""
        _, parent = self.rows.rolled_back(first - 1, self.start)
        is_consecutive = self.start >= 0 and self.positions == list(range(self.start, self.start + self.tokens))
        return is_consecutive and self.rows.parents[first:] == [parent, *range(first, len(self.rows) - 1)]

    @property
    def _row_counts(self) -> tuple[int, ...]:
        return (self.outputs, self.tokens) if self._is_batch else ()

    def has(self, name: str) -> bool:
        """Whether the current step holds this tap."""
        return f"{self._step}/{name}" in self._spool.entries

    def drop_if_changed(self, name: str, earlier: NDArray[Any]) -> None:
        """Leaves a tap out of every step unless its recorded rows are `earlier`, which the ops after it now read.

        A matmul of more rows may sum in another order, and the judge would blame the difference on those ops.
        """
        keys = [key for step in range(self._step) if (key := f"{step}/{name}") in self._spool.entries]
        if keys and b"".join(map(self._spool.read, keys)) != earlier.tobytes():
            self._dropped.add(name)
            for key in keys:
                del self._spool.entries[key]

    def _write(self, name: str, tensor: Stored) -> None:
        key = f"{self._step}/{name}"
        if key in self._spool.entries:
            raise ValueError(f"step {self._step} already has {name}; record it once")
        if name not in self._dropped:
            self._spool.add(key, tensor.dtype, tensor.values.shape, tensor.values.ravel())

    def _offer(self, name: str, dtype: str, shape: tuple[int, int], values: Any) -> None:
        """Takes the bytes of a hook's rows, unless the tap is not wanted, has had no rows, or is there already."""
        key = f"{self._step}/{name}"
        if self.selects(name) and self.widths.get(name) != 0 and key not in self._spool.entries:
            self.widths[name] = shape[1]
            if name not in self._dropped:
                self._spool.add(key, dtype, shape, values)

    def _publish(self) -> None:
        if self._step < 0:
            raise ValueError("a trace needs at least one step")
        metadata = {"layerdiff_version": str(self._version), "engine": self.engine}
        if self._rank:
            metadata["rank"] = "/".join(map(str, self._rank))
        if self.allow:
            metadata["allow"] = ",".join(sorted(self.allow))
        if self.unmodelled:
            metadata["unmodelled"] = "; ".join(list(dict.fromkeys(self.unmodelled))[:MAX_UNMODELLED])
        self._spool.publish(metadata)
