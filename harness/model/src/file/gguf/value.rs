//! Reads the fields of a GGUF header, and its metadata as JSON values.

use serde_json::{Number, Value};

use super::error::GgufProblem;

/// Real files nest arrays once at most. The limit keeps a damaged one from overflowing the stack.
const MAX_ARRAY_DEPTH: usize = 8;
/// Far above any vocabulary or list of merges. A value takes up to 72 times the room of its smallest encoding.
const MAX_VALUES: usize = 1 << 23;
/// The text of all values together. A whole `tokenizer.json` takes an eighth of it.
const MAX_TEXT: usize = 1 << 28;
/// ggml itself takes 64 bytes for the name of a tensor.
const MAX_NAME_BYTES: usize = 1 << 10;

/// llama.cpp reads an f32, whose shortest spelling is what the original config said. JSON has no NaN or infinity, so
/// those become text.
fn float(number: f32) -> Value {
    let text = number.to_string();
    text.parse().ok().and_then(Number::from_f64).map_or(Value::String(text), Value::Number)
}

/// Reads little-endian fields from the front of a header.
pub(super) struct Cursor<'a> {
    pub rest: &'a [u8],
    values: usize,
    text: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, values: 0, text: 0 }
    }

    pub fn take<const N: usize>(&mut self) -> Result<[u8; N], GgufProblem> {
        let (field, rest) = self.rest.split_first_chunk().ok_or(GgufProblem::HeaderCutShort)?;
        self.rest = rest;
        Ok(*field)
    }

    pub fn u32(&mut self) -> Result<u32, GgufProblem> {
        self.take().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, GgufProblem> {
        self.take().map(u64::from_le_bytes)
    }

    /// A number of things to come, each of which takes a byte or more.
    pub fn count(&mut self) -> Result<usize, GgufProblem> {
        let count = usize::try_from(self.u64()?).ok();
        count.filter(|&count| count <= self.rest.len()).ok_or(GgufProblem::HeaderCutShort)
    }

    /// A key, or the name of a tensor.
    pub fn name(&mut self) -> Result<String, GgufProblem> {
        self.string(MAX_NAME_BYTES)?.ok_or(GgufProblem::HeaderCutShort)
    }

    /// `None` if it has more than `most` bytes. Bytes that are not UTF-8 become U+FFFD.
    fn string(&mut self, most: usize) -> Result<Option<String>, GgufProblem> {
        let length = self.count()?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        self.text += length;
        Ok((length <= most).then(|| String::from_utf8_lossy(text).into_owned()))
    }

    /// The value of `key`, which is of type `kind` and lies inside `depth` arrays.
    pub fn value(&mut self, key: &str, kind: u32, depth: usize) -> Result<Value, GgufProblem> {
        let huge = || GgufProblem::HugeValue(key.to_owned());
        self.values += 1;
        if self.values > MAX_VALUES || depth > MAX_ARRAY_DEPTH {
            return Err(huge());
        }
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.take()?).into(),
            6 => float(f32::from_le_bytes(self.take()?)),
            7 => (self.take()? != [0]).into(),
            8 => self.string(MAX_TEXT.saturating_sub(self.text))?.ok_or_else(huge)?.into(),
            9 => {
                let (kind, count) = (self.u32()?, self.count()?);
                (0..count).map(|_| self.value(key, kind, depth + 1)).collect::<Result<_, _>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => float(f64::from_le_bytes(self.take()?) as f32),
            _ => return Err(GgufProblem::ValueType { key: key.to_owned(), kind }),
        })
    }
}
