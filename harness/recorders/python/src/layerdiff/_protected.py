"""The files that a trace never replaces. The program has the same rules."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# Loaders take a file of such a name for a part of the checkpoint that it lies in.
LOADED = (*WEIGHTS, "*.json", "*.jinja", "merges.txt")
MAX_LINKS = 40
MAX_HEADER_BYTES = 100_000_000


def check_target(path: Path) -> None:
    """Raises ValueError if `path` holds tensors other than a trace, or would be a part of a checkpoint."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; give a file name")
    start = _start(path)
    is_trace = _is_safetensors(start) and b'"0/tokens"' in start
    if not is_trace and (_is_safetensors(start) or start.startswith((b"GGUF", b"\x93NUMPY", b"PK\x03\x04"))):
        raise ValueError(f"{path} holds other tensors, and may be a checkpoint; give another name")
    holds_something_else = bool(start) and not is_trace
    for step in _links_from(path):
        folder = step.parent
        # The Hugging Face cache keeps a checkpoint's files under their hashes.
        is_blob = folder.name == "blobs" and folder.with_name("snapshots").is_dir()
        is_config = _is_named(step, "config.json") and step.exists()
        if is_blob or is_config or (holds_something_else or _is_named(step, *LOADED)) and _is_checkpoint(folder):
            raise ValueError(f"{path} would replace or hide a file of the checkpoint in {folder}; give another name")


def _is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def _start(path: Path) -> bytes:
    """The first bytes of a file, which for safetensors are its whole header. A missing file has none."""
    if not path.exists():
        return b""
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little") if _is_safetensors(start) else 0
        return start + file.read(min(length, MAX_HEADER_BYTES))


def _is_named(path: Path, *patterns: str) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _is_checkpoint(folder: Path) -> bool:
    """Whether it has an index of shards, or a config with weights."""
    weights = WEIGHTS if (folder / "config.json").is_file() else ()
    return any(_is_named(file, "*.safetensors.index.json", *weights) for file in folder.glob("*"))


def _links_from(path: Path) -> Iterator[Path]:
    """`path` and each path that its symbolic links lead through, all with their folders resolved."""
    for _ in range(MAX_LINKS):
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
