//! The options that give a run its tokens.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use layerdiff::{Error, ModelError, Tokens};
use layerdiff_model::Tokenizer;

/// Room for the most tokens that a run can have, as text or as ids.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("text").args(["prompt", "prompt_file"]))]
pub struct PromptText {
    /// Text to tokenize [default: seeded tokens that expose position, window and width faults]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file with the text. Its last line ending is left out
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(|path: PathBuf| read(&path)))]
    prompt_file: Option<String>,
    /// Wrap the prompt in the model's chat template
    #[arg(long, requires = "text")]
    chat: bool,
}

#[derive(Args)]
pub struct Prompt {
    #[command(flatten)]
    text: PromptText,
    /// Token ids, as in 1,2,3, or @FILE
    #[arg(long, value_name = "IDS", conflicts_with = "text", allow_hyphen_values = true, value_parser = token_list)]
    tokens: Option<Tokens>,
}

impl Prompt {
    /// Nothing, if the user leaves the choice to us.
    pub fn tokens(
        &self,
        tokenizer: impl FnOnce() -> Result<Tokenizer, ModelError>,
    ) -> Result<Option<Tokens>, Error> {
        Ok(self.text.tokens(tokenizer)?.or_else(|| self.tokens.clone()))
    }
}

impl PromptText {
    /// Nothing, if no text was given.
    pub fn tokens(
        &self,
        tokenizer: impl FnOnce() -> Result<Tokenizer, ModelError>,
    ) -> Result<Option<Tokens>, Error> {
        Ok(match self.prompt.as_deref().or(self.prompt_file.as_deref()) {
            Some("") => return Err(Error::NoTokens),
            Some(text) if self.chat => Some(Tokens(tokenizer()?.encode_chat(text)?)),
            Some(text) => Some(Tokens(tokenizer()?.encode(text)?)),
            None => None,
        })
    }
}

/// A list of ids, or `@` and the path of a file that holds one.
pub fn token_list(argument: &str) -> Result<Tokens, Box<dyn std::error::Error + Send + Sync>> {
    let from_file = argument.strip_prefix('@').map(|path| read(Path::new(path))).transpose()?;
    Ok(from_file.as_deref().unwrap_or(argument).parse()?)
}

/// The text of a file or a pipe, without what editors put around it.
fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    layerdiff_model::refuse_lfs_pointer(&bytes)?;
    let text =
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text; save it as that"))?;
    let text = text.strip_prefix('\u{FEFF}').unwrap_or(&text);
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).to_owned())
}
