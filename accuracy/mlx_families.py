"""Counts the families whose traces from mlx-lm are judged rightly against the graphs from transformers.

A family is right as in `accuracy/run families`. Where mlx-lm computes another model than transformers, it is right to
fail: such a family disagrees if its healthy runs have faults only at the taps that are listed for it here. The exit
code is 1 after a false alarm or a wrong pass, or if fewer are right than --at-least.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import layerdiff
import mlx.core as mx
import mlx_configs
import zoo
from families import STEPS, Outcome, Problem, Subject, count, healthy, layer_of, planted
from layerdiff.graph.capture import capture, quiet
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import MODEL_REMAPPING, load_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512}
NTK = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1e3}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.0, 1.5, 2.0, 3.0]}
#: Settings of published models that mlx-lm takes for granted, and that the zoo's models lack.
PUBLISHED: dict[str, zoo.Settings] = {
    "deepseek_v2": {
        "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        "max_position_embeddings": 2048,
    },
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_bigcode": {"n_inner": 256},
    "gpt_neox": {"intermediate_size": 256},
    "hunyuan_v1_moe": {"rope_parameters": NTK, "tie_word_embeddings": True},
    "llama4_text": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"head_dim": 24},
    "minicpm3": {"rope_parameters": LONG_ROPE | FACTORS, "max_position_embeddings": 512},
    "olmo_hybrid": {"linear_num_key_heads": 4},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
}
#: The taps at which mlx-lm departs from transformers. docs/results.md gives each cause.
DISAGREEMENTS = {
    **dict.fromkeys(("dots1", "gemma2", "llama4_text", "mistral"), r"o_proj:in$"),
    **dict.fromkeys(("gemma", "gpt_bigcode", "starcoder2"), r"mlp\.\w+_proj:in$"),
    **dict.fromkeys(("glm4_moe_lite", "kimi_linear", "longcat_flash"), r"_a_layernorm$"),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), r"indexer\.k_norm$"),
    "ernie4_5_moe": r"topk_ids$",
    "glm": r"(_rope|o_proj:in)$",
    "gpt_oss": r"_rope$",
    "hunyuan_v1_moe": r"mlp$",
    "jamba": r"feed_forward$",
    "minicpm3": r"(_a_layernorm|^logits)$",
    "recurrent_gemma": r"_pre_norm$",
}


def in_mlx(family: str) -> bool:
    name = mlx_configs.mlx_type(family)
    return find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(name, name)}") is not None


@contextmanager
def experts_in_any_type() -> Iterator[None]:
    """On a CPU, MLX multiplies by unquantized experts only in f32. This rounds that product once, as a GPU does."""
    product = mx.gather_mm

    def rounded(a: mx.array, b: mx.array, **options: Any) -> mx.array:
        return product(a.astype(mx.float32), b.astype(mx.float32), **options).astype(mx.result_type(a, b))

    with patch.object(mx, "gather_mm", rounded):
        yield


@contextmanager
def around(module: Any, hook: Callable[..., Any]) -> Iterator[None]:
    """Runs `hook(call, *args, **kwargs)` in place of this one module, inside the recorder's own hook."""
    plain = type(module).__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(plain.__get__(self), *args, **kwargs) if self is module else plain(self, *args, **kwargs)

    with patch.object(type(module), "__call__", call):
        yield


def layers(model: Any) -> dict[str, Any]:
    """Each layer by its number, in order."""
    found = {layer_of(path): module for path, module in model.named_modules() if re.fullmatch(r"\D*\.\d+", path)}
    return dict(sorted(found.items()))


@contextmanager
def sharper_attention(model: Any) -> Iterator[str | None]:
    """Gives the faulty layer, which is the last that calls MLX's attention, if any does."""
    attend, calls = mx.fast.scaled_dot_product_attention, list[float]()

    def faulty(queries: mx.array, *args: Any, scale: float, **kwargs: Any) -> mx.array:
        calls.append(scale)
        return attend(queries, *args, scale=scale * 1.25, **kwargs)

    def hook(call: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(mx.fast, "scaled_dot_product_attention", faulty):
            return call(*args, **kwargs)

    for number, layer in reversed(layers(model).items()):
        with around(layer, hook):
            model(mx.array(STEPS[:1]), cache=make_prompt_cache(model))
            if calls:
                yield number
                return
    yield None


@contextmanager
def larger_output(model: Any) -> Iterator[str | None]:
    def hook(call: Any, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        return (result[0] * 1.05, *result[1:]) if isinstance(result, tuple) else result * 1.05

    with around(layers(model)["1"], hook):
        yield "1"


def with_mlx(subject: Subject, staged: Path, known: str | None) -> Iterator[Problem]:
    """`known` matches the taps at which the healthy runs are expected to fail."""
    taps = set[str]()
    for dtype in (mx.float32, mx.bfloat16):
        mlx_configs.stage(subject.folder, staged, dtype)
        layerdiff.record(model := load_model(staged)[0], STEPS, subject.trace)
        if known:
            taps.update(fault["tap"] for fault in subject.verified()["faults"])
        else:
            yield from healthy(subject, str(dtype))
    if known:
        yield from ((Outcome.FALSE_ALARM, tap) for tap in sorted(taps) if not re.search(known, tap))
        yield (Outcome.DISAGREES, min(taps)) if taps else (Outcome.WRONG_PASS, "the known disagreement")
        return
    for fault in (sharper_attention, larger_output):
        with fault(model) as layer:
            if layer is not None:
                layerdiff.record(model, STEPS, subject.trace)
                yield from planted(subject, fault.__name__, layer)


def outcome(family: str, seed: int, work: Path) -> Problem:
    subject = Subject(Path(os.environ["LAYERDIFF"]), work / family, work / "graph.json", work / "run.safetensors")
    try:
        zoo.make(family, seed, subject.folder, PUBLISHED.get(family))
        mlx_configs.stage(subject.folder, work / "staged", mx.float32)
        load_model(work / "staged")
    except (Exception, SystemExit) as error:  # noqa: BLE001 (each family fails in its own way)
        return Outcome.NOT_BUILT, f"{type(error).__name__}: {error}"
    try:
        subject.graph.write_text(capture(str(subject.folder)).text, encoding="utf-8")
        found = list(with_mlx(subject, work / "staged", DISAGREEMENTS.get(family)))
    except Exception as error:  # noqa: BLE001 (from mlx-lm, the capture, the recorder or the program)
        return Outcome.ERROR, f"{type(error).__name__}: {error}"
    return min(found, key=lambda each: each[0] is Outcome.NOT_COVERED, default=(Outcome.RIGHT, ""))


def main() -> None:
    parser = argparse.ArgumentParser(prog="accuracy/run mlx_families", description=__doc__)
    parser.add_argument("family", nargs="*", help="a model_type; the default is all that mlx-lm has")
    parser.add_argument("--seed", type=int, default=0, help="draws the weights and some of the sizes")
    parser.add_argument("--at-least", type=int, default=0, metavar="N", help="the fewest families that must be right")
    options = parser.parse_args()
    with quiet(), experts_in_any_type():
        chosen = options.family or [*filter(in_mlx, zoo.families())]
        count(chosen, lambda family, work: outcome(family, options.seed, work), options.at_least)


if __name__ == "__main__":
    main()
