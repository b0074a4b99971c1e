"""transformers' models with weights that were rewritten to give the same logits, held against the original checkpoint."""

import copy

import layerdiff
import pytest
import torch
from layerdiff.graph.capture import capture
from program import STEPS, assert_clean, faults, verify
from tiny import tiny

TOKENS = torch.tensor(STEPS[:1])


def scale_up(layer, factor, is_undone):
    layer.mlp.up_proj.weight *= factor
    layer.mlp.down_proj.weight /= factor if is_undone else 1


def slight_factor(layer, _, is_undone):
    scale_up(layer, 1.02, is_undone)


def slight_factor_twice(layer, _, is_undone):
    """The product of gate and up is then off by more than a slight factor."""
    layer.mlp.gate_proj.weight *= 1.02
    scale_up(layer, 1.02, is_undone)


def calibrated_factors(layer, index, is_undone):
    """The second is near attention's scale, 8**-0.5, and the third is near 1."""
    scale_up(layer, [1.7, 0.36, 0.985][index], is_undone)


def value_bias(layer, _, is_undone):
    attention = layer.self_attn
    if is_undone:
        by_head = attention.v_proj.bias.view(2, -1).repeat_interleave(2, 0)
        attention.o_proj.bias += attention.o_proj.weight @ by_head.flatten()
    attention.v_proj.bias.zero_()


def own_order(layer, _, is_undone):
    mlp, order = layer.mlp, torch.randperm(48)
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.gate_proj.weight[order], mlp.up_proj.weight[order]
    if is_undone:
        mlp.down_proj.weight.data = mlp.down_proj.weight[:, order]


def key_bias(layer, *_):
    layer.self_attn.k_proj.bias.zero_()


def query_bias(layer, *_):
    layer.self_attn.q_proj.bias.zero_()


@torch.no_grad()
def rewritten(folder, family, change, is_undone=True):
    """Saves the original in `folder`, and checks that the logits stay the same just if the change `is_undone`."""
    settings = {"attention_bias": True} if family == "llama" else {"ffn_dim": 48, "word_embed_proj_dim": 32}
    original = tiny(family, **settings).eval()
    for tensor in original.parameters():
        tensor.copy_(tensor.bfloat16())
    original.save_pretrained(folder)
    model = copy.deepcopy(original)
    for index, layer in enumerate(model.get_decoder().layers):
        change(layer, index, is_undone)
    assert torch.allclose(model(TOKENS).logits, original(TOKENS).logits, atol=1e-4) == is_undone
    return model


def judged(folder, trace, model, dtype=torch.float32, **options):
    for tensor in model.parameters():
        tensor.data = tensor.data.to(dtype)
    layerdiff.record(model, STEPS, trace, **options)
    return verified(folder, trace, model)


def verified(folder, trace, model):
    if model.config.model_type == "llama":
        return verify(folder, trace, "--no-save")
    (graph := folder / "graph.json").write_text(capture(str(folder)).text)
    return verify(folder, trace, "--no-save", "--graph", graph)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "change", "form"),
    [
        ("llama", slight_factor, "has an extra factor of 1.0"),
        ("llama", calibrated_factors, "has an extra factor of 0.98"),
        ("llama", value_bias, "lacks a bias"),
        ("llama", own_order, "has its columns"),
        ("opt", key_bias, "lacks a bias"),
    ],
)
def test_a_change_that_is_undone_passes_and_is_reported(tmp_path, trace, dtype, family, change, form):
    assert_clean(run := judged(tmp_path, trace, rewritten(tmp_path, family, change), dtype))
    assert any(form in found["text"] for found in run["forms"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "change", "tap"),
    [
        ("llama", slight_factor, "mlp.up_proj"),
        ("llama", slight_factor_twice, "mlp.gate_proj"),
        ("llama", calibrated_factors, "mlp.up_proj"),
        ("llama", value_bias, "self_attn.v_proj"),
        ("llama", own_order, "mlp.gate_proj"),
        # RoPE turns a bias of the keys, so that the softmax no longer cancels it.
        ("llama", key_bias, "self_attn.k_proj"),
        ("opt", query_bias, "self_attn.q_proj"),
    ],
)
def test_a_change_that_is_not_undone_is_located(tmp_path, trace, dtype, family, change, tap):
    run = judged(tmp_path, trace, rewritten(tmp_path, family, change, is_undone=False), dtype)
    assert faults(run)[0].endswith(f"layers.0.{tap}")


def test_a_missing_query_bias_that_first_tokens_do_not_need_is_still_a_fault(tmp_path, trace):
    model = rewritten(tmp_path, "opt", query_bias, is_undone=False)
    with layerdiff.watch(model, trace), torch.no_grad():
        model(torch.arange(5, 35)[:, None])
    assert faults(verified(tmp_path, trace, model))[0].endswith("layers.0.self_attn.q_proj")


@pytest.mark.parametrize("change", [slight_factor, calibrated_factors, own_order])
def test_a_change_with_no_tap_after_it_is_a_gap(tmp_path, trace, change):
    only = ["*layernorm*", "*.gate_proj", "*.up_proj", "*.down_proj:in"]
    run = judged(tmp_path, trace, rewritten(tmp_path, "llama", change), only=only)
    assert (run["verdict"], run["faults"]) == ("inconclusive", [])
    assert any("layers.2.mlp" in tap for tap in run["unjudged"])


@pytest.mark.parametrize("change", [slight_factor, value_bias, own_order])
@pytest.mark.parametrize("factor", [1.01, -1])
def test_a_fault_in_the_op_that_undoes_a_change_is_that_ops(tmp_path, trace, change, factor):
    model = rewritten(tmp_path, "llama", change)
    name = "model.layers.1." + ("self_attn.o_proj" if change is value_bias else "mlp.down_proj")
    model.get_submodule(name).weight.data[::2] *= factor
    assert faults(judged(tmp_path, trace, model))[0] == name
