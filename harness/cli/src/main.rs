//! The `layerdiff` program: arguments and printing.

mod allocator;
mod answer;
mod commands;
mod invocation;
mod options;
mod overwrites;
mod progress;
mod terminal;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use layerdiff::{Error, Verdict};

use crate::answer::Answer;
use crate::commands::CommandLine;
use crate::invocation::Given;
use crate::terminal::{COULD_NOT_RUN, complain};

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { layerdiff::wgpu::quiet_headless_mesa() };
    let matches = CommandLine::command().get_matches();
    let arguments = CommandLine::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    #[cfg(unix)]
    if let Err(error) = terminal::clean_up_on_signals() {
        return ExitCode::from(complain(&format!("cannot handle signals: {error}"), false));
    }
    // Handing each small op to another thread, and sleeping until it is done, would take longer than the op.
    // If the threads cannot be started, rayon says so when they are first needed.
    let _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();
    // A bug of ours is no verdict on the user's engine.
    let code = std::panic::catch_unwind(AssertUnwindSafe(|| run(arguments, &matches)));
    ExitCode::from(code.unwrap_or(COULD_NOT_RUN))
}

/// Runs the command and prints its answer. It gives the exit code.
fn run(arguments: CommandLine, matches: &ArgMatches) -> u8 {
    let command = CommandLine::command();
    let given = Given::of(&command, matches);
    let answer = overwrites::refuse(&command, matches).and_then(|()| arguments.command.run(&given));
    let code = match &answer {
        Err(error) => complain(&error.to_string(), matches!(error, Error::Engine(_))),
        Ok(Answer { error: Some(error), .. }) => complain(error, true),
        Ok(Answer { verdict: Verdict::Pass, .. }) => 0,
        Ok(Answer { verdict: Verdict::Fail, .. }) => 1,
        Ok(Answer { verdict: Verdict::Inconclusive | Verdict::Skipped, .. }) => 3,
    };
    let (text, json) = match answer {
        Ok(Answer { text, json, .. }) => (text, json),
        Err(error) => (String::new(), serde_json::json!({ "error": error.to_string() })),
    };
    match terminal::print(&if arguments.json { format!("{json:#}\n") } else { text }) {
        Ok(()) => code,
        Err(error) => complain(&format!("cannot print the result: {error}"), false),
    }
}
