//! What the environment says about the Hub. The variables are those of huggingface_hub and curl.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use ureq::Proxy;

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT_SECONDS: u32 = 60;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// A path, in which `~` stands for the home folder even if no shell has seen it.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    path.strip_prefix("~").map_or_else(|_| Some(path.clone()), |rest| Some(env::home_dir()?.join(rest)))
}

/// The folder of the cache and of the saved token.
fn home() -> Option<PathBuf> {
    let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches?.join("huggingface")))
}

pub fn cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))
}

pub fn token() -> Option<String> {
    let saved = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok();
    variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned()
}

pub fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

pub fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(TIMEOUT_SECONDS).into())
}

/// The proxy for the endpoint's scheme, or else any other that is set. The error names a variable that holds no proxy.
///
/// ureq's own reading prefers `ALL_PROXY`, and connects directly if it cannot parse the values.
pub fn proxy() -> Result<Option<Proxy>, String> {
    let mut schemes = ["https", "all", "http"];
    if endpoint().starts_with("http:") {
        schemes.reverse();
    }
    let in_either_case = |scheme: &str| {
        let names = [format!("{scheme}_proxy"), format!("{scheme}_proxy").to_uppercase()];
        names.into_iter().find_map(|name| Some((variable(&name)?, name)))
    };
    let Some((address, name)) = schemes.into_iter().find_map(in_either_case) else { return Ok(None) };
    let exceptions = in_either_case("no").map(|(hosts, _)| hosts).unwrap_or_default();
    with_exceptions(address.trim(), &exceptions).map(Some).map_err(|_| name)
}

fn with_exceptions(address: &str, exceptions: &str) -> Result<Proxy, ureq::Error> {
    let parsed = Proxy::new(address)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    proxy = parsed.username().into_iter().fold(proxy, |proxy, name| proxy.username(name));
    proxy = parsed.password().into_iter().fold(proxy, |proxy, password| proxy.password(password));
    for host in exceptions.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        // A domain stands for its subdomains too.
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}
