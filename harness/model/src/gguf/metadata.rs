//! GGUF metadata as a [`Config`], for its typed reads and its messages.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Number, Value as Json};

use crate::config::Config;
use crate::file::gguf::GgufValue;

/// The keys that begin with `group` and a dot, without that beginning.
pub fn under(path: &Path, metadata: &BTreeMap<String, GgufValue>, group: &str) -> Config {
    let prefix = format!("{group}.");
    let values =
        metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), json(value))));
    Config::of(path, &prefix, values.collect())
}

fn json(value: &GgufValue) -> Json {
    match value {
        GgufValue::Unsigned(number) => (*number).into(),
        GgufValue::Signed(number) => (*number).into(),
        GgufValue::Float(number) => {
            // llama.cpp reads an f32, whose shortest spelling is what the original config said.
            let text = (*number as f32).to_string();
            text.parse().ok().and_then(Number::from_f64).map_or(Json::String(text), Json::Number)
        }
        GgufValue::Bool(flag) => (*flag).into(),
        GgufValue::String(text) => text.as_str().into(),
        GgufValue::Array(values) => values.iter().map(json).collect(),
    }
}
