//! A child process that does not outlive us, and whose last words are kept.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use layerdiff_report::wording::{escaped, shortened};

use self::system::ProcessGroup;
pub(crate) use self::system::in_shell;

const KEPT_BYTES: usize = 16 << 10;
const KEPT_LINES: usize = 12;
/// How often a process is asked whether it has ended.
pub(crate) const POLL: Duration = Duration::from_millis(10);
/// Something that left the process group may hold stderr open for good.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(crate) struct Process {
    child: Child,
    group: ProcessGroup,
    stderr: Arc<Mutex<VecDeque<u8>>>,
    listener: JoinHandle<()>,
}

impl Process {
    pub fn start(command: &mut Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let (group, mut child) =
            ProcessGroup::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((input, output), mut errors) = pipes.expect("all three are piped");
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

    /// Ends the process and all that it started, and gives the end of its stderr.
    pub fn finish(&mut self) -> String {
        self.kill();
        within(LAST_WORDS, || self.listener.is_finished().then_some(()));
        let mut kept = self.stderr.lock().unwrap_or_else(PoisonError::into_inner);
        String::from_utf8_lossy(kept.make_contiguous()).into_owned()
    }

    /// The same, as its last few lines.
    pub fn stop(&mut self) -> Vec<String> {
        let text = self.finish();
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

#[cfg(unix)]
mod system {
    use std::io;
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};

    pub fn in_shell(line: &str) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", line]);
        shell
    }

    /// A process group, led by a shell that kills it once its stdin closes.
    ///
    /// The system closes that pipe however we end, so Ctrl-C and even SIGKILL need no signal handler.
    pub struct ProcessGroup(Child);

    impl ProcessGroup {
        pub fn spawn(command: &mut Command) -> io::Result<(Self, Child)> {
            let mut leader = in_shell("trap '' HUP INT QUIT TERM TTIN TTOU; read -r _; kill -s KILL 0");
            leader.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            let group = Self(leader.spawn()?);
            let child = command.process_group(group.0.id().cast_signed()).spawn()?;
            Ok((group, child))
        }

        pub fn kill(&mut self) {
            // Waiting closes its stdin first.
            let _ = self.0.wait();
        }
    }

    impl Drop for ProcessGroup {
        fn drop(&mut self) {
            self.kill();
        }
    }
}

#[cfg(windows)]
mod system {
    use std::io;
    use std::os::windows::io::AsRawHandle;
    use std::os::windows::process::CommandExt;
    use std::process::{Child, Command};

    use win32job::{ExtendedLimitInfo, Job};

    pub fn in_shell(line: &str) -> Command {
        let mut shell = Command::new("cmd");
        // cmd does not undo the escapes of an ordinary argument. With /S it strips the outer quotes and no others.
        shell.args(["/D", "/S", "/C"]).raw_arg(format!("\"{line}\""));
        shell
    }

    /// A job object, whose processes the system kills once it is closed, which it is however we end.
    pub struct ProcessGroup(Option<Job>);

    impl ProcessGroup {
        pub fn spawn(command: &mut Command) -> io::Result<(Self, Child)> {
            let job = Job::create_with_limit_info(ExtendedLimitInfo::new().limit_kill_on_job_close())?;
            let mut child = command.spawn()?;
            if let Err(cause) = job.assign_process(child.as_raw_handle() as isize) {
                let _ = child.kill();
                return Err(cause.into());
            }
            Ok((Self(Some(job)), child))
        }

        pub fn kill(&mut self) {
            drop(self.0.take());
        }
    }
}
