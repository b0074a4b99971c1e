"""Graphs that are read from transformers, held against transformers' own runs by the program."""

import json
import shlex
import subprocess
import sys
from unittest.mock import patch

import layerdiff
import pytest
import torch
import transformers
from layerdiff.graph import functions
from layerdiff.graph.capture import capture
from layerdiff.graph.errors import CaptureError
from program import PROGRAM, STEPS, assert_clean, faults, report
from safetensors.torch import load_file, save_file
from tiny import tiny

HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12}
MLA |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "first_k_dense_replace": 1, "n_routed_experts": 8, **EXPERTS}
DEEPSEEK = MLA | {"n_group": 4, "topk_group": 2}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
INDEXER = {"indexer_budget": 8, "indexer_n_heads": 2, "indexer_head_dim": 8, "hc_lowrank": 8, "head_dim": 8}
# Each family stands for a way of writing a model, and must give the ops that are listed.
FAMILIES = {
    "gpt2": ({}, "position_embed layer_norm gelu_tanh attention"),
    "bloom": ({}, "general_attention gelu_tanh"),
    "xglm": ({"ffn_dim": 48}, "general_rope attention"),
    "gptj": ({"rotary_dim": 4}, "general_rope"),
    "cohere": ({}, "layer_norm general_rope scale"),
    "mixtral": ({"num_local_experts": 4}, "top_k router_weights expert_matmul weighted_sum"),
    "gpt_oss": ({"num_local_experts": 8, "head_dim": 8, "sliding_window": 6}, "general_attention lookup"),
    "phimoe": ({"num_local_experts": 4}, "top_k scatter where"),
    "deepseek_v2": (DEEPSEEK | {"topk_method": "group_limited_greedy"}, "choose_experts general_rope"),
    "deepseek_v32": (
        DEEPSEEK | {"index_topk": 6, "index_n_heads": 2, "index_head_dim": 8},
        "choose_keys expert_weights",
    ),
    "qwen4_text": (
        HYBRID
        | DELTA
        | INDEXER
        | {"layer_types": ["linear_attention", "indexed_attention"] * 2, "num_hidden_layers": 4},
        "choose_keys gated_delta",
    ),
    "llama4_text": (
        {
            "num_local_experts": 4,
            "intermediate_size_mlp": 48,
            "head_dim": 8,
            "attention_chunk_size": 6,
            "floor_scale": 4,
            "no_rope_layer_interval": 2,
        },
        "expert_ids position",
    ),
    "mamba": ({"state_size": 4}, "conv selective_scan"),
    "mamba2": ({"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8}, "selective_scan"),
    "bamba": (
        {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
        "selective_scan rope",
    ),
    "kimi_linear": (HYBRID | MLA | {"linear_num_heads": 4, "linear_head_dim": 8, "num_experts": 8}, "delta_rule"),
    "gemma3n_text": (
        {
            "head_dim": 8,
            "vocab_size_per_layer_input": 100,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 0,
            "laurel_rank": 8,
            "num_hidden_layers": 5,
        },
        "reduce soft_cap",
    ),
}


def saved(folder, family, **settings):
    """The model as it is loaded again from `folder`, and its graph."""
    tiny(family, **settings).to(torch.bfloat16).save_pretrained(folder)
    (folder / "graph").write_text(text := capture(str(folder)).text)
    return json.loads(text)


def loaded(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def nodes(graph, op=None):
    return [node for block in graph["blocks"] for node in block["nodes"] if op in (None, node["op"])]


def judged(folder, model, steps=STEPS):
    layerdiff.record(model, steps, trace := folder / "trace.safetensors")
    command = [PROGRAM, "verify", folder, trace, "--graph", folder / "graph", "--json", "--no-save"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    return report.get("runs", [report])[0]


def with_larger_output(model):
    """Makes the second layer's output 5% too large, and gives that layer's path."""
    path, layer = next((path, each) for path, each in model.named_modules() if path.endswith(("layers.1", "h.1")))
    layer.register_forward_hook(lambda _, __, y: (y[0] * 1.05, *y[1:]) if isinstance(y, tuple) else y * 1.05)
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_and_a_wrong_layer_is_located(family, tmp_path):
    settings, ops = FAMILIES[family]
    graph = saved(tmp_path, family, **settings)
    assert set(ops.split()) <= {node["op"] for node in nodes(graph)}
    assert graph["unused"] == []
    for dtype in (torch.float32, torch.bfloat16):
        assert_clean(judged(tmp_path, model := loaded(tmp_path, dtype)))
    layer = with_larger_output(model)
    assert faults(judged(tmp_path, model)) == [layer]


INKLING = EXPERTS | {"head_dim": 8, "swa_head_dim": 8, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("inkling_text", INKLING | {"n_routed_experts": 4}),
        ("inkling2_text", INKLING | {"n_routed_experts": 4, "unpadded_vocab_size": 100}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    ],
)
def test_a_step_may_have_one_token_or_as_many_as_there_are_heads(family, settings, tmp_path):
    saved(tmp_path, family, **settings)
    for widths in ([4, 2, 1], [2, 7, 4], [1, 1, 4, 2]):
        assert_clean(judged(tmp_path, loaded(tmp_path), [list(range(9, 9 + width)) for width in widths]))


def test_keys_that_each_step_expands_again_may_differ_by_rounding(tmp_path):
    saved(tmp_path, "deepseek_v3", **DEEPSEEK | {"kv_lora_rank": 512, "v_head_dim": 128})
    model = loaded(tmp_path)

    def in_an_order_that_depends_on_the_rows(x, weight=model.model.layers[1].self_attn.kv_b_proj.weight):
        return (x[..., None, :] * weight).roll(100 * x.shape[-2], -1).split(1, -1)

    model.model.layers[1].self_attn.kv_b_proj.forward = lambda x: sum(in_an_order_that_depends_on_the_rows(x))[..., 0]
    assert_clean(judged(tmp_path, model, steps := [[5, 6], [7], [8], [9]]))
    model.model.layers[1].self_attn.kv_b_proj.weight.data *= 1.001
    assert faults(judged(tmp_path, model, steps)) == ["model.layers.1.self_attn.o_proj:in"]


SERVER = """
import sys, transformers
from layerdiff.engine import ModelEngine, serve
serve(ModelEngine(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])))
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_engine_that_expands_its_cached_keys_can_be_checked(dtype, tmp_path):
    saved(tmp_path, "deepseek_v3", **DEEPSEEK | {"kv_lora_rank": 512, "v_head_dim": 128})
    (server := tmp_path / "server.py").write_text(SERVER)
    engine = shlex.join(map(str, [sys.executable, server, tmp_path, dtype]))
    options = ["--graph", tmp_path / "graph", "--engine", engine, "--steps", "3,1,1,4", "--no-save"]
    assert_clean(report("check", tmp_path, *options)["runs"][0])


def test_a_multimodal_model_with_a_tied_head_and_renamed_tensors_passes(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=tiny("mistral").config.to_dict(), vision_config=vision | {"model_type": "pixtral"}
    )
    (model := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    (tmp_path / "graph").write_text(text := capture(str(tmp_path)).text)
    assert nodes(json.loads(text))[-1]["weight"]["tensor"] == "language_model.model.embed_tokens.weight"
    assert_clean(judged(tmp_path, model))


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}, "max_position_embeddings": 512}


LONG = {
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 5.0, 9.0, 20.0],
    "original_max_position_embeddings": 64,
}
# Each of these changes the model only past the 50 or so tokens that a capture runs.
LATE = {
    "window": ("mistral", {"sliding_window": 70}),
    "window in a buffer": ("gpt_neo", {"attention_types": [[["global", "local", "local"], 1]], "window_size": 70}),
    "chunk and temperature": (
        "llama4_text",
        FAMILIES["llama4_text"][0] | {"attention_chunk_size": 70, "floor_scale": 60},
    ),
    "LongRoPE": ("phi3", rope("longrope", **LONG) | {"original_max_position_embeddings": 64}),
    "YaRN": ("arcee", rope("yarn", factor=8.0, original_max_position_embeddings=64)),
    "indexer": ("deepseek_v32", FAMILIES["deepseek_v32"][0] | {"index_topk": 70}),
}


@pytest.mark.parametrize("case", LATE)
def test_what_starts_late_in_a_sequence_is_in_the_graph(case, tmp_path):
    family, settings = LATE[case]
    assert saved(tmp_path, family, **settings).get("positions", 512) >= 512
    tokens = torch.randint(100, (96,), generator=torch.Generator().manual_seed(0)).tolist()
    assert_clean(judged(tmp_path, loaded(tmp_path), [tokens[:90], tokens[90:91], tokens[91:]]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("arcee", rope("dynamic", factor=2.0) | {"max_position_embeddings": 70}), ("doge", {"keep_window_size": 70})],
)
def test_a_graph_ends_where_the_model_takes_a_branch_that_was_not_read(family, settings, tmp_path):
    assert saved(tmp_path, family, **settings)["positions"] == 70
    assert_clean(judged(tmp_path, loaded(tmp_path), [[7, 8] * 35]))
    assert "70" in judged(tmp_path, loaded(tmp_path), [[7, 8] * 40])["error"]


# Each says which keys a query sees, and is a plain causal mask in the first 70 positions.
OWN_MASKS = {
    "shifted positions": lambda query, key: key > query - 70,
    "shifted distances": lambda query, key: query - key - 70 < 0,
    "window in a tensor": lambda query, key: query - key < torch.tensor(70),
    "chunks": lambda query, key: query // 70 == key // 70,
    "diagonal": lambda query, key: ~torch.ones(len(query), len(key), dtype=torch.bool).tril(-70),
}


@pytest.mark.parametrize("case", OWN_MASKS)
def test_a_graph_ends_where_a_mask_of_the_model_s_own_starts_to_hide_keys(case, tmp_path):
    def mask(inputs_embeds, **_):
        key = torch.arange(inputs_embeds.shape[1])
        query = key[:, None]
        return torch.where((key <= query) & OWN_MASKS[case](query, key), 0.0, -torch.inf)[None, None]

    with patch("transformers.models.arcee.modeling_arcee.create_causal_mask", mask):
        graph = saved(tmp_path, "arcee")
    assert (graph.get("positions"), nodes(graph, "gap")) == (70, [])


def test_a_clamp_that_no_small_value_reaches_stays_in_the_graph(tmp_path):
    def forward(self, x):
        clamped = self.up_proj(x).clamp(max=30.0)
        return self.down_proj(clamped * clamped.sigmoid())

    with patch("transformers.models.arcee.modeling_arcee.ArceeMLP.forward", forward):
        graph = saved(tmp_path, "arcee")
    assert [node["function"] for node in nodes(graph, "binary")] == ["min"] * 3


def test_no_keys_are_recorded_as_queries(tmp_path):
    """CodeGen turns its keys first, and both are views of one projection."""
    graph = saved(tmp_path, "codegen", rotary_dim=4)
    assert {node["theta"] for node in nodes(graph, "general_rope")} == {10_000}
    assert_clean(judged(tmp_path, loaded(tmp_path)))
    assert not any(name.endswith("_rope") for name in load_file(tmp_path / "trace.safetensors"))


def test_settings_are_those_of_the_config(tmp_path):
    graph = saved(tmp_path, "arcee", rms_norm_eps=3e-4, **rope("yarn", factor=8.0, original_max_position_embeddings=64))
    assert {node["eps"] for node in nodes(graph, "rms_norm")} == {3e-4}
    expected = {"theta": 5000.0, "scaling": "yarn", "factor": 8.0, "original_context": 64}
    assert [node | expected for node in nodes(graph, "rope")] == nodes(graph, "rope") != []


@pytest.mark.parametrize(
    ("family", "edit", "key"),
    [
        ("arcee", rope("default"), "rope_theta"),
        ("arcee", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("arcee", {"hidden_act": "silu"}, "hidden_act"),
        ("smollm3", {"no_rope_layers": [0, 1, 1]}, "no_rope_layers"),
    ],
)
def test_a_graph_is_refused_once_a_setting_is_changed_or_added(family, edit, key, tmp_path):
    tiny(family, max_position_embeddings=512).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(sparse := {name: value for name, value in config.items() if name != "hidden_act"}))
    (tmp_path / "graph").write_text(capture(str(tmp_path)).text)
    path.write_text(json.dumps(config | {"rope_scaling": None}))
    assert_clean(judged(tmp_path, model := loaded(tmp_path)))
    path.write_text(json.dumps(sparse | edit))
    assert f"made for {key}" in judged(tmp_path, model)["error"]


def test_weights_have_their_stored_names_and_none_is_read(tmp_path):
    graph = saved(tmp_path, "mixtral", num_local_experts=4)
    names = [node["expert"]["tensor"] for node in nodes(graph, "expert_matmul")[:3]]
    assert names == [f"model.layers.0.block_sparse_moe.experts.{{}}.{each}.weight" for each in ("w1", "w3", "w2")]
    (tmp_path / "model.safetensors").unlink()
    assert json.loads(capture(str(tmp_path)).text) == graph


@pytest.mark.parametrize(
    ("key", "message"), [("rope_parameters", "rope_theta"), ("rms_norm_eps", "rms_norm_eps"), ("mlp_bias", None)]
)
def test_a_graph_is_refused_once_a_setting_that_matters_is_removed(key, message, tmp_path):
    saved(tmp_path, "arcee", rms_norm_eps=3e-4, **rope("default"))
    model, config = loaded(tmp_path), json.loads((path := tmp_path / "config.json").read_text())
    del config[key]
    path.write_text(json.dumps(config))
    run = judged(tmp_path, model)
    assert f"sets {message}" in run["error"] if message else run["verdict"] == "pass"


def test_a_config_may_hold_infinity_as_python_writes_it(tmp_path):
    saved(tmp_path, "mamba2", **FAMILIES["mamba2"][0])
    model, config = loaded(tmp_path), json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"time_step_limit": [0.0, float("inf")], "note": 'an "Infinity" \\'}))
    (tmp_path / "graph").write_text(capture(str(tmp_path)).text)
    assert_clean(judged(tmp_path, model))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        # The amplitude is 1.3466, and 1.34375 in bf16.
        ("arcee", rope("yarn", rope_theta=1e6, factor=32.0, original_max_position_embeddings=16) | {"head_dim": 256}),
        # Its factor lambda is worked out from weights, and has the same rounding error for every token.
        ("diffllama", {"num_attention_heads": 2, "num_hidden_layers": 6}),
    ],
)
def test_a_constant_that_is_rounded_once_is_no_fault_in_a_long_run(family, settings, tmp_path):
    saved(tmp_path, family, **settings)
    tokens = torch.randint(100, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    assert_clean(judged(tmp_path, loaded(tmp_path, torch.bfloat16), [tokens]))


def test_autocast_may_give_an_op_finer_inputs_in_its_first_step_alone(tmp_path):
    saved(
        tmp_path,
        "jamba",
        attn_layer_period=2,
        attn_layer_offset=1,
        num_experts=1,
        num_experts_per_tok=1,
        mamba_d_state=4,
    )
    model = loaded(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        assert faults(judged(tmp_path, model)) == []


def test_the_kernels_that_a_config_asks_for_do_not_matter(tmp_path):
    graph = saved(tmp_path, "mixtral", num_local_experts=4)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"attn_implementation": "flash_attention_2"}))
    assert nodes(json.loads(capture(str(tmp_path)).text)) == nodes(graph)


def test_a_quantized_checkpoint_whose_config_does_not_say_so_has_the_float_model_s_graph(tmp_path):
    graph = saved(tmp_path, "arcee")
    tensors = load_file(path := tmp_path / "model.safetensors")
    rows, columns = tensors[name := "model.layers.0.mlp.up_proj.weight"].shape
    tensors[name] = torch.zeros(rows, columns // 2, dtype=torch.uint8)
    tensors[f"{name}_scale"] = torch.zeros(rows, columns // 16, dtype=torch.float8_e4m3fn)
    save_file(tensors, packed := tmp_path / "packed")
    packed.replace(path)
    assert json.loads(capture(str(tmp_path)).text) == graph


def test_what_cannot_be_read_is_a_gap_and_all_around_it_is_judged(tmp_path):
    graph = saved(tmp_path, "rwkv", attention_hidden_size=32)
    gaps = [f"rwkv.blocks.{layer}.attention.output:in" for layer in range(3)]
    assert [node["name"] for node in nodes(graph, "gap")] == gaps
    run = judged(tmp_path, model := loaded(tmp_path))
    assert (run["verdict"], run["faults"], run["unjudged"]) == ("inconclusive", [], gaps)
    model.rwkv.blocks[1].attention.output.weight.data *= 1.01
    assert faults(judged(tmp_path, model)) == ["rwkv.blocks.1.attention.output"]


def test_a_function_that_does_more_than_its_reader_knows_becomes_a_gap(tmp_path):
    source = transformers.models.mamba2.modeling_mamba2
    tiny("mamba2", **FAMILIES["mamba2"][0]).save_pretrained(tmp_path)
    assert capture(str(tmp_path)).gaps == {}
    scan = source.mamba2_chunk_scan
    assert "mamba2_chunk_scan" in functions.READERS
    with patch.object(source, "mamba2_chunk_scan", lambda x, dt, *rest, **named: scan(x, dt + 0.05, *rest, **named)):
        assert list(capture(str(tmp_path)).gaps) == [f"backbone.layers.{layer}.mixer.norm:in" for layer in range(3)]


def test_the_best_values_of_groups_are_read_outside_any_known_router(tmp_path):
    def with_best_of_groups(self, x):
        return x.sigmoid().unflatten(-1, (-1, 4)).topk(2).values.sum(-1).repeat_interleave(4, -1) * x

    with patch.object(transformers.activations.ReLUSquaredActivation, "forward", with_best_of_groups):
        assert nodes(saved(tmp_path, "arcee"), "gap") == []
        assert faults(judged(tmp_path, loaded(tmp_path))) == []


OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class OwnConfig(transformers.ArceeConfig):
    model_type = "own"
class OwnModel(transformers.ArceeForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoint_s_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    tiny("arcee").save_pretrained(folder := tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CaptureError, match="--trust-remote-code"):
        capture(str(folder))
    assert not marker.exists()

    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [sys.executable, "-m", "layerdiff.graph", folder, "-o", tmp_path / "graph.json", "--trust-remote-code"]
    subprocess.run(command, check=True)
    assert marker.exists()
    assert json.loads((tmp_path / "graph.json").read_text())["family"] == "own"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "not_yet_published"}', "upgrade it"),
        ('{"model_type": "t5"}', "no decoder-only"),
        ('{"model_type": "gpt2", "n_head": 7}', "could not run"),
        ("{", "not a valid JSON"),
    ],
)
def test_a_model_that_has_no_graph_is_refused_with_the_reason(config, message, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(CaptureError, match=message):
        capture(str(tmp_path))


def test_the_command_replaces_no_other_file(tmp_path):
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    command = [sys.executable, "-m", "layerdiff.graph", tmp_path, "-o", config]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, config.read_text()) == (2, '{"model_type": "gpt2"}')
    assert "is no graph file" in done.stderr
