//! The `layerdiff` program: arguments and printing.

mod arguments;
mod commands;
mod progress;
mod traces;
mod weights;

use std::io::{ErrorKind, Write};
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use clap::Parser;
use layerdiff::Verdict;

use crate::arguments::Arguments;

/// A run allocates and frees large tensors all the time, and the system's allocator unmaps each.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { layerdiff::wgpu::quiet_headless_mesa() };
    let arguments = Arguments::parse();
    // A bug of ours is no verdict on the user's engine.
    std::panic::catch_unwind(AssertUnwindSafe(|| run(arguments))).unwrap_or(ExitCode::from(COULD_NOT_RUN))
}

fn run(arguments: Arguments) -> ExitCode {
    let (text, code) = match commands::run(arguments.command) {
        Ok(answer) => {
            let code = match answer.verdict {
                Verdict::Pass => 0,
                Verdict::Fail => 1,
                Verdict::Inconclusive | Verdict::Skipped => 3,
            };
            (if arguments.json { format!("{:#}\n", answer.json) } else { answer.text }, code)
        }
        Err(error) => {
            complain(&error);
            let json = serde_json::json!({ "error": error.to_string() });
            (if arguments.json { format!("{json:#}\n") } else { String::new() }, COULD_NOT_RUN)
        }
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        // A reader that has seen enough does not change the verdict.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            complain(&format!("cannot print the result: {error}"));
            ExitCode::from(COULD_NOT_RUN)
        }
        _ => ExitCode::from(code),
    }
}

fn complain(error: &dyn std::fmt::Display) {
    // If stderr is gone too, the exit code is all that is left.
    let _ = writeln!(std::io::stderr(), "error: {error}");
}
