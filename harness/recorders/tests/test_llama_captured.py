"""llama.cpp's runs of architectures that have no built-in graph, held against their checkpoints with no names given."""

import os
import subprocess

import gguf
import pytest
import torch
from program import PROGRAM, verify
from test_graph import DEEPSEEK, loaded, saved
from test_llama import record

pytestmark = pytest.mark.skipif("LLAMA_PREFIX" not in os.environ, reason="needs llama.cpp")

# For each family: llama.cpp's architecture, and the model's settings.
FAMILIES = {
    # One matrix for q, k and v, with biases, LayerNorm and learned positions.
    "gpt2": ("gpt2", {"n_inner": 48, "num_key_value_heads": 4}),
    # Its norms follow attention and the MLP, so Llama's names would mean other tensors.
    "olmo2": ("olmo2", {}),
    # Absorbed MLA, and a router with a bias and groups.
    "deepseek_v3": ("deepseek2", DEEPSEEK),
}


def latent_settings(out, config):
    out.add_head_count_kv(1)
    out.add_leading_dense_block_count(config.first_k_dense_replace)
    out.add_q_lora_rank(config.q_lora_rank)
    out.add_kv_lora_rank(config.kv_lora_rank)
    out.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    out.add_value_length(config.kv_lora_rank)
    out.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    out.add_value_length_mla(config.v_head_dim)
    out.add_rope_dimension_count(config.qk_rope_head_dim)
    out.add_expert_feed_forward_length(config.moe_intermediate_size)
    out.add_expert_count(config.n_routed_experts)
    out.add_expert_used_count(config.num_experts_per_tok)
    out.add_expert_group_count(config.n_group)
    out.add_expert_group_used_count(config.topk_group)
    out.add_expert_shared_count(config.n_shared_experts)
    out.add_expert_weights_scale(config.routed_scaling_factor)
    out.add_expert_weights_norm(config.norm_topk_prob)
    out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def moved(name, values, config):
    """The tensors that hold a parameter in a GGUF, under names that gguf can translate."""
    if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
        return {name: values.T}
    if name.endswith("kv_b_proj.weight"):
        heads = values.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if name.endswith("experts.gate_up_proj"):
        names = (name.replace("gate_up_proj", f"{half}_proj.weight") for half in ("gate", "up"))
        return dict(zip(names, values.chunk(2, 1), strict=True))
    if name.endswith("experts.down_proj"):
        return {f"{name}.weight": values}
    return {name.replace("correction_bias", "correction.bias"): values}


def convert(model, architecture, path, too_large=None):
    """Writes an f32 GGUF, in which the tensor `too_large` is 1% larger than in the model."""
    out, config = gguf.GGUFWriter(path, architecture), model.config
    out.add_tokenizer_model("none")
    out.add_vocab_size(config.vocab_size)
    out.add_context_length(config.max_position_embeddings)
    out.add_block_count(config.num_hidden_layers)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    if architecture == "gpt2":
        out.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        out.add_layer_norm_rms_eps(config.rms_norm_eps)
        out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if architecture == "deepseek2":
        latent_settings(out, config)
    else:
        out.add_head_count_kv(config.num_key_value_heads)
    (key,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    for name, parameter in model.state_dict().items():
        for part, values in moved(name, parameter, config).items():
            stored = names.get_name(part, try_suffixes=(".weight", ".bias"))
            out.add_tensor(stored, (values * (1.01 if stored == too_large else 1)).contiguous().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@pytest.mark.parametrize(
    ("family", "planted"),
    [
        ("gpt2", {"ffn_up": "mlp.c_fc", "attn_qkv": "attn.c_attn"}),
        ("olmo2", {"attn_k": "self_attn.k_proj", "post_ffw_norm": "post_feedforward_layernorm"}),
        ("deepseek_v3", {"attn_k_b": "self_attn.embed_q", "attn_v_b": "self_attn.unembed_out"}),
    ],
)
def test_a_run_passes_and_one_percent_in_a_weight_is_located(recorder, family, planted, tmp_path):
    architecture, settings = FAMILIES[family]
    saved(tmp_path, family, **settings)
    model, file = loaded(tmp_path, torch.float32), tmp_path / "model.gguf"

    def judged(too_large=None):
        convert(model, architecture, file, too_large)
        return verify(tmp_path, record(recorder, file, tmp_path), "--graph", tmp_path / "graph", "--no-save")

    run = judged()
    assert (run["verdict"], run["coverage"]["layers"]) == ("pass", [0, 1, 2])
    for tensor, module in planted.items():
        (fault,) = judged(f"blk.1.{tensor}.weight")["faults"]
        assert fault["known_as"].endswith(f".1.{module}")
        assert "-1" in fault["tap"] or "blk.1" in fault["tap"]

    done = subprocess.run(
        [PROGRAM, "verify", file, tmp_path / "run.jsonl"], capture_output=True, text=True, check=False
    )
    assert (done.returncode, "use the safetensors checkpoint" in done.stderr) == (2, True)
