//! The command line as a report shows it: enough to run it again, and without what may be private.

use std::ffi::OsStr;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use layerdiff::Summary;
use layerdiff_report::shell::quoted;
use layerdiff_report::summary::Invocation;

use crate::overwrites::paths_in;

/// The options that only say where and how the result is written.
const OUTPUTS: [&str; 5] = ["html", "junit", "markdown", "json", "save"];
/// The names of values that are not shown. They hold a prompt, or a shell command that may have a password in it.
const PRIVATE: [&str; 4] = ["TEXT", "IDS", "ID", "COMMAND"];

/// The command that was given, with the arguments of its innermost subcommand.
pub struct Given<'a> {
    names: Vec<&'a str>,
    command: &'a Command,
    matches: &'a ArgMatches,
}

impl<'a> Given<'a> {
    pub fn of(command: &'a Command, matches: &'a ArgMatches) -> Self {
        let inner = matches
            .subcommand()
            .and_then(|(name, inner)| Some(Self::of(command.find_subcommand(name)?, inner)));
        let mut given = inner.unwrap_or(Self { names: Vec::new(), command, matches });
        given.names.insert(0, command.get_name());
        given
    }

    /// `summary` with this command, and with any fault that it planted. It will be written to `page`.
    pub fn added_to(&self, summary: Summary, page: Option<&Path>) -> Summary {
        let planted = self.arguments().into_iter().find(|argument| argument.get_id() == "inject");
        let planted = planted.and_then(|argument| self.values(argument).next()).map(|fault| {
            format!("This is a demonstration: --inject {} plants a fault on purpose.", fault.display())
        });
        let page = page.and_then(Path::file_name).map(|name| not_an_option(name.display().to_string()));
        // Only the Python package can run a hidden command.
        let invocation = (!self.command.is_hide_set()).then(|| Invocation { page, ..self.invocation() });
        Summary { planted, invocation, ..summary }
    }

    /// Those that the user gave, with the positional ones first.
    fn arguments(&self) -> Vec<&'a Arg> {
        let id = |argument: &'a Arg| argument.get_id().as_str();
        let is_given =
            |argument: &&'a Arg| self.matches.value_source(id(argument)) == Some(ValueSource::CommandLine);
        let mut given = Vec::from_iter(self.command.get_arguments().filter(is_given));
        given.retain(|argument| !OUTPUTS.contains(&id(argument)));
        given.sort_by_key(|argument| (!argument.is_positional(), self.matches.index_of(id(argument))));
        given
    }

    fn values(&self, argument: &Arg) -> impl Iterator<Item = &'a OsStr> + use<'a> {
        self.matches.get_raw(argument.get_id().as_str()).into_iter().flatten()
    }

    fn invocation(&self) -> Invocation {
        let mut words = Vec::from_iter(self.names.iter().map(|&name| name.to_owned()));
        let (mut left_out, mut has_absolute_path) = (Vec::new(), false);
        for argument in self.arguments() {
            let option = argument.get_long().map(|long| format!("--{long}"));
            if !argument.get_action().takes_values() {
                words.extend(option);
                continue;
            }
            let mut values = Vec::new();
            for value in self.values(argument) {
                if let Some(name) = private_name(argument, value) {
                    left_out.push(format!("the value of {}", option.as_deref().unwrap_or(name)));
                    values.push(name.to_owned());
                } else {
                    let shown = without_folders(argument, value);
                    has_absolute_path |= shown != value.to_string_lossy();
                    values.push(shown);
                }
            }
            if let Some(delimiter) = argument.get_value_delimiter() {
                values = vec![values.join(&delimiter.to_string())];
            }
            words.extend(values.into_iter().flat_map(|value| match option.clone() {
                None => vec![not_an_option(value)],
                Some(option) if value.starts_with('-') => vec![format!("{option}={value}")],
                Some(option) => vec![option, value],
            }));
        }
        left_out.extend(has_absolute_path.then(|| "the folders of absolute paths".to_owned()));
        let command = Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
        Invocation { command, left_out, page: None }
    }
}

/// The name that stands for `value`, if that is private. The `@FILE` that holds some ids is not.
fn private_name<'a>(argument: &'a Arg, value: &OsStr) -> Option<&'a str> {
    let name = argument.get_value_names()?.first()?.as_str();
    (PRIVATE.contains(&name) && (name != "IDS" || paths_in(argument, value).is_empty())).then_some(name)
}

/// `value` with only the last name of an absolute path in it.
fn without_folders(argument: &Arg, value: &OsStr) -> String {
    let text = value.to_string_lossy().into_owned();
    // `--kernel` also takes `OP=FILE`.
    let file =
        text.split_once('=').filter(|_| argument.get_id() == "kernel").map(|(_, file)| Path::new(file));
    let path = paths_in(argument, value).into_iter().chain(file).find(|path| path.has_root());
    path.map_or_else(|| text.clone(), |path| text.replace(&*path.to_string_lossy(), &without_root(path)))
}

/// A relative path as it is, or the last name of an absolute one, whose folders often name a user or a project.
pub fn without_root(path: &Path) -> String {
    if path.has_root() { path.file_name().unwrap_or("..".as_ref()) } else { path.as_os_str() }
        .display()
        .to_string()
}

/// The same path, in a form that no program takes for an option.
fn not_an_option(path: String) -> String {
    if path.starts_with('-') { format!("./{path}") } else { path }
}
