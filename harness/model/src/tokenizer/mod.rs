//! Text to token ids and back, as transformers does it.

mod byte_level;
mod chat;
mod gguf;
mod steps;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Decoder, ModelWrapper, NormalizerWrapper};

use crate::config::{Config, read_object, read_text};
use crate::source::{CheckpointSource, Location};
use crate::{ModelError, folder};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// A model's tokenizer, with its chat template.
#[derive(Clone, Debug)]
pub struct Tokenizer {
    /// Where the template is looked for, once a chat needs it.
    location: Location,
    /// What the pipeline was read from.
    file: PathBuf,
    settings: Config,
    pipeline: Arc<tokenizers::Tokenizer>,
}

impl Tokenizer {
    /// That of anything that [`Model::open`](crate::Model::open) takes, whether or not its family has a graph.
    pub fn of_checkpoint(spec: &str) -> Result<Self, ModelError> {
        Self::read(&Location::find(spec)?, spec)
    }

    /// Reads that of the model that a user calls `name`, after downloading it if need be.
    pub(crate) fn read(location: &Location, name: &str) -> Result<Self, ModelError> {
        let (file, json, settings) = match location {
            Location::Checkpoint(source) => read_folder(source, name)?,
            Location::Gguf(file) => {
                gguf::read(file).map(|(json, settings)| (file.clone(), json, settings))?
            }
        };
        let failed = |cause| failure(&file, cause);
        let mut pipeline = json.parse::<tokenizers::Tokenizer>().map_err(failed)?;
        pipeline.with_padding(None).with_truncation(None).map_err(failed)?;
        let mut tokenizer = Self { location: location.clone(), file, settings, pipeline: pipeline.into() };
        if let Location::Checkpoint(source) = location {
            tokenizer.split_as_its_class(source.folder())?;
        }
        Ok(tokenizer)
    }

    /// The ids of `text`, with the special tokens that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        self.ids(text, true)
    }

    /// The ids of a chat in which the user says `text` and the assistant is about to answer.
    pub fn encode_chat(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        // The template writes the special tokens itself.
        self.ids(&chat::render(&self.location, &self.settings, text)?, false)
    }

    /// What a token adds to a text, such as `" Paris"`. `None` for an id that has no token.
    pub fn token_text(&self, id: u32) -> Option<String> {
        // Decoders drop a space at the start of a text, so the token goes after another.
        const ANCHOR: &str = "a";
        let token = self.pipeline.id_to_token(id)?;
        let Some(decoder) = self.pipeline.get_decoder() else { return Some(token) };
        let text = decoder.decode(vec![ANCHOR.to_owned(), token]).ok()?;
        text.strip_prefix(ANCHOR).map(str::to_owned)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, ModelError> {
        let encoding = self.pipeline.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|cause| failure(&self.file, cause))?.get_ids().to_vec())
    }

    /// For the `llama` model type, transformers takes the vocabulary from the file, but the way to split a
    /// text from `tokenizer_class`. The two differ at spaces, as in Llama 2 and SmolLM2.
    fn split_as_its_class(&mut self, folder: &Path) -> Result<(), ModelError> {
        if folder::config(folder)?.text("model_type")? != Some("llama") {
            return Ok(());
        }
        let prefix_space = self.settings.flag("add_prefix_space")?;
        let has_byte_tokens =
            matches!(self.pipeline.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
        let pipeline = Arc::make_mut(&mut self.pipeline);
        match self.settings.text("tokenizer_class")?.map(|class| class.trim_end_matches("Fast")) {
            Some("LlamaTokenizer") if has_byte_tokens => {
                let scheme = match (prefix_space, self.settings.flag("legacy")?) {
                    (Some(false), _) => PrependScheme::Never,
                    (_, Some(true)) => PrependScheme::Always,
                    _ => PrependScheme::First,
                };
                pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            }
            Some("GPT2Tokenizer") => {
                pipeline.with_pre_tokenizer(Some(ByteLevel::new(prefix_space == Some(true), true, true)));
            }
            _ => return Ok(()),
        }
        pipeline.with_normalizer(None::<NormalizerWrapper>).map_err(|cause| failure(&self.file, cause))?;
        Ok(())
    }
}

/// The file that a checkpoint's tokenizer stems from, the text of a `tokenizer.json`, and the tokenizer's config.
fn read_folder(source: &CheckpointSource, name: &str) -> Result<(PathBuf, String, Config), ModelError> {
    let values = source.file(TOKENIZER_CONFIG)?.map(|path| read_object(&path)).transpose()?;
    let settings = Config::of(&source.folder().join(TOKENIZER_CONFIG), "", values.unwrap_or_default());
    let found = match source.file(TOKENIZER)? {
        Some(file) => Some((file.clone(), read_text(&file)?)),
        None => byte_level::read(source, &settings)?,
    };
    let (file, json) = found.ok_or_else(|| ModelError::NoTokenizer { model: name.to_owned() })?;
    Ok((file, json, settings))
}

fn failure(file: &Path, cause: tokenizers::Error) -> ModelError {
    ModelError::Tokenizer { path: file.to_owned(), cause: cause.to_string() }
}
