//! Downloads, from a stand-in for the Hub that serves the fixtures on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{env, fs, thread};

use layerdiff_model::Model;
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "open-sesame";

fn fixture(model: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models").join(model)
}

/// Answers one request for `/{owner}/{fixture}/resolve/{revision}/{file}`, and reports the file.
/// The owner's name picks how the server behaves.
fn answer(mut stream: TcpStream, asked: &Sender<String>) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let path: Vec<&str> = request[0].split(' ').nth(1).unwrap().split('/').collect();
    let ["", owner, model, "resolve", "main" | COMMIT, file] = path[..] else { panic!("{request:?}") };
    asked.send(file.to_owned()).unwrap();

    let has = |ending: &str| request.iter().any(|header| header.ends_with(ending));
    let contents = fs::read(fixture(model).join(file));
    let (status, contents) = match (owner, contents) {
        ("gated", _) if !has(&format!("Bearer {TOKEN}")) => (401, Vec::new()),
        ("mamba", _) => (200, br#"{"model_type": "mamba"}"#.to_vec()),
        (_, Ok(contents)) => (200, contents),
        (_, Err(_)) => (404, Vec::new()),
    };
    let range = request.iter().find_map(|header| header.strip_prefix("range: bytes=")?.strip_suffix('-'));
    let (status, rest) = match range.map(|first| first.parse::<usize>().unwrap()) {
        Some(first) if first >= contents.len() => (416, &[][..]),
        Some(first) if owner != "rangeless" => (206, &contents[first..]),
        _ => (status, &contents[..]),
    };
    let head = format!("HTTP/1.1 {status} Status\r\nConnection: close\r\nContent-Length: {}\r\n", rest.len());
    let reply = if request[0].starts_with("HEAD") {
        format!("{head}X-Repo-Commit: {COMMIT}\r\n\r\n").into_bytes()
    } else {
        let sent = match owner {
            "flaky" | "rangeless" if range.is_none() => rest.len() / 2,
            "broken" => rest.len().min(2000),
            _ => rest.len(),
        };
        [head.as_bytes(), b"\r\n", &rest[..sent]].concat()
    };
    stream.write_all(&reply).unwrap();
}

fn set(name: &str, value: Option<&str>) {
    // SAFETY: this binary has one test, and its other threads never read the environment.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}

/// Points the environment at a new stand-in and an empty cache.
fn serve(home: &Path) -> Receiver<String> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy") {
            set(&name, None);
        }
    }
    set("HF_HOME", home.to_str());
    set("HF_ENDPOINT", Some(&format!("http://{}/", listener.local_addr().unwrap())));
    let (asked, requests) = channel();
    thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &asked)));
    requests
}

#[test]
fn models_are_fetched_once_and_only_as_far_as_needed() {
    let home = TempDir::new().unwrap();
    let requests = serve(home.path());
    let asked = || {
        let mut files: Vec<String> = requests.try_iter().collect();
        files.dedup();
        files
    };
    let refusal = |id| Model::open(id).unwrap_err().to_string();

    let model = Model::open("open/qwen3").unwrap();
    assert_eq!(asked(), ["config.json", "model.safetensors"]);
    assert_eq!(model.folder().unwrap(), home.path().join("hub/models--open--qwen3/snapshots").join(COMMIT));
    model.tokenizer().unwrap().encode_chat("Paris").unwrap();
    assert_eq!(asked(), ["tokenizer_config.json", "chat_template.jinja", "tokenizer.json"]);

    let sharded = Model::open("open/llama").unwrap();
    assert_eq!(asked().iter().filter(|file| file.contains("-of-00003")).count(), 3);
    sharded.tokenizer().unwrap();
    asked();
    for id in ["open/qwen3", "open/llama"] {
        Model::open(id).unwrap().tokenizer().unwrap().encode_chat("Paris").unwrap();
        assert!(asked().is_empty(), "{id} is cached");
    }

    // An interrupted download is completed.
    fs::remove_file(sharded.folder().unwrap().join("model-00002-of-00003.safetensors")).unwrap();
    Model::open("open/llama").unwrap();
    assert_eq!(asked(), ["model.safetensors", "model-00002-of-00003.safetensors"]);

    let weights = fs::read(fixture("qwen2").join("model.safetensors")).unwrap();
    let blobs = home.path().join("hub/models--open--qwen2/blobs");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(format!("{COMMIT}-model.safetensors.incomplete")), &weights).unwrap();
    for id in ["flaky/qwen2", "rangeless/qwen2", "open/qwen2"] {
        let fetched = fs::read(Model::open(id).unwrap().folder().unwrap().join("model.safetensors")).unwrap();
        assert!(fetched == weights, "{id} was resumed wrongly");
    }
    assert!(refusal("broken/qwen2").contains("run again to resume"));
    let broken = home.path().join("hub/models--broken--qwen2/snapshots").join(COMMIT);
    assert!(broken.join("config.json").exists() && !broken.join("model.safetensors").exists());
    asked();

    assert!(refusal("mamba/qwen2").contains("\"mamba\" is not supported"));
    assert_eq!(asked(), ["config.json"]);
    assert!(refusal("open/absent").contains("check the name"));
    assert!(refusal("gated/qwen2").contains("set HF_TOKEN"));
    set("HF_TOKEN", Some("open\nsesame"));
    let malformed = refusal("gated/qwen2");
    assert!(malformed.contains("check HF_TOKEN") && !malformed.contains("sesame"), "{malformed}");
    set("HF_TOKEN", Some(TOKEN));
    let without_tokenizer = Model::open("gated/qwen2").unwrap();
    assert!(without_tokenizer.tokenizer().is_err_and(|error| error.to_string().contains("--tokens")));
    asked();

    // Tests run in the crate's folder, which has a `src`.
    assert!(refusal("src/qwen3").starts_with("no such folder"));
    set("HF_HUB_OFFLINE", Some("1"));
    Model::open("open/llama").unwrap().tokenizer().unwrap();
    assert!(refusal("open/mistral").contains("unset HF_HUB_OFFLINE"));
    assert!(asked().is_empty());
}
