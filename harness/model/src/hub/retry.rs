//! Tries a request again after a transient failure.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode, header};

const MAX_RETRIES: u32 = 4;
/// Each further retry waits twice as long, unless the server says how long to wait.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// If a server asks for a longer wait, the user is told so at once.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// One attempt that failed.
pub struct RequestFailure {
    /// What happened, and what to do.
    problem: String,
    is_transient: bool,
    /// How long to wait, if that is known.
    wait: Option<Duration>,
}

/// A failure is permanent unless it is known to be transient.
impl From<String> for RequestFailure {
    fn from(problem: String) -> Self {
        Self { problem, is_transient: false, wait: None }
    }
}

impl RequestFailure {
    /// A transfer that broke off after it had begun.
    pub fn interrupted(problem: String) -> Self {
        Self { problem, is_transient: true, wait: Some(Duration::ZERO) }
    }

    pub fn of_connection(problem: String, cause: &ureq::Error) -> Self {
        use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};

        let is_transient = match cause {
            // This is how a certificate is rejected.
            Io(cause) => cause.kind() != ErrorKind::InvalidData,
            Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_) => true,
            _ => false,
        };
        Self { problem, is_transient, wait: None }
    }

    pub fn of_answer(what: &str, status: StatusCode, headers: &HeaderMap) -> Self {
        let wait = headers.get(header::RETRY_AFTER).and_then(|value| wait_of(value.to_str().ok()?.trim()));
        let when = wait
            .filter(|wait| *wait > MAX_WAIT)
            .map_or("later".to_owned(), |wait| format!("again in {} s", wait.as_secs()));
        let is_transient = status.is_server_error()
            || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
        let problem = format!("the Hugging Face Hub answers {status} for its {what}; try {when}");
        Self { problem, is_transient, wait }
    }
}

/// `Retry-After` is a number of seconds or a date.
fn wait_of(value: &str) -> Option<Duration> {
    let until_date = || {
        let date = jiff::fmt::rfc2822::parse(value).ok()?.timestamp();
        Some(date.as_second().saturating_sub(jiff::Timestamp::now().as_second()).try_into().unwrap_or(0))
    };
    value.parse().ok().or_else(until_date).map(Duration::from_secs)
}

/// The first success of `attempt`, or its last problem.
pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, RequestFailure>) -> Result<T, String> {
    let mut usual_waits = (0..MAX_RETRIES).map(|retry| FIRST_WAIT * (1 << retry));
    loop {
        let failure = match attempt() {
            Ok(result) => return Ok(result),
            Err(failure) => failure,
        };
        match usual_waits.next().map(|usual| failure.wait.unwrap_or(usual)) {
            Some(wait) if failure.is_transient && wait <= MAX_WAIT => thread::sleep(wait),
            _ => return Err(failure.problem),
        }
    }
}
