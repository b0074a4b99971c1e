"""mlx-lm's own traces, held against graphs that are read from transformers."""

import json

import layerdiff
import mlx.core as mx
import pytest
from mlx_lm.utils import load_model
from program import STEPS, assert_clean, causes, faults, verify
from test_graph import DEEPSEEK, HYBRID, MLA, judged, saved

KDA = {"kda_layers": [1, 3], "num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 4}
KIMI = {"linear_num_heads": 4, "linear_head_dim": 8, "num_experts": 8, "rms_norm_eps": 1e-6, "q_lora_rank": None}
# Each family's modules differ from transformers' in the ways that its comment gives. After its settings come those
# that only mlx-lm reads.
FAMILIES = {
    # The checkpoint's name for the block of experts, and experts side by side.
    "mixtral": ({"num_local_experts": 4}, {}),
    # RoPE over whole heads, where transformers takes the rotary part.
    "phi": ({}, {}),
    # Another name for the root, and keys that are turned first.
    "gptj": ({"rotary_dim": 4}, {}),
    # Absorbed MLA, adjacent pairs that stay in place, and a gate that returns ids.
    "deepseek_v3": (DEEPSEEK, {}),
    # A module for the convolution.
    "mamba": ({"state_size": 4}, {}),
    # A norm without its gate, and a convolution for each of three projections.
    "kimi_linear": (
        HYBRID | MLA | KIMI | {"mlp_layer_types": ["sparse"] * 3},
        {"linear_attn_config": KDA, "mla_use_nope": True, "rope_theta": 1e4, "first_k_dense_replace": 0},
    ),
    # Names of its own for a dense MLP, and 1e-6 in a sum of weights that no module returns.
    "lfm2_moe": (
        {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1, "num_experts": 8}
        | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {},
    ),
}


def in_mlx(folder, family, settings, older):
    """In f32, as MLX has no other type for unquantized experts on a CPU."""
    saved(folder, family, **settings)
    # mlx-lm reads RoPE's settings only at the top of the config.
    rope = json.loads((folder / "config.json").read_text()).get("rope_parameters", {})
    model = load_model(folder, model_config=rope | older)[0]
    model.set_dtype(mx.float32)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_and_a_wrong_weight_is_located(family, tmp_path):
    model = in_mlx(tmp_path, family, *FAMILIES[family])
    assert_clean(judged(tmp_path, model))
    last = ("o_proj", "out_proj", "dense")
    path, module = next((path, it) for path, it in model.named_modules() if ".1." in path and path.endswith(last))
    module.weight *= 1.05
    assert [tap.partition(".")[2] for tap in faults(judged(tmp_path, model))] == [path.partition(".")[2]]


def test_a_wrong_rope_is_located_in_whole_heads(tmp_path):
    model = in_mlx(tmp_path, "phi", {}, {})
    model.layers[1].self_attn.rope.traditional = True
    run = judged(tmp_path, model)
    assert faults(run) == [f"model.layers.1.self_attn.{side}_rope" for side in "qk"]
    assert "rope-adjacent-pairs" in causes(run)


def test_a_norm_whose_gate_is_applied_nowhere_is_located(tmp_path, monkeypatch):
    model = in_mlx(tmp_path, "kimi_linear", *FAMILIES["kimi_linear"])
    sigmoid = mx.sigmoid
    # Only that gate has the shape of 4 heads of 8.
    monkeypatch.setattr(mx, "sigmoid", lambda x: mx.ones_like(x) if x.shape[2:] == (4, 8) else sigmoid(x))
    assert faults(judged(tmp_path, model))[0] == "model.layers.0.self_attn.o_norm"


def test_an_indexers_choice_is_recorded_and_judged(tmp_path):
    indexer = {"index_topk": 6, "index_n_heads": 2, "index_head_dim": 8}
    model = in_mlx(tmp_path, "deepseek_v32", DEEPSEEK | indexer, {})
    for layer in model.layers:
        layer.self_attn.indexer.k_norm.eps = 1e-6  # As in transformers. mlx-lm has 1e-5.
    assert_clean(judged(tmp_path, model))
    model.layers[1].self_attn.indexer.softmax_scale *= -1
    assert faults(judged(tmp_path, model)) == ["model.layers.1.self_attn.indexer.topk_ids"]


def absorbing(folder, dtype):
    """Without experts, so that MLX can run it in bf16."""
    model = in_mlx(folder, "deepseek_v3", DEEPSEEK | {"first_k_dense_replace": 3}, {})
    model.set_dtype(dtype)
    return model


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_each_op_of_absorbed_attention_is_judged(dtype, tmp_path):
    model = absorbing(tmp_path, dtype)
    run = judged(tmp_path, model)
    assert_clean(run)
    assert any("absorbed form" in warning for warning in run["warnings"])

    def wrong_in_short_steps():
        """In longer steps mlx-lm expands the keys, and a fault would show after attention."""
        layerdiff.record(model, [[token] for token in STEPS[0]], tmp_path / "short.safetensors")
        run = verify(tmp_path, tmp_path / "short.safetensors", "--graph", str(tmp_path / "graph"))
        return [tap.removeprefix("model.layers.1.self_attn.") for tap in faults(run)]

    attention = model.layers[1].self_attn
    for module in ("embed_q", "unembed_out"):
        right = attention[module].weight
        attention[module].weight = right * 1.05
        assert wrong_in_short_steps() == [module]
        attention[module].weight = right
    # The scale of the absorbed heads' width, which is the usual slip.
    attention.scale = (MLA["kv_lora_rank"] + MLA["qk_rope_head_dim"]) ** -0.5
    assert wrong_in_short_steps() == ["unembed_out:in"]
