//! Hub ids, against a stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use tempfile::TempDir;

use crate::{assert_refused, llama_with_words, printed, shardwise};

/// Serves the tiny Llama as `tiny/llama`, and refuses `tiny/gated`.
struct Hub {
    address: String,
    requests: Arc<AtomicUsize>,
    home: TempDir,
}

impl Hub {
    fn new() -> Self {
        let (listener, model) = (TcpListener::bind("127.0.0.1:0").unwrap(), llama_with_words());
        let address = format!("http://{}", listener.local_addr().unwrap());
        let (requests, home) = (Arc::new(AtomicUsize::new(0)), tempfile::tempdir().unwrap());
        let (count, folder) = (requests.clone(), home.path().join("served"));
        fs::rename(model.path(), &folder).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming() {
                count.fetch_add(1, SeqCst);
                answer(&stream.unwrap(), &folder);
            }
        });
        Self { address, requests, home }
    }

    fn generate(&self, id: &str) -> Command {
        let mut command =
            shardwise(&format!("generate --prompt w7 --max-new-tokens 3 --model {id}"));
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command
    }
}

fn answer(mut stream: &TcpStream, folder: &Path) {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().remove(0);
    let path = request.split(' ').nth(1).unwrap();
    let file = path.strip_prefix("/tiny/llama/resolve/main/");
    let (status, body) = match file.and_then(|file| fs::read(folder.join(file)).ok()) {
        Some(body) => ("200 OK", body),
        None if path.starts_with("/tiny/gated/") => ("401 Unauthorized", Vec::new()),
        None => ("404 Not Found", Vec::new()),
    };
    let (length, commit) = (body.len(), "c".repeat(40));
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nETag: \"{length}\"\r\n\
         X-Repo-Commit: {commit}\r\nConnection: close\r\n\r\n"
    );
    let body = if request.starts_with("HEAD") { &[] } else { &body[..] };
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_network() {
    let hub = Hub::new();
    assert_refused(hub.generate("tiny/llama").env("HF_HUB_OFFLINE", "1"), "not in the cache");
    let (text, notes) = printed(&mut hub.generate("tiny/llama"));
    assert!(notes.contains("downloading model.safetensors"), "{notes}");
    let requests = hub.requests.load(SeqCst);
    assert_eq!(printed(&mut hub.generate("tiny/llama")).0, text);
    assert_eq!(hub.requests.load(SeqCst), requests);
}

#[test]
fn an_unknown_or_gated_id_is_named() {
    let hub = Hub::new();
    assert_refused(&mut hub.generate("tiny/absent"), "tiny/absent is neither a folder nor a model");
    assert_refused(&mut hub.generate("tiny/gated"), "HF_TOKEN");
}
