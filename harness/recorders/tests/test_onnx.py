"""ONNX Runtime's runs of an exported Llama, judged with no names from the user."""

import shutil
import warnings

import layerdiff
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from program import STEPS, faults, verify
from safetensors.numpy import load_file
from tiny import tiny

CACHES = [f"{layer}.{side}" for layer in range(3) for side in ("key", "value")]
LAYER = "/model/model/layers.1"


class WithFlatCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, attention_mask, position_ids, past_key_values=cache).logits
        return logits, *(side for layer in cache.layers for side in (layer.keys, layer.values))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint, with its export as it comes and as ONNX Runtime fuses it."""
    folder, model = tmp_path_factory.mktemp("onnx"), tiny("llama")
    model.save_pretrained(folder)
    inputs = {"input_ids": [[4, 5]], "attention_mask": [[1] * 5], "position_ids": [[3, 4]]}
    past = [f"past_key_values.{cache}" for cache in CACHES]
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in inputs}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WithFlatCache(model).eval(),
            (*map(torch.tensor, inputs.values()), *torch.ones(len(past), 1, 2, 3, 8)),
            folder / "plain.onnx",
            input_names=[*inputs, *past],
            output_names=["logits", *(f"present.{cache}" for cache in CACHES)],
            dynamic_axes=axes,
            dynamo=False,
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(folder / "plain.onnx", options)
    layerdiff.record_onnx(folder / "plain.onnx", STEPS, folder / "plain.trace")
    return folder


def judged(folder, arrays, path):
    """The run of a dump as `numpy.savez` writes it."""
    np.savez(path / "run.npz", **arrays)
    return verify(folder, path / "run.npz", "--no-save")


@pytest.fixture
def outputs(folder):
    """The keys are a step and an ONNX name, with the ids under the model's name for them."""
    tensors = load_file(folder / "plain.trace")
    return {key.replace("/tokens", "/input_ids"): values for key, values in tensors.items() if "/positions" not in key}


@pytest.mark.parametrize("export", ["plain.onnx", "fused.onnx"])
def test_a_run_passes_and_one_percent_in_a_matrix_is_located(folder, export, trace, tmp_path):
    layerdiff.record_onnx(folder / export, STEPS, trace)
    run = verify(folder, trace)
    assert (run["verdict"], run["coverage"]["layers"]) == ("pass", [0, 1, 2])
    assert run["judged"] >= len(STEPS) * 3 * 13

    model = onnx.load(folder / export)
    (node,) = (node for node in model.graph.node if node.name == f"{LAYER}/mlp/up_proj/MatMul")
    (weight,) = (each for each in model.graph.initializer if each.name == node.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.01, weight.name))
    onnx.save(model, tmp_path / export, save_as_external_data=True)
    layerdiff.record_onnx(tmp_path / export, STEPS, trace)
    (fault,) = verify(folder, trace, "--no-save")["faults"]
    assert (fault["tap"], fault["known_as"]) == (node.output[0], "model.layers.1.mlp.up_proj")


def test_arrays_pass_as_one_file_as_a_file_for_each_step_and_as_one_step(folder, outputs, tmp_path):
    expected = verify(folder, folder / "plain.trace")["judged"]
    run = judged(folder, outputs, tmp_path)
    assert (run["verdict"], run["judged"]) == ("pass", expected)

    (steps := tmp_path / "steps").mkdir()
    for step in range(len(STEPS)):
        own = {key[2:]: values for key, values in outputs.items() if key.startswith(f"{step}/")}
        np.savez(steps / f"step_{step}.npz", **own)
    run = verify(folder, steps)
    assert (run["verdict"], run["judged"]) == ("pass", expected)
    run = verify(folder, shutil.copy(steps / "step_0.npz", tmp_path))
    assert (run["verdict"], run["judged"]) == ("pass", expected // len(STEPS))


@pytest.mark.parametrize("node", [f"{LAYER}/input_layernorm/Pow_output_0", f"{LAYER}/self_attn/Softmax_output_0"])
def test_nan_in_an_inner_node_never_passes(folder, outputs, node, tmp_path):
    outputs[f"1/{node}"].flat[0] = np.nan
    run = judged(folder, outputs, tmp_path)
    assert (run["verdict"], run["gaps"][0]["taps"]) == ("inconclusive", [node])


def test_a_dump_that_ends_in_a_wrong_tensor_does_not_pass(folder, outputs, tmp_path):
    start = {key: values for key, values in outputs.items() if any(it in key for it in ("input_ids", "layers.0/"))}
    assert judged(folder, start, tmp_path)["verdict"] == "pass"
    last = f"{LAYER}/input_layernorm/Mul_1_output_0"
    run = judged(folder, start | {f"0/{last}": np.random.default_rng(0).random((1, 13, 32), np.float32)}, tmp_path)
    assert run["verdict"] != "pass"
    assert last in faults(run) + [tap for gap in run["gaps"] for tap in gap["taps"]]


def test_a_wrong_result_after_the_head_does_not_pass(folder, outputs, tmp_path):
    for step in range(len(STEPS)):
        logits = outputs[f"{step}//lm_head/MatMul_output_0"] = outputs.pop(f"{step}/logits")
        outputs[f"{step}/scores"] = logits[..., ::-1] ** 2
    run = judged(folder, outputs, tmp_path)
    assert (run["verdict"], run["gaps"][0]["taps"]) == ("inconclusive", ["scores"])


def test_right_logits_do_not_vouch_for_layers_that_match_nothing(folder, outputs, tmp_path):
    for key, values in outputs.items():
        if "layers." in key or "present." in key:
            values[...] = np.random.default_rng(0).random(values.shape)
    assert judged(folder, outputs, tmp_path)["verdict"] != "pass"


def test_an_input_that_cannot_be_fed_is_named(folder, trace, tmp_path):
    model = onnx.load(folder / "plain.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, tmp_path / "merged.onnx")
    with pytest.raises(ValueError, match="cannot feed the input use_cache_branch"):
        layerdiff.record_onnx(tmp_path / "merged.onnx", STEPS, trace)
    assert not trace.exists()


def test_a_padded_batch_passes(folder, trace):
    layerdiff.record_onnx(folder / "plain.onnx", [[STEPS[0], STEPS[0][:5]], [[7], [8]], [[9, 3, 4], [5, 6, 7]]], trace)
    assert load_file(trace)["1/positions"].tolist() == [-1] * 8 + [0, 1, 2, 3, 4]
    run = verify(folder, trace)
    assert (run["verdict"], run["coverage"]["layers"]) == ("pass", [0, 1, 2])
