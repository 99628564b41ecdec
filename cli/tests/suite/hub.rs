//! Hub ids, against a stand-in for the hub on the loopback interface.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mock_hub::{Files, Reply, Request, Server, answer, commit, files};
use crate::{assert_refused, cases, llama_with_words, printed, report, shardwise};

const WEIGHTS: &str = "model.safetensors";
const TOKENS: &str = "generate --tokens 1,2 --max-new-tokens 3 --model";

/// A hub, and an empty cache.
struct Hub {
    server: Server,
    home: TempDir,
}

impl Hub {
    fn new() -> Self {
        Self::with(llama(), |_, reply| reply)
    }

    /// Serves `model`, and lets `change` alter each reply.
    fn with(
        model: Files,
        change: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let commits = [model];
        Self::answering(move |request| change(request, answer(request, &commits, 0)))
    }

    fn answering(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self { server: Server::new(answer), home: tempfile::tempdir().unwrap() }
    }

    fn run(&self, line: &str) -> Command {
        let mut command = shardwise(line);
        command.env_clear().env("HF_ENDPOINT", &self.server.address);
        command.env("HF_HOME", self.home.path());
        command
    }

    fn generate(&self, id: &str) -> Command {
        self.run(&format!("generate --prompt w7 --max-new-tokens 3 --model {id}"))
    }

    fn train(&self, export: &str) -> Command {
        let line = "train --model tiny/llama --data train.json --steps 1 --seq-len 8 --export";
        let mut command = self.run(line);
        command.arg(self.home.path().join(export));
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--tiny--llama").join(path)
    }

    fn snapshot(&self, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{}/{file}", commit(0)))
    }

    /// Fills the cache as `hf download` does, with no record of what the model lacks.
    fn fill(&self, model: &Files) {
        let write = |path: PathBuf, bytes: &[u8]| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        };
        write(self.cached("refs/main"), commit(0).as_bytes());
        model.iter().for_each(|(name, bytes)| write(self.snapshot(name), bytes));
    }

    fn downloads(&self, file: &str) -> usize {
        self.server.requests().iter().filter(|request| request.gets(file)).count()
    }
}

fn llama() -> Files {
    files(llama_with_words().path())
}

fn logprobs(command: &mut Command) -> Value {
    report(command)["logprobs"].clone()
}

fn logprobs_of(folder: &str) -> Value {
    logprobs(&mut shardwise(&format!("{TOKENS} models/{folder}")))
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_network() {
    let hub = Hub::new();
    assert_refused(hub.generate("tiny/llama").env("HF_HUB_OFFLINE", "1"), "not in the cache");
    assert!(hub.server.requests().is_empty());
    let (text, notes) = printed(&mut hub.generate("tiny/llama"));
    assert!(notes.contains("downloading model.safetensors"), "{notes}");
    let requests = hub.server.requests().len();
    assert_eq!(printed(&mut hub.generate("tiny/llama")).0, text);
    assert_eq!(hub.server.requests().len(), requests);
}

#[test]
fn an_unknown_or_gated_id_is_named() {
    let hub = Hub::new();
    assert_refused(&mut hub.generate("tiny/absent"), "tiny/absent is neither a folder nor a model");
    assert_refused(&mut hub.generate("tiny/gated"), "HF_TOKEN");
}

#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    let hub = Hub::new();
    printed(&mut hub.generate("tiny/llama"));
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), commit(0));
    let link = fs::read_link(hub.snapshot(WEIGHTS)).unwrap();
    let etag = link.strip_prefix("../../blobs").unwrap().display();
    assert_eq!(fs::read(hub.cached(&format!("blobs/{etag}"))).unwrap(), llama()[WEIGHTS]);
    assert!(hub.cached(&format!("../.locks/models--tiny--llama/{etag}.lock")).is_file());
    assert!(hub.cached(&format!(".no_exist/{}/generation_config.json", commit(0))).is_file());

    let moved = hub.home.path().join("moved");
    fs::rename(hub.home.path().join("hub"), &moved).unwrap();
    printed(hub.generate("tiny/llama").env("HF_HUB_CACHE", moved).env("HF_HUB_OFFLINE", "yes"));
}

#[test]
fn processes_that_share_a_cache_fetch_each_file_once() {
    let hub = Hub::with(llama(), |request, reply| {
        thread::sleep(Duration::from_millis(if request.method == "GET" { 200 } else { 0 }));
        reply
    });
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| printed(&mut hub.generate("tiny/llama")));
        }
    });
    assert_eq!(["config.json", "tokenizer.json", WEIGHTS].map(|file| hub.downloads(file)), [1; 3]);
}

