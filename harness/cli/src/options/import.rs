//! The options that give what another tool's dump does not say.

use std::path::Path;

use clap::Args;
use layerdiff::{Error, Import, StepWidths, Tokens, Trace};
use layerdiff_trace::NameMap;

use super::token_list;

#[derive(Args)]
#[command(next_help_heading = "For a dump that does not say")]
pub struct ImportOptions {
    /// The token ids of all steps, as in 1,2,3, or @FILE
    #[arg(long, value_name = "IDS", allow_hyphen_values = true, value_parser = token_list)]
    pub tokens: Option<Tokens>,
    /// Tokens in each step: 5,1x2 is one step of 5 and two steps of 1
    #[arg(long, value_name = "WIDTHS")]
    steps: Option<StepWidths>,
    /// Rename tensors, with {N} for the layer, as in 'blk{N}_out=model.layers.{N}'; may be repeated
    #[arg(long, value_name = "THEIR=OURS")]
    map: Vec<NameMap>,
    /// Values in a head of a KV cache that is stored without a shape
    #[arg(long, value_name = "N")]
    head_dim: Option<usize>,
}

impl ImportOptions {
    pub fn open(&self, path: &Path) -> Result<Trace, Error> {
        let import = Import {
            tokens: self.tokens.clone().map(|tokens| tokens.0),
            steps: self.steps.clone().map(|steps| steps.0),
            map: self.map.clone(),
            head_dim: self.head_dim,
        };
        Ok(Trace::import(path, &import)?)
    }
}
