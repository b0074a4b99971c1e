"""Plants faults in SmolLM2-135M-Instruct, has layerdiff judge them and healthy runs, and prints docs/results.md's table.

It exits with 1 on a false alarm, a misplaced fault or an error, or if fewer faults are located than rows.py expects.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import converted_cases
import huggingface_hub
import rows
import transformers
import transformers_cases
from score import Case, Outcome, Result, score
from transformers_cases import DTYPES, Setting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 4
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote in his log that "
    "the wind had turned to the north. By midnight three ships had passed the reef, and none of "
    "them knew how close they had come."
)
# One fault is a window of 32, which the prefill must pass.
MIN_TOKENS = 40


def prepare(text: str, work: Path) -> Setting:
    whole = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*"])
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole)
    ids = tokenizer(text)["input_ids"]
    if len(ids) < MIN_TOKENS:
        sys.exit(f"the text has {len(ids)} tokens; give one of at least {MIN_TOKENS}")
    model = transformers_cases.load(whole, "bf16")
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:LAYERS], LAYERS
    model.save_pretrained(work / "cut")
    tokenizer.save_pretrained(work / "cut")
    return Setting(whole, work / "cut", [ids[:-7], ids[-7:-6], ids[-6:-5], ids[-5:]], work)


def cases(setting: Setting, *, is_quick: bool, seed: int) -> Iterator[Case]:
    for dtype in ["bf16"] if is_quick else DTYPES:
        yield from transformers_cases.healthy(setting, dtype)
        yield from transformers_cases.planted(setting, dtype, with_diffs=not is_quick)
    if is_quick:
        return
    for dtype in DTYPES:
        yield from transformers_cases.healthy_diffs(setting, dtype)
        yield from transformers_cases.whole_model(setting, dtype)
    yield from transformers_cases.families(setting.work, seed)
    yield from converted_cases.mlx(setting)
    prefix = os.environ.get("LLAMA_PREFIX")
    yield from converted_cases.ggufs(setting, Path(prefix) if prefix else None)


def line(label: str, results: list[Result], is_right: list[bool]) -> str:
    """How many are right in each type and in all, and what became of the rest."""
    right = Counter(result.case.dtype for result, counts in zip(results, is_right, strict=True) if counts)
    total = Counter(result.case.dtype for result in results)
    cells = [f"{right[dtype]} of {total[dtype]}" if total[dtype] else "" for dtype in DTYPES]
    rest = Counter(each.outcome.value for each in results if each.outcome not in (Outcome.PASSED, Outcome.LOCATED))
    others = ", ".join(f"{count} {outcome}" for outcome, count in sorted(rest.items()))
    return f"| {' | '.join([label, *cells, f'{right.total()} of {total.total()}', others])} |"


def table(results: list[Result]) -> Iterator[str]:
    yield f"| Traces | {' | '.join(DTYPES)} | Right | The rest |"
    yield "|---" * (len(DTYPES) + 3) + "|"
    for row in rows.ORDER:
        if own := [result for result in results if result.case.row == row]:
            yield line(row, own, [result.outcome in (Outcome.PASSED, Outcome.LOCATED) for result in own])
        if located := [result for result in own if result.case.cause and result.outcome is Outcome.LOCATED]:
            yield line("… and with their cause listed", located, [result.is_named for result in located])


def problems(results: list[Result]) -> Iterator[str]:
    yield from (described(result) for result in results if result.is_wrong)
    planted = Counter((each.case.row, each.case.dtype) for each in results if each.case.tap)
    located = Counter((each.case.row, each.case.dtype) for each in results if each.outcome is Outcome.LOCATED)
    for (row, dtype), count in planted.items():
        if located[row, dtype] < (expected := rows.MIN_LOCATED.get(row, {}).get(dtype, count)):
            yield f"{row}, {dtype}: {located[row, dtype]} located, where {expected} are expected"
    for result in results:
        if result.case.cause and result.outcome is Outcome.LOCATED and not result.is_named:
            yield f"{described(result)}, without {result.case.cause}"


def described(result: Result) -> str:
    return f"{result.case.row}, {result.case.dtype}, {result.case.name}: {result.outcome.value} {result.detail}".strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="accuracy/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only `verify`, on transformers in bf16")
    parser.add_argument("--text", default=TEXT, help="the sentence to run; the expected counts are the default's")
    parser.add_argument("--seed", type=int, default=0, help="draws the random tiny models")
    parser.add_argument("--verbose", action="store_true", help="print each case's result to stderr")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    program, results = Path(os.environ["LAYERDIFF"]), []
    with tempfile.TemporaryDirectory() as work:
        for case in cases(prepare(options.text, Path(work)), is_quick=options.quick, seed=options.seed):
            results.append(score(program, case))
            if options.verbose:
                print(described(results[-1]), file=sys.stderr)
    print(*table(results), sep="\n")
    sys.exit("\n".join(problems(results)) or 0)


if __name__ == "__main__":
    main()