#[test]
fn a_process_waits_for_the_holder_of_a_lock_and_takes_over() {
    let hub = Hub::with(llama(), |request, reply| match request.path.ends_with(WEIGHTS) {
        true => reply.with("ETag", "W/\"abc\""),
        false => reply,
    });
    let locks = hub.home.path().join("hub/.locks/models--tiny--llama");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join("abc.lock")).unwrap();
    lock.lock().unwrap();
    let mut command = hub.generate("tiny/llama");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(notes.any(|line| line.unwrap().starts_with("waiting")));
    assert_eq!(hub.downloads(WEIGHTS), 0);
    // What a holder that was killed leaves behind.
    fs::write(hub.cached("blobs/abc.incomplete"), vec![7; 1 << 20]).unwrap();
    lock.unlock().unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(fs::read(hub.snapshot(WEIGHTS)).unwrap(), llama()[WEIGHTS]);
}

#[test]
fn all_files_are_of_one_commit_while_the_branch_moves() {
    let commits = ["llama", "qwen2"].map(|name| files(&cases().join("models").join(name)));
    let moved = AtomicBool::new(false);
    let hub = Hub::answering(move |asked| answer(asked, &commits, moved.swap(true, SeqCst).into()));
    assert_eq!(logprobs(hub.run(TOKENS).arg("tiny/llama")), logprobs_of("llama"));
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let commits = ["llama", "qwen2"].map(|name| files(&cases().join("models").join(name)));
    let hub = Hub::answering(move |request| answer(request, &commits, 1));
    let at = |revision: &str| hub.run(&format!("{TOKENS} tiny/llama --revision {revision}"));
    for (revision, model) in [("main", "qwen2"), ("release/1", "llama"), (&commit(1), "qwen2")] {
        assert_eq!(logprobs(&mut at(revision)), logprobs_of(model));
        assert_eq!(logprobs(at(revision).env("HF_HUB_OFFLINE", "1")), logprobs_of(model));
    }
    assert_refused(&mut at("../../x"), "--revision");
    assert_refused(&mut at(&commit(2)), "has no revision");
    for line in ["generate --tokens 1", "train --data train.json", "estimate --batch 1 --seq-len 1"]
    {
        let run = |model: &str| hub.run(&format!("{line} --model {model} --revision v9"));
        assert_refused(&mut run("tiny/llama"), "has no revision \"v9\"");
        assert_refused(&mut run("models/llama"), "--revision: models/llama is a path");
    }
}

#[test]
fn a_sharded_model_that_another_tool_fetched_needs_no_hub() {
    let (hub, model) =
        (Hub::answering(|_| Reply::new(0, Vec::new())), cases().join("models/llama3"));
    hub.fill(&files(&model));
    fs::remove_file(hub.snapshot("generation_config.json")).unwrap();
    let run = |offline: &str| {
        let mut command = hub.run(TOKENS);
        command.arg("tiny/llama").env("HF_HUB_OFFLINE", offline);
        command
    };
    assert_eq!(logprobs(&mut run("1")), logprobs_of("llama3"));
    assert_eq!(logprobs(&mut run("0")), logprobs_of("llama3"));
    let part = "model-00002-of-00003.safetensors";
    fs::remove_file(hub.snapshot(part)).unwrap();
    assert_refused(&mut run("1"), &format!("{part} of tiny/llama at main is not in the cache"));
    assert_refused(&mut run("0"), "the hub is out of reach");
}

#[test]
fn a_cached_listing_tells_what_a_model_has() {
    let (hub, mut model) = (Hub::new(), llama());
    hub.fill(&model);
    fs::create_dir(hub.cached("trees")).unwrap();
    let list = |model: &Files| {
        let files = Value::from_iter(model.keys().map(|name| (name, json!({"size": 1}))));
        let path = hub.cached(&format!("trees/{}.json", commit(0)));
        fs::write(path, json!({"files": files}).to_string()).unwrap();
    };
    list(&model);
    printed(&mut hub.generate("tiny/llama"));
    assert!(hub.server.requests().is_empty());
    model.insert("tokenizer_config.json".into(), Vec::new());
    list(&model);
    assert_refused(hub.generate("tiny/llama").env("HF_HUB_OFFLINE", "1"), "tokenizer_config.json");
    let (_, notes) = printed(hub.train("tuned").env("HF_HUB_OFFLINE", "1"));
    assert!(notes.contains("has them: tokenizer_config.json\n"), "{notes}");
}

