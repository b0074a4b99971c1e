//! Leaves a snapshot for `cargo insta review`, where insta itself would print a whole table and panic.

use std::panic::Location;
use std::path::Path;

use crate::Error;

/// What insta's environment variables ask for when a snapshot differs or is missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnChange {
    /// insta takes the change without a panic, as under `cargo insta test` or `INSTA_UPDATE=always`.
    Pass,
    /// The test fails, and leaves a pending file.
    Review,
    /// The test fails, and writes nothing.
    Fail,
}

impl OnChange {
    pub fn from_environment(is_stored: bool) -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let is_ci = match &*variable("CI") {
            "" => std::env::var_os("TF_BUILD").is_some(),
            value => !matches!(value, "false" | "0"),
        };
        match &*variable("INSTA_UPDATE") {
            _ if variable("INSTA_FORCE_PASS") == "1" => Self::Pass,
            "always" | "1" | "force" => Self::Pass,
            "unseen" if !is_stored => Self::Pass,
            "no" => Self::Fail,
            "" | "auto" if is_ci => Self::Fail,
            _ => Self::Review,
        }
    }

    /// How to accept a change that has failed the test.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Fail => "run the test with INSTA_UPDATE=new, and then `cargo insta review`",
            Self::Pass | Self::Review => "run `cargo insta review`",
        }
    }
}

/// Writes `table` in insta's format, as made by the test at `caller`.
pub(super) fn write(path: &Path, caller: &Location, description: &str, table: &str) -> Result<(), Error> {
    // A string in JSON is one in YAML too.
    let [source, description] = [caller.file(), description].map(serde_json::Value::from);
    let line = caller.line();
    let text =
        format!("---\nsource: {source}\nassertion_line: {line}\ndescription: {description}\n---\n{table}\n");
    let written =
        path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
    written.map_err(|cause| Error::Io { path: path.to_owned(), cause })
}
