//! Opens the tensors of any model, whether or not its family has a graph.

use std::collections::BTreeMap;
use std::path::Path;

use layerdiff_core::Weight;

use crate::checkpoint::Quantization;
use crate::source::Location;
use crate::{Model, ModelError, Stored, canonical_path, folder, gguf};

impl Stored {
    /// Takes what [`Model::open`](crate::Model::open) takes.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        Self::with_graph(spec, None)
    }

    /// The same, where a graph file may give the widths of packed matrices. It must then fit the checkpoint.
    pub fn with_graph(spec: &str, graph: Option<&Path>) -> Result<Self, ModelError> {
        let given = graph.map(|graph| Model::with_graph(spec, graph)).transpose()?;
        let source = match Location::find(spec)? {
            Location::Checkpoint(source) => source,
            Location::Gguf(shard) => return gguf::stored(&shard),
        };
        let config = folder::config(source.folder())?;
        let checkpoint = source.map_weights(Quantization::read(&config)?)?;
        let model = given.or_else(|| checkpoint.is_packed().then(|| Model::open(spec).ok()).flatten());
        let stored = checkpoint.into_stored(&model.as_ref().map(columns_by_name).unwrap_or_default())?;
        Ok(Stored { settings: config.flattened(), ..stored })
    }
}

/// The width of each matrix of a graph, by canonical name. The shapes of a packed one do not always tell it.
fn columns_by_name(model: &Model) -> BTreeMap<String, usize> {
    let weights = model.graph().nodes.iter().filter_map(|node| node.op.matrices().first());
    let weights = weights.filter(|weight| !weight.is_transposed()).flat_map(Weight::sources);
    weights.map(|weight| (canonical_path(weight.name()), weight.columns())).collect()
}