#[test]
fn a_warm_cache_serves_when_the_hub_refuses() {
    thread::scope(|scope| {
        for status in [401, 403, 503] {
            scope.spawn(move || {
                let hub = Hub::answering(move |_| Reply::new(status, Vec::new()));
                hub.fill(&llama());
                printed(&mut hub.generate("tiny/llama"));
                assert!(printed(&mut hub.train("tuned")).1.contains("the export lacks"));
            });
        }
    });
    let mirror = Hub::with(llama(), |request, reply| match request.path.starts_with("/api/") {
        true => Reply::new(403, Vec::new()),
        false => reply,
    });
    assert!(printed(&mut mirror.train("tuned")).1.contains("them: additional_chat_templates\n"));
}

/// The last line of a run that must fail, after any notes on downloads.
fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap().lines().last().unwrap().to_owned()
}

#[test]
fn a_failed_request_never_makes_a_file_look_absent() {
    thread::scope(|scope| {
        for status in [0, 503] {
            scope.spawn(move || {
                let hub = Hub::with(llama(), move |request, reply| {
                    let fails = request.path.ends_with("tokenizer_config.json");
                    if fails { Reply::new(status, Vec::new()) } else { reply }
                });
                let error = failure(&mut hub.generate("tiny/llama"));
                assert!(error.contains("tokenizer_config.json of tiny/llama can't be"), "{error}");
                assert!(!hub.cached(".no_exist").exists());
            });
        }
    });
}

#[test]
fn a_download_that_breaks_goes_on_or_starts_again() {
    for knows_ranges in [true, false] {
        let (tries, whole) = (AtomicUsize::new(0), llama()[WEIGHTS].clone());
        let hub = Hub::with(llama(), move |request, mut reply| {
            if request.gets(WEIGHTS) && !knows_ranges {
                reply = Reply::new(200, whole.clone());
            }
            if request.gets(WEIGHTS) && tries.fetch_add(1, SeqCst) < 2 {
                reply.body.truncate(5000);
            }
            reply
        });
        printed(&mut hub.generate("tiny/llama"));
        assert_eq!(fs::read(hub.snapshot(WEIGHTS)).unwrap(), llama()[WEIGHTS]);
        assert_eq!(hub.downloads(WEIGHTS), 3);
    }
}

#[test]
fn a_part_never_passes_for_a_file() {
    thread::scope(|scope| {
        for (has_length, cause) in [(true, "it offers 100 of"), (false, "it ended after 100 of")] {
            scope.spawn(move || {
                let hub = Hub::with(llama(), move |request, mut reply| {
                    if request.gets(WEIGHTS) {
                        reply = Reply::new(200, reply.body[..100].to_vec());
                        reply.headers.retain(|_, _| has_length);
                    }
                    reply
                });
                let error = failure(&mut hub.generate("tiny/llama"));
                assert!(error.contains(cause), "{error}");
                let offline = failure(hub.generate("tiny/llama").env("HF_HUB_OFFLINE", "1"));
                assert!(offline.contains("not in the cache"), "{offline}");
                assert!(!hub.snapshot(WEIGHTS).exists());
            });
        }
    });
}

#[test]
fn a_token_goes_to_the_hub_and_to_no_other_host() {
    let store = Server::new(|_| Reply::new(200, llama()[WEIGHTS].clone()));
    let (address, commits) = (store.address.clone(), [llama()]);
    let hub = Hub::answering(move |request| {
        let reply = answer(request, &commits, 0);
        match request.path.strip_prefix("/old/name/") {
            Some(rest) => {
                Reply::new(307, Vec::new()).with("Location", format!("/tiny/llama/{rest}"))
            }
            None if request.path.ends_with(WEIGHTS) => Reply::new(302, Vec::new())
                .with("Location", format!("{address}/blob"))
                .with("X-Repo-Commit", commit(0))
                .with("X-Linked-Etag", "\"large\"")
                .with("X-Linked-Size", reply.body.len()),
            None => reply,
        }
    });
    let tokens = |server: &Server| -> Vec<_> {
        server.requests().iter().map(|asked| asked.headers.get("authorization").cloned()).collect()
    };
    fs::write(hub.home.path().join("token"), "saved\r\n").unwrap();
    printed(&mut hub.generate("old/name"));
    assert!(tokens(&hub.server).iter().all(|token| token.as_deref() == Some("Bearer saved")));
    printed(hub.generate("tiny/llama").env("HF_TOKEN", "given"));
    assert_eq!(tokens(&hub.server).pop().unwrap().unwrap(), "Bearer given");
    assert_eq!(tokens(&store), [None, None]);
    assert!(hub.cached("blobs/large").is_file());
}

