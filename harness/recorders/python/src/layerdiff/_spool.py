"""A safetensors file that is written tensor by tensor, although its header comes first and is known last."""

import json
import tempfile
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any

from layerdiff._protected import MAX_HEADER_BYTES

# The room that is left for a header of unknown size. It holds about 35,000 tensors.
DEFAULT_ROOM = 4 << 20
# What a header spends on a tensor besides its name, with some to spare.
ENTRY_BYTES = 90
# The largest share of a file that may be room which its header did not need.
MAX_UNUSED = 0.05
BUFFER_BYTES = 1 << 16


class Spool:
    """The values go straight to their final place, behind room for the header, in a hidden folder beside `path`.

    They are copied only if the header does not fit, if it leaves too much room, or if a tensor has been dropped.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # A file in a temporary folder, unlike a temporary file, gets the permissions of any other.
        self._folder = tempfile.TemporaryDirectory(prefix=".layerdiff-", dir=self._path.parent)
        self._file = Path(self._folder.name, "values").open("w+b", BUFFER_BYTES)  # noqa: SIM115
        self._room, self._size = DEFAULT_ROOM, 0
        # Whether the file's position is known to be where the next tensor goes. Ctrl-C can stop a call at any point, and
        # the caller may go on. Seeking before every tensor would empty the buffer each time.
        self._is_at_end = False
        #: Each tensor's type, shape, first byte and number of bytes.
        self.entries: dict[str, tuple[str, tuple[int, ...], int, int]] = {}

    def expect(self, names: Iterable[str], times: int) -> None:
        """Leaves room for a header with each name so many times. It must be called before the first `add`."""
        room = times * sum(len(name) + ENTRY_BYTES for name in names)
        self._room, self._is_at_end = min(room, MAX_HEADER_BYTES) // 8 * 8, False

    def add(self, key: str, dtype: str, shape: tuple[int, ...], values: Any) -> None:
        """`values` is a contiguous buffer."""
        if not self._is_at_end:
            self._file.seek(self._room + self._size)
        first, self._is_at_end = self._size, False
        self._size += self._file.write(values)
        self.entries[key] = (dtype, shape, first, self._size - first)
        self._is_at_end = True

    def read(self, key: str) -> bytes:
        *_, first, size = self.entries[key]
        self._is_at_end = False
        self._file.seek(self._room + first)
        return self._file.read(size)

    def publish(self, metadata: dict[str, str]) -> None:
        """Makes the file appear at its path, whole."""
        header, size = self._header(metadata)
        whole = Path(self._file.name)
        # The format allows no holes where dropped tensors were, and spaces after its header.
        if size == self._size and 0 <= self._room - 8 - len(header) <= MAX_UNUSED * size:
            self._file.truncate(self._room + size)
            self._file.seek(0)
            self._file.write(_framed(header, self._room))
        else:
            whole = whole.with_name("trace")
            with whole.open("wb") as file:
                file.write(_framed(header, 8 + len(header) + -len(header) % 8))
                file.writelines(map(self.read, self.entries))
        self._file.close()
        whole.replace(self._path)

    def close(self) -> None:
        with self._folder:
            self._file.close()

    def _header(self, metadata: dict[str, str]) -> tuple[bytes, int]:
        """The JSON, and the bytes of values that it lists. `json.dumps` would take twice as long."""
        parts, end = ['"__metadata__":' + json.dumps(metadata, separators=(",", ":"))], 0
        shapes = {shape: ",".join(map(str, shape)) for shape in {entry[1] for entry in self.entries.values()}}
        for key, (dtype, shape, _, size) in self.entries.items():
            fields = f'"dtype":"{dtype}","shape":[{shapes[shape]}],"data_offsets":[{end},{end + size}]'
            parts.append(f"{encode_basestring_ascii(key)}:{{{fields}}}")
            end += size
        return f"{{{','.join(parts)}}}".encode(), end


def _framed(header: bytes, size: int) -> bytes:
    """The first `size` bytes of a file."""
    return (size - 8).to_bytes(8, "little") + header.ljust(size - 8)
