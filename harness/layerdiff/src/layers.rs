//! A range of a model's layers.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use layerdiff_model::{Graph, NodeId};

use crate::Error;

/// Layers from a first up to, but not including, an end: `0..16`, `16..` or `..16`.
///
/// The embedding goes with the first layer and the head with the last, so ranges that meet cover every op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layers {
    first: usize,
    end: Option<usize>,
}

impl Layers {
    pub(crate) const ALL: Self = Self { first: 0, end: None };

    pub(crate) fn nodes(self, graph: &Graph) -> Result<Range<NodeId>, Error> {
        let start_of = |layer: usize| {
            graph.blocks.iter().find(|block| block.layer == Some(layer)).map(|block| block.nodes.start)
        };
        let Some(start) = (if self.first == 0 { Some(0) } else { start_of(self.first) }) else {
            return Err(Error::NoSuchLayers { layers: self.to_string(), count: graph.layers() });
        };
        Ok(start..self.end.and_then(start_of).unwrap_or(graph.nodes.len()).max(start))
    }
}

impl FromStr for Layers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bound = |number: &str| if number.is_empty() { Some(None) } else { number.parse().ok().map(Some) };
        let parse = || {
            let (first, end) = text.trim().split_once("..")?;
            let (first, end) = (bound(first)?.unwrap_or(0), bound(end)?);
            end.is_none_or(|end| first < end).then_some(Self { first, end })
        };
        parse().ok_or_else(|| Error::NotLayers(text.to_owned()))
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.first, self.end.map(|end| end.to_string()).unwrap_or_default())
    }
}
