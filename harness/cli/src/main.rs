//! The `layerdiff` program: arguments and printing.

mod allocator;
mod answer;
mod commands;
mod options;
mod overwrites;
mod progress;
mod terminal;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use layerdiff::{Error, Verdict};

use crate::commands::CommandLine;
use crate::terminal::{complain, complain_with_quote};

const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { layerdiff::wgpu::quiet_headless_mesa() };
    let matches = CommandLine::command().get_matches();
    let arguments = CommandLine::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    #[cfg(unix)]
    if let Err(error) = terminal::clean_up_on_signals() {
        complain(&format!("cannot handle signals: {error}"));
        return ExitCode::from(COULD_NOT_RUN);
    }
    // Handing each small op to another thread, and sleeping until it is done, would take longer than the op.
    // If the threads cannot be started, rayon says so when they are first needed.
    let _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();
    // A bug of ours is no verdict on the user's engine.
    std::panic::catch_unwind(AssertUnwindSafe(|| run(arguments, &matches)))
        .unwrap_or(ExitCode::from(COULD_NOT_RUN))
}

fn run(arguments: CommandLine, matches: &ArgMatches) -> ExitCode {
    let answer = overwrites::refuse(&CommandLine::command(), matches).and_then(|()| arguments.command.run());
    let (text, code) = match answer {
        Ok(answer) => {
            let code = match answer.verdict {
                _ if let Some(error) = &answer.error => {
                    complain_with_quote(error);
                    COULD_NOT_RUN
                }
                Verdict::Pass => 0,
                Verdict::Fail => 1,
                Verdict::Inconclusive | Verdict::Skipped => 3,
            };
            (if arguments.json { format!("{:#}\n", answer.json) } else { answer.text }, code)
        }
        Err(error) => {
            if let Error::Engine(_) = error {
                complain_with_quote(&error.to_string());
            } else {
                complain(&error);
            }
            let json = serde_json::json!({ "error": error.to_string() });
            (if arguments.json { format!("{json:#}\n") } else { String::new() }, COULD_NOT_RUN)
        }
    };
    if let Err(error) = terminal::print(&text) {
        complain(&format!("cannot print the result: {error}"));
        return ExitCode::from(COULD_NOT_RUN);
    }
    ExitCode::from(code)
}
