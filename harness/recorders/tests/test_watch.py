"""`watch` on transformers, used as a server uses it."""

import copy
import re
import sys
from unittest.mock import patch

import layerdiff
import pytest
import torch
import transformers
from program import assert_clean, faults, said, verify
from safetensors.torch import load_file
from tiny import tiny

PROMPTS = [list(range(5, 90, 4)), [9, 90, 33, 72, 15], list(range(99, 20, -7))]
PADDED = torch.tensor([[0] * (len(PROMPTS[0]) - len(prompt)) + prompt for prompt in PROMPTS])
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
ATTENTION = "model.layers.1.self_attn.o_proj:in"
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "head_dim": 8},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def additive(sees):
    return torch.zeros(sees.shape).masked_fill(~sees.bool(), torch.finfo(torch.float32).min)[None, None]


def left_padded(model, **options):
    model.generate(PADDED, attention_mask=PADDED != 0, **GREEDY, **options)


def right_padded(model):
    model(PADDED.flip(1), attention_mask=PADDED.flip(1) != 0)


def padded_without_positions(model):
    model(PADDED, attention_mask=PADDED != 0)


def beams(model):
    left_padded(model, num_beams=3)


def static_cache(model):
    left_padded(model, cache_implementation="static")


def drafted(model):
    model.generate(torch.tensor([PROMPTS[1] * 2]), prompt_lookup_num_tokens=3, **GREEDY)
    model.generate(torch.tensor(PROMPTS[1:2]), assistant_model=tiny("llama"), **GREEDY)


def packed(model):
    request = torch.cat([torch.full((len(prompt),), index) for index, prompt in enumerate(PROMPTS)])
    positions = torch.cat([torch.arange(len(prompt)) for prompt in PROMPTS])
    ids = torch.cat([*map(torch.tensor, PROMPTS)])
    model(ids[None], position_ids=positions[None], attention_mask=additive((request[:, None] == request).tril()))
    model(ids[None], position_ids=positions[None], use_cache=False)


def shared_prefix(model):
    cache = transformers.DynamicCache()
    model(torch.tensor(PROMPTS[:1]), cache=cache)
    for ending in ([7, 8], [9]):
        model(torch.tensor([ending]), cache=copy.deepcopy(cache))


def accepted_branch(model):
    """Two branches of two drafts, of which the second is moved up in the cache."""
    cache, length = transformers.DynamicCache(), 3
    model(torch.tensor([PROMPTS[1][:length]]), cache=cache)
    among = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]])
    options = {"attention_mask": additive(torch.cat([torch.ones(4, length), among], 1))}
    model(torch.tensor([[11, 12, 13, 14]]), cache=cache, position_ids=length + torch.tensor([[0, 0, 1, 1]]), **options)
    kept = [*range(length), length + 1, length + 3]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    model(torch.tensor([[15]]), cache=cache)


def continuous(model):
    """The last prompts share pages with the first, and the budget cuts prompts into chunks."""
    prompts = [*PROMPTS, PROMPTS[0] + [3], PROMPTS[0][:17] + [4, 5]]
    paging = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=64, max_batch_tokens=16)
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, settings, continuous_batching_config=paging, progress_bar=False)
    assert [len(each.generated_tokens) for each in results.values()] == [4] * len(prompts)


USES = [
    left_padded,
    right_padded,
    padded_without_positions,
    beams,
    static_cache,
    drafted,
    packed,
    shared_prefix,
    accepted_branch,
    continuous,
]


def saved(folder, family="llama", attention="eager"):
    model = tiny(family, **FAMILIES[family]).eval()
    model.save_pretrained(folder)
    model.set_attn_implementation(attention)
    return model


@torch.no_grad()
def judged(folder, model, use):
    with layerdiff.watch(model, folder / "run.trace") as trace:
        use(model)
    assert trace.unmodelled == []
    return verify(folder, folder / "run.trace", "--no-save")


def with_attention(model, change):
    """Layer 1's attention gets what `change` makes of its keys, values and mask."""
    source = sys.modules[type(model).__module__]
    plain = source.eager_attention_forward

    def attend(module, q, k, v, mask, **options):
        return plain(module, q, *(change(k, v, mask) if module.layer_idx == 1 else (k, v, mask)), **options)

    return patch.object(source, "eager_attention_forward", attend)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("use", USES)
def test_each_use_passes(tmp_path, family, use):
    run = judged(tmp_path, saved(tmp_path, family, "sdpa"), use)
    assert_clean(run)
    assert run["coverage"]["layers"] == [0, 1, 2]


