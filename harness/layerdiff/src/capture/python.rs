//! The Python that captures a graph.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use crate::process::Process;

const VARIABLE: &str = "LAYERDIFF_PYTHON";
const ON_PATH: [&str; 2] = ["python3", "python"];
const SCRIPT: &str = include_str!("start.py");
const TO_DESCRIBE: Duration = Duration::from_secs(60);
/// The largest models take about a minute.
const TO_CAPTURE: Duration = Duration::from_secs(20 * 60);

/// An interpreter that has layerdiff's package, transformers and torch.
pub(super) struct Python {
    pub program: OsString,
    /// Differs whenever one of those packages does.
    pub packages: Vec<u8>,
}

impl Python {
    /// The `chosen` one, or that of the environment variable, or the first of the [usual ones](usual) that will do.
    ///
    /// The error says why each of them will not.
    pub fn find(chosen: Option<&OsStr>) -> Result<Self, String> {
        let chosen =
            chosen.map(OsStr::to_owned).or_else(|| env::var_os(VARIABLE).filter(|name| !name.is_empty()));
        let mut problems = Vec::new();
        for program in chosen.map_or_else(usual, |program| vec![program]) {
            match run(&program, &["describe".as_ref()], TO_DESCRIBE) {
                Ok(packages) if !packages.is_empty() => return Ok(Self { program, packages }),
                Ok(_) => problems.push(format!("{}: it is not Python", program.display())),
                Err(problem) => problems.push(format!("{}: {problem}", program.display())),
            }
        }
        Err(problems.join("; "))
    }

    /// Runs `layerdiff.graph` with these arguments. The error is its last line.
    pub fn capture(&self, arguments: &[&OsStr]) -> Result<(), String> {
        run(&self.program, &[&["capture".as_ref()], arguments].concat(), TO_CAPTURE).map(drop)
    }
}

/// The interpreters on the PATH, and then that of the environment which pip installed this program in.
fn usual() -> Vec<OsString> {
    let beside =
        env::current_exe().map(|own| own.with_file_name("python").with_extension(env::consts::EXE_EXTENSION));
    let beside = beside.ok().filter(|python| python.is_file());
    ON_PATH.map(OsString::from).into_iter().chain(beside.map(OsString::from)).collect()
}

/// Gives the start of what the script prints.
fn run(program: &OsStr, arguments: &[&OsStr], patience: Duration) -> Result<Vec<u8>, String> {
    const KEPT_BYTES: u64 = 1 << 16;
    let mut command = Command::new(program);
    command.args(["-c", SCRIPT]).args(arguments);
    let (mut process, input, mut output) =
        Process::start(&mut command).map_err(|cause| format!("it cannot be started, {cause}"))?;
    // A question, as transformers asks before it runs a checkpoint's code, gets no answer.
    drop(input);
    let reader = thread::spawn(move || {
        let mut start = Vec::new();
        let _ = output.by_ref().take(KEPT_BYTES).read_to_end(&mut start);
        let _ = std::io::copy(&mut output, &mut std::io::sink());
        start
    });
    let status = process.wait(patience);
    let errors = process.finish();
    let last = errors.lines().map(str::trim).rfind(|line| !line.is_empty());
    match (status, last) {
        (None, _) => Err(format!("it did not end within {} seconds", patience.as_secs())),
        (Some(status), _) if status.success() => Ok(reader.join().unwrap_or_default()),
        (Some(status), Some(last)) if status.code().is_some() => {
            Err(last.trim_start_matches("error: ").to_owned())
        }
        (Some(status), _) => Err(format!("it ended with {status}")),
    }
}
