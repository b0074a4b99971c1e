//! The requests that we make of the Hub: a revision's commit, its list of files, and one file.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment;
use super::id::{ModelId, is_hash, is_relative_path};
use super::retry::{RequestFailure, retrying};
use crate::ModelError;
use crate::folder::CONFIG;

/// What is escaped in one segment of a URL's path, and in a path of several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
const MAX_REDIRECTS: u32 = 10;

#[derive(Clone, Debug)]
pub struct Client {
    /// The model as the user named it.
    spec: String,
    /// The repository, as `owner/name`.
    repository: String,
    /// The error names a variable that holds no usable proxy, which matters only once a request is needed.
    agent: Result<Agent, String>,
}

impl Client {
    pub fn new(spec: &str, id: &ModelId) -> Self {
        let timeout = Some(environment::timeout());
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
        let agent = environment::proxy().map(|proxy| config.proxy(proxy).build().into());
        Self { spec: spec.to_owned(), repository: format!("{}/{}", id.owner, id.name), agent }
    }

    /// The commit that `revision` stands for, or `None` if there is no such revision or repository.
    ///
    /// It is read off the answer about a file where that has it, as some mirrors serve nothing but files.
    pub fn commit(&self, revision: &str, file: Option<&str>) -> Result<Option<String>, ModelError> {
        // The storage host that a large file redirects to knows no commits.
        let (file, redirects) = file.map_or((CONFIG, MAX_REDIRECTS), |large| (large, 0));
        let url = self.file_url(revision, file);
        let response = self.retrying(|| self.send(Method::HEAD, &url, file, 0, redirects))?;
        match response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok()) {
            Some(commit) if is_hash(commit) => Ok(Some(commit.to_owned())),
            _ if response.status().is_success() => {
                Err(self.error("the server named no commit for it; check HF_ENDPOINT and any proxy"))
            }
            _ => Ok(self.list(revision)?.map(|(commit, _)| commit)),
        }
    }

    /// The commit of a revision and its files, or `None` if there is no such revision or repository.
    pub fn list(&self, revision: &str) -> Result<Option<(String, Vec<String>)>, ModelError> {
        let revision = utf8_percent_encode(revision, SEGMENT);
        let url = format!("{}/api/models/{}/revision/{revision}", environment::endpoint(), self.repository);
        let text = self.retrying(|| {
            let response = self.send(Method::GET, &url, "list of files", 0, MAX_REDIRECTS)?;
            let text = response.status().is_success().then(|| response.into_body().read_to_string());
            text.transpose().map_err(|cause| {
                RequestFailure::interrupted(format!("its list of files broke off ({cause}); try again"))
            })
        })?;
        let parse = |text: String| {
            let answer: Value = serde_json::from_str(&text).ok()?;
            let commit = answer["sha"].as_str().filter(|commit| is_hash(commit))?.to_owned();
            let files = answer["siblings"].as_array()?.iter().filter_map(|file| file["rfilename"].as_str());
            Some((commit, files.filter(|file| is_relative_path(file)).map(str::to_owned).collect()))
        };
        let malformed =
            || self.error("the server's list of its files is malformed; check HF_ENDPOINT and any proxy");
        text.map(|text| parse(text).ok_or_else(malformed)).transpose()
    }

    /// Whether the commit has `file`, which is not downloaded.
    pub fn exists(&self, commit: &str, file: &str) -> Result<bool, ModelError> {
        let response = self.retrying(|| self.send(Method::HEAD, &self.file_url(commit, file), file, 0, 0))?;
        Ok(response.status() != StatusCode::NOT_FOUND)
    }

    /// Completes `out`, which may hold the file's beginning. `false` if the commit has no such file.
    pub fn download(&self, commit: &str, file: &str, out: &mut File) -> Result<bool, ModelError> {
        let failed = |cause: io::Error| match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                format!("its {file} cannot be saved ({cause}); make room, or set HF_HOME to another folder")
                    .into()
            }
            _ => RequestFailure::interrupted(format!(
                "the download of its {file} broke off ({cause}); run again to resume"
            )),
        };
        self.retrying(|| {
            let held = out.metadata().map_err(failed)?.len();
            let response = self.send(Method::GET, &self.file_url(commit, file), file, held, MAX_REDIRECTS)?;
            let first = match response.status() {
                StatusCode::OK => 0,
                StatusCode::PARTIAL_CONTENT => held,
                StatusCode::NOT_FOUND => return Ok(false),
                status => return Err(RequestFailure::of_answer(file, status, response.headers())),
            };
            save(response.into_body(), file, first, out).map(|()| true).map_err(failed)
        })
    }

    fn file_url(&self, revision: &str, file: &str) -> String {
        let (revision, file) = (utf8_percent_encode(revision, SEGMENT), utf8_percent_encode(file, PATH));
        format!("{}/{}/resolve/{revision}/{file}", environment::endpoint(), self.repository)
    }

    fn retrying<T>(&self, attempt: impl FnMut() -> Result<T, RequestFailure>) -> Result<T, ModelError> {
        retrying(attempt).map_err(|problem| self.error(problem))
    }

    /// Asks once for `url` from byte `first` on. The answer is a success, a redirect that was not followed, or 404.
    ///
    /// It may hold the whole file all the same. Messages call that `what`.
    fn send(
        &self,
        method: Method,
        url: &str,
        what: &str,
        first: u64,
        redirects: u32,
    ) -> Result<Response<Body>, RequestFailure> {
        if environment::is_offline() {
            return Err(format!("its {what} is not in the cache; unset HF_HUB_OFFLINE to download it").into());
        }
        let agent = self.agent.as_ref().map_err(|variable| {
            format!("{variable} holds no proxy that can be used; give an http, https or socks5 address")
        })?;
        let mut request = Request::builder().method(&method).uri(url);
        if let Some(token) = environment::token() {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if first > 0 {
            request = request.header(header::RANGE, format!("bytes={first}-"));
        }
        let request = request.body(()).map_err(|cause| {
            format!("the request for its {what} is malformed ({cause}); check HF_TOKEN and HF_ENDPOINT")
        })?;
        let response = agent.run(agent.configure_request(request).max_redirects(redirects).build()).map_err(|cause| {
            let problem = format!(
                "the Hugging Face Hub cannot be reached for its {what} ({cause}); check the name, the connection and any \
                 proxy, or set HF_HUB_OFFLINE=1 to use the cache alone"
            );
            RequestFailure::of_connection(problem, &cause)
        })?;
        match response.status() {
            status if status.is_success() || status.is_redirection() || status == StatusCode::NOT_FOUND => {
                Ok(response)
            }
            StatusCode::RANGE_NOT_SATISFIABLE if first > 0 => self.send(method, url, what, 0, redirects),
            // The Hub also answers so for a model that does not exist.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(format!("the Hugging Face Hub denies access to its {what}; check the name, or set HF_TOKEN if the model \
                 is gated or private").into()),
            status => Err(RequestFailure::of_answer(what, status, response.headers())),
        }
    }

    pub fn unwritable(&self, path: &Path, cause: &io::Error) -> ModelError {
        self.error(format!("{} cannot be written ({cause}); set HF_HOME to another folder", path.display()))
    }

    pub fn error(&self, problem: impl Into<String>) -> ModelError {
        ModelError::Hub { id: self.spec.clone(), problem: problem.into() }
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