def test_the_rows_of_a_padded_batch_have_their_positions_and_parents(tmp_path):
    model = saved(tmp_path)
    with layerdiff.watch(model, tmp_path / "run.trace"):
        model.generate(torch.tensor([[0, 7], [8, 9]]), attention_mask=torch.tensor([[0, 1], [1, 1]]), **GREEDY)
    lists = {key: tensor.tolist() for key, tensor in load_file(tmp_path / "run.trace").items() if tensor.ndim == 1}
    assert [lists[f"0/{name}"] for name in ("positions", "parents", "outputs")] == [
        [-1, 0, 0, 1],
        [-1, -1, -1, 2],
        [1, 3],
    ]
    assert (lists["1/positions"], lists["1/parents"], lists["2/parents"]) == ([1, 2], [1, 3], [4, 5])


def only_causal(k, v, mask):
    queries, keys = mask.shape[-2:]
    return k, v, additive(torch.ones(queries, keys).tril(keys - queries))


def neighbours_cache(k, v, mask):
    return (k.roll(1, 0), v.roll(1, 0), mask) if mask.shape[-2] == 1 else (k, v, mask)


@pytest.mark.parametrize(
    ("use", "change", "sequence", "words"),
    [
        (left_padded, only_causal, 1, "padding"),
        (left_padded, neighbours_cache, 0, "sequence 0 saw the keys of sequence 2"),
        (packed, only_causal, 1, "sequence 1 saw the keys of sequence 0"),
        (accepted_branch, only_causal, 1, "sequence 1 saw the keys of sequence 0"),
    ],
)
def test_a_leak_is_located_and_explained(tmp_path, use, change, sequence, words):
    model = saved(tmp_path)
    with with_attention(model, change):
        run = judged(tmp_path, model, use)
    assert (faults(run), run["faults"][0]["sequence"]) == ([ATTENTION], sequence)
    assert words in said(run)


def test_a_page_of_another_request_is_located_and_explained(tmp_path):
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    model, update = saved(tmp_path, attention="sdpa"), PagedAttentionCache.update

    def leaking(self, key_states, value_states, layer_idx, *args, **kwargs):
        keys, values = update(self, key_states, value_states, layer_idx, *args, **kwargs)
        # While several requests decode, the last one in the step reads a page of the first.
        if layer_idx == 1 and key_states.shape[2] <= 5 and keys.shape[2] > 40:
            keys, values = keys.clone(), values.clone()
            keys[..., -9:-1, :], values[..., -9:-1, :] = keys[..., :8, :], values[..., :8, :]
        return keys, values

    with patch.object(PagedAttentionCache, "update", leaking):
        run = judged(tmp_path, model, continuous)
    assert faults(run) == [ATTENTION]
    assert re.search(r"saw positions 0-7 of sequence \d, and not its own", said(run))


def test_a_cache_that_does_not_follow_its_beams_fails(tmp_path):
    model = saved(tmp_path)
    with patch.object(transformers.Cache, "reorder_cache", lambda *_: None):
        run = judged(tmp_path, model, beams)
    assert faults(run) == [f"model.layers.{layer}.self_attn.o_proj:in" for layer in range(3)]


def test_a_compiled_model_is_recorded_from_inside(tmp_path):
    model = saved(tmp_path)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        right_padded(compiled)
    assert judged(tmp_path, compiled, right_padded)["judged"] == judged(tmp_path, model, right_padded)["judged"]
    model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    assert faults(judged(tmp_path, compiled, right_padded)) == ["model.layers.1.mlp.up_proj"]


def test_a_cache_from_before_the_block_cannot_pass(tmp_path):
    model = saved(tmp_path)
    cache = model(torch.tensor(PROMPTS[:1])).cache
    assert judged(tmp_path, model, lambda model: model(torch.tensor([[5]]), cache=cache))["verdict"] == "inconclusive"


def test_a_mask_that_no_history_describes_gives_no_verdict(tmp_path):
    model = saved(tmp_path)
    with layerdiff.watch(model, tmp_path / "run.trace"):
        model(torch.tensor(PROMPTS[1:2]), attention_mask=additive(torch.ones(5, 5).tril().triu(-1)))
    run = verify(tmp_path, tmp_path / "run.trace", "--no-save")
    assert (run["verdict"], "sees other than its own history" in run["reason"]) == ("inconclusive", True)


def test_the_model_is_as_before_and_an_empty_block_is_refused(tmp_path):
    model, reorder = saved(tmp_path), transformers.Cache.reorder_cache
    with pytest.raises(ValueError, match="was not called"), layerdiff.watch(model, tmp_path / "run.trace"):
        pass
    assert not any(module._forward_hooks or "forward" in vars(module) for module in model.modules())
    assert transformers.Cache.reorder_cache is reorder
    assert not (tmp_path / "run.trace").exists()


