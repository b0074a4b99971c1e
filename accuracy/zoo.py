"""A tiny random model of each decoder-only family in transformers, made by shrinking the family's default config."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

Settings = dict[str, Any]

#: These start the names of families that are no decoder-only text models, or that are another name for one.
LEFT_OUT = (
    *("bert", "blt", "cpmant", "git", "gpt-sw3", "gemma4_assistant", "moshi", "moss", "music", "openai-gpt"),
    *("phi4_multimodal", "trocr", "whisper", "xlnet"),
)
MAX_WEIGHTS = 12_000_000
#: These are set even where the default config leaves them empty.
ALWAYS_SET = ("num_experts_per_tok", "num_key_value_heads", "head_dim", "n_group", "topk_group")

# What the shared sizes do not fit. None leaves a setting to the family.
LATENT_ATTENTION: Settings = {"num_key_value_heads": 4, "head_dim": None}
HYBRID: Settings = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVED: Settings = {"layer_types": ["conv", "full_attention"] * 2}
OWN_SETTINGS: dict[str, Settings] = {
    "bailing_hybrid": HYBRID,
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "num_hidden_layers": None},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def families() -> list[str]:
    def is_text_model(family: str) -> bool:
        config = transformers.AutoConfig.for_model(family)
        return config.get_text_config() is config

    encoders = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return [name for name in causal if name not in encoders and not name.startswith(LEFT_OUT) and is_text_model(name)]


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def make(family: str, seed: int, folder: Path, changes: Settings | None = None) -> None:
    """Saves the model in bf16. It raises whatever transformers does if that cannot build, load or run it."""
    rng = random.Random(f"{family}/{seed}")
    torch.manual_seed(rng.getrandbits(63))
    config = tiny_config(family, rng, changes or {})
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MAX_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config)
        randomize(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        if not load(folder)(torch.arange(3, 22)[None]).logits.isfinite().all():
            raise ValueError("its logits are not finite")


def tiny_config(family: str, rng: random.Random, changes: Settings) -> Any:
    default = transformers.AutoConfig.for_model(family)
    own = default.to_dict()
    known = {name for name, value in own.items() if value is not None or name in ALWAYS_SET}
    settings = {name: value for name, value in sizes(rng).items() if name in known}
    settings |= (LATENT_ATTENTION if "kv_lora_rank" in own else {}) | OWN_SETTINGS.get(family, {}) | changes
    return type(default)(**{name: value for name, value in settings.items() if value is not None})


def sizes(rng: random.Random) -> Settings:
    """Small values for the settings that families share, under every name that they have."""
    window, vocabulary, intermediate = rng.randint(6, 10), rng.choice([160, 224]), rng.choice([96, 160])
    names = {
        "vocab_size unpadded_vocab_size vocab_size_per_layer_input": vocabulary,
        "n_positions max_seq_len n_ctx": 512,
        "pad_token_id num_kv_shared_layers": 0,
        "bos_token_id cls_token_id": 1,
        "eos_token_id sep_token_id": 2,
        "num_hidden_layers n_layer n_layers num_layers num_blocks": 4,
        "first_k_dense_replace num_dense_layers": 1,
        "max_window_layers": 2,
        "hidden_size n_embd d_model embedding_dim word_embed_proj_dim lru_width attention_hidden_size": 64,
        "hidden_size_per_layer_input laurel_rank router_hidden_size adapter_rank hc_lowrank o_lora_rank": 16,
        # Attention.
        "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads num_kv_heads": 4,
        "num_key_value_heads swa_num_key_value_heads num_query_groups": 2,
        "head_dim swa_head_dim v_head_dim qk_nope_head_dim kv_channels index_head_dim indexer_head_dim": 16,
        "kv_lora_rank q_lora_rank global_head_dim": 32,
        "qk_rope_head_dim rotary_dim index_topk indexer_budget": 8,
        "index_n_heads indexer_n_heads index_num_heads": 4,
        "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size": window,
        # Recurrences.
        "linear_num_heads linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim": 16,
        "mamba_d_state state_size ssm_state_size mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank": 8,
        "chunk_size mamba_chunk_size block_size": 8,
        "n_groups mamba_n_groups": 1,
        "mamba_d_ssm": 128,
        # MLPs and experts.
        "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim dff ffn_hidden_size": intermediate,
        "first_dense_intermediate_size mlp_only_intermediate_size shared_intermediate_size": intermediate,
        "shared_expert_intermediate_size shared_experts_intermediate_size": intermediate,
        "moe_shared_expert_intermediate_size": intermediate,
        "moe_intermediate_size expert_ffn_hidden_size": 32,
        "num_experts n_routed_experts num_local_experts moe_num_experts": 8,
        "zero_expert_num": 4,
        "num_experts_per_tok moe_topk moe_k n_group": 2,
        "topk_group": 1,
    }
    return {name: value for group, value in names.items() for name in group.split()}


def randomize(model: torch.nn.Module) -> None:
    """Draws weights under which every op moves the result, whatever shape a family gives its norms and experts."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("A_log"):  # A recurrent state then lasts for several tokens.
            tensor.uniform_(-2.5, 0.0)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-2.0, 0.5)
        elif name.endswith("bias"):
            tensor.normal_(0.0, 0.2)
        elif name.endswith("sinks"):
            tensor.normal_(0.0, 1.0)
        elif tensor.squeeze().ndim <= 1:  # A norm's weight starts at its family's neutral value, which is 0 or 1.
            tensor += torch.empty_like(tensor).uniform_(0.1, 0.4) * torch.randn_like(tensor).sign()
        else:
            tensor.normal_(0.0, tensor.shape[-1] ** -0.5)
