//! A child process that does not outlive us, and whose last words are kept.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::wording::{escaped, shortened};

const KEPT_BYTES: usize = 16 << 10;
const KEPT_LINES: usize = 12;
/// How often a process is asked whether it has ended.
pub(super) const POLL: Duration = Duration::from_millis(10);
/// Something that left the process group may hold stderr open for good.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(super) struct Process {
    child: Child,
    group: Group,
    stderr: Arc<Mutex<VecDeque<u8>>>,
    listener: JoinHandle<()>,
}

impl Process {
    pub fn start(command: &mut Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let group = Group::around(command)?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (Some(input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let stderr = Arc::new(Mutex::new(VecDeque::new()));
        let kept = stderr.clone();
        let listener = thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = errors.read(&mut chunk) {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                kept.extend(&chunk[..length]);
                let excess = kept.len().saturating_sub(KEPT_BYTES);
                kept.drain(..excess);
            }
        });
        Ok((Self { child, group, stderr, listener }, input, output))
    }

    /// How the process ended, if it does so within `patience`.
    pub fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        within(patience, || self.child.try_wait().ok().flatten())
    }

    /// Ends the process and all that it started, and gives its last lines on stderr.
    pub fn stop(&mut self) -> Vec<String> {
        self.kill();
        within(LAST_WORDS, || self.listener.is_finished().then_some(()));
        let mut kept = self.stderr.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(kept.make_contiguous());
        // A progress bar draws each state over the one before.
        let shown = text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
        let lines = Vec::from_iter(shown.map(|line| escaped(&shortened(line.trim_end()))));
        lines[lines.len().saturating_sub(KEPT_LINES)..].to_vec()
    }

    fn kill(&mut self) {
        self.group.kill();
        // Both fail only if the process is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn within<T>(patience: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        match ask() {
            None if started.elapsed() < patience => thread::sleep(POLL),
            answer => return answer,
        }
    }
}

/// A process group, led by a shell that kills it once its stdin closes.
///
/// The system closes that pipe however we end, so Ctrl-C and even SIGKILL need no signal handler.
struct Group(Option<Child>);

impl Group {
    #[cfg(unix)]
    fn around(command: &mut Command) -> io::Result<Self> {
        use std::os::unix::process::CommandExt;

        let mut leader = Command::new("/bin/sh");
        leader
            .args(["-c", "trap '' HUP INT QUIT TERM TTIN TTOU; read -r _; kill -s KILL 0"])
            .process_group(0);
        let leader = leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        command.process_group(leader.id().cast_signed());
        Ok(Self(Some(leader)))
    }

    #[cfg(not(unix))]
    fn around(_: &mut Command) -> io::Result<Self> {
        Ok(Self(None))
    }

    fn kill(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.0.take().map(|mut leader| leader.wait());
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}
