//! An op's settings and tensors by name, for code that stores, shows or compares any op.

use std::str::FromStr;
use std::sync::Arc;

use crate::Weight;

/// One setting or tensor of an op. [`Op::fields`](crate::Op::fields) lists them, each with its key.
#[derive(Clone, Debug)]
pub enum Field {
    /// An optional setting that has no value, such as the window of attention that sees every key.
    Unset,
    /// A whole number.
    Count(usize),
    /// Any other number.
    Number(f64),
    /// True or false.
    Flag(bool),
    /// One of a few choices, such as `yarn`.
    Word(&'static str),
    /// Any other text, such as a formula.
    Text(String),
    /// A small learned tensor, such as a norm's weight.
    Floats {
        /// The length of each axis.
        shape: Vec<usize>,
        /// In row-major order.
        values: Arc<[f32]>,
    },
    /// Numbers that follow from the op's other fields, and spare a reader their formulas. They are never read back.
    Derived(Vec<f64>),
    /// A list of indices.
    Indices(Arc<[usize]>),
    /// A weight matrix, still packed.
    Matrix(Weight),
    /// Matrices of one shape. Each has the key `{key}.{index}`.
    Matrices(Arc<[Weight]>),
}

impl Field {
    pub(crate) fn vector(values: &Arc<[f32]>) -> Self {
        Self::Floats { shape: vec![values.len()], values: values.clone() }
    }
}

/// Where [`Op::from_fields`](crate::Op::from_fields) finds an op's fields, such as a saved case.
///
/// An error says in words which key is missing or invalid.
pub trait FieldSource {
    /// A setting as text, if the source has it.
    fn text(&self, key: &str) -> Option<String>;

    /// The shape of a tensor, if the source has it.
    fn shape(&self, key: &str) -> Option<Vec<usize>>;

    /// A [`Field::Floats`].
    fn floats(&self, key: &str) -> Result<Arc<[f32]>, String>;

    /// A [`Field::Indices`].
    fn indices(&self, key: &str) -> Result<Arc<[usize]>, String>;

    /// A [`Field::Matrix`].
    fn matrix(&self, key: &str) -> Result<Weight, String>;

    /// The error for a key that is missing, or whose value is invalid.
    fn invalid(&self, key: &str) -> String;
}

impl dyn FieldSource + '_ {
    /// A setting that may be absent.
    pub fn optional<T: FromStr>(&self, key: &str) -> Result<Option<T>, String> {
        self.text(key).map(|text| text.parse().map_err(|_| self.invalid(key))).transpose()
    }

    /// A setting that must be there.
    pub fn get<T: FromStr>(&self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| self.invalid(key))
    }

    /// A [`Field::Floats`] that may be absent.
    pub fn optional_floats(&self, key: &str) -> Result<Option<Arc<[f32]>>, String> {
        self.shape(key).map(|_| self.floats(key)).transpose()
    }
}
