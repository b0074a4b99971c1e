//! The options that say what a verdict may accept.

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use layerdiff::Rounding;

#[derive(Args)]
pub struct Ignored {
    /// Pass although these tensors cannot be judged, as in 'debug.*'; may be repeated, and hides no fault
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
}

impl Ignored {
    /// `command`, after `ignore` has given it each pattern.
    pub fn apply<T>(&self, command: T, ignore: impl Fn(T, &str) -> T) -> T {
        self.ignore.iter().map(String::as_str).fold(command, ignore)
    }
}

#[derive(Args)]
pub struct Declared {
    /// Accept a rounding that the engine does on purpose
    #[arg(long, value_delimiter = ',', value_name = "ROUNDING", value_parser = roundings())]
    allow: Vec<Rounding>,
}

impl Declared {
    /// `command`, after `allow` has given it each rounding.
    pub fn apply<T>(&self, command: T, allow: impl Fn(T, Rounding) -> T) -> T {
        self.allow.iter().copied().fold(command, allow)
    }
}

fn roundings() -> impl TypedValueParser<Value = Rounding> {
    let names =
        Rounding::ALL.map(|rounding| PossibleValue::new(rounding.name()).help(rounding.description()));
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Rounding>())
}
