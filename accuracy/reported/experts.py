"""These faults are in routers and in the experts that they choose."""

from typing import Any

import torch
from torch import Tensor

from reported.planting import Engine, fault

ROUTERS = "*.mlp.gate"

#: A router returns its logits, the weights of the chosen experts, and their ids.
Routing = tuple[Tensor, Tensor, Tensor]


def normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def choose(module: Any, logits: Tensor, ids: Tensor) -> Routing:
    """Gives the result of a DeepSeek V3 router that has chosen these experts."""
    return logits, normalized(logits.sigmoid().gather(1, ids)) * module.routed_scaling_factor, ids


def lower_biases(model: Any) -> None:
    """Makes many biased scores negative, which does not change the choice of a healthy router."""
    for name, bias in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            bias -= 0.75


@fault(
    "huggingface/transformers#39581",
    "ernie4_5_moe",
    "model.layers.1.mlp.gate.topk_weights",
    "The experts' weights are taken from the scores with the correction bias, which should only steer the choice.",
)
def bias_in_the_weights(engine: Engine) -> None:
    def route(module: Any, result: Routing, _x: Tensor) -> Routing:
        logits, weights, ids = result
        biased = logits.softmax(-1) + module.moe_statics.e_score_correction_bias
        return logits, normalized(biased.gather(1, ids)).to(weights.dtype), ids

    engine.rewrite(ROUTERS, route)


@fault(
    "vllm-project/vllm#45037",
    "deepseek_v3",
    "model.layers.1.mlp.experts",
    "The sum of the routed experts is multiplied by the routed scaling factor of 2.5, which their weights already have.",
)
def routed_scale_twice(engine: Engine) -> None:
    scale = engine.model.config.routed_scaling_factor
    engine.rewrite("*.mlp.experts", lambda _module, result, *_inputs: result * scale)


@fault(
    "flashinfer-ai/flashinfer#2889",
    "qwen3_moe",
    "model.layers.0.mlp.gate.topk_weights",
    "The weights of the chosen experts are divided by their sum, although norm_topk_prob is false.",
    settings={"norm_topk_prob": False},
)
def weights_always_normalized(engine: Engine) -> None:
    for module in engine.modules(ROUTERS):
        module.norm_topk_prob = True


@fault(
    "sgl-project/sglang#3705",
    "deepseek_v3",
    "model.layers.1.mlp.gate.topk_ids",
    "Experts outside the chosen group get a score of 0, not minus infinity, "
    "so they beat the experts inside it whose biased scores are negative.",
    prepare=lower_biases,
)
def groups_masked_with_zero(engine: Engine) -> None:
    def route(module: Any, result: Routing, _x: Tensor) -> Routing:
        logits, _, ids = result
        size = module.num_experts // module.num_group
        is_kept = torch.arange(module.num_experts) // size == ids[:, :1] // size  # One group is chosen.
        scores = (logits.sigmoid() + module.e_score_correction_bias) * is_kept
        return choose(module, logits, scores.topk(module.top_k).indices)

    engine.rewrite(ROUTERS, route)


@fault(
    "sgl-project/sglang#8125",
    "deepseek_v3",
    "model.layers.1.mlp.gate.topk_ids",
    "The router takes the best 3 experts unsorted and gives up the last for the shared expert's slot, "
    "so it drops the one with the highest id, not the one with the lowest score.",
    settings={"n_group": 1},
)
def unsorted_choice_cut_short(engine: Engine) -> None:
    """The report leaves the order of an unsorted choice open. Here it is that of the ids."""

    def route(module: Any, result: Routing, _x: Tensor) -> Routing:
        logits = result[0]
        best = (logits.sigmoid() + module.e_score_correction_bias).topk(module.top_k + 1).indices
        return choose(module, logits, best.sort().values[:, :-1])

    engine.rewrite(ROUTERS, route)


@fault(
    "vllm-project/vllm#41935",
    "gpt_oss",
    "model.layers.0.mlp.experts",
    "The experts do not clamp their gate and up values to swiglu_limit.",
    settings={"swiglu_limit": 1.0},
)
def experts_not_clamped(engine: Engine) -> None:
    for module in engine.modules("*.mlp.experts"):
        module.limit = torch.inf
