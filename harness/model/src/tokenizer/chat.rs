//! Chat templates, rendered with the Jinja settings and functions that transformers gives them.

use std::io;
use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::steps::text_of;
use crate::ModelError;
use crate::config::{Config, read_text};
use crate::source::Location;

/// Far more than any template needs for one message, and spent in under a second by one that never ends.
const FUEL: u64 = 5_000_000;

/// What a template may add to the message, and the most that `tojson` gives. Real ones write a few kilobytes.
const MAX_BYTES: usize = 1 << 20;

/// transformers' `generation` tag only marks a part of the text, so a block that always runs can replace it.
const GENERATION_TAGS: [(&str, &str); 4] = [
    (" generation %}", " if true %}"),
    (" generation -%}", " if true -%}"),
    (" endgeneration %}", " endif %}"),
    (" endgeneration -%}", " endif -%}"),
];

/// One user message and the generation prompt. `settings` is the model's tokenizer config.
pub fn render(location: &Location, settings: &Config, message: &str) -> Result<String, ModelError> {
    let (path, source) = template(location, settings)?;
    let source = GENERATION_TAGS.iter().fold(source, |source, (tag, plain)| source.replace(tag, plain));
    let keys = settings.keys().filter(|key| key.ends_with("_token"));
    let special_tokens = keys.filter_map(|key| Some((key, text_of(settings.value(key)?)?)));
    let variables = context! {
        messages => vec![Value::from_pairs([("role", "user"), ("content", message)])],
        add_generation_prompt => true,
        tools => (),
        documents => (),
        ..Value::from_pairs(special_tokens)
    };
    let rendered = environment().and_then(|environment| environment.render_str(&source, variables));
    let is_short = |text: &String| text.len() <= message.len() + MAX_BYTES;
    let rendered =
        rendered.and_then(|text| Some(text).filter(is_short).ok_or_else(|| invalid("its text is too long")));
    rendered.map_err(|cause| ModelError::ChatTemplate { path, cause: cause.to_string().replace('\n', " ") })
}

/// The template's file and its text. A multimodal model may have one only for its processor, which comes last.
fn template(location: &Location, settings: &Config) -> Result<(PathBuf, String), ModelError> {
    let missing = |model: &Path| ModelError::file(model, "has no chat template; leave out --chat");
    let source = match location {
        Location::Checkpoint(source) => source,
        Location::Gguf(file) => return template_in(settings)?.ok_or_else(|| missing(file)),
    };
    if let Some(file) = source.file("chat_template.jinja")? {
        return read_text(&file).map(|text| (file, text));
    } else if let Some(found) = template_in(settings)? {
        return Ok(found);
    }
    let of_processor = source.file("chat_template.json")?.map(|file| template_in(&Config::read(&file)?));
    of_processor.transpose()?.flatten().ok_or_else(|| missing(source.folder()))
}

fn template_in(settings: &Config) -> Result<Option<(PathBuf, String)>, ModelError> {
    let expected = "a string, or a list with a template named default";
    let text = settings.typed("chat_template", expected, |value| match value.as_array() {
        Some(named) => named.iter().find(|each| each["name"] == "default")?["template"].as_str(),
        None => value.as_str(),
    })?;
    Ok(text.map(|text| (settings.path().to_owned(), text.to_owned())))
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: &str| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    // These two ask what Python could do with the value, and minijinja's own tests answer otherwise.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_filter("tojson", to_json);
    Ok(environment)
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape the text for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson does not support ensure_ascii"));
    }
    options.assert_all_used()?;
    // Fuel pays only for the result, and a list that holds itself twice at every level has no end in JSON.
    let mut json = io::Cursor::new(vec![0; MAX_BYTES].into_boxed_slice());
    let written = match indent {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(|cause| if cause.is_io() { invalid("the JSON is too long") } else { invalid(cause) })?;
    str::from_utf8(&json.get_ref()[..json.position() as usize]).map(str::to_owned).map_err(invalid)
}

/// JSON on one line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
