"""Engines in Python, driven by `layerdiff bisect` and `layerdiff check`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from program import MODELS, PROGRAM

ATTENTION = "model.layers.1.self_attn.o_proj:in"


def drive(arguments: list[Any], engine: list[Any], code: int) -> dict[str, Any]:
    """The one run of the report, with the report's `error`."""
    command = [PROGRAM, *arguments, "--json", "--engine", shlex.join([sys.executable, *map(str, engine)])]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    report = json.loads(done.stdout)
    return {**report["runs"][0], "error": report.get("error")}


def toy(check: str, fault: str, code: int) -> dict[str, Any]:
    return drive(["bisect", *check.split()], [Path(__file__).with_name("toy_engine.py"), fault], code)


@pytest.mark.parametrize("check", ["width", "speculative", "lifecycle"])
def test_a_healthy_engine_has_the_same_bits(check: str) -> None:
    skipped = ["a tree of drafts: the engine has fewer than 3 slots"] if check == "speculative" else []
    assert toy(f"{check} --exact", "", 0)["unjudged"] == skipped


@pytest.mark.parametrize(
    ("check", "fault", "cause", "symptom", "tap"),
    [
        ("width --exact", "ulp", "kernel-change", "bits", "model.layers.1.self_attn.o_proj"),
        *[
            (check, *expected)
            for check in ("width", "speculative")
            for expected in [
                ("verify-path", "verify-path", "mismatch", ATTENTION),
                ("mask", "wide-step-past-start", "mismatch", ATTENTION),
                ("nan", "wide-step-past-start", "nan", ATTENTION),
                ("rollback", "rollback", "mismatch", "model.layers.0"),
            ]
        ],
        ("speculative", "draft", "draft", "mismatch", "model.layers.0"),
        ("lifecycle", "dirty-cache", "dirty-cache", "mismatch", "model.layers.0"),
        ("lifecycle", "two-steps", "steps-together", "nan", "logits"),
    ],
)
def test_a_planted_fault_is_named(check: str, fault: str, cause: str, symptom: str, tap: str) -> None:
    found = toy(check, fault, 1)["faults"][0]
    assert (found["causes"][0]["id"], found["symptom"], found["tap"]) == (cause, symptom, tap)
    assert found["set_up"] == {"dirty-cache": ["warm-up"], "two-steps": ["pack", "tune"]}.get(fault, [])


def test_one_ulp_is_within_rounding() -> None:
    changes = [case["name"] for case in toy("width", "ulp", 0)["cases"] if case["kernel_change"]]
    assert changes == ["verify, width 2"]


def test_an_engine_may_need_its_set_up_before_it_can_step() -> None:
    cases = toy("lifecycle", "unloaded", 0)["cases"]
    assert [case["agreement"] for case in cases[:3]] == ["not-ready", "reference", "same-bits"]


@pytest.mark.parametrize(
    ("check", "name", "options"),
    [
        ("width", "qwen3_next", ["--dtype", "bf16"]),
        ("speculative", "qwen3", ["--dtype", "f32"]),
        ("speculative", "gemma4-mlx-4bit", ["--mlx"]),
        ("batch", "gemma3", ["--dtype", "f32"]),
        ("batch", "qwen3_moe", ["--dtype", "bf16"]),
        ("batch", "qwen3-mlx-4bit", ["--mlx"]),
    ],
)
def test_the_libraries_pass(check: str, name: str, options: list[str]) -> None:
    run = drive(["bisect", check], ["-m", "layerdiff.engine", MODELS / name, *options], 0)
    assert run["judged"] > 200


def test_check_judges_the_steps_before_an_exception() -> None:
    script = """if True:
        import sys, layerdiff, transformers
        class Tired(layerdiff.ModelEngine):
            def step(self, step):
                assert step.start < 8, "no more"
                return super().step(step)
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        model.model.layers[1].self_attn.k_norm.variance_epsilon = 0.1
        layerdiff.serve(Tired(model))"""
    run = drive(["check", MODELS / "qwen3", "--steps", "5,1,2,1", "--no-save"], ["-c", script, MODELS / "qwen3"], 2)
    assert [fault["tap"] for fault in run["faults"]] == ["model.layers.1.self_attn.k_norm"]
    assert "position 8" in run["error"] and "Traceback" in run["error"] and "no more" in run["error"]


@pytest.mark.parametrize(("name", "options"), [("mistral", []), ("qwen3-mlx-4bit", ["--mlx"])])
def test_the_default_check_gives_the_libraries_batches(name: str, options: list[str]) -> None:
    run = drive(["check", MODELS / name, "--no-save"], ["-m", "layerdiff.engine", MODELS / name, *options], 0)
    assert len(run["coverage"]["steps"]) >= 19


def test_a_mask_that_shows_the_padding_fails_beside_others() -> None:
    script = """if True:
        import sys, layerdiff, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).float()
        forget = lambda _, args, named: (args, named | {"attention_mask": None})
        model.register_forward_pre_hook(forget, with_kwargs=True)
        layerdiff.serve(model)"""
    (fault,) = drive(["bisect", "batch"], ["-c", script, MODELS / "qwen3"], 1)["faults"]
    # The first layer's window does not reach back to the padding.
    assert (fault["causes"][0]["id"], fault["tap"]) == ("beside-others", ATTENTION)
