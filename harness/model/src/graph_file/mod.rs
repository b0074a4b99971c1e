//! A graph as a JSON file that names a checkpoint's tensors. `docs/graphs.md` has the schema.

mod fields;
mod fit;
mod fused;
mod gpt2;
mod indices;
mod json;
mod matrix;
mod nodes;
mod places;
mod tensors;
mod vector;
mod write;

use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::gpt2::Gpt2;
use self::json::{Object, Parsed};
use self::nodes::Problem;
use self::tensors::Tensors;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::origins::Origins;
use crate::{Graph, ModelError, Result, map_file};

const FORMAT: &str = "layerdiff-graph";
const VERSION: u64 = 1;
/// Twenty times the file of the largest models.
const MAX_BYTES: usize = 32 << 20;

/// A file of the right format and version, whose nodes have not been read yet.
pub struct GraphFile {
    path: PathBuf,
    text: String,
    contents: Value,
}

/// What a model keeps, in order to give its graph as a file.
#[derive(Debug)]
pub enum Description {
    /// The text of the file that the graph was read from.
    Read(String),
    Built(Origins, Config),
}

impl Description {
    pub fn text(&self, graph: &Graph) -> String {
        match self {
            Self::Read(text) => text.clone(),
            Self::Built(origins, config) => write::text(graph, origins, config),
        }
    }
}

/// What a file says of the whole model.
struct Header<'a> {
    vocabulary: usize,
    positions: Option<usize>,
    unused: Vec<&'a str>,
    blocks: &'a [Value],
}

impl GraphFile {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = map_file(path).map_err(|cause| ModelError::Io { path: path.to_owned(), cause })?;
        Self::parse(path, &bytes)
    }

    /// Messages name `path` as the source of these `bytes`.
    fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let refuse = |problem: String| ModelError::file(path, problem);
        let other =
            "is not a graph file; pass one that `python -m layerdiff.graph` or `layerdiff graph` wrote";
        let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
        if text.starts_with(b"\xFF\xFE") || text.starts_with(b"\xFE\xFF") {
            return Err(refuse("is UTF-16 text; save it as UTF-8".to_owned()));
        } else if text.iter().take(MAX_BYTES).find(|byte| !byte.is_ascii_whitespace()) != Some(&b'{') {
            return Err(refuse(other.to_owned()));
        } else if text.len() > MAX_BYTES {
            return Err(refuse(format!("is larger than {} MiB, so it {other}", MAX_BYTES >> 20)));
        }
        let contents: Value = serde_json::from_slice(text)
            .map_err(|cause| refuse(format!("is not valid JSON ({cause}); repair it or make it again")))?;
        if contents["format"] != FORMAT {
            return Err(refuse(other.to_owned()));
        } else if contents["version"] != VERSION {
            let version = json::quoted(&contents["version"]);
            let remedy = "make it again, or upgrade layerdiff";
            return Err(refuse(format!(
                "is a graph of version {version}, and this layerdiff reads {VERSION}; {remedy}"
            )));
        }
        Ok(Self { path: path.to_owned(), text: String::from_utf8_lossy(text).into_owned(), contents })
    }

    pub fn into_description(self) -> Description {
        Description::Read(self.text)
    }

    /// The graph with the weights of the model that has this `config`. They are asked for only if that fits.
    pub fn graph(&self, config: &Config, weights: impl FnOnce() -> Result<Checkpoint>) -> Result<Graph> {
        let header = self.header(config).map_err(|problem| self.error(problem.into()))?;
        let checkpoint = weights()?;
        fit::check_conversion(&checkpoint, config)?;
        let mut tensors = Tensors::new(checkpoint, header.blocks);
        let mut graph =
            nodes::read(header.blocks, header.vocabulary, &mut tensors).map_err(|it| self.error(it))?;
        fit::check_leftovers(tensors, &graph, &header.unused, config).map_err(|it| self.error(it.into()))?;
        graph.positions =
            graph.nodes.iter().filter_map(|node| node.op.positions()).chain(header.positions).min();
        Ok(graph)
    }

    fn header(&self, config: &Config) -> Parsed<Header<'_>> {
        let file = Object::new(&self.contents)?;
        for key in ["format", "version", "family", "source"] {
            file.value(key);
        }
        let as_object = |value| Value::as_object(value).ok_or_else(|| json::mismatch(value, "an object"));
        file.optional("config", as_object)?.map_or(Ok(()), |captured| fit::check_config(captured, config))?;
        let required = file.optional("required", |value| json::list(value, json::text))?;
        required.into_iter().flatten().try_for_each(|key| fit::check_present(key, config))?;
        let header = Header {
            vocabulary: file.required("vocabulary", json::size)?,
            positions: file.optional("positions", json::size)?,
            unused: file.optional("unused", |value| json::list(value, json::text))?.unwrap_or_default(),
            blocks: file.required("blocks", json::items)?,
        };
        file.finish().map(|()| header)
    }

    fn error(&self, Problem { node, text }: Problem) -> ModelError {
        ModelError::Graph { path: self.path.clone(), node, problem: text }
    }
}
