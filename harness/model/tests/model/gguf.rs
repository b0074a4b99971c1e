//! What GGUF files are refused for, and their tokenizers.

use std::fs;

use layerdiff_core::{Encoding, Op};
use layerdiff_model::{Model, ModelError};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::copy::{assert_refused, fixture, open, read_json};

const SHARDS: [&str; 3] =
    ["mistral-00001-of-00003.gguf", "mistral-00002-of-00003.gguf", "mistral-00003-of-00003.gguf"];

fn bytes(file: &str) -> Vec<u8> {
    fs::read(fixture("gguf").join(file)).unwrap()
}

fn find(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}

/// The model keeps its folder, from which the tokenizer is read later.
fn opened(bytes: &[u8]) -> Result<(Model, TempDir), ModelError> {
    let folder = tempdir().unwrap();
    // Some tools store models under names without an extension.
    let path = folder.path().join("blob");
    fs::write(&path, bytes).unwrap();
    Ok((open(&path)?, folder))
}

/// A fixture with the first `old` overwritten by as many other bytes.
fn renamed(file: &str, old: &str, new: &str) -> Vec<u8> {
    let mut bytes = bytes(file);
    let at = find(&bytes, old);
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    bytes
}

/// A fixture with another value of four bytes, which follows its key and its type.
fn set(file: &str, key: &str, value: u32) -> Vec<u8> {
    let mut bytes = bytes(file);
    let at = find(&bytes, key) + key.len() + 4;
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
    bytes
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (old, new, expected) in [
        ("qwen2", "mamba", r#"general.architecture = "mamba" is not supported"#),
        ("qwen2.rope.freq_base", "qwen2.residual_scale", "qwen2.residual_scale = 800.0 is not supported"),
        ("yarn", "long", r#"qwen2.rope.scaling.type = "long" is not supported"#),
        ("qwen2.block_count", "other.block_count", "qwen2.block_count is missing"),
        ("blk.1.attn_q.bias", "blk.1.ssm_in.bias", "tensor blk.1.ssm_in.bias has no place"),
        ("blk.1.attn_q.bias", "blk.2.attn_q.bias", "tensor blk.2.attn_q.bias has no place"),
        ("blk.1.attn_q.bias", "blk.1.ffn_up.bias", "tensor blk.1.attn_q.bias is missing; convert"),
        ("token_embd.weight", "token_type.weight", "tensor token_embd.weight is missing"),
    ] {
        assert_refused(opened(&renamed("qwen2.gguf", old, new)), expected);
    }
}

#[test]
fn keys_that_do_not_bear_on_the_text_model_are_accepted() {
    // Each takes the place of a key that has this value by default.
    for key in
        ["mm.tokens_per_image_", "vision.block_count__", "audio.block_count___", "tensor_data_layout__"]
    {
        let (model, _folder) = opened(&renamed("gemma4.gguf", "rope.dimension_count", key)).unwrap();
        assert_eq!(
            model.graph().nodes.len(),
            open(&fixture("gguf/gemma4.gguf")).unwrap().graph().nodes.len()
        );
    }
}

#[test]
fn a_file_of_ollamas_converter_is_named() {
    for (old, new) in
        [("blk.1.attn_q.weight", "v.blk.attn_q.weight"), ("rope.freq_base_swa", "rope.local.freq_ba")]
    {
        assert_refused(opened(&renamed("gemma3.gguf", old, new)), "Ollama's own converter");
    }
}

#[test]
fn what_the_newer_layouts_lack_is_named_as_in_the_file() {
    for (file, old, new, expected) in [
        (
            "gemma4_moe.gguf",
            "0.ffn_down_exps.scale",
            "0.ffn_up.input_scale_",
            "ffn_up.input_scale_ has no place",
        ),
        (
            "gemma4_moe.gguf",
            "0.ffn_gate_inp.scale",
            "0.ffn_up.input_scale",
            "blk.0.ffn_gate_inp.scale is missing",
        ),
        (
            "gemma4_moe.gguf",
            "ffn_down_exps.weight",
            "ffn_down.input_scale",
            "blk.0.ffn_down_exps.weight is missing",
        ),
        ("llama_fused.gguf", "1.attn_qkv.weight", "1.ffn.input_scale", "blk.1.attn_q.weight is missing"),
    ] {
        assert_refused(opened(&renamed(file, old, new)), expected);
    }
    assert_refused(opened(&set("llama_fused.gguf", "head_count_kv", 4)), "blk.0.attn_qkv.bias has no place");
}

#[test]
fn settings_must_fit_the_tensors() {
    for (key, value, expected) in [
        ("block_count", 3, "tensor blk.2.attn_norm.weight is missing"),
        ("block_count", u32::MAX, "llama.block_count is 4294967295"),
        ("attention.head_count", 0, "llama.attention.head_count is 0"),
        ("attention.head_count_kv", 1, "blk.0.attn_k.weight has shape [32, 32], not [16, 32]; convert"),
        ("attention.value_length", 8, "llama.attention.value_length is 8"),
        ("rope.freq_base", f32::NAN.to_bits(), r#"llama.rope.freq_base is "NaN""#),
    ] {
        assert_refused(opened(&set("llama.gguf", key, value)), expected);
    }
}

#[test]
fn a_gemma_4_that_engines_would_run_differently_is_refused() {
    for (key, value, expected) in [
        ("shared_kv_layers", 1, "shared_kv_layers = 1 is not supported"),
        ("shared_kv_layers", 9, "shared_kv_layers = 9 is not supported"),
        ("shared_kv_layers", 0, "feed_forward_length = [64,64,64,128,128] is not supported"),
        ("dimension_count_swa", 8, "dimension_count_swa = 8 is not supported"),
        ("block_count", 4, "sliding_window_pattern is [true,true,false,true,false]"),
    ] {
        assert_refused(opened(&set("gemma4.gguf", key, value)), expected);
    }
    let unscaled = renamed("gemma4.gguf", "rope_freqs", "rope_other");
    assert_refused(opened(&unscaled), "tensor rope_freqs.weight is missing");
}

#[test]
fn a_hybrid_is_held_to_its_settings() {
    for (key, value, expected) in [
        ("ssm.inner_size", 97, "ssm.inner_size is 97, but must be a multiple of the 6 value heads"),
        ("ssm.inner_size", 48, "blk.0.attn_qkv.weight has shape [160, 32], not [112, 32]"),
        ("ssm.group_count", 4, "must be a divisor of the 6 value heads"),
        ("rope.dimension_count", 18, "rope.dimension_count is 18"),
        ("full_attention_interval", 3, "tensor blk.1.attn_qkv.weight is missing"),
    ] {
        for file in ["qwen3next.gguf", "qwen35.gguf"] {
            assert_refused(opened(&set(file, key, value)), expected);
        }
    }
}

#[test]
fn blocks_for_speculation_are_left_out() {
    let mut bytes = renamed("qwen35.gguf", "rope.dimension_count", "nextn_predict_layers");
    let at = find(&bytes, "nextn_predict_layers") + "nextn_predict_layers".len() + 4;
    assert_refused(opened(&bytes), "nextn_predict_layers is 8, but must be less than block_count");
    bytes[at] = 1;
    let (model, _folder) = opened(&bytes).unwrap();
    assert_eq!(model.graph().blocks.iter().filter_map(|block| block.layer).collect::<Vec<_>>(), [0]);
}

#[test]
fn reordered_rows_are_not_copied() {
    let model = open(&fixture("gguf/llama.gguf")).unwrap();
    let address = |tap: &str| {
        let node = model.graph().nodes.iter().find(|node| node.name().ends_with(tap)).unwrap();
        let Op::Matmul(op) = &node.op else { panic!("{tap} is no projection") };
        let Encoding::Ggml(_, blocks) = op.weight.sources()[0].encoding() else {
            panic!("{tap} is not packed")
        };
        blocks.as_ptr().addr()
    };
    // Both lie in the one mapping of the file.
    assert!(address("q_proj").abs_diff(address("v_proj")) < bytes("llama.gguf").len());
}

#[test]
fn no_changed_byte_of_a_header_panics() {
    let whole = bytes("llama.gguf");
    let settings = 0..find(&whole, "<unk>");
    let tensors = find(&whole, "tokenizer.chat_template")..find(&whole, "blk.1.");
    let mut refused = 0;
    for at in settings.chain(tensors) {
        let mut changed = whole.clone();
        changed[at] ^= 1 << (at % 8);
        let error = opened(&changed).and_then(|(model, _folder)| model.tokenizer()?.encode("in Paris")).err();
        refused +=
            error.inspect(|error| assert_eq!(error.to_string().lines().count(), 1, "{error}")).iter().len();
    }
    assert!(refused > 500, "{refused}");
}

#[test]
fn every_shard_must_be_there_under_its_name() {
    let folder = tempdir().unwrap();
    let path = |shard: usize| folder.path().join(SHARDS[shard]);
    for shard in [0, 2] {
        fs::write(path(shard), bytes(SHARDS[shard])).unwrap();
    }
    assert_refused(open(&path(2)), "mistral-00002-of-00003.gguf is missing; put all 3 shards");
    fs::write(path(1), bytes(SHARDS[2])).unwrap();
    assert_refused(open(&path(0)), "is not shard 2 of this model");
    fs::write(path(1), renamed(SHARDS[1], "blk.1.attn_k", "blk.0.attn_k")).unwrap();
    assert_refused(open(&path(0)), "blk.0.attn_k.weight is also in another shard");
    assert_refused(opened(&bytes(SHARDS[1])), "its name, which ends in -00002-of-00003.gguf");
    for (shard, file) in SHARDS.iter().enumerate() {
        fs::write(path(shard), set(file, "split.tensors.count", 22)).unwrap();
    }
    assert_refused(open(&path(0)), "split.tensors.count is 22, but must be the 21 tensors");
}

#[test]
fn ids_are_those_of_transformers() {
    // llama.cpp composes no accents. It also adds SentencePiece's space before a space and after a special token.
    for (model, cases, chats) in
        [("llama", &[0, 1, 3, 4][..], &[][..]), ("qwen3", &[0, 1, 2, 3, 5], &[0, 1, 2, 3, 5])]
    {
        let tokenizer = open(&fixture(&format!("gguf/{model}.gguf"))).unwrap().tokenizer().unwrap();
        let expected = read_json(&fixture(&format!("models/{model}/ids.json")));
        let text = |case: usize| expected[case]["text"].as_str().unwrap();
        for &case in cases {
            assert_eq!(json!(tokenizer.encode(text(case)).unwrap()), expected[case]["ids"], "{model} {case}");
        }
        for &case in chats {
            assert_eq!(
                json!(tokenizer.encode_chat(text(case)).unwrap()),
                expected[case]["chat_ids"],
                "{case}"
            );
        }
        let last = tokenizer.encode("in Paris").unwrap().pop().unwrap();
        assert_eq!(tokenizer.token_text(last).unwrap(), " Paris");
    }
}

#[test]
fn an_unknown_tokenizer_stops_only_text() {
    for (bytes, expected) in [
        (bytes("qwen2.gguf"), "has no vocabulary; give token ids with --tokens"),
        (renamed("qwen3.gguf", "qwen2", "other"), r#"pre = "other" is not supported; use token ids"#),
        (renamed("qwen3.gguf", "gpt2", "rwkv"), r#"model = "rwkv" is not supported; use token ids"#),
        (set("llama.gguf", "bos_token_id", 350), "bos_token_id is 350"),
    ] {
        assert_refused(opened(&bytes).unwrap().0.tokenizer(), expected);
    }
}