def test_a_leak_in_every_layer_is_no_doubt_where_prompts_start_alike(tmp_path):
    model, source = saved(tmp_path), transformers.models.llama.modeling_llama
    plain = source.eager_attention_forward
    with patch.object(
        source, "eager_attention_forward", lambda own, q, k, *rest, **more: plain(own, q, k[[0, 0]], *rest, **more)
    ):
        run = judged(tmp_path, model, lambda model: model(torch.tensor([[5, 6, 7, 8], [5, 9, 10, 11]])))
    assert faults(run) == [f"model.layers.{layer}.self_attn.o_proj:in" for layer in range(3)]


@pytest.mark.parametrize(("choose", "verdict"), [(torch.argmax, "pass"), (torch.argmin, "inconclusive")])
def test_tokens_after_a_shared_prefix_are_not_skipped(tmp_path, choose, verdict):
    model = saved(tmp_path)
    with torch.no_grad(), layerdiff.watch(model, tmp_path / "run.trace"):
        cache = model(torch.tensor(PROMPTS[:1])).cache
        caches = [copy.deepcopy(cache) for _ in range(2)]
        ids = [torch.tensor([[7, 8]]), torch.tensor([[9, 10]])]
        for _ in range(3):
            ids = [
                choose(model(own, cache=held).logits[0, -1]).view(1, 1) for own, held in zip(ids, caches, strict=True)
            ]
    assert verify(tmp_path, tmp_path / "run.trace", "--greedy", "--no-save")["verdict"] == verdict


def test_the_padding_after_a_sequence_has_ended_is_no_wrong_token(tmp_path):
    model = saved(tmp_path)
    end = int(model(torch.tensor(PROMPTS[:1])).logits[0, -1].argmax())
    with layerdiff.watch(model, tmp_path / "run.trace"):
        model.generate(PADDED, attention_mask=PADDED != 0, max_new_tokens=4, eos_token_id=end, pad_token_id=0)
    for option in ("--greedy", "--generated-from=5"):
        assert verify(tmp_path, tmp_path / "run.trace", option, "--no-save")["verdict"] == "inconclusive"


def test_given_embeddings_leave_other_forms_possible(tmp_path):
    """The MLP's columns are in another order, which its last projection undoes."""
    model = saved(tmp_path)
    order = torch.randperm(48)
    for mlp in (layer.mlp for layer in model.model.layers):
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.weight.data = projection.weight[order]
        mlp.down_proj.weight.data = mlp.down_proj.weight[:, order]
    assert_clean(judged(tmp_path, model, lambda model: model(inputs_embeds=torch.randn(1, 20, 32))))


def test_a_crop_that_keeps_a_rejected_draft_fails(tmp_path):
    model, crop = saved(tmp_path), transformers.Cache.crop

    def rejecting(model):
        cache = model(torch.tensor(PROMPTS[:1])).cache
        cache.crop(-3)
        model(torch.tensor([[7]]), cache=cache)

    with patch.object(transformers.Cache, "crop", lambda cache, count: crop(cache, count + 1)):
        assert judged(tmp_path, model, rejecting)["verdict"] == "fail"


def test_keys_that_are_swapped_in_the_last_layer_alone_are_a_fault_there(tmp_path):
    def swapping(model):
        cache = model(PADDED[:, -5:]).cache
        cache.layers[2].keys = cache.layers[2].keys.roll(1, 0)
        model(PADDED[:, -1:], cache=cache)

    assert faults(judged(tmp_path, saved(tmp_path), swapping)) == ["model.layers.2.self_attn.o_proj:in"]


def test_a_sequence_that_is_cut_out_of_a_sliding_cache_gives_no_verdict(tmp_path):
    def cutting(model):
        cache = model(PADDED[::2, -10:]).cache
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[1:], layer.values[1:]
        model(torch.tensor([[7]]), cache=cache)

    assert judged(tmp_path, saved(tmp_path, "mistral"), cutting)["verdict"] == "inconclusive"


MLA = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 3}
MLA |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MAMBA = {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8}


@pytest.mark.parametrize(
    ("family", "settings", "use", "only"),
    [
        ("deepseek_v3", MLA, static_cache, "*"),
        ("mamba2", MAMBA, left_padded, ["*[0-9]", "logits"]),
        (
            "mamba2",
            MAMBA,
            lambda model: model.generate(PADDED[:1, :4].repeat(1, 3), prompt_lookup_num_tokens=3, **GREEDY),
            "*",
        ),
    ],
)
def test_families_with_other_caches_do_not_fail_in_bf16(tmp_path, family, settings, use, only):
    model = tiny(family, **settings).bfloat16().eval()
    model.save_pretrained(tmp_path)
    with layerdiff.watch(model, tmp_path / "run.trace", only=only):
        use(model)
    assert faults(verify(tmp_path, tmp_path / "run.trace", "--no-save")) == []
