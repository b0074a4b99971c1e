"""Reads a page of the manual, and compares what it shows with what a command prints."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

MARK = re.compile(r"<!--\s*([a-z ]+):\s*(.*?)\s*-->", re.DOTALL)
ELLIPSIS = re.compile(r"(?:^\s*(?://|#) )?(?:\.\.\.|…)")
# A number that is no part of a name such as `layers.2` or `f16`, or the checksum in the name of a saved case.
NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)*(?:e[-+]?\d+)?(?!\w)|\b[0-9a-f]{10,}\b"
# The whole numbers of these lines are findings, which are the same on every machine.
FINDING = re.compile(r"(E +)?(AssertionError: )?(PASS|FAIL|INCONCLUSIVE|consistent with:|shrunk to:|pattern:)")


@dataclass
class Block:
    place: str
    language: str
    marks: dict[str, str]
    text: str

    def commands(self) -> list[tuple[str, str]]:
        """Each command of a `console` block with the output that is shown. A line that ends in `\\` goes on."""
        before, *parts = re.split(r"^\$ ((?:.*\\\n)*.*)\n", self.text, flags=re.MULTILINE)
        assert not before, f"{self.place}: a console block starts with `$ ` and a command"
        return list(zip(parts[::2], parts[1::2], strict=True))


class Page:
    def __init__(self, path: Path) -> None:
        self.blocks: list[Block] = []
        self.uses: list[str] = []
        self.links: list[str] = []
        self.anchors: set[str] = set()
        tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        marks: dict[str, str] = {}
        for before, token in zip([None, *tokens], tokens, strict=False):
            place = f"{path.name}:{token.map[0] + 1}" if token.map else path.name
            if token.type == "html_block":
                marks |= dict(MARK.findall(token.content))
                self.uses += marks.pop("uses", "").split()
            elif token.type in ("fence", "code_block"):
                self.blocks.append(Block(place, token.info.strip(), marks, token.content))
                marks = {}
            else:
                assert not marks, f"{place}: the mark {marks} is not followed by a block"
            for part in [token, *(token.children or [])]:
                self.links += [str(part.attrs[key]) for key in ("href", "src") if key in part.attrs]
                if part.type.startswith("html"):
                    self.links += re.findall(r'(?:href|src)="([^"]*)"', part.content)
            if before and before.type == "heading_open":
                title = "".join(part.content for part in token.children or [])
                self.anchors.add(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))


def output_pattern(line: str, is_finding: bool) -> str:
    """Matches a shown line of output, in which numbers may differ."""
    parts = re.split(f"({NUMBER})", line)
    return "".join(
        f"(?:{NUMBER})" if index % 2 and not (is_finding and re.fullmatch(r"[\d,]+", part)) else re.escape(part)
        for index, part in enumerate(parts)
    )


def missing(shown: str, actual: str, *, is_output: bool) -> str | None:
    """The first part of `shown` that `actual` lacks. `...` stands for any text, and white space does not count.

    Output must match from its start to its end, and an excerpt may lie anywhere.
    """
    # Each run is the text between two ellipses, as pairs of a piece of a line and its pattern.
    runs: list[list[tuple[str, str]]] = [[]]
    for line in shown.splitlines():
        for index, piece in enumerate(ELLIPSIS.split(line)):
            if index:
                runs.append([])
            if piece := " ".join(piece.split()):
                pattern = output_pattern(piece, bool(FINDING.match(line.strip()))) if is_output else re.escape(piece)
                runs[-1].append((piece, pattern))
    actual, position = " ".join(actual.split()), 0
    for index, run in enumerate(runs):
        start = "^" if is_output and index == 0 else ""
        end = "$" if is_output and index == len(runs) - 1 else ""
        patterns = [pattern for _, pattern in run]
        for count, (piece, _) in enumerate(run, 1):
            if not re.compile(start + " ".join(patterns[:count])).search(actual, position):
                return piece
        if not (found := re.compile(start + " ".join(patterns) + end).search(actual, position)):
            return "the end of the output (a last line `...` stands for the rest)"
        position = found.end()
    return None
