//! A byte-level BPE tokenizer from `vocab.json` and `merges.txt`, for a checkpoint that has no `tokenizer.json`.
//!
//! These files do not say how a text is split, so that comes from `tokenizer_class`, as in transformers.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::steps::{GPT2, QWEN2, added_token, byte_level_steps, surrounding, text_of};
use crate::Result;
use crate::config::{Config, read_object, read_text};
use crate::source::CheckpointSource;

/// Each class, the pattern that splits its text, and whether it composes accents first.
const CLASSES: [(&str, &str, bool); 2] = [("Qwen2Tokenizer", QWEN2, true), ("GPT2Tokenizer", GPT2, false)];
/// In both classes, this stands for a special token that the settings leave out.
const END_OF_TEXT: &str = "<|endoftext|>";

/// The path of the vocabulary and the text of a `tokenizer.json`, if the checkpoint has the two files.
pub fn read(source: &CheckpointSource, settings: &Config) -> Result<Option<(PathBuf, String)>> {
    let Some(path) = source.file("vocab.json")? else { return Ok(None) };
    let Some(merges) = source.file("merges.txt")? else { return Ok(None) };
    let class = settings.text("tokenizer_class")?.map(|class| class.trim_end_matches("Fast"));
    let Some(&(_, pattern, composes)) = CLASSES.iter().find(|each| Some(each.0) == class) else {
        let classes = CLASSES.map(|each| each.0).join(", ");
        let supported = format!("a tokenizer.json, token ids with --tokens, or one of {classes}");
        return Err(settings.unsupported("tokenizer_class", &supported));
    };
    settings.refuse_unless("add_prefix_space", &false.into())?;

    let (vocabulary, merges) = (read_object(&path)?, read_text(&merges)?);
    let merges =
        Vec::from_iter(merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")));
    let added = added_tokens(source, settings, &vocabulary)?;
    let around = |name: &str| {
        let text = settings.value(&format!("{name}_token")).and_then(text_of).unwrap_or(END_OF_TEXT);
        let id = added.iter().find(|token| token["content"] == text).and_then(|token| token["id"].as_u64());
        id.map(|id| (text, id as usize))
            .filter(|_| settings.value(&format!("add_{name}_token")) == Some(&true.into()))
    };
    let (pre_tokenizer, decoder) = byte_level_steps(&[pattern]);
    let spec = json!({
        "added_tokens": added,
        "normalizer": composes.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "post_processor": surrounding(around("bos"), around("eos")),
        "decoder": decoder,
    });
    Ok(Some((path, spec.to_string())))
}

/// The tokens that are matched whole, by rising id.
fn added_tokens(
    source: &CheckpointSource,
    settings: &Config,
    vocabulary: &serde_json::Map<String, Value>,
) -> Result<Vec<Value>> {
    const LISTED: &str = "added_tokens_decoder";
    let mut tokens: Vec<(u64, Value)> = match settings.typed(LISTED, "an object", Value::as_object)? {
        Some(listed) => {
            listed.iter().filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))).collect()
        }
        None => {
            let older = source.file("added_tokens.json")?.map(|path| read_object(&path)).transpose()?;
            older.into_iter().flatten().filter_map(|(text, id)| Some((id.as_u64()?, text.into()))).collect()
        }
    };
    tokens.sort_by_key(|(id, _)| *id);

    // The special tokens are matched whole too, even if they are only in the vocabulary.
    let named = settings.keys().filter(|key| key.ends_with("_token") || key.ends_with("_special_tokens"));
    let special = named.filter_map(|key| settings.value(key)).flat_map(|value| match value {
        Value::Array(list) => Vec::from_iter(list),
        Value::Object(by_name) if text_of(value).is_none() => by_name.values().collect(),
        single => vec![single],
    });
    for text in special.filter_map(text_of).chain([END_OF_TEXT]) {
        if !tokens.iter().any(|(_, token)| text_of(token) == Some(text)) {
            let next =
                tokens.iter().map(|(id, _)| id.saturating_add(1)).fold(vocabulary.len() as u64, u64::max);
            tokens.push((vocabulary.get(text).and_then(Value::as_u64).unwrap_or(next), text.into()));
        }
    }
    Ok(tokens.iter().map(|(id, token)| added_token(*id, token)).collect())
}
