"""Writes the graph of a transformers model, for `layerdiff --graph FILE`. It reads the config, and no weight."""

import argparse
import sys
from pathlib import Path

from layerdiff.graph.errors import CaptureError

FAILURE = 2
# A model with many gaps has the same few in every layer.
MAX_GAPS_SHOWN = 5


def main() -> None:
    parser = argparse.ArgumentParser("python -m layerdiff.graph", description=__doc__)
    parser.add_argument("model", help="a checkpoint folder, or a Hugging Face id")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the graph file to write")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the checkpoint brings")
    args = parser.parse_args()
    try:
        gaps = _write(args.model, args.output, trust_remote_code=args.trust_remote_code)
    except (CaptureError, OSError) as error:
        parser.exit(FAILURE, f"error: {error}\n")
    for name, reason in list(gaps.items())[:MAX_GAPS_SHOWN]:
        print(f"gap: {name} comes from {reason}", file=sys.stderr)
    if len(gaps) > MAX_GAPS_SHOWN:
        print(f"gap: and {len(gaps) - MAX_GAPS_SHOWN} more", file=sys.stderr)


def _write(model: str, path: Path, *, trust_remote_code: bool) -> dict[str, str]:
    """Gives the graph's gaps."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"layerdiff-graph"' not in file.read(1 << 12):
                raise CaptureError(f"{path} exists and is no graph file; choose another name")
    try:
        from layerdiff.graph.capture import capture, quiet  # This takes seconds, so `--help` does not wait for it.
    except ImportError as error:
        raise CaptureError(
            f"reading a graph needs torch and transformers 5.20 or later ({error}); install or upgrade them"
        ) from error
    with quiet():
        graph = capture(model, trust_remote_code=trust_remote_code)
    path.write_text(graph.text, "utf-8")
    return graph.gaps


if __name__ == "__main__":
    main()