#[test]
fn a_proxy_serves_its_scheme_unless_the_host_is_exempt() {
    let (hub, proxy) = (Hub::new(), Server::new(|_| Reply::new(403, Vec::new())));
    let run = |variable: &str, cache: &str| {
        let mut command = hub.run("estimate --batch 1 --seq-len 1 --model tiny/llama");
        command.env(variable, &proxy.address).env("HF_HUB_CACHE", hub.home.path().join(cache));
        command
    };
    printed(&mut run("HTTPS_PROXY", "a"));
    printed(run("http_proxy", "b").env("NO_PROXY", "127.0.0.1"));
    assert!(proxy.requests().is_empty());
    failure(&mut run("http_proxy", "c"));
    assert!(!proxy.requests().is_empty());
}

#[test]
fn no_name_leads_out_of_the_cache() {
    for (header, cause) in [("ETag", "no ETag"), ("X-Repo-Commit", "no commit")] {
        let hub = Hub::with(llama(), move |_, reply| reply.with(header, "../../../outside"));
        assert_refused(&mut hub.generate("tiny/llama"), cause);
        assert!(!hub.home.path().join("outside").exists());
    }
    let mut model = llama();
    model.remove(WEIGHTS);
    let index = json!({"weight_map": {"a": "../../../../outside"}});
    model.insert(format!("{WEIGHTS}.index.json"), index.to_string().into());
    let hub = Hub::with(model, |_, reply| reply);
    assert!(failure(&mut hub.generate("tiny/llama")).contains("is not a file inside"));
    assert_eq!(hub.downloads("outside"), 0);
}

#[test]
fn an_export_fetches_the_files_that_it_copies_and_the_chat_templates() {
    let wanted = ["merges.txt", "tokenizer.model.v3", "additional_chat_templates/tool use.jinja"];
    let unwanted = ["README.md", "additional_chat_templates/../../../../../outside.jinja"];
    let mut model = llama();
    model.extend(wanted.iter().chain(&unwanted).map(|&name| (name.into(), name.into())));
    let hub = Hub::with(model, |_, reply| reply);
    printed(&mut hub.generate("tiny/llama"));
    let (_, notes) = printed(hub.train("early").env("HF_HUB_OFFLINE", "1"));
    assert!(notes.contains("the export lacks") && notes.contains("merges.txt"), "{notes}");

    printed(&mut hub.train("tuned"));
    for name in wanted {
        assert_eq!(fs::read_to_string(hub.home.path().join("tuned").join(name)).unwrap(), name);
    }
    assert_eq!(hub.downloads("README.md") + hub.downloads("outside.jinja"), 0);
}

/// The hub's settings are the process's, so the library's side runs as a process of its own.
#[test]
fn an_export_from_rust_fetches_them_too() -> shardwise::Result<()> {
    use shardwise::models::Source;
    use shardwise::{DType, DeviceMesh, World};

    const CHILD: &str = "SHARDWISE_TEST_EXPORT_TO";
    if let Some(folder) = std::env::var_os(CHILD) {
        let pretrained = Source::open("tiny/llama")?.pretrained()?;
        let model = pretrained.load(&DeviceMesh::new(&World::solo(), [("tp", 1)])?, DType::F32)?;
        return pretrained.export_merged(&model, folder);
    }
    let mut model = llama();
    model.insert("merges.txt".into(), "merges".into());
    let hub = Hub::with(model, |_, reply| reply);
    let folder = hub.home.path().join("out");
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "hub::an_export_from_rust_fetches_them_too"]).env(CHILD, &folder);
    for (key, value) in hub.generate("tiny/llama").get_envs() {
        match value {
            Some(value) => child.env(key, value),
            None => child.env_remove(key),
        };
    }
    let output = child.output().unwrap();
    assert_eq!(
        fs::read_to_string(folder.join("merges.txt")).ok().as_deref(),
        Some("merges"),
        "{output:?}"
    );
    Ok(())
}
