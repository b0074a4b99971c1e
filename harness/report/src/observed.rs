//! What a wrong op was measured to have done.

use serde::Serialize;

/// One finding about a wrong op. It was solved for from the op's values, and a replay with it leaves mere rounding.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Observed {
    /// A stable name for the kind of finding, such as `rope-positions`.
    pub id: String,
    /// The finding in words, such as `position p is rotated as 2p`.
    pub text: String,
    /// Whether no rounding and no other checkpoint can have this effect, as when rows or tensors are swapped.
    #[serde(skip)]
    pub rules_out_rounding: bool,
    /// What the page draws for it.
    #[serde(skip)]
    pub map: Option<Box<ValueMap>>,
}

impl Observed {
    /// One with nothing to draw.
    pub fn new(id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { id: id.into(), text: text.into(), rules_out_rounding: false, map: None }
    }

    /// This, drawn as `map`.
    pub fn with_map(self, map: ValueMap) -> Self {
        Self { map: Some(Box::new(map)), ..self }
    }
}

/// A small grid of measured values, such as the weight that each query gave each key.
///
/// The page draws at most [`ValueMap::MAX_ROWS`] rows and [`ValueMap::MAX_COLUMNS`] columns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ValueMap {
    /// What is drawn, such as `The keys that each query saw`.
    pub title: String,
    /// What the rows stand for.
    pub rows: MapAxis,
    /// What the columns stand for.
    pub columns: MapAxis,
    /// What a value is, such as `gain`.
    pub unit: String,
    /// One list for each row. NaN stands for a value that the data do not determine.
    pub values: Vec<Vec<f32>>,
    /// The value that a correct op has in every cell. Colours show how far a value is from it.
    pub right: f32,
}

impl ValueMap {
    /// The most rows that are worth giving.
    pub const MAX_ROWS: usize = 64;
    /// The most columns that are worth giving.
    pub const MAX_COLUMNS: usize = 256;
}

/// The rows or the columns of a [`ValueMap`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MapAxis {
    /// What each one is, such as `key`.
    pub name: String,
    /// What each one is called, such as `17` or `32-63`.
    pub labels: Vec<String>,
}

impl MapAxis {
    /// An axis of things called `name`.
    pub fn new(name: impl Into<String>, labels: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { name: name.into(), labels: labels.into_iter().map(|label| label.to_string()).collect() }
    }
}
