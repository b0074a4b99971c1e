//! Opens the tensors of any model, whether or not its family has a graph.

use std::collections::BTreeMap;

use crate::checkpoint::Quantization;
use crate::source::Location;
use crate::{Model, ModelError, Stored, canonical_path, folder, gguf};

impl Stored {
    /// Takes what [`Model::open`](crate::Model::open) takes.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let source = match Location::find(spec)? {
            Location::Checkpoint(source) => source,
            Location::Gguf(shard) => return gguf::stored(&shard),
        };
        let config = folder::config(source.folder())?;
        let checkpoint = source.map_weights(Quantization::read(&config)?)?;
        let model = checkpoint.is_packed().then(|| Model::open(spec).ok()).flatten();
        let stored = checkpoint.into_stored(&model.as_ref().map(columns_by_name).unwrap_or_default())?;
        Ok(Stored { settings: config.flattened(), ..stored })
    }
}

/// The width of each matrix of a graph, by canonical name. The shapes of a packed one do not always tell it.
fn columns_by_name(model: &Model) -> BTreeMap<String, usize> {
    let weights = model.graph().nodes.iter().filter_map(|node| node.op.matrices().first());
    weights.map(|weight| (canonical_path(weight.name()), weight.columns())).collect()
}
