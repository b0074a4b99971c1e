//! Downloads, from a stand-in for the Hub.

mod server;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs};

use layerdiff_model::{Model, Stored, Tokenizer};
use server::{COMMIT, OLDER, TOKEN, fixture};
use tempfile::TempDir;

/// A new server and an empty cache, which the environment points at for as long as this lives.
struct Hub {
    home: TempDir,
    address: SocketAddr,
    requests: Receiver<String>,
    _environment: MutexGuard<'static, ()>,
}

impl Hub {
    fn start() -> Self {
        static ENVIRONMENT: Mutex<()> = Mutex::new(());
        let _environment = ENVIRONMENT.lock().unwrap_or_else(PoisonError::into_inner);
        let (address, requests) = server::start();
        let hub = Self { home: TempDir::new().unwrap(), address, requests, _environment };
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy") {
                hub.set(&name, None);
            }
        }
        hub.set("HF_HOME", hub.home.path().to_str());
        hub.set("HF_ENDPOINT", Some(&format!("http://{address}/")));
        hub
    }

    fn set(&self, name: &str, value: Option<&str>) {
        // SAFETY: one test runs at a time, and its other threads never read the environment.
        unsafe {
            match value {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }

    /// What has been asked for since the last call, without repeats.
    fn asked(&self) -> Vec<String> {
        let mut files: Vec<String> = Vec::new();
        for file in self.requests.try_iter() {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        files
    }

    fn snapshot(&self, id: &str, commit: &str) -> PathBuf {
        self.home.path().join(format!("hub/models--{}/snapshots/{commit}", id.replace('/', "--")))
    }
}

#[track_caller]
fn assert_refused(id: &str, expected: &str) {
    let message = Model::open(id).unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[track_caller]
fn assert_is(id: &str, path: &str) {
    let names = |spec: &str| {
        Vec::from_iter(
            Model::open(spec).unwrap().graph().nodes.iter().map(|node| (node.name().to_owned(), node.width)),
        )
    };
    assert!(names(id) == names(fixture(path).to_str().unwrap()), "{id} is not {path}");
}

#[test]
fn models_are_fetched_once_and_only_as_far_as_needed() {
    let hub = Hub::start();
    let model = Model::open("open/qwen3").unwrap();
    assert_eq!(hub.asked(), ["config.json", "model.safetensors"]);
    assert_eq!(model.folder().unwrap(), hub.snapshot("open/qwen3", COMMIT));
    model.tokenizer().unwrap();
    assert_eq!(hub.asked(), ["tokenizer_config.json", "tokenizer.json"]);
    // The template is fetched although the tokenizer is cached.
    Model::open("open/qwen3").unwrap().tokenizer().unwrap().encode_chat("Paris").unwrap();
    assert_eq!(hub.asked(), ["chat_template.jinja"]);

    let sharded = Model::open("open/llama").unwrap();
    assert_eq!(hub.asked().iter().filter(|file| file.contains("-of-00003")).count(), 3);
    sharded.tokenizer().unwrap().encode_chat("Paris").unwrap();
    hub.asked();
    for id in ["open/qwen3", "open/llama"] {
        Model::open(id).unwrap().tokenizer().unwrap().encode_chat("Paris").unwrap();
        assert!(hub.asked().is_empty(), "{id} is cached");
    }

    fs::remove_file(sharded.folder().unwrap().join("model-00002-of-00003.safetensors")).unwrap();
    Model::open("open/llama").unwrap();
    assert_eq!(hub.asked(), ["model-00002-of-00003.safetensors"]);

    assert_refused("mamba/qwen2", "\"mamba\" is not supported");
    assert!(!hub.snapshot("mamba/qwen2", COMMIT).join("model.safetensors").exists());
    assert_refused("open/absent", "check the name");
    hub.asked();

    // Tests run in the crate's folder, which has a `src`.
    assert_refused("src/qwen3", "no such folder");
    hub.set("HF_HUB_OFFLINE", Some("1"));
    fs::remove_dir_all(hub.snapshot("open/llama", "../.no_exist")).unwrap();
    Model::open("open/llama").unwrap().tokenizer().unwrap().encode_chat("Paris").unwrap();
    assert_refused("open/mistral", "unset HF_HUB_OFFLINE");
    assert!(hub.asked().is_empty());
}

#[test]
fn a_download_that_broke_off_is_resumed() {
    let hub = Hub::start();
    let weights = fs::read(fixture("models/qwen2/model.safetensors")).unwrap();
    let blobs = hub.home.path().join("hub/models--open--qwen2/blobs");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(format!("{COMMIT}-model.safetensors.incomplete")), &weights).unwrap();
    for id in ["flaky/qwen2", "rangeless/qwen2", "open/qwen2"] {
        let fetched = fs::read(Model::open(id).unwrap().folder().unwrap().join("model.safetensors")).unwrap();
        assert!(fetched == weights, "{id} was resumed wrongly");
    }
    assert_refused("broken/qwen2", "run again to resume");
    let broken = hub.snapshot("broken/qwen2", COMMIT);
    assert!(broken.join("config.json").exists() && !broken.join("model.safetensors").exists());
}

#[test]
fn a_failure_that_may_pass_is_retried_a_few_times() {
    let hub = Hub::start();
    assert_is("busy/qwen2", "models/qwen2");
    assert_is("dropping/qwen2", "models/qwen2");
    let start = Instant::now();
    assert_is("slow/qwen2", "models/qwen2");
    assert!(start.elapsed() >= Duration::from_secs(1));
    hub.asked();
    for (id, expected, requests) in [
        ("down/qwen2", "answers 500", 5),
        ("limited/qwen2", "try again in 280 s", 1),
        ("gated/qwen2", "denies", 1),
    ] {
        assert_refused(id, expected);
        assert_eq!(hub.requests.try_iter().count(), requests, "{id}");
    }
}

#[test]
fn the_token_comes_from_a_variable_or_a_file() {
    let hub = Hub::start();
    assert_refused("gated/qwen2", "set HF_TOKEN");
    hub.set("HF_TOKEN", Some("open\nsesame"));
    let malformed = Model::open("gated/qwen2").unwrap_err().to_string();
    assert!(malformed.contains("check HF_TOKEN") && !malformed.contains("sesame"), "{malformed}");
    hub.set("HF_TOKEN", Some(TOKEN));
    let without_tokenizer = Model::open("gated/qwen2").unwrap();
    assert!(without_tokenizer.tokenizer().is_err_and(|error| error.to_string().contains("--tokens")));

    let file = hub.home.path().join("elsewhere");
    fs::write(&file, format!("{TOKEN}\n")).unwrap();
    hub.set("HF_TOKEN", None);
    hub.set("HF_TOKEN_PATH", file.to_str());
    assert_is("gated/qwen3", "models/qwen3");
}

#[test]
fn a_revision_has_its_own_files() {
    let hub = Hub::start();
    assert_is("open/qwen3", "models/qwen3");
    for revision in ["v1", "refs/pr/3", OLDER] {
        assert_is(&format!("open/qwen3@{revision}"), "models/mistral");
    }
    hub.asked();
    assert_eq!(Model::open("open/qwen3@v1").unwrap().folder().unwrap(), hub.snapshot("open/qwen3", OLDER));
    assert_is("open/qwen3", "models/qwen3");
    assert!(hub.asked().is_empty());
    assert_refused("open/qwen3@v9", "no such model at revision v9");
}

#[test]
fn one_gguf_model_is_picked_with_its_shards() {
    let hub = Hub::start();
    assert_is("open/one-GGUF", "gguf/qwen2.gguf");
    assert_eq!(hub.asked(), ["config.json", "list", "my model.gguf"]);
    assert_refused("open/many-GGUF", "from Q8_0/m-Q8_0-00001-of-00003.gguf, m-Q4_K_M.gguf");
    assert_refused("open/many-GGUF:Q4_K", "no such GGUF model");
    assert_refused("open/many-GGUF/other.gguf", "has no other.gguf");
    let chosen = [
        ("open/many-GGUF:q4_k_m", "gguf/qwen3.gguf"),
        ("open/many-GGUF:Q8_0", "gguf/mistral-00001-of-00003.gguf"),
        ("other/many-GGUF/Q8_0/m-Q8_0-00002-of-00003.gguf", "gguf/mistral-00001-of-00003.gguf"),
    ];
    chosen.iter().for_each(|(id, path)| assert_is(id, path));
    hub.asked();
    chosen.iter().for_each(|(id, path)| assert_is(id, path));
    assert!(!Stored::open(chosen[0].0).unwrap().weights.is_empty());
    Tokenizer::of_checkpoint(chosen[0].0).unwrap().encode_chat("Paris").unwrap();
    assert!(hub.asked().is_empty());

    // This repository was never listed, as when another program has filled the cache.
    hub.set("HF_HUB_OFFLINE", Some("1"));
    assert_is("other/many-GGUF:Q8_0", chosen[1].1);
}

#[test]
fn the_files_are_listed_if_the_index_is_stale() {
    let hub = Hub::start();
    assert_is("open/stale", "models/qwen2");
    assert!(hub.asked().ends_with(&["list".to_owned(), "model-00001-of-00001.safetensors".to_owned()]));
    assert_is("open/stale", "models/qwen2");
    assert!(hub.asked().is_empty());
}

#[test]
fn a_proxy_that_is_set_is_never_passed_by() {
    let hub = Hub::start();
    // Every request goes to the one server, which tells how it came.
    let route = |id: &str| {
        Model::open(id).unwrap();
        let (proxied, files): (Vec<_>, Vec<_>) =
            hub.requests.try_iter().partition(|each| each.ends_with(" proxy"));
        assert!(proxied.is_empty() || proxied.len() == files.len());
        proxied.into_iter().next().unwrap_or("direct".to_owned())
    };
    hub.set("ALL_PROXY", Some(&format!("socks5h://{}", hub.address)));
    assert_eq!(route("a/qwen2"), "socks proxy");
    hub.set("HTTP_PROXY", Some(&hub.address.to_string()));
    assert_eq!(route("b/qwen2"), "http proxy");
    hub.set("NO_PROXY", Some("localhost, 127.0.0.1"));
    assert_eq!(route("c/qwen2"), "direct");

    hub.set("NO_PROXY", None);
    hub.set("HTTP_PROXY", Some(&format!("gopher://{}", hub.address)));
    assert!(
        Model::open("d/qwen2")
            .is_err_and(|error| error.to_string().to_uppercase().contains("HTTP_PROXY HOLDS NO"))
    );
    Model::open("a/qwen2").unwrap();
    assert!(hub.asked().is_empty());
}
