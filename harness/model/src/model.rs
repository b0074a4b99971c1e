//! A model by the name that a user gives it.

use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::{IntendedRoundings, Quantization};
use crate::graph_file::{Description, Gpt2, GraphFile};
use crate::source::{CheckpointSource, Location};
use crate::{Graph, ModelError, builtin, family, folder, generation, gguf};

/// A graph with its weights, which stay mapped from their files.
#[derive(Clone, Debug)]
pub struct Model {
    name: String,
    /// The built-in model has none.
    location: Option<Location>,
    graph: Graph,
    /// Only a safetensors checkpoint has one.
    description: Option<Arc<Description>>,
    #[cfg(feature = "text")]
    tokenizer: std::sync::OnceLock<crate::Tokenizer>,
}

impl Model {
    /// Opens a checkpoint folder, a GGUF file or, with the `hub` feature, a Hugging Face id.
    ///
    /// The path of the folder's `config.json`, index or weights stands for the folder, and any shard of a
    /// split GGUF model for all of them. An id is `owner/name`, and may go on with `@revision`, and with `:Q4_K_M`
    /// or `/file.gguf` to choose a GGUF model.
    pub fn open(spec: &str) -> Result<Self, ModelError> {
        let source = match Location::find(spec)? {
            Location::Checkpoint(source) => source,
            Location::Gguf(shard) => {
                let (graph, first) = gguf::open(&shard)?;
                return Ok(Self::new(spec, Some(Location::Gguf(first)), graph));
            }
        };
        // The config is read first, so that no weights are fetched for a model that it rules out.
        let config = folder::config(source.folder())?;
        let weights = || source.map_weights(Quantization::read(&config)?);
        let (graph, description) = if let Some(gpt2) = Gpt2::read(&config)? {
            gpt2.graph(&config, weights()?)?
        } else {
            let (graph, origins) = family::read(&config)?.graph(weights()?)?;
            (graph, Description::Built(origins, config))
        };
        let description = Some(description.into());
        Ok(Self { description, ..Self::new(spec, Some(Location::Checkpoint(source)), graph) })
    }

    /// Opens a checkpoint of any family, with the graph that a file gives it.
    ///
    /// `spec` is what [`Model::open`] takes, apart from a GGUF file.
    pub fn with_graph(spec: &str, graph: impl AsRef<Path>) -> Result<Self, ModelError> {
        let file = GraphFile::open(graph.as_ref())?;
        let source = CheckpointSource::find(spec)?;
        let config = folder::config(source.folder())?;
        let graph = file.graph(&config, || source.map_weights(Quantization::read(&config)?))?;
        let description = Some(file.into_description().into());
        Ok(Self { description, ..Self::new(spec, Some(Location::Checkpoint(source)), graph) })
    }

    fn new(name: &str, location: Option<Location>, graph: Graph) -> Self {
        Self {
            name: name.to_owned(),
            location,
            graph,
            description: None,
            #[cfg(feature = "text")]
            tokenizer: Default::default(),
        }
    }

    /// A small 4-bit Qwen3 that needs no files. Its weights are the same on every platform.
    pub fn builtin() -> Self {
        let graph = builtin::graph().expect("the built-in weights fit the built-in config");
        Self::new(builtin::NAME, None, graph)
    }

    /// The name under which it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its files lie. The built-in model has none.
    pub fn folder(&self) -> Option<&Path> {
        match self.location.as_ref()? {
            Location::Checkpoint(source) => Some(source.folder()),
            Location::Gguf(file) => file.parent(),
        }
    }

    /// What its config tells engines to round, if it is quantized. Each call reads the config again.
    pub fn intended_roundings(&self) -> Result<IntendedRoundings, ModelError> {
        let Some(Location::Checkpoint(source)) = &self.location else { return Ok(Default::default()) };
        Quantization::intended_roundings(source.folder(), &folder::config(source.folder())?)
    }

    /// The BOS token that its tokenizer puts before every text, if it adds one. Each call reads the files again.
    pub fn added_bos(&self) -> Option<u32> {
        generation::added_bos(self.location.as_ref()?)
    }

    /// The penalty on repeated tokens that its `generation_config.json` asks for, if any.
    pub fn repetition_penalty(&self) -> Option<f64> {
        generation::repetition_penalty(self.folder()?)
    }

    /// Another setting of its `generation_config.json` that keeps an engine from choosing the best token, if any.
    pub fn other_choice_rule(&self) -> Option<&'static str> {
        generation::other_choice_rule(self.folder()?)
    }

    /// The graphs that may fit a run with images or audio, and whether layerdiff knows how its family treats an image.
    pub fn graph_for_media(&self) -> (Vec<Graph>, bool) {
        let folder = self.folder().filter(|_| matches!(self.location, Some(Location::Checkpoint(_))));
        let config = folder.and_then(|folder| crate::config::read_object(&folder.join("config.json")).ok());
        crate::media::graph_for_media(&self.graph, &config.unwrap_or_default().into())
    }

    /// What a token adds to a text, if it has a tokenizer and the `text` feature is on.
    pub fn token_text(&self, id: u32) -> Option<String> {
        #[cfg(feature = "text")]
        let text = |id| self.tokenizer().ok()?.token_text(id);
        #[cfg(not(feature = "text"))]
        let text = |_| None;
        text(id)
    }

    /// This model with `graph`, which has its own nodes and further ones after them. It has no graph file.
    #[must_use]
    pub fn extended(&self, graph: Graph) -> Self {
        Self::new(&self.name, self.location.clone(), graph)
    }

    /// Its ops and weights.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Whether its graph was read from a graph file, as GPT-2's is too, and is not made of the built-in components.
    pub fn has_graph_from_file(&self) -> bool {
        matches!(self.description.as_deref(), Some(Description::Read(_)))
    }

    /// Its graph as the text of a file that [`Model::with_graph`] takes.
    pub fn graph_file(&self) -> Result<String, ModelError> {
        let text = self.description.as_ref().map(|description| description.text(&self.graph));
        text.ok_or_else(|| ModelError::NoGraphFile { model: self.name.clone() })
    }

    /// Its tokenizer, which the first call reads, after downloading it if need be.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer, ModelError> {
        if let Some(known) = self.tokenizer.get() {
            return Ok(known.clone());
        }
        let missing = || ModelError::NoTokenizer { model: self.name.clone() };
        let tokenizer = crate::Tokenizer::read(self.location.as_ref().ok_or_else(missing)?, &self.name)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer).clone())
    }
}
