"""Cases that transformers records. Each is scored before the next is made, so that they can share their files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import layerdiff
import rows
import tiny_models
import torch
import transformers
from faults import FAULTS
from safetensors.torch import load_file, save_file
from score import Case
from variants import VARIANTS

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The head is as large as the layers that are kept, and no fault is planted in it.
ALL_TAPS, LAYER_OUTPUTS = "model.*", "model.layers.*[0-9]"
# The modules where families have ops of their own. With `:in`, the op before the module is the one that is changed.
FAMILY_TAPS = [
    "self_attn.o_proj:in",
    "self_attn.k_norm",
    "self_attn.v_norm",
    "linear_attn.norm:in",
    "linear_attn.norm",
    "mlp.experts",
    "mlp.shared_expert_gate",
    "post_per_layer_input_norm",
]


@dataclass(frozen=True)
class Setting:
    """What all cases share."""

    #: The folder of the whole checkpoint.
    whole: Path
    #: The folder of its first layers.
    cut: Path
    steps: list[list[int]]
    #: A folder for traces and converted models.
    work: Path

    def record(self, model: Any, name: str, **options: Any) -> Path:
        path = self.work / f"{name}.safetensors"
        layerdiff.record(model, self.steps, path, **options)
        return path


def load(folder: Path, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype], attn_implementation="sdpa")


def verify(model: Path, trace: Path) -> list[str | Path]:
    return ["verify", model, trace, "--no-save"]


def healthy(setting: Setting, dtype: str) -> Iterator[Case]:
    model, cut = load(setting.cut, dtype), setting.cut
    for variant in VARIANTS:
        if dtype == "f32" or not variant.needs_f32:
            with variant.applied(model):
                trace = setting.record(model, "run", allow=variant.allow)
            yield Case(rows.HEALTHY, dtype, variant.name, verify(cut, trace))

    token = setting.steps[0][3]
    layerdiff.record(model, [[token] * 96, [token]], trace)
    yield Case(rows.HEALTHY, dtype, "one token repeated", verify(cut, trace))

    tensors = load_file(setting.record(model, "run"))
    widened = setting.work / "widened.safetensors"
    save_file({name: each.float() if each.is_floating_point() else each for name, each in tensors.items()}, widened)
    yield Case(rows.HEALTHY, dtype, "saved as f32", verify(cut, widened))
    yield Case(rows.HEALTHY_LAYERS, dtype, "SDPA", verify(cut, setting.record(model, "run", only=LAYER_OUTPUTS)))


def whole_model(setting: Setting, dtype: str) -> Iterator[Case]:
    model = load(setting.whole, dtype)
    for only in ("*", LAYER_OUTPUTS):
        yield Case(rows.WHOLE_MODEL, dtype, only, verify(setting.whole, setting.record(model, "run", only=only)))


def diffs(setting: Setting, dtype: str, only: str) -> list[list[str | Path]]:
    """The arguments that hold the trace `run` against f32: alone, and below f32 also with a twin."""
    kind = "all" if only == ALL_TAPS else "layers"
    trusted, twin = (setting.record(load(setting.cut, each), f"{kind}-{each}", only=only) for each in ("f32", dtype))
    alone: list[str | Path] = ["diff", trusted, setting.work / "run.safetensors"]
    return [alone] if dtype == "f32" else [alone, [*alone, "--twin", twin]]


def healthy_diffs(setting: Setting, dtype: str) -> Iterator[Case]:
    model = load(setting.cut, dtype)
    for only in (ALL_TAPS, LAYER_OUTPUTS):
        comparisons = list(zip((rows.DIFF_HEALTHY, rows.DIFF_HEALTHY_TWIN), diffs(setting, dtype, only), strict=False))
        for variant in VARIANTS:
            if dtype == "f32" or not variant.needs_f32:
                with variant.applied(model):
                    setting.record(model, "run", only=only, allow=variant.allow)
                yield from (Case(row, dtype, f"{variant.name}, {only}", each) for row, each in comparisons)


def planted(setting: Setting, dtype: str, *, with_diffs: bool) -> Iterator[Case]:
    model = load(setting.cut, dtype)
    layers = model.model.layers
    for only, row, diff_rows in (
        (ALL_TAPS, rows.PLANTED, (rows.DIFF, rows.DIFF_TWIN)),
        (LAYER_OUTPUTS, rows.PLANTED_LAYERS, (rows.DIFF_LAYERS, rows.DIFF_LAYERS_TWIN)),
    ):
        comparisons = list(zip(diff_rows, diffs(setting, dtype, only), strict=False)) if with_diffs else []
        for index, fault in enumerate(FAULTS):
            layer = 0 if fault.needs_first_layer else 1 + index % (len(layers) - 1)
            with fault.change(model, layers[layer]):
                trace = setting.record(model, "run", only=only)
            tap, cause = (fault.tap, fault.cause) if only == ALL_TAPS else ("", None)
            tap = f"model.layers.{layer}.{tap}".removesuffix(".")
            yield Case(row, dtype, fault.name, verify(setting.cut, trace), tap, cause)
            yield from (Case(row, dtype, fault.name, each, tap) for row, each in comparisons)


def families(work: Path, seed: int) -> Iterator[Case]:
    """The shapes are those of the fixtures, and the seed draws other weights and tokens."""
    trace = work / "run.safetensors"
    for family, case in tiny_models.CASES.items():
        name = f"{family}-{seed}"
        folder, steps = work / name, tiny_models.draw_steps(name, case)
        tiny_models.save(name, case, folder)
        tiny_models.record(name, case, folder)
        for dtype in ("f32", "bf16"):
            yield Case(rows.FAMILIES, dtype, family, verify(folder, folder / f"{dtype}.trace.safetensors"))

        model = tiny_models.configure(case)[1].from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        model = getattr(model, "thinker", model)
        modules = {path: each for path, each in model.named_modules() if "layers." in path and "audio" not in path}
        for tap in FAMILY_TAPS:
            suffix = tap.removesuffix(":in")
            if path := next((path for path in modules if path.endswith(f".{suffix}")), None):
                with one_percent_off(modules[path], is_input=tap != suffix):
                    layerdiff.record(model, steps, trace)
                expected = path.removesuffix(suffix) + tap
                yield Case(rows.FAMILIES_PLANTED, "f32", f"{family} {tap}", verify(folder, trace), expected)


def one_percent_off(module: Any, *, is_input: bool) -> Any:
    if is_input:
        return module.register_forward_pre_hook(lambda _, args: (args[0] * 1.01, *args[1:]))
    return module.register_forward_hook(lambda _module, _args, result: result * 1.01)
