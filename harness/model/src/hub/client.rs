//! The two requests that we make of the Hub: a repository's newest commit, and one file of a commit.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{home, variable};
use crate::ModelError;

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT_SECONDS: u32 = 60;
/// How often a transfer that breaks off is taken up again.
const RETRIES: usize = 3;

#[derive(Clone, Debug)]
pub struct Client {
    id: String,
    agent: Agent,
}

impl Client {
    pub fn new(id: &str) -> Self {
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let timeout = Some(Duration::from_secs(seconds.unwrap_or(TIMEOUT_SECONDS).into()));
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is a long C build")]
        let ciphers = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(ciphers));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("layerdiff/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            // Large files redirect to a storage host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Self { id: id.to_owned(), agent: config.build().into() }
    }

    /// The head of the main branch, or `None` if there is no such repository or it lacks `file`.
    pub fn newest_commit(&self, file: &str) -> Result<Option<String>, ModelError> {
        let Some(response) = self.request(Method::HEAD, "main", file, 0)? else { return Ok(None) };
        let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        // It becomes a folder's name.
        match commit
            .filter(|commit| !commit.is_empty() && commit.bytes().all(|digit| digit.is_ascii_hexdigit()))
        {
            Some(commit) => Ok(Some(commit.to_owned())),
            None => Err(self.error("the server named no commit for it; check HF_ENDPOINT and any proxy")),
        }
    }

    /// Completes `out`, which may hold the file's beginning. `false` if the commit has no such file.
    pub fn download(&self, commit: &str, file: &str, out: &mut File) -> Result<bool, ModelError> {
        let failed = |cause| {
            self.error(format!("the download of its {file} broke off ({cause}); run again to resume"))
        };
        let mut retries = 0..RETRIES;
        loop {
            let held = out.metadata().map_err(failed)?.len();
            let Some(response) = self.request(Method::GET, commit, file, held)? else { return Ok(false) };
            let first = if response.status() == StatusCode::PARTIAL_CONTENT { held } else { 0 };
            match save(response.into_body(), file, first, out) {
                Ok(()) => return Ok(true),
                Err(cause) if retries.next().is_none() => return Err(failed(cause)),
                Err(_) => {}
            }
        }
    }

    /// Asks for `file` from byte `first` on. The answer may hold the whole file all the same.
    fn request(
        &self,
        method: Method,
        revision: &str,
        file: &str,
        first: u64,
    ) -> Result<Option<Response<Body>>, ModelError> {
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            return Err(
                self.error(format!("its {file} is not in the cache; unset HF_HUB_OFFLINE to download it"))
            );
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| ENDPOINT.to_owned());
        let url = format!("{}/{}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'), self.id);
        let mut request = Request::builder().method(&method).uri(url);
        if let Some(token) = variable("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok()) {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        if first > 0 {
            request = request.header(header::RANGE, format!("bytes={first}-"));
        }
        let request = request.body(()).map_err(|cause| {
            self.error(format!(
                "the request for its {file} is malformed ({cause}); check HF_TOKEN and HF_ENDPOINT"
            ))
        })?;
        let response = self.agent.run(request).map_err(|cause| {
            self.error(format!(
                "the Hugging Face Hub cannot be reached ({cause}); check the name and the connection"
            ))
        })?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(Some(response)),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::RANGE_NOT_SATISFIABLE if first > 0 => self.request(method, revision, file, 0),
            // The Hub also answers so for a model that does not exist.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.error(format!(
                "the Hugging Face Hub denies access to its {file}; check the name, or set HF_TOKEN if the model \
                 is gated or private"
            ))),
            status => Err(self.error(format!("the Hugging Face Hub answers {status} for its {file}; try later"))),
        }
    }

    pub fn unwritable(&self, path: &Path, cause: &io::Error) -> ModelError {
        self.error(format!("{} cannot be written ({cause}); set HF_HOME to another folder", path.display()))
    }

    pub fn error(&self, problem: impl Into<String>) -> ModelError {
        ModelError::Hub { id: self.id.clone(), problem: problem.into() }
    }
}

/// Writes `body` from byte `first` on. The bar is drawn only if stderr is a terminal.
fn save(body: Body, file: &str, first: u64, out: &mut File) -> io::Result<()> {
    out.set_len(first)?;
    out.seek(SeekFrom::Start(first))?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = ProgressBar::new(first.saturating_add(body.content_length().unwrap_or(0)))
        .with_style(style.map_err(io::Error::other)?)
        .with_message(file.to_owned())
        .with_position(first)
        .with_finish(ProgressFinish::AndClear);
    io::copy(&mut bar.wrap_read(body.into_reader()), out)?;
    out.sync_all()
}
