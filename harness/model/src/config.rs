//! Typed reads from a JSON object, with errors that name the file and the setting.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{ModelError, Result, map_file};

/// Far above any real width, and small enough that a product of two cannot overflow.
const MAX_SIZE: u64 = i32::MAX as u64;
/// Four times the largest tokenizers, and more for any config, index or template.
const MAX_FILE_BYTES: u64 = 128 << 20;
/// How much of a value an error message quotes.
const QUOTED_CHARS: usize = 80;
/// Parts of the keys in a config that are known to leave the arithmetic as it is, or to show in the tensors.
const BOOKKEEPING: [&str; 13] = [
    "quantization",
    "_token_id",
    "version",
    "dtype",
    "name_or_path",
    "architectures",
    "auto_map",
    "use_cache",
    "dropout",
    "pdrop",
    "initializer",
    "output_router_logits",
    "vocab_size",
];

/// A file such as `config.json`, or an object within it. Typed reads give `None` for a null too.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    values: Map<String, Value>,
}

pub fn read_text(path: &Path) -> Result<String> {
    let read = || match path.metadata()?.len() {
        ..=MAX_FILE_BYTES => String::from_utf8(map_file(path)?.to_vec()).map_err(io::Error::other),
        _ => Err(io::Error::other(format!(
            "it is larger than {} MiB, unlike any real one",
            MAX_FILE_BYTES >> 20
        ))),
    };
    read().map_err(|cause| ModelError::Io { path: path.to_owned(), cause })
}

pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&with_valid_infinities(&read_text(path)?)).map_err(|cause| {
        ModelError::file(
            path,
            format!("is not a valid JSON object ({cause}); repair it or download it again"),
        )
    })
}

/// Python writes a bare `Infinity`, which JSON lacks, and Mamba 2's config has one. This spells it as transformers 5
/// does, so that a setting which must be a finite number is still refused.
fn with_valid_infinities(text: &str) -> String {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let ends_part = |character| {
        let is_quote = character == '"' && !is_escaped;
        is_escaped = is_in_string && character == '\\' && !is_escaped;
        is_in_string ^= is_quote;
        is_quote
    };
    let parts = text.split_inclusive(ends_part).enumerate();
    let outside = |part: &str| part.replace("Infinity", r#"{"__float__": "Infinity"}"#);
    parts.map(|(index, part)| if index % 2 == 0 { outside(part) } else { part.to_owned() }).collect()
}

/// Whether two checkpoints of one model may differ in this key of their configs.
pub fn is_bookkeeping(key: &str) -> bool {
    BOOKKEEPING.iter().any(|part| key.contains(part))
}

/// Engines hold settings in f32, so a number that it cannot hold makes no sense.
pub fn as_positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::of(path, "", read_object(path)?))
    }

    /// Settings that stem from the file at `path`. Messages put `prefix` before their keys.
    pub fn of(path: &Path, prefix: &str, values: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), prefix: prefix.to_owned(), values }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A copy in which `key` has another value.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut copy = self.clone();
        copy.values.insert(key.to_owned(), value.into());
        copy
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Every value that is neither an object nor null, by its key. The keys of nested objects are joined by dots.
    pub fn flattened(&self) -> BTreeMap<String, Value> {
        let mut pending =
            Vec::from_iter(self.keys().filter_map(|key| Some((key.to_owned(), self.value(key)?))));
        let mut values = BTreeMap::new();
        while let Some((path, value)) = pending.pop() {
            match value {
                Value::Object(inner) => {
                    pending.extend(inner.iter().map(|(key, value)| (format!("{path}.{key}"), value)));
                }
                Value::Null => {}
                _ => _ = values.insert(path, value.clone()),
            }
        }
        values
    }

    /// Whether the key is there, even as a null, which for some settings differs from the default.
    pub fn mentions(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// Reads a setting with `convert`, which gives `None` for what is not `expected`.
    pub fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.value(key).map(|value| convert(value).ok_or_else(|| self.invalid(key, expected))).transpose()
    }

    /// Insists on a setting, which `read` reads: `config.required("factor", Config::positive)`.
    pub fn required<'a, T>(
        &'a self,
        key: &str,
        read: impl FnOnce(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.invalid(key, "given"))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.whole(key, 1, MAX_SIZE)
    }

    pub fn whole(&self, key: &str, least: u64, most: u64) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from {least} to {most}"), |value| {
            value.as_u64().filter(|number| (least..=most).contains(number))?.try_into().ok()
        })
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number that f32 can hold", as_positive)
    }

    /// A [`positive`](Self::positive) number, where 0 stands for "not given".
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        if self.value(key).and_then(Value::as_f64) == Some(0.0) { Ok(None) } else { self.positive(key) }
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let values = self.typed(key, "an object", Value::as_object)?;
        Ok(values.map(|values| Self::of(&self.path, &format!("{}{key}.", self.prefix), values.clone())))
    }

    /// The values of the object `key` that are objects themselves. There are none if it is missing.
    pub fn objects_in(&self, key: &str) -> Result<Vec<Self>> {
        let Some(outer) = self.object(key)? else { return Ok(Vec::new()) };
        Ok(outer.keys().filter_map(|key| outer.object(key).ok()?).collect())
    }

    /// Refuses any value of `key` but null and `neutral`, the one that changes nothing.
    pub fn refuse_unless(&self, key: &str, neutral: &Value) -> Result<()> {
        // As JSON values, 1 and 1.0 differ.
        let is_neutral = |value: &Value| {
            value == neutral || neutral.as_f64().is_some_and(|number| value.as_f64() == Some(number))
        };
        if self.value(key).is_none_or(is_neutral) { Ok(()) } else { Err(self.unimplemented(key)) }
    }

    pub fn invalid(&self, key: &str, expected: &str) -> ModelError {
        let (path, key, found) = self.describe(key);
        ModelError::InvalidSetting { path, key, found, expected: expected.to_owned() }
    }

    pub fn unsupported(&self, key: &str, supported: &str) -> ModelError {
        let (path, key, found) = self.describe(key);
        ModelError::Unsupported { path, key, found, supported: supported.to_owned() }
    }

    /// For a setting of which no value is supported.
    pub fn unimplemented(&self, key: &str) -> ModelError {
        self.unsupported(key, "a model without this setting")
    }

    fn describe(&self, key: &str) -> (PathBuf, String, String) {
        let mut found = self.values.get(key).map_or_else(|| "missing".to_owned(), Value::to_string);
        if let Some((end, _)) = found.char_indices().nth(QUOTED_CHARS) {
            found.replace_range(end.., "…");
        }
        (self.path.clone(), format!("{}{key}", self.prefix), found)
    }
}
