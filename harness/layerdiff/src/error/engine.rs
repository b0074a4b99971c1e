//! What can go wrong in a whole engine.

/// Why an engine did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    /// The engine does not offer this.
    #[error("the engine does not support an operation that every engine needs; implement step and reset")]
    Unsupported,
    /// It cannot step until more of its set-up has run.
    #[error("the engine is not ready to step; have it finish its set-up first")]
    NotReady,
    /// It failed, or broke the rules of [`Engine`](crate::Engine).
    #[error("the engine failed: {0}")]
    Failed(String),
    /// A child process failed, and has been stopped.
    #[error("the engine {problem}{}", quoted(stderr))]
    Stopped {
        /// What it did, and when.
        problem: String,
        /// Its last lines on stderr, with control characters escaped.
        stderr: Vec<String>,
    },
}

fn quoted(stderr: &[String]) -> String {
    if stderr.is_empty() {
        "; its stderr was empty".to_owned()
    } else {
        format!("; its last stderr:\n  {}", stderr.join("\n  "))
    }
}
