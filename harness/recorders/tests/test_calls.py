"""What a model is asked to do beyond taking the next tokens is named, and what changes nothing still passes."""

import layerdiff
import mlx.core as mx
import pytest
import torch
import transformers
from mlx_lm.models.cache import BatchKVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import load_model
from program import MODELS, PROGRAM, assert_clean, faults, verify
from safetensors import safe_open

STEPS = [[3, 41, 19, 26, 23, 18, 9, 39, 32, 38, 46, 27, 43], [13], [27, 15, 2, 8], [41, 9]]
TOKENS = STEPS[0]
IDS, COUNT = torch.tensor([TOKENS]), len(TOKENS)
CAUSAL = torch.ones(1, 1, COUNT, COUNT).tril().bool()


def load(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=dtype)


def additive(sees):
    return torch.zeros(sees.shape).masked_fill(~sees, torch.finfo(torch.float32).min)


def unmodelled(trace):
    return safe_open(trace, "np").metadata().get("unmodelled", "")


def run(trace, model, use):
    with layerdiff.Writer(trace) as writer, layerdiff.hooks(writer, model, TOKENS):
        use(model)
    return unmodelled(trace)


def run_steps(trace, model, feed):
    with layerdiff.Writer(trace) as writer:
        for tokens in STEPS:
            with layerdiff.hooks(writer, model, tokens):
                feed(tokens)
    return unmodelled(trace)


@pytest.mark.parametrize(
    ("name", "use", "words"),
    [
        ("llama", lambda model: model(IDS, torch.arange(COUNT)[None] > 2), "padded row"),
        ("llama", lambda model: model.model.forward(IDS, attention_mask=IDS != 23), "padded row"),
        ("llama", lambda model: model.generate(IDS, attention_mask=IDS != 3, max_new_tokens=1), "padded row"),
        ("llama", lambda model: model(IDS, attention_mask=torch.ones_like(CAUSAL)), "attention mask"),
        ("llama", lambda model: model(IDS, attention_mask=additive(CAUSAL) - torch.arange(COUNT)), "bias"),
        ("mistral", lambda model: model(IDS, attention_mask=additive(CAUSAL)), "attention mask"),
        ("llama", lambda model: model(IDS, position_ids=torch.arange(COUNT)[None] % 7), "position ids"),
        ("llama", lambda model: model(inputs_embeds=torch.ones(1, COUNT, 32)), "inputs_embeds"),
        ("llama", lambda model: model(IDS, pixel_values=torch.ones(1, 3, 4, 4)), "pixel_values"),
        ("llama", lambda model: model(IDS, logits_to_keep=torch.tensor([2])), "logits_to_keep"),
    ],
)
def test_what_a_trace_cannot_describe_is_named(trace, name, use, words):
    assert words in run(trace, load(name), use)
    assert verify(MODELS / name, trace)["verdict"] != "fail"


def test_verify_names_the_padding(trace, monkeypatch):
    monkeypatch.setenv("LAYERDIFF", str(PROGRAM))
    run(trace, load("llama"), lambda model: model(IDS, torch.arange(COUNT)[None] > 2))
    with pytest.raises(AssertionError, match=r"(?s)^INCONCLUSIVE.*padded\s+row"):
        layerdiff.verify(MODELS / "llama", trace)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("llama", lambda model: model(IDS, torch.ones_like(IDS), torch.arange(COUNT)[None], labels=IDS)),
        ("llama", lambda model: model(IDS, attention_mask=additive(CAUSAL))),
        ("mistral", lambda model: model(IDS, attention_mask=CAUSAL.triu(-5))),
        ("llama", lambda model: model(inputs_embeds=model.get_input_embeddings()(IDS))),
        ("qwen3", lambda model: model.generate(IDS, max_new_tokens=1, cache_implementation="static")),
    ],
)
def test_arguments_that_change_nothing_pass(trace, name, use):
    assert run(trace, load(name), use) == ""
    assert_clean(verify(MODELS / name, trace))


