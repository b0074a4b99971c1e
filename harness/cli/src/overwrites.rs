//! Keeps a command from writing over a file that it reads.
//!
//! The paths are taken from clap's own record of the command line, so a new option that takes a path is an input
//! without being listed here.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, ValueHint};
use layerdiff::Error;
use layerdiff::kernels::LaunchFile;
use layerdiff_trace::check_outputs;

/// The options that name a file to write.
const OUTPUTS: [&str; 5] = ["html", "junit", "markdown", "output", "export"];
/// The options that name a folder for saved cases, which get names of their own.
const CASE_FOLDERS: [&str; 2] = ["save", "emit"];

/// Refuses the command line if one of its outputs is an input, another output or a part of a checkpoint.
pub fn refuse(command: &Command, matches: &ArgMatches) -> Result<(), Error> {
    if let Some((name, matches)) = matches.subcommand() {
        return command.find_subcommand(name).map_or(Ok(()), |command| refuse(command, matches));
    }
    let (mut outputs, mut inputs) = (Vec::new(), Vec::new());
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let values = matches.get_raw(id).into_iter().flatten();
        if OUTPUTS.contains(&id) {
            outputs.extend(values.map(Path::new));
        } else if !CASE_FOLDERS.contains(&id) {
            inputs.extend(values.flat_map(|value| paths_in(argument, value)).map(Path::to_owned));
            // A launch file that cannot be read stops the command before it writes anything.
            let launches = matches.get_raw(id).into_iter().flatten().filter(|_| id == "kernel");
            let launches = launches.filter_map(|value| LaunchFile::of_argument(value.to_str()?).ok());
            inputs.extend(launches.flat_map(|file| file.sources()));
        }
    }
    Ok(check_outputs(&outputs, &Vec::from_iter(inputs.iter().map(PathBuf::as_path)))?)
}

/// The paths that one value of an argument names.
pub fn paths_in<'a>(argument: &Arg, value: &'a OsStr) -> Vec<&'a Path> {
    let name = argument.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
    let text = value.to_str().unwrap_or_default();
    match name {
        "IDS" => Vec::from_iter(text.strip_prefix('@').map(Path::new)),
        // An engine's script and its data are among the words of its command.
        "COMMAND" => {
            let words = text.split([' ', '=', '\'', '"']).chain(text.split(['\'', '"']));
            words.map(Path::new).filter(|word| word.is_file()).collect()
        }
        "MODEL" | "OTHER" | "HEAD" | "FILE" | "LAUNCH" => vec![Path::new(value)],
        _ if argument.get_value_hint() == ValueHint::AnyPath => vec![Path::new(value)],
        _ => Vec::new(),
    }
}
