//! One commit of a model: each file from the cache, or else from the hub.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use shardwise_tensor::{Error, ErrorKind, Result, usage};

use super::cache::{Cache, is_commit, stays_inside};
use super::client::{Client, Failure, Metadata, header, with_retries};
use super::{CONFIG, Download, environment};
use crate::Pretrained;

pub(super) enum Lookup {
    Found(PathBuf),
    Absent,
    /// The cache knows nothing of the file and the hub is out of reach, as this error says.
    Unknown(Error),
}

pub(super) struct Repository {
    pub id: String,
    pub commit: String,
    pub watcher: Box<dyn Fn(Download<'_>) + Send + Sync>,
    /// Whether all that can be had of what an export copies has been fetched.
    pub has_copied_files: Arc<AtomicBool>,
    revision: String,
    cache: Cache,
    client: Client,
    /// Whether the hub is in reach, or why not. The first request decides it for good, so a
    /// connection that is lost midway is an error, and never makes a file look absent. For a model
    /// that is in the cache, a hub that refuses that request is out of reach too.
    reach: OnceLock<Result<(), String>>,
}

impl Repository {
    pub fn pin(id: &str, revision: &str) -> Result<Self> {
        let offline = environment::offline().map(|name| Err(format!("{name} is set")));
        let mut repository = Self {
            id: id.to_owned(),
            commit: String::new(),
            watcher: Box::new(|_| {}),
            has_copied_files: Arc::default(),
            revision: revision.to_owned(),
            cache: Cache::new(&environment::cache()?, id),
            client: Client::new(id)?,
            reach: offline.map_or_else(OnceLock::new, OnceLock::from),
        };
        repository.commit = match repository.cache.commit(revision) {
            _ if is_commit(revision) => revision.to_owned(),
            Some(commit) => commit,
            None => repository.cache.settle(revision, repository.resolve()?)?,
        };
        Ok(repository)
    }

    /// The commit that the hub has for the revision, which comes with the metadata of any file.
    fn resolve(&self) -> Result<String> {
        // Nothing can be done without the answer, so even the first request is tried again.
        let _ = self.reach.set(Ok(()));
        let metadata = self.ask(|client| client.metadata(&self.revision, CONFIG));
        let commit = metadata.and_then(|Metadata { commit, .. }| {
            let commit = commit.filter(|commit| is_commit(commit));
            commit.ok_or(Failure::Nonsense("it names no commit".into()))
        });
        commit.map_err(|failure| self.error(CONFIG, failure))
    }

    /// `file` must stay inside a folder.
    pub fn look_up(&self, file: &str) -> Result<Lookup> {
        let (commit, path) = (&self.commit, self.cache.snapshot(&self.commit, file));
        if path.is_file() {
            return Ok(Lookup::Found(path));
        }
        let is_listed = self.cache.listing(commit).map(|all| all.iter().any(|name| name == file));
        if is_listed == Some(false) || self.cache.is_marked_absent(commit, file) {
            return Ok(Lookup::Absent);
        }
        match self.ask(|client| client.metadata(commit, file)) {
            Ok(metadata) => self.fetch(file, metadata).map(|()| Lookup::Found(path)),
            Err(failure) if is_absence(&failure) && file != CONFIG => {
                // A 404 that names no commit may be a proxy's, and is not remembered.
                if let Failure::Status(_, headers) = &failure
                    && header(headers, "x-repo-commit") == Some(commit)
                {
                    self.cache.mark_absent(commit, file);
                }
                Ok(Lookup::Absent)
            }
            Err(failure) if self.is_out_of_reach() && is_listed.is_none() => {
                Ok(Lookup::Unknown(self.error(file, failure)))
            }
            Err(failure) => Err(self.error(file, failure)),
        }
    }

    /// The files that an export copies, of those in `folder`; or nothing if the hub won't list them.
    /// With the hub out of reach, those that are cached have to do.
    pub fn copied_files(&self, folder: &str) -> Option<Vec<String>> {
        let listing = match self.cache.listing(&self.commit) {
            Some(all) => Ok(all),
            None => self.ask(|client| client.list(&self.commit, folder)),
        };
        let is_copied = |path: &String| stays_inside(path) && Pretrained::copies(path);
        match listing {
            Ok(paths) => Some(paths.into_iter().filter(is_copied).collect()),
            Err(failure) => (is_absence(&failure) || self.is_out_of_reach()).then(Vec::new),
        }
    }

