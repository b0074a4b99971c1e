//! The typed values of a GGUF header, and the cursor that reads them.

use super::error::GgufProblem;

/// Real files nest arrays once at most. The limit keeps a damaged one from overflowing the stack.
const MAX_ARRAY_DEPTH: usize = 8;
/// Far above any vocabulary or list of merges. A value takes 32 times the room of its smallest encoding.
const MAX_VALUES: usize = 1 << 23;
/// The text of all values together. A whole `tokenizer.json` takes an eighth of it.
const MAX_TEXT: usize = 1 << 28;
/// ggml itself takes 64 bytes for the name of a tensor.
const MAX_NAME_BYTES: usize = 1 << 10;

/// A metadata value. Numbers are widened without loss.
#[derive(Clone, Debug, PartialEq)]
pub enum GgufValue {
    /// Any unsigned integer.
    Unsigned(u64),
    /// Any signed integer.
    Signed(i64),
    /// An f32 or an f64.
    Float(f64),
    /// A flag.
    Bool(bool),
    /// Text. Bytes that are not UTF-8 become U+FFFD.
    String(String),
    /// Values of one type.
    Array(Vec<GgufValue>),
}

impl GgufValue {
    /// An integer that is not negative, whichever type the writer chose for it.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::Unsigned(value) => Some(value),
            Self::Signed(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }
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

    /// `None` if it has more than `most` bytes.
    fn string(&mut self, most: usize) -> Result<Option<String>, GgufProblem> {
        let length = self.count()?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        self.text += length;
        Ok((length <= most).then(|| String::from_utf8_lossy(text).into_owned()))
    }

    /// The value of `key`, which is of type `kind` and lies inside `depth` arrays.
    pub fn value(&mut self, key: &str, kind: u32, depth: usize) -> Result<GgufValue, GgufProblem> {
        self.values += 1;
        if self.values > MAX_VALUES || depth > MAX_ARRAY_DEPTH {
            return Err(GgufProblem::HugeValue(key.to_owned()));
        }
        Ok(match kind {
            0 => GgufValue::Unsigned(u8::from_le_bytes(self.take()?).into()),
            1 => GgufValue::Signed(i8::from_le_bytes(self.take()?).into()),
            2 => GgufValue::Unsigned(u16::from_le_bytes(self.take()?).into()),
            3 => GgufValue::Signed(i16::from_le_bytes(self.take()?).into()),
            4 => GgufValue::Unsigned(self.u32()?.into()),
            5 => GgufValue::Signed(i32::from_le_bytes(self.take()?).into()),
            6 => GgufValue::Float(f32::from_le_bytes(self.take()?).into()),
            7 => GgufValue::Bool(self.take()? != [0]),
            8 => GgufValue::String(
                self.string(MAX_TEXT.saturating_sub(self.text))?
                    .ok_or_else(|| GgufProblem::HugeValue(key.to_owned()))?,
            ),
            9 => {
                let (kind, count) = (self.u32()?, self.count()?);
                GgufValue::Array(
                    (0..count).map(|_| self.value(key, kind, depth + 1)).collect::<Result<_, _>>()?,
                )
            }
            10 => GgufValue::Unsigned(self.u64()?),
            11 => GgufValue::Signed(i64::from_le_bytes(self.take()?)),
            12 => GgufValue::Float(f64::from_le_bytes(self.take()?)),
            _ => return Err(GgufProblem::ValueType { key: key.to_owned(), kind }),
        })
    }
}
