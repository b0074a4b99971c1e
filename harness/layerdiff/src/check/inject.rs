//! A fault to plant, so that people can see what a failure looks like.

use std::fmt;
use std::str::FromStr;

use layerdiff_judge::Mistake;
use layerdiff_model::{Block, Graph, Node};

use crate::Error;

/// A known mistake and where to make it, written `FAULT@LAYER`.
///
/// It is made in the first op of the layer that it changes. `FAULT@3.mlp.down_proj` picks the op.
#[derive(Clone, Debug)]
pub struct Injection {
    mistake: &'static Mistake,
    layer: usize,
    /// The rest of a tap's name, after the layer's.
    module: Option<String>,
}

impl Injection {
    pub(crate) fn mistake(&self) -> &'static Mistake {
        self.mistake
    }

    pub(crate) fn may_change(&self, node: &Node, block: &Block) -> bool {
        let is_named = |module: &String| node.name().ends_with(&format!(".{module}"));
        block.layer == Some(self.layer) && self.module.as_ref().is_none_or(is_named)
    }

    /// Whether `block` is the layer that it names.
    pub(crate) fn is_in(&self, block: &Block) -> bool {
        block.layer == Some(self.layer)
    }

    /// Refuses a place that the model does not have.
    pub(crate) fn check_against(&self, graph: &Graph) -> Result<(), Error> {
        let Some(block) = graph.blocks.iter().find(|block| self.is_in(block)) else {
            let layers = graph.blocks.iter().filter(|block| block.layer.is_some()).count();
            return Err(self.refusal(format!("the model has {layers} layers, counted from 0")));
        };
        let is_there = graph.nodes[block.nodes.clone()].iter().any(|node| self.may_change(node, block));
        if is_there { Ok(()) } else { Err(self.refusal("the layer has no such module".to_owned())) }
    }

    pub(crate) fn without_effect(&self) -> Error {
        self.refusal(
            "it changes no op there, with this model, input and precision; choose another".to_owned(),
        )
    }

    fn refusal(&self, problem: String) -> Error {
        Error::Injection { injection: self.to_string(), problem }
    }
}

impl FromStr for Injection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (id, place) = text.split_once('@')?;
            let (layer, module) =
                place.split_once('.').map_or((place, None), |(layer, module)| (layer, Some(module)));
            Some(Self {
                mistake: Mistake::named(id)?,
                layer: layer.parse().ok()?,
                module: module.map(str::to_owned),
            })
        };
        parse().ok_or_else(|| Error::UnknownFault(text.to_owned()))
    }
}

impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.mistake.id, self.layer)?;
        self.module.iter().try_for_each(|module| write!(f, ".{module}"))
    }
}
