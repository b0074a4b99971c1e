"""For a family that has a built-in graph, the captured graph must compute the same and give the same verdicts."""

import functools
import json
import re
import subprocess

import layerdiff
import numpy as np
import pytest
import tiny_models
import torch
from layerdiff.graph.capture import capture
from program import MODELS, PROGRAM, assert_clean, causes, faults, report
from tiny import tiny

FIXTURES = sorted(folder.name for folder in MODELS.iterdir())
LINKS = ("name", "aliases", "fed", "inputs")


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    @functools.cache
    def path(fixture):
        (file := tmp_path_factory.mktemp(fixture) / "graph.json").write_text(capture(str(MODELS / fixture)).text)
        return file

    return path


def judged(*arguments):
    return report(*arguments, "--no-save")["runs"][0]


def plain(value):
    """A setting, without the freedom that a graph file leaves in writing it."""
    match value:
        case {"start": start, "shape": shape, "strides": strides}:
            return (start + np.tensordot(strides, np.indices(shape), 1)).ravel().tolist()
        case dict():
            return {key: plain(each) for key, each in sorted(value.items())}
        case list():
            return [item for each in map(plain, value) for item in (each if isinstance(each, list) else [each])]
        case str():
            return re.sub(r"thinker\.|language_model\.|model\.", "", value)
        case float():  # transformers holds some constants in f32.
            return float(np.float32(value))
    return value


def computation(path):
    """What the logits are computed from: each node's op, settings and inputs, in an order that no name decides."""
    nodes = [node for block in json.loads(path.read_text())["blocks"] for node in block["nodes"]]
    by_name, found = {node["name"]: node for node in nodes}, []

    @functools.cache
    def place(name):
        inputs = [place(each) for each in by_name[name].get("inputs", [])]
        found.append((plain({key: value for key, value in by_name[name].items() if key not in LINKS}), inputs))
        return len(found)

    place(nodes[-1]["name"])
    return found


# A built-in graph names the tensors of a quantized checkpoint as they are stored, and a captured one as in floats.
@pytest.mark.parametrize("fixture", [name for name in FIXTURES if "mlx" not in name])
def test_the_ops_and_their_settings_are_the_same(fixture, captured, tmp_path):
    subprocess.run([PROGRAM, "graph", MODELS / fixture, "-o", own := tmp_path / "graph.json"], check=True)
    assert computation(captured(fixture)) == computation(own)


def names(path):
    """The names of each node that a trace may hold. No recorder taps the parts of a fused projection."""
    nodes = [node for block in json.loads(path.read_text())["blocks"] for node in block["nodes"]]
    tapped = [node for node in nodes if node["op"] != "select"]
    return [(node["name"], set(node.get("aliases", [])), set(node.get("fed", []))) for node in tapped]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_inner": 40, "activation_function": "gelu", "layer_norm_epsilon": 1e-3, "tie_word_embeddings": False},
        # The program must leave this one to transformers.
        {"scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_gpt2_has_the_same_ops_and_names(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_PYTHON", "no-such-python")
    tiny("gpt2", **settings).save_pretrained(model := tmp_path / "model")
    done = subprocess.run([PROGRAM, "graph", model, "-o", own := tmp_path / "own.json"], check=False)
    assert done.returncode == (2 if "scale_attn_by_inverse_layer_idx" in settings else 0)
    if own.exists():
        (read := tmp_path / "read.json").write_text(capture(str(model)).text)
        assert (computation(own), names(own)) == (computation(read), names(read))


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_same_taps_are_judged(fixture, captured):
    traces = [*(MODELS / fixture).glob("*.trace.safetensors")]
    assert traces
    for trace in traces:
        own, run = (judged("verify", MODELS / fixture, trace, *more) for more in ([], ["--graph", captured(fixture)]))
        assert_clean(run)
        assert run["judged"] == own["judged"]


@pytest.mark.parametrize(
    ("fixture", "mistake"),
    [
        ("gemma2", "attention-soft-cap-ignored@0"),
        ("gemma4", "scale-skipped@1"),
        ("gemma4_moe", "norm-eps@0.router.norm"),
        ("gemma4_unified", "attention-window-ignored@0"),
        ("llama", "residual-dropped@1"),
        ("ministral3-fp8", "rope-theta@0"),
        ("qwen3-mlx-4bit", "dequant-nibble-order@0"),
        ("qwen3_5", "rope-whole-head@1"),
        ("qwen3_5_moe", "activation-gelu@0.mlp.shared_expert.act_fn"),
        ("qwen3_next", "delta-gates-swapped@0"),
        ("qwen3_omni", "router-not-renormalised@0"),
    ],
)
def test_a_planted_mistake_gets_the_same_place_and_causes(fixture, mistake, captured):
    command = ["check", MODELS / fixture, "--backend", "cpu", "--steps", "13,1,3", "--no-drift", "--inject", mistake]
    own, found = (
        [(each["tap"], each["op"], [cause["id"] for cause in each["causes"]]) for each in run["faults"]]
        for run in (judged(*command), judged(*command, "--graph", captured(fixture)))
    )
    assert found == own
    assert mistake.partition("@")[0] in found[0][2]


@pytest.mark.parametrize("fixture", ["qwen3_omni", "gemma4_moe"])
def test_experts_that_swap_gate_and_up_are_recognised_in_a_trace(fixture, captured, trace):
    """No tap lies inside the experts, and the two graphs call their products differently."""
    model_class = tiny_models.configure(tiny_models.CASES[fixture])[1]
    model = model_class.from_pretrained(MODELS / fixture, dtype=torch.float32, attn_implementation="eager")
    model = getattr(model, "thinker", model)
    fused = next(each for name, each in model.named_parameters() if name.endswith("experts.gate_up_proj"))
    fused.data = fused.data.roll(fused.shape[1] // 2, 1)
    layerdiff.record(model, [[3, 41, 9, 26, 5, 8, 32], [7]], trace)
    own, run = (judged("verify", MODELS / fixture, trace, *more) for more in ([], ["--graph", captured(fixture)]))
    assert (faults(run), causes(run)) == (faults(own), causes(own))
    assert causes(run) == ["gate-up-swapped"]
