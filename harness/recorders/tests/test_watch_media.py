"""Prompts with images and audio, whose embeddings come from a tower."""

from unittest.mock import patch

import layerdiff
import pytest
import tiny_models
import torch
import transformers
from program import MODELS, assert_clean, faults, said, verify
from tiny import SIZES

IMAGE, START, AUDIO, AUDIO_START = 40, 41, 42, 43
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}


@pytest.fixture
def omni(tmp_path):
    """Qwen3-Omni's thinker, whose vision tower also adds features to the first layer's output."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(MODELS / "qwen3_omni")
    thinker = config.thinker_config
    thinker.update({"image_token_id": IMAGE, "audio_token_id": AUDIO, "video_token_id": 44})
    thinker.update({"vision_start_token_id": START, "audio_start_token_id": AUDIO_START})
    thinker.text_config.num_hidden_layers, thinker.vision_config.deepstack_visual_indexes = 2, [0]
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config).float().eval()
    with torch.no_grad():
        tiny_models.randomize(model)
    model.save_pretrained(tmp_path)
    return model


def with_image(folder, model):
    """The image has 2 by 3 cells."""
    ids = torch.tensor([[5, 6, START, *[IMAGE] * 6, 7, 8, 9]])
    image = {"pixel_values": torch.randn(24, 6), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    with layerdiff.watch(model, folder / "run.trace") as trace:
        model.thinker.generate(ids, attention_mask=torch.ones_like(ids), **image, **GREEDY)
    assert trace.unmodelled == []
    return verify(folder, folder / "run.trace", "--no-save")


def test_an_image_passes_and_the_tower_is_said_to_be_unjudged(omni, tmp_path):
    run = with_image(tmp_path, omni)
    assert_clean(run)
    assert any("no vision or audio tower was judged: the 6 embeddings" in each for each in run["warnings"])


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda axes: axes[[0, 2, 1]], "row"), (lambda axes: torch.arange(12).expand(3, 1, 12), "text")],
)
def test_wrong_positions_of_an_image_are_located(omni, tmp_path, change, words):
    right = omni.thinker.get_rope_index

    def wrong(*args, **kwargs):
        positions, deltas = right(*args, **kwargs)
        return change(positions), deltas

    with patch.object(omni.thinker, "get_rope_index", wrong):
        run = with_image(tmp_path, omni)
    assert [tap.partition("layers.")[2] for tap in faults(run)] == [
        f"{n}.self_attn.{side}_rope" for n in "01" for side in "qk"
    ]
    assert words in said(run)


def test_audio_passes(omni, tmp_path):
    ids = torch.tensor([[5, AUDIO_START, *[AUDIO] * 3, 7, 8]])
    audio = {"input_features": torch.randn(1, 8, 20), "feature_attention_mask": torch.ones(1, 20, dtype=torch.long)}
    with layerdiff.watch(omni, tmp_path / "run.trace"):
        omni.thinker.generate(ids, attention_mask=torch.ones_like(ids), **audio, **GREEDY)
    assert_clean(verify(tmp_path, tmp_path / "run.trace", "--no-save"))


@pytest.mark.parametrize("is_two_way", [True, False])
def test_gemma_must_see_its_whole_image(tmp_path, is_two_way):
    torch.manual_seed(0)
    text = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    with torch.no_grad():
        tiny_models.randomize(model)
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6, *[IMAGE] * 4, 7, 8]])
    with layerdiff.watch(model, tmp_path / "run.trace"):
        kinds = (ids == IMAGE).long() * is_two_way
        model.generate(ids, pixel_values=torch.randn(1, 3, 8, 8), token_type_ids=kinds, **GREEDY)
    run = verify(tmp_path, tmp_path / "run.trace", "--no-save")
    if is_two_way:
        assert_clean(run)
    else:
        assert [cause["id"] for fault in run["faults"] for cause in fault["causes"][:1]] == [
            "attention-image-causal"
        ] * 3
