//! A stand-in for the Hub, and for a proxy in front of it, that serves the fixtures on the loopback interface.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fs, thread};

use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The commit of the tag `v1` and of `refs/pr/3`. In every repository, it holds the `mistral` fixture.
pub const OLDER: &str = "fedcba9876543210fedcba9876543210fedcba98";
pub const TOKEN: &str = "open-sesame";

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(path)
}

/// Each file of a repository, with the fixture that it is.
fn files(name: &str, commit: &str) -> BTreeMap<String, PathBuf> {
    let listed =
        |files: &[(&str, &str)]| files.iter().map(|&(file, path)| (file.to_owned(), fixture(path))).collect();
    let shard = |number| {
        (
            format!("Q8_0/m-Q8_0-0000{number}-of-00003.gguf"),
            fixture(&format!("gguf/mistral-0000{number}-of-00003.gguf")),
        )
    };
    match if commit == OLDER { "mistral" } else { name } {
        "one-GGUF" => {
            listed(&[("my model.gguf", "gguf/qwen2.gguf"), ("mmproj-F16.gguf", "gguf/gemma2.gguf")])
        }
        "many-GGUF" => {
            let mut files: BTreeMap<_, _> =
                listed(&[("m-Q4_K_M.gguf", "gguf/qwen3.gguf"), ("config.json", "models/qwen3/config.json")]);
            files.extend([1, 2, 3].map(shard));
            files
        }
        "stale" => listed(&[
            ("config.json", "models/qwen2/config.json"),
            ("model.safetensors.index.json", "models/llama/model.safetensors.index.json"),
            ("model-00001-of-00001.safetensors", "models/qwen2/model.safetensors"),
        ]),
        model => {
            let entries = fixture("models").join(model).read_dir().into_iter().flatten().map(Result::unwrap);
            entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path())).collect()
        }
    }
}

/// Starts the server. It reports each file that is asked for, `list` for a list of files, and each use as a proxy.
pub fn start() -> (SocketAddr, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let ((asked, requests), address) = (channel(), listener.local_addr().unwrap());
    let mut server = Server { asked, counts: HashMap::new() };
    thread::spawn(move || listener.incoming().for_each(|stream| server.answer(stream.unwrap())));
    (address, requests)
}

struct Server {
    asked: Sender<String>,
    /// The requests so far, by the owner in their path.
    counts: HashMap<String, usize>,
}

impl Server {
    /// The lines of a request. As a proxy, the server answers for whichever host is asked for, and connects to none.
    fn read_request(&self, mut stream: &TcpStream) -> Vec<String> {
        let mut reader = BufReader::new(stream);
        if reader.fill_buf().unwrap().starts_with(&[5]) {
            self.asked.send("socks proxy".to_owned()).unwrap();
            for reply in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                assert!(reader.read(&mut [0; 512]).unwrap() > 0);
                stream.write_all(reply).unwrap();
            }
        }
        let mut request =
            Vec::from_iter(reader.lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
        if let Some((method, rest)) = request[0].split_once(" http://") {
            self.asked.send("http proxy".to_owned()).unwrap();
            request[0] = format!("{method} {}", &rest[rest.find('/').unwrap()..]);
        }
        request
    }

    /// The owner's name picks how the server behaves.
    fn answer(&mut self, mut stream: TcpStream) {
        let request = self.read_request(&stream);
        let target = request[0].split(' ').nth(1).unwrap().replace("%20", " ");
        let (owner, name, revision, file) = match target.split('/').collect::<Vec<_>>()[..] {
            ["", "api", "models", owner, name, "revision", revision] => {
                (owner, name, revision, "list".to_owned())
            }
            ["", owner, name, "resolve", revision, ref file @ ..] => (owner, name, revision, file.join("/")),
            _ => panic!("{request:?}"),
        };
        self.asked.send(file.clone()).unwrap();
        let count = *self.counts.entry(owner.to_owned()).and_modify(|count| *count += 1).or_insert(0);
        let commit = match revision {
            "main" | COMMIT => COMMIT,
            "v1" | "refs%2Fpr%2F3" | OLDER => OLDER,
            _ => "",
        };
        let files = if commit.is_empty() { BTreeMap::new() } else { files(name, commit) };
        let siblings = Vec::from_iter(files.keys().map(|file| json!({"rfilename": file})));
        let contents = match files.get(&file) {
            Some(_) if owner == "mamba" => Some(br#"{"model_type": "mamba"}"#.to_vec()),
            Some(path) => fs::read(path).ok(),
            None if file == "list" && !files.is_empty() => {
                Some(json!({"sha": commit, "siblings": siblings}).to_string().into())
            }
            None => None,
        };
        let has_token = request.iter().any(|header| header.ends_with(&format!("Bearer {TOKEN}")));
        let range = request.iter().find_map(|header| header.strip_prefix("range: bytes=")?.strip_suffix('-'));
        let (whole, past) =
            (contents.as_deref().unwrap_or_default(), "Retry-After: Sun, 06 Nov 1994 08:49:37 GMT\r\n");
        let (status, mut headers, body) = match (owner, range.map(|first| first.parse::<usize>().unwrap())) {
            ("gated", _) if !has_token => (401, String::new(), &[][..]),
            ("busy", _) if count % 4 < 3 => {
                ([408, 429, 503][count % 4], "Retry-After: 0\r\n".to_owned(), &[][..])
            }
            ("down", _) => (500, past.to_owned(), &[][..]),
            ("slow", _) if count == 0 => (429, "Retry-After: 1\r\n".to_owned(), &[][..]),
            ("limited", _) => (429, "Retry-After: 280\r\n".to_owned(), &[][..]),
            ("dropping", _) if count == 0 => return,
            _ if contents.is_none() => (404, String::new(), whole),
            (_, Some(first)) if first >= whole.len() => (416, String::new(), &[][..]),
            (_, Some(first)) if owner != "rangeless" => (206, String::new(), &whole[first..]),
            _ => (200, String::new(), whole),
        };
        if status == 200 {
            headers += &format!("X-Repo-Commit: {commit}\r\n");
        }
        let sent = match owner {
            _ if request[0].starts_with("HEAD") => 0,
            "flaky" | "rangeless" if range.is_none() => body.len() / 2,
            "broken" => body.len().min(2000),
            _ => body.len(),
        };
        let head = format!(
            "HTTP/1.1 {status} Status\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
    }
}
