"""Recording transformers models and plain torch modules."""

import sys
from pathlib import Path
from typing import Any

import layerdiff
import pytest
import torch
import transformers
from layerdiff._torch_hooks import Events, roundings
from program import MODELS, STEPS, assert_clean, causes, faults, verify
from safetensors.torch import load_file
from tiny import tiny


def load(name: str, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_healthy_model_passes(trace: Path, name: str, dtype: torch.dtype) -> None:
    layerdiff.record(load(name, dtype), STEPS, trace)
    assert_clean(verify(MODELS / name, trace))
    assert load_file(trace)["3/model.layers.1.self_attn.k_rope"].dtype == dtype


def test_a_planted_fault_is_located(trace: Path) -> None:
    model = load("qwen3")
    model.model.layers[1].self_attn.k_norm.variance_epsilon = 1e-2
    layerdiff.record(model, STEPS, trace)
    run = verify(MODELS / "qwen3", trace)
    assert (faults(run), causes(run)) == (["model.layers.1.self_attn.k_norm"], ["norm-eps"])


def test_taps_can_be_chosen(trace: Path) -> None:
    layerdiff.record(load("qwen3"), STEPS[:1], trace, only=["*_rope", "logits"], layers=[1])
    taps = ["tokens", "positions", "logits", "model.layers.1.self_attn.q_rope", "model.layers.1.self_attn.k_rope"]
    assert set(load_file(trace)) == {f"0/{name}" for name in taps}
    assert_clean(verify(MODELS / "qwen3", trace))


def test_an_error_leaves_the_model_as_it_was_and_no_file(trace: Path) -> None:
    model = load("qwen3").train()
    source = sys.modules[type(model).__module__]
    rope = source.apply_rotary_pos_emb
    with pytest.raises(IndexError):
        layerdiff.record(model, [[1, 2], [10**6]], trace)
    assert source.apply_rotary_pos_emb is rope
    assert all(each.training and not each._forward_hooks and not each._forward_pre_hooks for each in model.modules())
    assert not any(trace.parent.iterdir())


def test_routing_is_recorded(trace: Path) -> None:
    model = tiny("qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16, norm_topk_prob=False)
    layerdiff.record(model, STEPS, trace)
    tensors, router = load_file(trace), "0/model.layers.1.mlp.gate"
    weights, ids = (tensors[f"{router}:in"] @ model.model.layers[1].mlp.gate.weight.T).softmax(-1).topk(2)
    assert torch.equal(tensors[f"{router}.topk_ids"], ids)
    torch.testing.assert_close(tensors[f"{router}.topk_weights"], weights)


def test_norms_that_take_heads_first_are_recorded_by_token(trace: Path) -> None:
    layerdiff.record(tiny("gemma3_text", head_dim=8), STEPS, trace)
    tensors = load_file(trace)
    for attention in (f"{step}/model.layers.0.self_attn" for step in range(len(STEPS))):
        for side in "qk":
            assert torch.equal(tensors[f"{attention}.{side}_norm:in"], tensors[f"{attention}.{side}_proj"])


class ChoosingBlock(torch.nn.Module):
    """Its router is a plain linear layer, as in transformers 4."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.gate = torch.nn.Linear(*block.gate.weight.shape[::-1], bias=False)
        self.gate.weight, self.experts, self.count = block.gate.weight, block.experts, block.gate.top_k
        self.renormalise = block.gate.norm_topk_prob

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.gate(x[0]).softmax(-1).topk(self.count)
        return self.experts(x[0], ids, weights / weights.sum(-1, keepdim=True) if self.renormalise else weights)[None]


def test_a_choice_that_the_block_makes_is_recorded_as_its_router_s(trace: Path) -> None:
    model = load("qwen3_moe")
    model.model.layers[1].mlp = ChoosingBlock(model.model.layers[1].mlp)
    layerdiff.record(model, [[3, 4, 5], [6]], trace)
    assert "0/model.layers.1.mlp.gate.topk_ids" in load_file(trace)
    assert_clean(verify(MODELS / "qwen3_moe", trace))


def test_any_module_can_be_hooked(trace: Path) -> None:
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 6), torch.nn.ReLU(inplace=True))
    tokens = torch.tensor([1, 5, 2])
    with layerdiff.Writer(trace) as writer, layerdiff.hooks(writer, model, tokens):
        writer.tap("logits", model(tokens))
    tensors = load_file(trace)
    assert torch.equal(tensors["0/1:in"], model[0](tokens))
    assert torch.equal(tensors["0/1"], model[:2](tokens)), "the activation must not overwrite it"
    assert torch.equal(tensors["0/logits"], model(tokens))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tap_keeps_its_values_when_a_later_module_works_in_place(trace: Path, dtype: torch.dtype) -> None:
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.ReLU(inplace=True)).to(dtype)
    tokens = torch.tensor([[1, 5, 2]])
    with layerdiff.Writer(trace) as writer, layerdiff.hooks(writer, model, tokens):
        model(tokens)
    tensors, rows = load_file(trace), model[0].weight[tokens[0]]
    assert (rows < 0).any()
    assert torch.equal(tensors["0/0"], rows)
    assert torch.equal(tensors["0/1:in"], rows)
    assert torch.equal(tensors["0/1"], rows.relu())


def test_tensors_that_are_written_from_their_memory_give_the_same_trace(
    trace: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    model, other = load("qwen3", torch.bfloat16), trace.with_name("other.safetensors")
    layerdiff.record(model, [*STEPS, [7]], trace)
    monkeypatch.setattr(Events, "_keep_plain", lambda *_: False)
    layerdiff.record(model, [*STEPS, [7]], other)
    assert trace.read_bytes() == other.read_bytes()


def test_cuda_settings_are_declared() -> None:
    matmul = torch.backends.cuda.matmul
    assert roundings("cuda", torch.float32) == set()
    assert roundings("cuda", torch.bfloat16) == {"rounded-partial-sums"}
    matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = "tf32", False
    try:
        assert roundings("cuda", torch.float32) == {"tf32"}
        assert roundings("cuda", torch.bfloat16) == set()
        assert roundings("cuda", torch.float16) == {"rounded-partial-sums"}
        assert roundings("cpu", torch.float32) == set()
    finally:
        matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction = "none", True


@pytest.mark.parametrize(
    ("family", "settings"),
    [("rwkv", {}), ("recurrent_gemma", {"lru_width": 32, "head_dim": 8, "block_types": ["recurrent", "attention"]})],
)
def test_state_that_is_no_cache_is_carried_between_steps(trace: Path, family: str, settings: dict[str, Any]) -> None:
    model, tokens = tiny(family, **settings).eval(), STEPS[0]
    expected = model(torch.tensor([tokens])).logits[0, -1]
    for _ in range(2):
        layerdiff.record(model, [tokens[:-2], tokens[-2:-1], tokens[-1:]], trace)
        torch.testing.assert_close(load_file(trace)["2/logits"][0], expected, atol=1e-4, rtol=1e-4)
