//! A stand-in for the hub on the loopback interface.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::json;

pub type Files = BTreeMap<String, Vec<u8>>;

pub fn files(folder: &Path) -> Files {
    let entries = folder.read_dir().unwrap().map(Result::unwrap);
    entries.map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap())).collect()
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(file)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: Vec<u8>) -> Self {
        Self { status, headers: [("Content-Length", body.len().to_string())].into(), body }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

/// Answers each request on a thread of its own, and keeps a log.
pub struct Server {
    pub address: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let (log, answer) = (Arc::new(Mutex::new(Vec::new())), Arc::new(answer));
        let server = Self { address, log: log.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let (log, answer) = (log.clone(), answer.clone());
                thread::spawn(move || {
                    let request = read(&stream);
                    log.lock().unwrap().push(request.clone());
                    write(&stream, answer(&request), request.method == "HEAD");
                });
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }
}

fn read(stream: &TcpStream) -> Request {
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    let words: Vec<_> = first.split(' ').collect();
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    });
    Request { method: words[0].into(), path: words[1].into(), headers: headers.collect() }
}

/// A status of 0 hangs up without a word.
fn write(mut stream: &TcpStream, Reply { status, headers, body }: Reply, is_head: bool) {
    let headers: String =
        headers.iter().map(|(key, value)| format!("{key}: {value}\r\n")).collect();
    let head = format!("HTTP/1.1 {status} Status\r\n{headers}Connection: close\r\n\r\n");
    if status > 0 {
        // The client hangs up on an answer that it refuses.
        let _ = stream.write_all(&[head.as_bytes(), if is_head { &[] } else { &body }].concat());
    }
}

pub fn commit(number: usize) -> String {
    format!("{:040x}", 0xc0 + number)
}

/// What the hub says if `tiny/llama` has these commits, and `main` is at the one numbered `main`.
/// The tag `release/1` is at the first. `tiny/gated` is refused.
pub fn answer(request: &Request, commits: &[Files], main: usize) -> Reply {
    let missing = |code: &str| Reply::new(404, Vec::new()).with("X-Error-Code", code);
    let listed = request.path.strip_prefix("/api/models/tiny/llama/tree/");
    let Some(rest) = listed.or(request.path.strip_prefix("/tiny/llama/resolve/")) else {
        let is_gated = request.path.starts_with("/tiny/gated/");
        return Reply::new(if is_gated { 401 } else { 404 }, Vec::new());
    };
    let (revision, file) = rest.split_once('/').unwrap_or((rest, ""));
    let number = match revision {
        "main" => Some(main),
        "release%2F1" => Some(0),
        _ => (0..commits.len()).find(|&number| commit(number) == revision),
    };
    let Some(number) = number else { return missing("RevisionNotFound") };
    let inside = commits[number].keys().filter(|name| match file {
        "" => !name.contains('/'),
        _ => name.starts_with(&format!("{file}/")),
    });
    let entries: Vec<_> = inside.map(|name| json!({"type": "file", "path": name})).collect();
    let reply = match commits[number].get(&file.replace("%20", " ")) {
        None if listed.is_some() && !entries.is_empty() => {
            Reply::new(200, json!(entries).to_string().into())
        }
        None => missing("EntryNotFound"),
        Some(body) => {
            let mut hasher = DefaultHasher::new();
            body.hash(&mut hasher);
            let range = request.headers.get("range");
            let start = range.map(|range| range[6..range.len() - 1].parse::<usize>().unwrap());
            let reply = start.map_or(Reply::new(200, body.clone()), |start| {
                let range = format!("bytes {start}-{}/{}", body.len() - 1, body.len());
                Reply::new(206, body[start..].to_vec()).with("Content-Range", range)
            });
            reply.with("ETag", format!("\"{:x}\"", hasher.finish()))
        }
    };
    reply.with("X-Repo-Commit", commit(number))
}
