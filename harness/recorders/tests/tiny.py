"""Tiny random transformers models of any family."""

from typing import Any

import torch
import transformers

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
TOKENS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}


def tiny(family: str, **settings: object) -> Any:
    """Its weights are f32 that bf16 does not hold, and far enough from 0 and 1 to tell forms apart."""
    torch.manual_seed(0)
    settings = {**SIZES, **TOKENS, "intermediate_size": 48, "num_key_value_heads": 2, **settings}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for tensor in model.parameters():
        tensor.data += torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 else 0.15)
    return model
