//! An engine in another process, driven over its stdin and stdout.

use std::io::{BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use layerdiff_report::wording::{escaped, shortened};
use serde::Serialize;

use super::protocol::{self, ProtocolError, Reply};
use super::{BatchRequest, Engine, EngineError, EngineInfo, StepRequest, Tap};
use crate::process::{self, POLL, Process};

/// How long a process gets to end by itself, and its last reply to arrive once it has.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Request<'a> {
    Hello { protocol: u32 },
    Step(&'a StepRequest<'a>),
    Batch(&'a BatchRequest<'a>),
    Free { slot: usize },
    Reset,
    Snapshot,
    Rollback { position: usize },
    Action { name: &'a str },
    Memory,
    Draft { tokens: &'a [u32], count: usize },
    Generate { prompt: &'a [u32], count: usize },
}

impl Request<'_> {
    /// When something happened, if it did while this was under way.
    fn moment(&self) -> String {
        match self {
            Self::Hello { .. } => "while it started".to_owned(),
            Self::Step(step) => {
                format!("in a {} step of width {} at position {}", step.path, step.tokens.len(), step.start)
            }
            Self::Batch(batch) => {
                format!("in a batch of {} tokens in {} sequences", batch.tokens.len(), batch.sequences.len())
            }
            Self::Free { slot } => format!("while it freed slot {slot}"),
            Self::Reset => "in a reset".to_owned(),
            Self::Snapshot => "in a snapshot".to_owned(),
            Self::Rollback { position } => format!("in a rollback to position {position}"),
            Self::Action { name } => format!("in the set-up step {:?}", shortened(name)),
            Self::Memory => "while it measured its memory".to_owned(),
            Self::Draft { .. } => "while it drafted".to_owned(),
            Self::Generate { .. } => "while it generated".to_owned(),
        }
    }
}

/// A request to write and its reply to read. Either can block for good, so a thread of its own does both.
type Exchange = Box<dyn FnOnce(&mut ChildStdin, &mut BufReader<ChildStdout>) + Send>;
/// Takes one field of a reply, if the reply has it.
type Take<T> = fn(Reply) -> Option<T>;
/// Reads one kind of reply.
type ReadReply<T> = fn(&mut BufReader<ChildStdout>) -> Result<T, ProtocolError>;

/// A program that speaks the [`protocol`]. Dropping it ends the program and all that it started.
pub struct ChildEngine {
    process: Process,
    /// Dropping it closes the program's stdin.
    exchanges: Option<Sender<Exchange>>,
    timeout: Duration,
    info: EngineInfo,
}

impl ChildEngine {
    /// Runs `command` in the system's shell. Each reply, the first included, may take `timeout`.
    pub fn shell(command: &str, timeout: Duration) -> Result<Self, EngineError> {
        Self::start(&mut process::in_shell(command), timeout)
    }

    /// Starts `command`. Each reply, the first included, may take `timeout`.
    pub fn start(command: &mut Command, timeout: Duration) -> Result<Self, EngineError> {
        let (process, mut input, output) = Process::start(command).map_err(|cause| {
            EngineError::Failed(format!("cannot start {}: {cause}", command.get_program().display()))
        })?;
        let mut output = BufReader::with_capacity(1 << 16, output);
        let (exchanges, pending) = mpsc::channel::<Exchange>();
        thread::spawn(move || pending.iter().for_each(|exchange| exchange(&mut input, &mut output)));
        let mut engine = Self { process, exchanges: Some(exchanges), timeout, info: EngineInfo::default() };
        engine.info = engine.send(&Request::Hello { protocol: protocol::VERSION }, protocol::read_hello)?;
        Ok(engine)
    }

    /// Sends `request`, and waits for the reply. If none comes, the program is stopped.
    fn send<T: Send + 'static>(&mut self, request: &Request, read: ReadReply<T>) -> Result<T, EngineError> {
        let line = serde_json::to_string(request).expect("a request is plain data") + "\n";
        let (replied, reply) = mpsc::channel();
        let exchange: Exchange = Box::new(move |input, output| {
            // If the process no longer reads, what it has printed tells more than the broken pipe does.
            let _ = input.write_all(line.as_bytes());
            let _ = replied.send(read(output));
        });
        if self.exchanges.as_ref().is_none_or(|exchanges| exchanges.send(exchange).is_err()) {
            return Err(EngineError::Failed("it has been stopped".to_owned()));
        }
        let (started, mut has_ended) = (Instant::now(), false);
        let problem = loop {
            // What the process started may keep its stdout open after it has ended.
            match reply.recv_timeout(if has_ended { GRACE } else { POLL }) {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(problem)) => break problem,
                Err(RecvTimeoutError::Timeout) if !has_ended => {}
                Err(_) => break ProtocolError::Closed,
            }
            has_ended = self.process.wait(Duration::ZERO).is_some();
            if !has_ended && started.elapsed() >= self.timeout {
                self.process.stop();
                let chatter = match reply.recv_timeout(GRACE) {
                    Ok(Err(ProtocolError::OnlyChatter(line))) => format!("printed {line:?}, but "),
                    _ => String::new(),
                };
                let seconds = self.timeout.as_secs_f64();
                let problem = format!("{chatter}gave no reply for {seconds} s (--timeout sets that)");
                return Err(self.stop(request, &problem));
            }
        };
        let has_closed = matches!(problem, ProtocolError::Closed | ProtocolError::OnlyChatter(_));
        let problem = match (has_closed.then(|| self.process.wait(GRACE)).flatten(), problem) {
            (Some(status), ProtocolError::OnlyChatter(line)) => {
                format!("printed {line:?}, which is no reply, and ended ({status})")
            }
            (Some(status), _) => format!("ended ({status})"),
            (None, problem) => problem.to_string(),
        };
        Err(self.stop(request, &problem))
    }

    /// Sends `request`, and takes from the reply the `field` that it calls for.
    fn ask<T>(&mut self, request: &Request, field: &str, take: Take<T>) -> Result<T, EngineError> {
        let problem = match self.send(request, protocol::read_reply)? {
            Reply { unsupported: true, .. } => return Err(EngineError::Unsupported),
            Reply { not_ready: true, .. } => return Err(EngineError::NotReady),
            Reply { error: Some(error), .. } => format!("reported {}", escaped(&shortened(&error))),
            reply => match take(reply) {
                Some(value) => return Ok(value),
                None => format!("gave a reply without {field:?}"),
            },
        };
        Err(self.stop(request, &problem))
    }

    fn tell(&mut self, request: &Request) -> Result<(), EngineError> {
        self.ask(request, "", |_| Some(()))
    }

    fn stop(&mut self, request: &Request, problem: &str) -> EngineError {
        self.exchanges = None;
        let problem = format!("failed {}: it {problem}", request.moment());
        EngineError::Stopped { problem, stderr: self.process.stop() }
    }
}