def test_a_wrong_mask_inside_the_model_stays_a_fault(trace):
    model = load("llama")
    unmask = {"attention_mask": torch.ones_like(CAUSAL)}
    model.model.layers[1].register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | unmask), with_kwargs=True)
    assert run(trace, model, lambda model: model(IDS)) == ""
    assert faults(verify(MODELS / "llama", trace)) == ["model.layers.1.self_attn.o_proj:in"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_next"])
def test_a_cache_must_hold_the_earlier_steps(trace, name):
    model = load(name)
    cache = transformers.DynamicCache(config=model.config)
    assert run_steps(trace, model, lambda tokens: model(torch.tensor([tokens]), cache=cache)) == ""
    assert "held 20 tokens" in run(trace, model, lambda model: model(IDS, cache=cache))
    assert "held 0 tokens" in run_steps(trace, model, lambda tokens: model(torch.tensor([tokens])))


def test_a_batch_or_other_tokens_are_refused(trace):
    plain, mlx_model = torch.nn.Sequential(torch.nn.Embedding(99, 4)), load_model(MODELS / "qwen3-mlx-4bit")[0]
    for model, batch in (
        (load("llama"), IDS.repeat(2, 1)),
        (plain, IDS.repeat(2, 1)),
        (mlx_model, mx.array([TOKENS] * 2)),
    ):
        with pytest.raises(ValueError, match="batch of 2"):
            run(trace, model, lambda model, batch=batch: model(batch))
    with pytest.raises(ValueError, match="other tokens"):
        run(trace, load("llama"), lambda model: model(IDS[:, :5]))
    assert not trace.exists()


@pytest.mark.parametrize(
    ("name", "layer", "words"),
    [
        ("qwen3-mlx-4bit", lambda _: RotatingKVCache(16, keep=4), "kept its first 4"),
        ("qwen3-mlx-4bit", lambda _: RotatingKVCache(16), "cache of 16 positions"),
        ("qwen3-mlx-4bit", lambda _: BatchKVCache([2]), "padded row"),
        ("qwen3-mlx-4bit", lambda _: RotatingKVCache(20, keep=4), ""),
        ("gemma4-mlx-4bit", lambda own: RotatingKVCache(4) if hasattr(own, "max_size") else own, "cache of 4"),
        ("gemma4-mlx-4bit", lambda own: own, ""),
    ],
)
def test_an_mlx_cache_that_drops_tokens_is_named(trace, name, layer, words):
    model = load_model(MODELS / name)[0]
    cache = [layer(own) for own in make_prompt_cache(model)]
    said = run_steps(trace, model, lambda tokens: model(mx.array([tokens]), cache=cache))
    assert words in said and bool(said) == bool(words)
    assert verify(MODELS / name, trace)["verdict"] == ("inconclusive" if words else "pass")


def test_record_and_serve_see_the_cache_too(trace):
    model = load_model(MODELS / "qwen3-mlx-4bit")[0]
    model.make_cache = lambda: [RotatingKVCache(8, keep=4) for _ in model.layers]
    layerdiff.record(model, STEPS, trace)
    assert "kept its first 4" in unmodelled(trace)
    with pytest.raises(ValueError, match="kept its first 4"):
        layerdiff.ModelEngine(model).step(layerdiff.Step(TOKENS, 0, "prefill", 1))


def test_mlx_embeddings_are_named(trace):
    model = load_model(MODELS / "qwen3-mlx-4bit")[0]
    given = mx.ones((1, COUNT, 64), mx.bfloat16)
    assert "input_embeddings" in run(trace, model, lambda model: model(mx.array([TOKENS]), input_embeddings=given))


def test_an_old_transformers_is_refused(trace, monkeypatch):
    model = load("llama")
    monkeypatch.setattr("transformers.__version__", "4.50.3")
    with pytest.raises(RuntimeError, match=r"needs transformers 4\.51 or later for this, and has 4\.50"):
        layerdiff.record(model, STEPS, trace)


def test_a_module_that_takes_one_token_at_a_time_is_named(trace):
    model = load("llama")
    whole = model.model.layers[1].mlp.forward
    model.model.layers[1].mlp.forward = lambda x: torch.cat([whole(token) for token in x.split(1, dim=1)], dim=1)
    assert "several times in a step" in run(trace, model, lambda model: model(IDS))
    assert verify(MODELS / "llama", trace)["verdict"] == "inconclusive"


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gemma4_moe"])
@pytest.mark.parametrize("cast", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kept", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("only", ["*", "model.layers.?"])
def test_autocast_is_no_fault(trace, name, cast, kept, only):
    with torch.autocast("cpu", cast):
        layerdiff.record(
            load(name, kept), [list(range(3, 16)), *([token] for token in range(20, 45))], trace, only=only
        )
    assert verify(MODELS / name, trace)["verdict"] != "fail"


@pytest.mark.parametrize("only", ["*", "model.layers.?"])
def test_autocast_is_no_fault_on_short_prompts(trace, only):
    model = load("qwen3_next")
    for seed in range(12):
        ids = torch.randint(model.config.vocab_size, [9], generator=torch.manual_seed(seed)).tolist()
        with torch.autocast("cpu", torch.bfloat16):
            layerdiff.record(model, [ids[:6], *([token] for token in ids[6:])], trace, only=only)
        assert verify(MODELS / "qwen3_next", trace)["verdict"] != "fail", seed
