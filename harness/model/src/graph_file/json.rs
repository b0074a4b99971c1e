//! Strict reads from the objects of a graph file, and the limits that keep a damaged one from taking all memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use serde_json::{Map, Value};

/// An error says in words what is wrong. Each caller puts in front of it where that is.
pub type Parsed<T> = Result<T, String>;

/// The most values in a row, a vector or a list of indices.
pub const MAX_LENGTH: usize = 1 << 24;
/// The most values that all vectors and lists of indices of a file may expand to.
const MAX_VALUES: usize = 1 << 27;
/// The most levels in a vector's or a matrix's expression.
const MAX_DEPTH: usize = 32;
/// How much of a value an error message quotes.
const QUOTED_CHARS: usize = 60;

/// What is left of the values that a file may expand to.
pub struct Budget(Cell<usize>);

impl Budget {
    pub fn new() -> Self {
        Self(Cell::new(MAX_VALUES))
    }

    /// Asks for room for one list of `length` values, before it is made.
    pub fn spend(&self, length: usize) -> Parsed<()> {
        if length > MAX_LENGTH {
            return Err(format!("it has more than {MAX_LENGTH} values"));
        }
        let left = self.0.get().checked_sub(length);
        self.0.set(left.ok_or_else(|| format!("the file expands to more than {MAX_VALUES} values"))?);
        Ok(())
    }
}

/// The depth of a part of an expression that lies at `depth`.
pub fn deeper(depth: usize) -> Parsed<usize> {
    if depth < MAX_DEPTH {
        Ok(depth + 1)
    } else {
        Err(format!("it is nested more than {MAX_DEPTH} levels deep"))
    }
}

/// An object that remembers which keys were asked for, so that a misspelled one is not passed over.
pub struct Object<'a> {
    values: &'a Map<String, Value>,
    asked: RefCell<BTreeSet<&'a str>>,
}

impl<'a> Object<'a> {
    pub fn new(value: &'a Value) -> Parsed<Self> {
        let values = value.as_object().ok_or_else(|| mismatch(value, "an object"))?;
        Ok(Self { values, asked: RefCell::default() })
    }

    /// A null stands for an absent key.
    pub fn value(&self, key: &str) -> Option<&'a Value> {
        let (key, value) = self.values.get_key_value(key)?;
        self.asked.borrow_mut().insert(key);
        Some(value).filter(|value| !value.is_null())
    }

    pub fn optional<T>(&self, key: &str, read: impl FnOnce(&'a Value) -> Parsed<T>) -> Parsed<Option<T>> {
        self.value(key).map(read).transpose().map_err(|problem| format!("{key}: {problem}"))
    }

    pub fn required<T>(&self, key: &str, read: impl FnOnce(&'a Value) -> Parsed<T>) -> Parsed<T> {
        self.optional(key, read)?.ok_or_else(|| format!("{key} is missing"))
    }

    /// The keys that have a value and that nothing has asked for.
    pub fn unread(&self) -> Vec<&'a str> {
        let given = self.values.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str());
        given.filter(|key| !self.asked.borrow().contains(key)).collect()
    }

    /// Refuses a key that nothing has asked for.
    pub fn finish(&self) -> Parsed<()> {
        self.unread().first().map_or(Ok(()), |key| Err(unknown_key(key)))
    }
}

pub fn unknown_key(key: &str) -> String {
    format!("the key {} is unknown here", quoted(&key.into()))
}

/// The start of a value, as the file spells it.
pub fn quoted(value: &Value) -> String {
    let mut text = value.to_string();
    if let Some((end, _)) = text.char_indices().nth(QUOTED_CHARS) {
        text.replace_range(end.., "…");
    }
    text
}

pub fn mismatch(value: &Value, expected: &str) -> String {
    format!("{} is not {expected}", quoted(value))
}

pub fn text(value: &Value) -> Parsed<&str> {
    let is_plain = |text: &&str| !text.is_empty() && !text.contains(char::is_control);
    value.as_str().filter(is_plain).ok_or_else(|| mismatch(value, "a line of text"))
}

pub fn flag(value: &Value) -> Parsed<bool> {
    value.as_bool().ok_or_else(|| mismatch(value, "true or false"))
}

/// Backends hold settings in f32, so a larger number would make a right one fail.
pub fn number(value: &Value) -> Parsed<f64> {
    let number = value.as_f64().filter(|&number| (number as f32).is_finite());
    number.ok_or_else(|| mismatch(value, "a number that f32 can hold"))
}

/// A whole number that is small enough for a product of two not to overflow.
pub fn whole(value: &Value) -> Parsed<usize> {
    let whole = value.as_u64().and_then(|whole| i32::try_from(whole).ok());
    whole.map(|whole| whole as usize).ok_or_else(|| mismatch(value, "a whole number from 0 to 2147483647"))
}

pub fn size(value: &Value) -> Parsed<usize> {
    whole(value)
        .ok()
        .filter(|&size| size > 0)
        .ok_or_else(|| mismatch(value, "a whole number from 1 to 2147483647"))
}

pub fn items(value: &Value) -> Parsed<&[Value]> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| mismatch(value, "a list"))
}

pub fn list<'a, T>(value: &'a Value, read: impl FnMut(&'a Value) -> Parsed<T>) -> Parsed<Vec<T>> {
    items(value)?.iter().map(read).collect()
}

/// The lengths of a tensor's axes.
pub fn shape(value: &Value) -> Parsed<Vec<usize>> {
    const MAX_AXES: usize = 8;
    let shape = list(value, size)?;
    let is_possible = shape.len() <= MAX_AXES && count(&shape) < usize::MAX / 32;
    if is_possible { Ok(shape) } else { Err(mismatch(value, "a shape that a tensor can have")) }
}

/// The values in a tensor of this shape.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &axis| count.saturating_mul(axis))
}
