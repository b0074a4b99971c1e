//! What the program prints, and how it ends when it is told to.

use std::io::{self, ErrorKind, Write};

use clap::builder::styling::AnsiColor;
use layerdiff::Verdict;
use layerdiff_report::wording::escaped;

/// The exit code of a command that reached no verdict.
pub const COULD_NOT_RUN: u8 = 2;
pub const COLUMNS: usize = 100;
const COLOURS: [(Verdict, AnsiColor); 3] = [
    (Verdict::Pass, AnsiColor::Green),
    (Verdict::Fail, AnsiColor::Red),
    (Verdict::Inconclusive, AnsiColor::Yellow),
];

/// Prints `text`. On a terminal, and without `NO_COLOR`, each verdict is coloured.
pub fn print(text: &str) -> io::Result<()> {
    let styled = |line: &str| {
        let coloured = COLOURS.iter().find_map(|(verdict, colour)| {
            let (word, style) = (verdict.to_string(), colour.on_default().bold());
            Some(format!("{style}{word}{style:#}  {}", line.strip_prefix(&word)?.strip_prefix("  ")?))
        });
        coloured.unwrap_or_else(|| line.to_owned())
    };
    let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let written = if has_colour {
        anstream::stdout().write_all(text.split_inclusive('\n').map(styled).collect::<String>().as_bytes())
    } else {
        io::stdout().write_all(text.as_bytes())
    };
    // A reader that has seen enough does not change the verdict.
    written.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// A line of a list, with `text` wrapped in a column of its own.
pub fn entry(name: &str, column: usize, text: &str) -> String {
    let (first, rest) = (format!("{:column$}", format!("{name} ")), " ".repeat(column));
    let options = textwrap::Options::new(COLUMNS).initial_indent(&first).subsequent_indent(&rest);
    textwrap::fill(&escaped(text), options) + "\n"
}

/// Prints `error`, and gives the exit code for it. If it `has_quote`, it goes on with the last lines of an engine's
/// stderr, which stay lines of their own.
pub fn complain(error: &str, has_quote: bool) -> u8 {
    let lines = if has_quote { error.lines().map(escaped).collect() } else { vec![escaped(error)] };
    // If stderr is gone too, the exit code is all that is left.
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    COULD_NOT_RUN
}

/// Makes Ctrl-C, `kill`, a closed terminal and `ulimit -t` remove the files that are half written, and then end the
/// program as they would have. A write past `ulimit -f` fails like one to a full disk.
#[cfg(unix)]
pub fn clean_up_on_signals() -> io::Result<()> {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU, SIGXFSZ};

    // An engine that we start would inherit an ignored signal, but not a handler that does nothing.
    signal_hook::flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
    let heeded =
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = signal_hook::iterator::Signals::new(heeded)?;
    let wait = move || {
        for signal in signals.forever() {
            layerdiff_trace::WholeFile::discard_all(|| {
                drop(signal_hook::low_level::emulate_default_handler(signal))
            });
        }
    };
    std::thread::Builder::new().spawn(wait).map(drop)
}

/// As under `nohup`, where a handler would let the signal end the program after all.
#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes the current one to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
