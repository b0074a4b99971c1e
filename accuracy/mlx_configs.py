"""Lays out a checkpoint that transformers has saved as published ones are, since mlx-lm reads only those.

transformers 5 has newer spellings for many settings. For most of them mlx-lm silently takes a default, so that it
computes another model. No value of a weight or a setting is changed here.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import mlx.core as mx

Config = dict[str, Any]

# Each older key, and the newer one that holds its value.
SYNONYMS = {
    "num_experts": "num_local_experts",
    "n_ctx": "n_positions",
    "block_dim": "hidden_size",
    "block_ff_dim": "intermediate_size",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "sliding_window_size": "sliding_window",
    "layernorm_epsilon": "rms_norm_eps",
}
SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
#: Text models that mlx-lm has only as the `text_config` of another type, with the prefix of their tensors there.
WRAPPED = {
    "gemma3n_text": ("gemma3n", r"^model\.", "model.language_model."),
    "gemma4_unified_text": ("gemma4_unified", r"^model\.", "model.language_model."),
    "llama4_text": ("llama4", "^", "language_model."),
    "qwen3_5_text": ("qwen3_5", r"^model\.", "model.language_model."),
}
OTHER_TYPES = {"hunyuan_v1_moe": "hunyuan", "youtu": "youtu_llm"}
#: Patterns in the names of tensors, and what stands for them in published checkpoints.
RENAMED = {
    "gpt2": {r"^transformer\.": ""},
    "gpt_oss": {r"(experts\.\w+_proj)$": r"\1.weight"},
    "kimi_linear": {r"block_sparse_moe(\.\w+_proj)": r"mlp\1"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}


def mlx_type(family: str) -> str:
    return WRAPPED[family][0] if family in WRAPPED else OTHER_TYPES.get(family, family)


def stage(source: Path, folder: Path, dtype: mx.Dtype) -> None:
    """The weights are cast here, as mlx-lm folds constants into some of them in the type that they are stored in."""
    config = _with_older_spellings(json.loads((source / "config.json").read_text(encoding="utf-8")))
    family = config["model_type"]
    config = {"text_config": config, "vocab_size": config["vocab_size"]} if family in WRAPPED else config
    renamings = dict([WRAPPED[family][1:]]) if family in WRAPPED else RENAMED.get(family, {})
    saved: Any = mx.load(str(source / "model.safetensors"))
    tensors = {}
    for name, tensor in saved.items():
        renamed = name
        for pattern, replacement in renamings.items():
            renamed = re.sub(pattern, replacement, renamed)
        # mlx-lm reads gpt-oss's experts only as its quantized checkpoints lay them out.
        is_transposed = family == "gpt_oss" and renamed != name
        tensors[renamed] = (tensor.swapaxes(1, 2) if is_transposed else tensor).astype(dtype)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": mlx_type(family)}), encoding="utf-8")


def _with_older_spellings(saved: Config) -> Config:
    config = _rope(saved.get("rope_parameters") or {}) | saved
    config = {old: config[new] for old, new in SYNONYMS.items() if new in config} | config
    if "num_attention_heads" in config and "head_dim" not in config:
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if isinstance(limit := config.get("time_step_limit"), list):
        config["time_step_limit"] = [math.inf if isinstance(each, dict) else each for each in limit]
    return _layers(config) | config | _own_spellings(config)


def _rope(rope: Config) -> Config:
    if local := rope.get("sliding_attention"):
        return _rope(rope["full_attention"]) | dict.fromkeys(
            ("rope_local_base_freq", "swa_rope_theta"), local["rope_theta"]
        )
    if "rope_theta" not in rope:
        return {}
    scaling = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    partial = {key: rope[key] for key in ("partial_rotary_factor",) if key in rope}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, **partial}


def _layers(config: Config) -> Config:
    """Patterns and counts in place of a kind for each layer."""
    older: Config = {}
    if "full_attention" in (kinds := config.get("layer_types") or []):
        older["full_attention_interval"] = older["sliding_window_pattern"] = kinds.index("full_attention") + 1
    if mlps := config.get("mlp_layer_types"):
        older |= {"first_k_dense_replace": mlps.count("dense"), "is_moe_layer": [each != "dense" for each in mlps]}
    for layer in config.get("per_layer_config", {}).values():
        older["global_head_dim"] = layer["head_dim"]
    return older


def _own_spellings(config: Config) -> Config:
    """Settings that transformers has dropped, derives or words otherwise, with the values that its code stands for."""
    kinds = config.get("layer_types") or []
    match config["model_type"]:
        case "apertus":
            return {"mlp_bias": False, "post_norm": False, "qk_norm": True}
        case "exaone4":
            return {"sliding_window_pattern": "".join("G" if kind == "full_attention" else "L" for kind in kinds)}
        case "falcon_mamba":
            return {"use_bcdt_rms": True}
        case "gemma4_unified_text":
            return {"hidden_size_per_layer_input": 0}
        case "glm4" | "glm4_moe":
            return {"partial_rotary_factor": config.get("partial_rotary_factor", 1.0)}
        case "glm_moe_dsa":
            return SIGMOID_ROUTER | {"moe_layer_freq": 1}
        case "granitemoehybrid":
            return {
                "layer_types": ["attention" if kind == "full_attention" else "mamba" for kind in kinds],
                "position_embedding_type": config["position_embedding_type"] or "nope",
            }
        case "hunyuan_v1_moe":
            return {
                "use_mixed_mlp_moe": True,
                "num_shared_expert": 1,
                "use_qk_norm": True,
                "use_cla": False,
                "cla_share_factor": 1,
            }
        case "kimi_linear":
            linear = {
                "kda_layers": [index + 1 for index, kind in enumerate(kinds) if kind == "linear_attention"],
                "num_heads": config["linear_num_heads"],
                "head_dim": config["linear_head_dim"],
                "short_conv_kernel_size": config["linear_conv_kernel_dim"],
            }
            return {"rope_theta": 1e4, "mla_use_nope": True, "linear_attn_config": linear}
        case "llama4_text":
            return {"attention_bias": False}
        case "longcat_flash":
            scaled = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
            return {"attention_method": "MLA", "zero_expert_type": "identity", **scaled}
        case "mamba2":
            return {"intermediate_size": config["expand"] * config["hidden_size"]}
        case "mimo_v2_flash":
            return SIGMOID_ROUTER | {
                "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in kinds],
                "moe_layer_freq": [int(kind != "dense") for kind in config["mlp_layer_types"]],
                "add_swa_attention_sink_bias": True,
                "add_full_attention_sink_bias": False,
                "n_shared_experts": None,
                "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
                **{f"swa_{key}": config[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")},
            }
        case "minimax_m2":
            return {"shared_intermediate_size": 0, "rotary_dim": config["head_dim"]}
        case "solar_open":
            return {"intermediate_size": 0, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0}
    return {}
