//! The parts of a `tokenizer.json`, for the models that come without one.

use serde_json::{Map, Value, json};

// How each family splits a text into words.
pub const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The post-processor that puts these tokens, each given with its id, before and after a text.
pub fn surrounding(bos: Option<(&str, usize)>, eos: Option<(&str, usize)>) -> Value {
    let mut tokens = Map::new();
    let [before, after] = [("bos", bos), ("eos", eos)].map(|(name, token)| {
        let (text, id) = token?;
        tokens.insert(name.to_owned(), json!({"id": name, "ids": [id], "tokens": [text]}));
        Some(json!({"SpecialToken": {"id": name, "type_id": 0}}))
    });
    let sequence: Value =
        [before, Some(json!({"Sequence": {"id": "A", "type_id": 0}})), after].into_iter().flatten().collect();
    json!({"type": "TemplateProcessing", "single": sequence, "pair": [], "special_tokens": tokens})
}

/// The pre-tokenizer that splits a text by each pattern in turn and spells it in bytes, and the decoder for that.
pub fn byte_level_steps(patterns: &[&str]) -> (Value, Value) {
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps: Value = patterns.iter().copied().map(split).chain([bytes.clone()]).collect();
    (json!({"type": "Sequence", "pretokenizers": steps}), bytes)
}

/// The pre-tokenizer that splits a text by `pattern`.
pub fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// A token is saved as its text, or as an object with options.
pub fn text_of(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The entry of a saved token that is matched whole.
pub fn added_token(id: u64, token: &Value) -> Value {
    let flag = |name: &str| token[name] == true;
    json!({"id": id, "content": text_of(token), "special": true, "normalized": flag("normalized"),
           "single_word": flag("single_word"), "lstrip": flag("lstrip"), "rstrip": flag("rstrip")})
}
