//! GGUF metadata as a [`Config`], for its typed reads and its messages.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Number, Value as Json};

use crate::config::Config;
use crate::gguf::value::Value;

/// The keys that begin with `group` and a dot, without that beginning.
pub fn under(path: &Path, metadata: &BTreeMap<String, Value>, group: &str) -> Config {
    let prefix = format!("{group}.");
    let values =
        metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), json(value))));
    Config::of(path, &prefix, values.collect())
}

fn json(value: &Value) -> Json {
    match value {
        Value::Unsigned(number) => (*number).into(),
        Value::Signed(number) => (*number).into(),
        Value::Float(number) => {
            // llama.cpp reads an f32, whose shortest spelling is what the original config said.
            let text = (*number as f32).to_string();
            text.parse().ok().and_then(Number::from_f64).map_or(Json::String(text), Json::Number)
        }
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(values) => values.iter().map(json).collect(),
    }
}
