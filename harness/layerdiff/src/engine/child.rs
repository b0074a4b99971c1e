//! An engine in another process, driven over its stdin and stdout.

use std::io::{BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use layerdiff_report::wording::{escaped, shortened};
use serde::Serialize;

use super::process::{self, POLL, Process};
use super::protocol::{self, ProtocolError, Reply};
use super::{Engine, EngineError, EngineInfo, StepRequest, Tap};

/// How long a process gets to end by itself, and its last reply to arrive once it has.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Request<'a> {
    Hello { protocol: u32 },
    Step(&'a StepRequest<'a>),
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

enum Answer {
    Hello(EngineInfo),
    Reply(Reply),
}

/// A program that speaks the [`protocol`]. Dropping it ends the program and all that it started.
pub struct ChildEngine {
    process: Process,
    /// Dropping it closes the program's stdin.
    requests: Option<Sender<Vec<u8>>>,
    answers: Receiver<Result<Answer, ProtocolError>>,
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
        let (process, input, output) = Process::start(command).map_err(|cause| {
            EngineError::Failed(format!("cannot start {}: {cause}", command.get_program().display()))
        })?;
        let ((requests, pending), (answered, answers)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || converse(input, output, &pending, &answered));
        let mut engine =
            Self { process, requests: Some(requests), answers, timeout, info: EngineInfo::default() };
        if let Answer::Hello(info) = engine.exchange(&Request::Hello { protocol: protocol::VERSION })? {
            engine.info = info;
        }
        Ok(engine)
    }

    fn exchange(&mut self, request: &Request) -> Result<Answer, EngineError> {
        let mut line = serde_json::to_vec(request).expect("a request is plain data");
        line.push(b'\n');
        if self.requests.as_ref().is_none_or(|requests| requests.send(line).is_err()) {
            return Err(EngineError::Failed("it has been stopped".to_owned()));
        }
        let (started, mut has_ended) = (Instant::now(), false);
        let problem = loop {
            // What the process started may keep its stdout open after it has ended.
            match self.answers.recv_timeout(if has_ended { GRACE } else { POLL }) {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(problem)) => break problem,
                Err(RecvTimeoutError::Timeout) if !has_ended => {}
                Err(_) => break ProtocolError::Closed,
            }
            has_ended = self.process.wait(Duration::ZERO).is_some();
            if !has_ended && started.elapsed() >= self.timeout {
                return Err(self.give_up(request));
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
    fn ask<T>(
        &mut self,
        request: &Request,
        field: &str,
        take: fn(Reply) -> Option<T>,
    ) -> Result<T, EngineError> {
        let problem = match self.exchange(request)? {
            Answer::Reply(Reply { unsupported: true, .. }) => return Err(EngineError::Unsupported),
            Answer::Reply(Reply { not_ready: true, .. }) => return Err(EngineError::NotReady),
            Answer::Reply(Reply { error: Some(error), .. }) => {
                format!("reported {}", escaped(&shortened(&error)))
            }
            Answer::Reply(reply) => match take(reply) {
                Some(value) => return Ok(value),
                None => format!("gave a reply without {field:?}"),
            },
            Answer::Hello(_) => unreachable!("only the first request is answered with a hello"),
        };
        Err(self.stop(request, &problem))
    }

    fn tell(&mut self, request: &Request) -> Result<(), EngineError> {
        self.ask(request, "", |_| Some(()))
    }

    fn give_up(&mut self, request: &Request) -> EngineError {
        self.process.stop();
        let chatter = match self.answers.recv_timeout(GRACE) {
            Ok(Err(ProtocolError::OnlyChatter(line))) => format!("printed {line:?}, but "),
            _ => String::new(),
        };
        let seconds = self.timeout.as_secs_f64();
        self.stop(request, &format!("{chatter}gave no reply for {seconds} s (--timeout sets that)"))
    }

    fn stop(&mut self, request: &Request, problem: &str) -> EngineError {
        self.requests = None;
        let problem = format!("failed {}: it {problem}", request.moment());
        EngineError::Stopped { problem, stderr: self.process.stop() }
    }
}

/// Writes and reads on a thread of its own, since either can block for good.
fn converse(
    mut input: ChildStdin,
    output: ChildStdout,
    requests: &Receiver<Vec<u8>>,
    answers: &Sender<Result<Answer, ProtocolError>>,
) {
    let mut output = BufReader::with_capacity(1 << 16, output);
    for (index, line) in requests.iter().enumerate() {
        // If the process no longer reads, what it has printed tells more than the broken pipe does.
        let _ = input.write_all(&line);
        let answer = match index {
            0 => protocol::read_hello(&mut output).map(Answer::Hello),
            _ => protocol::read_reply(&mut output).map(Answer::Reply),
        };
        if answers.send(answer).is_err() {
            break;
        }
    }
}

impl Drop for ChildEngine {
    fn drop(&mut self) {
        if self.requests.take().is_some() {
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
