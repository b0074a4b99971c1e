"""RoPE in plain Python, tested through files.

    layerdiff ops rope --activations f32 --emit cases
    python3 rope.py cases            # --bug pairs neighbours, as GPT-J does
    layerdiff ops --judge cases

A program in any language does the same: read each NAME.case, and write NAME.out. Both are safetensors.
"""

import argparse
import json
import math
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TYPE_CODES = {"F64": "d", "F32": "f", "U32": "I"}


def rope(row: Sequence[float], angles: list[float], head_dim: int, amplitude: float, has_bug: bool) -> list[float]:
    result = list(row)
    for head in range(0, len(row), head_dim):
        for pair, angle in enumerate(angles):
            first, second = (2 * pair, 2 * pair + 1) if has_bug else (pair, pair + len(angles))
            a, b = row[head + first], row[head + second]
            result[head + first] = amplitude * (a * math.cos(angle) - b * math.sin(angle))
            result[head + second] = amplitude * (b * math.cos(angle) + a * math.sin(angle))
    return result


def read(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """A case's settings, and each of its tensors as a flat array."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    settings = header.pop("__metadata__")
    tensors = {}
    for name, tensor in header.items():
        first, last = tensor["data_offsets"]
        tensors[name] = array(TYPE_CODES[tensor["dtype"]], data[start + first : start + last])
    return settings, tensors


def write(path: Path, rows: list[list[float]]) -> None:
    data = array("f", [value for row in rows for value in row]).tobytes()
    tensor = {"dtype": "F32", "shape": [len(rows), len(rows[0])], "data_offsets": [0, len(data)]}
    header = json.dumps({"output": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bug", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.folder.glob("rope-*.case"):
        settings, tensors = read(path)
        values, positions = tensors["input.0"], tensors["positions"]
        width, rows = len(values) // len(positions), []
        for index, position in enumerate(positions):
            angles = [position * frequency for frequency in tensors["frequencies"]]
            row = values[index * width : (index + 1) * width]
            rows.append(rope(row, angles, int(settings["head_dim"]), float(settings["amplitude"]), arguments.bug))
        write(path.with_suffix(".out"), rows)


if __name__ == "__main__":
    main()
