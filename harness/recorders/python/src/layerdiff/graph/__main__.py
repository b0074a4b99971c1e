"""Writes the graph of a transformers model, for `layerdiff --graph FILE`. It reads the config, and no weight."""

import argparse
import sys
from pathlib import Path

from layerdiff.graph.errors import CaptureError

FAILURE = 2


def main() -> None:
    parser = argparse.ArgumentParser("python -m layerdiff.graph", description=__doc__)
    parser.add_argument("model", help="a checkpoint folder, or a Hugging Face id")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the graph file to write")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the checkpoint brings")
    args = parser.parse_args()
    from layerdiff.graph.capture import capture

    try:
        graph = capture(args.model, trust_remote_code=args.trust_remote_code)
        args.output.write_text(graph.text, "utf-8")
    except (CaptureError, OSError) as error:
        parser.exit(FAILURE, f"error: {error}\n")
    for name, reason in graph.gaps.items():
        print(f"gap: {name} comes from {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
