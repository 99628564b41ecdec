//! Requests to the hub about one model.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use shardwise_tensor::{Error, Result, ensure};
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::environment;

/// What is escaped in one part of a URL's path, and in several.
const PART: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PARTS: &AsciiSet = &PART.remove(b'/');
const MAX_REDIRECTS: usize = 10;
/// The pauses, in milliseconds, before each new try of what may be a passing failure.
const PAUSES: [u64; 3] = [250, 1000, 3000];

/// Why a request gave nothing.
pub(super) enum Failure {
    /// No answer came, or only a part of one.
    Unreachable(String),
    /// The hub answered with this status, and these headers.
    Status(StatusCode, Box<HeaderMap>),
    /// The answer is none that a hub gives.
    Nonsense(String),
    /// The fault is on this machine.
    Local(Error),
}

impl Failure {
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Unreachable(_) => true,
            Self::Status(status, _) => status.is_server_error() || status.as_u16() == 429,
            Self::Nonsense(_) | Self::Local(_) => false,
        }
    }
}

/// What the hub says of a file. None of it has been checked.
pub(super) struct Metadata {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub size: Option<u64>,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
}

impl Client {
    pub fn new(id: &str) -> Result<Self> {
        let endpoint = environment::endpoint();
        ensure!(
            endpoint
                .parse()
                .is_ok_and(|uri: Uri| matches!(uri.scheme_str(), Some("http" | "https"))),
            "HF_ENDPOINT must be a URL that starts with https:// or http://"
        );
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("shardwise/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        let agent = config.build().new_agent();
        Ok(Self { agent, endpoint, id: id.to_owned(), token: environment::token()? })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, PART);
        let file = utf8_percent_encode(file, PARTS);
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.id)
    }

    /// One try at the metadata of a file.
    pub fn metadata(&self, revision: &str, file: &str) -> Result<Metadata, Failure> {
        let response = self.send(Method::HEAD, self.url(revision, file), 0)?;
        let get = |name| header(response.headers(), name);
        let etag = get("x-linked-etag").or(get("etag"));
        let size = get("x-linked-size").or(get("content-length"));
        Ok(Metadata {
            commit: get("x-repo-commit").map(str::to_owned),
            etag: etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()),
            size: size.and_then(|size| size.parse().ok()),
        })
    }

    /// One try at the paths of the files in a folder of the model.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        #[derive(Deserialize)]
        struct Entry {
            path: String,
        }
        let url = format!("{}/api/models/{}/tree/{commit}/{folder}", self.endpoint, self.id);
        let mut response = self.send(Method::GET, url.trim_end_matches('/').to_owned(), 0)?;
        let body = response.body_mut().read_to_vec().map_err(unreachable)?;
        let entries: Vec<Entry> = serde_json::from_slice(&body)
            .map_err(|cause| Failure::Nonsense(format!("a list of files is malformed: {cause}")))?;
        Ok(entries.into_iter().map(|entry| entry.path).collect())
    }

    /// Writes a whole file to `sink`, which lies at `path`, and gives its length. A transfer that
    /// breaks goes on from where it was.
    pub fn download(
        &self,
        (commit, file): (&str, &str),
        size: Option<u64>,
        (sink, path): (&mut File, &Path),
        progress: impl Fn(u64),
    ) -> Result<u64, Failure> {
        let local = |cause| Failure::Local(Error::io(path, cause));
        let (mut done, mut buffer) = (0, vec![0; 1 << 18]);
        let mut transfer = |done: &mut u64| {
            let response = self.send(Method::GET, self.url(commit, file), *done)?;
            let get = |name| header(response.headers(), name);
            if response.status() != StatusCode::PARTIAL_CONTENT {
                *done = 0;
            } else if !get("content-range")
                .is_some_and(|r| r.starts_with(&format!("bytes {done}-")))
            {
                return Err(Failure::Nonsense("it sent another part than was asked for".into()));
            }
            // Otherwise the end of the file would look the same as a broken connection.
            if size.is_none() && get("content-length").or(get("transfer-encoding")).is_none() {
                return Err(Failure::Nonsense("it does not tell the file's size".into()));
            }
            // A body of another length is not this file, so none of it is kept.
            let length = get("content-length").and_then(|length| length.parse::<u64>().ok());
            if let Some((length, size)) = length.zip(size)
                && length != size - *done
            {
                return Err(unreachable(format!("it offers {length} of {size} bytes")));
            }
            sink.seek(SeekFrom::Start(*done)).map_err(local)?;
            let mut body = response.into_body().into_reader();
            loop {
                let count = body.read(&mut buffer).map_err(unreachable)?;
                match size {
                    Some(size) if *done + count as u64 > size => {
                        return Err(Failure::Nonsense(format!("it sent more than {size} bytes")));
                    }
                    Some(size) if count == 0 && *done < size => {
                        return Err(unreachable(format!("it ended after {done} of {size} bytes")));
                    }
                    _ if count == 0 => return Ok(()),
                    _ => sink.write_all(&buffer[..count]).map_err(local)?,
                }
                *done += count as u64;
                progress(*done);
            }
        };
        // A large file may break many times, so only tries that get no further are counted.
        loop {
            let before = done;
            match with_retries(|| transfer(&mut done)) {
                Err(failure) if failure.may_pass() && done > before => {}
                result => return result.map(|()| done),
            }
        }
    }

    /// Sends a request for the bytes from `start` on, and follows redirects. ureq would do that
    /// too, but it drops the headers on the way, and gives a token to another port.
    fn send(&self, method: Method, mut url: String, start: u64) -> Result<Response<Body>, Failure> {
        let is_head = method == Method::HEAD;
        let variable = if is_head { "HF_HUB_ETAG_TIMEOUT" } else { "HF_HUB_DOWNLOAD_TIMEOUT" };
        let timeout = Some(environment::timeout(variable));
        let mut headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url);
            if let Some(token) = &self.token
                && origin(&url) == origin(&self.endpoint)
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|cause| Failure::Nonsense(cause.to_string()))?;
            let proxy = proxy(request.uri()).map_err(Failure::Local)?;
            let request = self.agent.configure_request(request).proxy(proxy);
            let request = request.timeout_connect(timeout).timeout_per_read(timeout).build();
            let mut response = self.agent.run(request).map_err(unreachable)?;

            let status = response.status();
            headers.extend(response.headers().clone());
            // The hub describes a large file in its redirect to the store that holds it.
            let is_described = ["x-repo-commit", "x-linked-etag", "x-linked-size"]
                .iter()
                .all(|&name| headers.contains_key(name));
            if status.is_success() || status.is_redirection() && is_head && is_described {
                *response.headers_mut() = headers;
                return Ok(response);
            }
            match header(response.headers(), "location").filter(|_| status.is_redirection()) {
                Some(location) => url = follow(&url, location),
                None => return Err(Failure::Status(status, Box::new(headers))),
            }
            for of_the_redirect in ["content-length", "transfer-encoding"] {
                headers.remove(of_the_redirect);
            }
        }
        Err(Failure::Nonsense("it redirects without end".into()))
    }
}