    fn fetch(&self, file: &str, Metadata { commit, etag, size }: Metadata) -> Result<()> {
        let nonsense = |what: &str| self.error(file, Failure::Nonsense(what.into()));
        if commit.is_some_and(|commit| commit != self.commit) {
            return Err(nonsense("it offers the file of another commit"));
        }
        let etag = etag.filter(|etag| stays_inside(etag) && !etag.contains('/'));
        let etag = etag.ok_or_else(|| nonsense("it gives no ETag that can name a file"))?;

        let _turn = self.cache.lock(&etag, || (self.watcher)(Download::Waiting { file }));
        if self.cache.snapshot(&self.commit, file).is_file() {
            return Ok(());
        }
        self.cache.store(&etag, size, |sink, path| {
            (self.watcher)(Download::Started { file, size });
            let progress = |bytes| (self.watcher)(Download::Received { bytes });
            let length = self.client.download((&self.commit, file), size, (sink, path), progress);
            (self.watcher)(Download::Ended);
            length.map_err(|failure| self.error(file, failure))
        })?;
        self.cache.link(&self.commit, file, &etag)
    }

    fn ask<T>(&self, request: impl Fn(&Client) -> Result<T, Failure>) -> Result<T, Failure> {
        match self.reach.get() {
            Some(Err(reason)) => Err(Failure::Unreachable(reason.clone())),
            Some(Ok(())) => with_retries(|| request(&self.client)),
            None => {
                let mut result = request(&self.client);
                if matches!(&result, Err(busy @ Failure::Status(..)) if busy.may_pass()) {
                    result = with_retries(|| request(&self.client));
                }
                let is_warm = self.cache.snapshot(&self.commit, CONFIG).is_file();
                let _ = self.reach.set(match &result {
                    Err(Failure::Unreachable(why)) => {
                        Err(format!("the hub is out of reach: {why}"))
                    }
                    Err(Failure::Status(status, _)) if is_warm && status.as_u16() != 404 => {
                        let advice =
                            if status.is_client_error() { "; it may want HF_TOKEN" } else { "" };
                        Err(format!("the hub answers {status}{advice}"))
                    }
                    _ => Ok(()),
                });
                result
            }
        }
    }

    pub fn is_out_of_reach(&self) -> bool {
        matches!(self.reach.get(), Some(Err(_)))
    }

    fn error(&self, file: &str, failure: Failure) -> Error {
        let Self { id, revision, commit, .. } = self;
        let network = |cause: String| {
            let message = match commit.is_empty() {
                true => format!("{id} is no folder, and can't be downloaded: {cause}"),
                false => format!("{file} of {id} can't be downloaded: {cause}"),
            };
            Error::new(ErrorKind::Network, message)
        };
        if let Some(Err(reason)) = self.reach.get() {
            return usage!("{file} of {id} at {revision} is not in the cache, and {reason}");
        }
        match failure {
            Failure::Local(error) => error,
            Failure::Unreachable(cause) => network(cause),
            Failure::Nonsense(cause) => network(format!("the hub's answer is wrong, as {cause}")),
            Failure::Status(status, headers) => {
                let is_revision = header(&headers, "x-error-code") == Some("RevisionNotFound");
                match status.as_u16() {
                    404 if is_revision && !commit.is_empty() && commit != revision => usage!(
                        "the hub no longer has the commit {commit} of {id}; delete {} to get the \
                         present one",
                        self.cache.reference(revision).display()
                    ),
                    404 if is_revision => usage!("{id} has no revision {revision:?} on the hub"),
                    404 if file == CONFIG => usage!(
                        "{id} is neither a folder nor a model on the hub with a {CONFIG} at \
                         {revision}"
                    ),
                    401 | 403 => usage!(
                        "{id} is no folder, and on the hub it is unknown, private or gated; check \
                         the name, or accept the model's terms and set HF_TOKEN"
                    ),
                    _ => network(format!("the hub answers {status}")),
                }
            }
        }
    }
}

/// Whether the hub has said that a path is missing, rather than the model or its commit.
fn is_absence(failure: &Failure) -> bool {
    matches!(failure, Failure::Status(status, headers) if status.as_u16() == 404
        && header(headers, "x-error-code").is_none_or(|code| code == "EntryNotFound"))
}

/// Leaves out the client, which holds the token.
impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.id, self.commit)
    }
}
