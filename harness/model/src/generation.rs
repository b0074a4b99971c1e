//! What a model's files say about the tokens that it is fed and that it generates. Only files on this machine are read.

use std::path::Path;

use serde_json::{Deserializer, Value};

use crate::config::{read_object, read_text};
use crate::gguf::shards::Shards;
use crate::source::Location;

/// The token that the tokenizer puts before every text, if it adds one.
///
/// A config's `bos_token_id` alone does not say so: many models have one that their tokenizer never adds.
pub fn added_bos(location: &Location) -> Option<u32> {
    let id = match location {
        Location::Checkpoint(source) => match read_text(&source.folder().join("tokenizer.json")) {
            Ok(text) => first_special(&post_processor(&text)?)?,
            Err(_) => {
                (setting(source.folder(), "tokenizer_config.json", "add_bos_token")? == true).then_some(())?;
                setting(source.folder(), "config.json", "bos_token_id")?.as_u64()?
            }
        },
        Location::Gguf(file) => {
            let settings = Shards::open(file).ok()?.settings("tokenizer.ggml");
            let (kind, pre) = (settings.text("model").ok()?, settings.text("pre").ok()?);
            // These are llama.cpp's defaults, and it adds one for Gemma 4 whatever the file says.
            let is_usual = kind == Some("llama") || matches!(pre, Some("llama-bpe" | "tekken"));
            let is_added = settings.flag("add_bos_token").ok()?.unwrap_or(is_usual) || kind == Some("gemma4");
            settings.value("bos_token_id").filter(|_| is_added)?.as_u64()?
        }
    };
    id.try_into().ok()
}

/// The penalty on repeated tokens that transformers and vLLM apply unless they are told otherwise, also when greedy.
pub fn repetition_penalty(folder: &Path) -> Option<f64> {
    setting(folder, "generation_config.json", "repetition_penalty")?.as_f64().filter(|&penalty| penalty > 1.0)
}

/// Another setting with which those engines choose other tokens than the best, even when they do not sample.
pub fn other_choice_rule(folder: &Path) -> Option<&'static str> {
    const RULES: [&str; 9] = [
        "no_repeat_ngram_size",
        "suppress_tokens",
        "begin_suppress_tokens",
        "bad_words_ids",
        "sequence_bias",
        "forced_eos_token_id",
        "min_length",
        "min_new_tokens",
        "num_beams",
    ];
    let settings = read_object(&folder.join("generation_config.json")).ok()?;
    RULES.into_iter().find(|&rule| match settings.get(rule) {
        Some(Value::Number(number)) => number.as_u64() > Some(u64::from(rule == "num_beams")),
        value => value.and_then(Value::as_array).is_some_and(|list| !list.is_empty()),
    })
}

fn setting(folder: &Path, file: &str, key: &str) -> Option<Value> {
    read_object(&folder.join(file)).ok()?.remove(key)
}

/// That part of a `tokenizer.json`. Parsing the rest, with its vocabulary, would take a large share of a short run.
fn post_processor(text: &str) -> Option<Value> {
    let rest = text.split_once("\"post_processor\"")?.1.trim_start().strip_prefix(':')?;
    Deserializer::from_str(rest).into_iter().next()?.ok()
}

/// The token with which a post-processor, or one in a sequence of them, starts a text.
fn first_special(processor: &Value) -> Option<u64> {
    if let Some(all) = processor["processors"].as_array() {
        return all.iter().find_map(first_special);
    }
    let name = processor["single"][0]["SpecialToken"]["id"].as_str()?;
    processor["special_tokens"][name]["ids"][0].as_u64()
}
