"""Writes a trace tap by tap, so that a long run never has to fit in memory."""

import json
import operator
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layerdiff._arrays import Stored, stored
from layerdiff._calls import refuse_batch
from layerdiff._protected import check_target
from layerdiff._sink import Names, Sink

FORMAT_VERSION = 1
# The clauses of later steps mostly repeat the first with other numbers.
MAX_UNMODELLED = 3

AnyWriter = TypeVar("AnyWriter", bound="Writer")


class Writer(Sink):
    """A trace being written. It appears at `path`, whole, when the `with` block ends without an error.

        with layerdiff.Writer("run.safetensors", engine="my port") as trace:
            trace.step([5, 6, 7])
            trace.tap("model.layers.0.input_layernorm", normed)

    `allow` names the roundings that the engine does on purpose, as `--allow` does. `only` keeps just the taps
    that match a shell pattern, such as `*.self_attn.*`. `layers` drops the taps of all other layers.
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
    ) -> None:
        super().__init__(allow, only, layers)
        self.engine = engine
        #: The current step's token ids, and the position of the first.
        self.ids: list[int] = []
        self.start = 0
        #: What the engine did that a trace cannot describe, as clauses. With any, `verify` reports no fault.
        self._path = Path(path)
        check_target(self._path)
        self._header: dict[str, Any] = {}
        self._dropped: set[str] = set()
        self._step = -1
        # The header comes first in the file and is known last, so the values wait here until then.
        self._values = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115

    def __enter__(self: AnyWriter) -> AnyWriter:  # noqa: PYI019
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._values:
            if error is None:
                self._publish()

    def step(self, tokens: Any, start: int | None = None) -> None:
        """Begins a step with one token id, or with a list or an array of them.

        They follow the previous step's unless `start` gives the first one's position.
        """
        if isinstance(tokens, int | np.integer):
            tokens = [tokens]
        ids = stored(tokens if hasattr(tokens, "dtype") else np.array([*map(operator.index, tokens)], np.int64))
        count = ids.values.size
        refuse_batch(ids.values.shape)
        if ids.dtype != "I64" or count == 0 or count not in ids.values.shape[-1:] or ids.values.min() < 0:
            raise ValueError("a step takes one sequence of one or more token ids")
        start = self._positions.stop if start is None else start
        if start < 0:
            raise ValueError(f"a step cannot start at position {start}")
        self._step, self._positions = self._step + 1, range(start, start + count)
        self.ids, self.start = ids.values.ravel().tolist(), start
        self._write("tokens", Stored("I64", ids.values.reshape(count)))
        self._write("positions", stored(np.array(self._positions)))

    def has(self, name: str) -> bool:
        """Whether the current step holds this tap."""
        return f"{self._step}/{name}" in self._header

    def drop_if_changed(self, name: str, earlier: NDArray[Any]) -> None:
        """Leaves a tap out of every step unless its recorded rows are `earlier`, which the ops after it now read.

        A matmul of more rows may sum in another order, and the judge would blame the difference on those ops.
        """
        keys = [key for step in range(self._step) if (key := f"{step}/{name}") in self._header]
        if keys and b"".join(map(self._read, keys)) != earlier.tobytes():
            self._dropped.add(name)
            for key in keys:
                del self._header[key]

    def _read(self, key: str) -> bytes:
        first, end = self._header[key]["data_offsets"]
        self._values.seek(first)
        return self._values.read(end - first)

    def _write(self, name: str, tensor: Stored) -> None:
        if name in self._dropped:
            return
        if self.has(name):
            raise ValueError(f"step {self._step} already has {name}; record it once")
        first = self._values.seek(0, os.SEEK_END)
        self._values.write(np.ascontiguousarray(tensor.values).data)
        entry = {"dtype": tensor.dtype, "shape": tensor.values.shape, "data_offsets": (first, self._values.tell())}
        self._header[f"{self._step}/{name}"] = entry

    def _publish(self) -> None:
        if self._step < 0:
            raise ValueError("a trace needs at least one step")
        metadata = {"layerdiff_version": str(FORMAT_VERSION), "engine": self.engine}
        if self.allow:
            metadata["allow"] = ",".join(sorted(self.allow))
        if self.unmodelled:
            metadata["unmodelled"] = "; ".join(list(dict.fromkeys(self.unmodelled))[:MAX_UNMODELLED])
        # The format allows no holes where dropped taps were.
        entries, size = {}, 0
        for key, entry in self._header.items():
            first, end = entry["data_offsets"]
            entries[key] = entry | {"data_offsets": (size, size := size + end - first)}
        header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        # A file in a temporary folder, unlike a temporary file, gets the permissions of any other.
        with tempfile.TemporaryDirectory(prefix=".layerdiff-", dir=self._path.parent) as folder:
            partial = Path(folder, "trace")
            with partial.open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header)
                file.writelines(map(self._read, self._header))
            partial.replace(self._path)
