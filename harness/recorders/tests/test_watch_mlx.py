"""`watch` on mlx-lm's batch generator."""

from unittest.mock import patch

import layerdiff
import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models.cache import BatchKVCache
from mlx_lm.utils import load_model
from program import MODELS, assert_clean, faults, said, verify

PROMPTS = [list(range(3, 44, 2)), [9, 40, 33, 22, 15], list(range(45, 20, -2)), [7, 8]]


def generated(name, trace):
    """The last request joins once an earlier one has ended, and prompts are cut into chunks."""
    model = load_model(MODELS / name)[0]
    with layerdiff.watch(model, trace) as writer:
        generator = BatchGenerator(model, completion_batch_size=3, prefill_batch_size=3, prefill_step_size=8)
        generator.insert(PROMPTS, [5, 2, 4, 3])
        count = sum(map(len, iter(generator.next_generated, [])))
        generator.close()
    assert (count, writer.unmodelled) == (14, [])
    return verify(MODELS / name, trace, "--no-save")


@pytest.mark.parametrize("name", ["llama-mlx-floats", "qwen3-mlx-4bit", "gemma4_moe-mlx-4bit", "qwen3_next-mlx-4bit"])
def test_prompts_of_different_lengths_pass(name, trace):
    assert_clean(generated(name, trace))


def test_a_neighbours_keys_are_located_and_explained(trace):
    fetch, calls = BatchKVCache.update_and_fetch, iter(range(1000))

    def leaking(self, keys, values):
        is_wrong = next(calls) % 2 == 1 and keys.shape[2] == 1
        return tuple(mx.roll(each, 1, axis=0) if is_wrong else each for each in fetch(self, keys, values))

    with patch.object(BatchKVCache, "update_and_fetch", leaking):
        run = generated("qwen3-mlx-4bit", trace)
    assert faults(run) == ["model.layers.1.self_attn.o_proj:in"]
    assert "saw the keys of sequence" in said(run)


def test_a_filter_that_keeps_the_wrong_sequences_fails(trace):
    right = BatchKVCache.filter
    with patch.object(BatchKVCache, "filter", lambda self, kept: right(self, list(range(len(kept))))):
        assert generated("qwen3-mlx-4bit", trace)["verdict"] == "fail"


def test_speculation_with_a_draft_model_passes(trace):
    model, draft = (load_model(MODELS / "qwen3-mlx-4bit")[0] for _ in range(2))
    draft.layers[0].self_attn.rope.traditional = True
    with layerdiff.watch(model, trace):
        assert len(list(speculative_generate_step(mx.array(PROMPTS[0]), model, draft, max_tokens=8))) == 8
    assert_clean(verify(MODELS / "qwen3-mlx-4bit", trace))