impl Drop for ChildEngine {
    fn drop(&mut self) {
        if self.exchanges.take().is_some() {
            self.process.wait(GRACE);
        }
    }
}

impl Engine for ChildEngine {
    fn describe(&self) -> EngineInfo {
        self.info.clone()
    }

    fn step(&mut self, request: &StepRequest) -> Result<Vec<Tap>, EngineError> {
        self.ask(&Request::Step(request), "taps", |reply| Some(reply.taps).filter(|taps| !taps.is_empty()))
    }

    fn batch(&mut self, request: &BatchRequest) -> Result<Vec<Tap>, EngineError> {
        self.ask(&Request::Batch(request), "taps", |reply| Some(reply.taps).filter(|taps| !taps.is_empty()))
    }

    fn free(&mut self, slot: usize) -> Result<(), EngineError> {
        self.tell(&Request::Free { slot })
    }

    fn reset(&mut self) -> Result<(), EngineError> {
        self.tell(&Request::Reset)
    }

    fn snapshot(&mut self) -> Result<(), EngineError> {
        self.tell(&Request::Snapshot)
    }

    fn rollback(&mut self, position: usize) -> Result<usize, EngineError> {
        self.ask(&Request::Rollback { position }, "position", |reply| reply.position)
    }

    fn action(&mut self, name: &str) -> Result<(), EngineError> {
        self.tell(&Request::Action { name })
    }

    fn memory(&mut self) -> Result<u64, EngineError> {
        self.ask(&Request::Memory, "bytes", |reply| reply.bytes)
    }

    fn draft(&mut self, tokens: &[u32], count: usize) -> Result<Vec<u32>, EngineError> {
        self.ask(&Request::Draft { tokens, count }, "tokens", |reply| reply.tokens)
    }

    fn generate(&mut self, prompt: &[u32], count: usize) -> Result<Vec<u32>, EngineError> {
        self.ask(&Request::Generate { prompt, count }, "tokens", |reply| reply.tokens)
    }
}
