//! The `tokenizer.*` metadata as a `tokenizer.json` and its config. The ids are those that llama.cpp gives.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::steps::{GPT2, LLAMA3, QWEN2, QWEN35, TEKKEN, added_token, byte_level_steps, split, surrounding};
use crate::config::Config;
use crate::gguf::shards::Shards;
use crate::{ModelError, Result};

/// The values of `token_type` for tokens that are matched whole: unknown, control and user-defined.
const WHOLE_TYPES: [u64; 3] = [2, 3, 4];
/// Far above any real token. Each is tried at every cut, which takes the square of its length.
const MAX_MERGED_BYTES: usize = 512;
const INSTEAD: &str = "token ids with --tokens, or one of";

/// Each pre-tokenizer's name, the patterns that split a text in turn, and whether it descends from tiktoken.
/// Those take a word that is in the vocabulary without merging, and start with BOS.
const PRE_TOKENIZERS: [(&str, &[&str], bool); 7] = [
    ("gpt-2", &[GPT2], false),
    ("smollm", &[r"\p{N}", GPT2], false),
    ("llama-bpe", &[LLAMA3], true),
    ("tekken", &[TEKKEN], true),
    ("qwen2", &[QWEN2], false),
    ("deepseek-r1-qwen", &[QWEN2], false),
    ("qwen35", &[QWEN35], false),
];

/// The text of a `tokenizer.json`, and the settings that a chat template needs.
pub fn read(path: &Path) -> Result<(String, Config)> {
    let file = Shards::open(path)?;
    let settings = file.settings("tokenizer.ggml");
    let kind = settings.text("model")?.filter(|kind| !["none", "no_vocab"].contains(kind));
    let kind =
        kind.ok_or_else(|| ModelError::file(path, "has no vocabulary; give token ids with --tokens"))?;
    let tokens = list(&settings, "tokens", "strings", None, Value::as_str)?;
    let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let (mut spec, starts_with_bos) = match kind {
        "gpt2" => byte_level(&settings, &ids)?,
        "llama" => (with_byte_tokens(&merges_by_score(&settings, &tokens, &ids)?, &settings)?, true),
        "gemma4" => {
            let mut spec = with_byte_tokens(&stored_merges(&settings, &ids)?, &settings)?;
            spec["pre_tokenizer"] = split(r"\n+");
            (spec, true)
        }
        _ => return Err(settings.unsupported("model", &format!("{INSTEAD} gpt2, llama, gemma4"))),
    };
    spec["model"]["vocab"] = json!(ids);

    let types = list(&settings, "token_type", "integers", Some(tokens.len()), Value::as_u64)?;
    let whole = tokens.iter().zip(types).filter(|(_, kind)| WHOLE_TYPES.contains(kind));
    spec["added_tokens"] = whole.map(|(&token, _)| added_token(ids[token] as u64, &token.into())).collect();

    let mut chat = Map::new();
    let mut added = |name: &str, is_usual: bool, is_forced: bool| -> Result<_> {
        let key = format!("{name}_token_id");
        let token = settings.whole(&key, 0, tokens.len() as u64 - 1)?.map(|id| (tokens[id], id));
        chat.extend(token.map(|(text, _)| (format!("{name}_token"), text.into())));
        let is_added = settings.flag(&format!("add_{name}_token"))?.unwrap_or(is_usual) || is_forced;
        is_added.then(|| token.ok_or_else(|| settings.invalid(&key, "given"))).transpose()
    };
    // Early conversions of Gemma 4 say that there is no BOS, and llama.cpp adds one all the same.
    let bos = added("bos", starts_with_bos, kind == "gemma4")?;
    spec["post_processor"] = surrounding(bos, added("eos", false, false)?);
    let template = file.metadata.get("tokenizer.chat_template").and_then(|template| template.as_str());
    chat.insert("chat_template".to_owned(), template.into());
    Ok((spec.to_string(), Config::of(path, "tokenizer.", chat)))
}

/// A list that is not empty, and of `length` if that is given.
fn list<'a, T>(
    settings: &'a Config,
    key: &str,
    items: &str,
    length: Option<usize>,
    convert: impl Fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>> {
    let expected = format!("a list of {items}{}", length.map_or("", |_| ", one for each token"));
    let fits = |list: &&Vec<Value>| !list.is_empty() && length.is_none_or(|length| list.len() == length);
    settings.required(key, |settings, key| {
        settings.typed(key, &expected, |value| value.as_array().filter(fits)?.iter().map(convert).collect())
    })
}

fn stored_merges<'a>(settings: &'a Config, ids: &HashMap<&str, usize>) -> Result<Vec<[&'a str; 2]>> {
    list(settings, "merges", "pairs of tokens that join into a token", None, |merge| {
        let (left, right) = merge.as_str()?.split_once(' ')?;
        let is_token = |text: &str| ids.contains_key(text);
        (is_token(left) && is_token(right) && is_token(&[left, right].concat())).then_some([left, right])
    })
}

fn byte_level(settings: &Config, ids: &HashMap<&str, usize>) -> Result<(Value, bool)> {
    let name = settings.text("pre")?;
    let Some(&(_, patterns, is_tiktoken)) = PRE_TOKENIZERS.iter().find(|each| Some(each.0) == name) else {
        let names = PRE_TOKENIZERS.map(|each| each.0).join(", ");
        return Err(settings.unsupported("pre", &format!("{INSTEAD} {names}")));
    };
    let (pre_tokenizer, decoder) = byte_level_steps(patterns);
    let spec = json!({
        "model": {"type": "BPE", "merges": stored_merges(settings, ids)?, "ignore_merges": is_tiktoken},
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
    });
    Ok((spec, is_tiktoken))
}

/// SentencePiece joins the neighbours that make the token of the highest score, which is BPE with every cut of
/// every token as a merge.
fn merges_by_score<'a>(
    settings: &Config,
    tokens: &[&'a str],
    ids: &HashMap<&str, usize>,
) -> Result<Vec<[&'a str; 2]>> {
    let scores = list(settings, "scores", "numbers", Some(tokens.len()), Value::as_f64)?;
    let mut ranked =
        Vec::from_iter(tokens.iter().zip(scores).filter(|(token, _)| token.len() <= MAX_MERGED_BYTES));
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let cuts =
        ranked.iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    Ok(cuts.map(<[&str; 2]>::from).filter(|parts| parts.iter().all(|part| ids.contains_key(part))).collect())
}

/// A mark stands for a space, and a character that has no token is spelled in bytes.
fn with_byte_tokens(merges: &[[&str; 2]], settings: &Config) -> Result<Value> {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let has_prefix =
        settings.text("model")? == Some("llama") && settings.flag("add_space_prefix")? != Some(false);
    let prefix = has_prefix.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    Ok(json!({
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
        "normalizer": {"type": "Sequence", "normalizers": Value::from_iter(prefix.into_iter().chain([replace(" ", "▁")]))},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }))
}