/// Repeats `request` a few times while its failure may pass.
pub(super) fn with_retries<T>(
    mut request: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    for pause in PAUSES {
        match request() {
            Err(failure) if failure.may_pass() => thread::sleep(Duration::from_millis(pause)),
            result => return result,
        }
    }
    request()
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn unreachable(cause: impl ToString) -> Failure {
    Failure::Unreachable(cause.to_string())
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Where a redirect from `url` leads.
fn follow(url: &str, location: &str) -> String {
    let base = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => "",
        _ if location.starts_with("//") => url.split_once("//").map_or(url, |(scheme, _)| scheme),
        _ if location.starts_with('/') => origin(url),
        _ => url.trim_end_matches(|c| c != '/'),
    };
    format!("{base}{location}")
}

/// The proxy for the scheme of `uri`. ureq alone would take one variable for every scheme.
fn proxy(uri: &Uri) -> Result<Option<Proxy>> {
    let names = match uri.scheme_str() {
        Some("https") => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    };
    let is_exempt = Proxy::try_from_env().is_some_and(|proxy| proxy.is_no_proxy(uri));
    let chosen = environment::first(&names).filter(|_| !is_exempt);
    chosen.map(|(name, url)| Proxy::new(&url).map_err(|cause| Error::io(name, cause))).transpose()
}
