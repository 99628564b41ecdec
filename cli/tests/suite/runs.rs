//! What `shardwise train` keeps, replaces and resumes.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{assert_refused, printed, report, shardwise};

/// A copy of the runs that the first release saved, with more data beside them.
struct Runs(TempDir);

impl Runs {
    fn new() -> Self {
        let runs = Self(tempdir().unwrap());
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/runs-v1/.");
        printed(Command::new("cp").arg("-R").arg(source).arg(runs.0.path()));
        runs.write("long.json", json!(Vec::from_iter((0..900_000).map(|at| at % 23))).to_string());
        runs
    }

    /// The Llama's run, where `line` does not say otherwise.
    fn train(&self, line: &str) -> Command {
        let usual = ["--model llama/model", "--data data.json", "--lr 0.01"].into_iter();
        let usual = usual.filter(|option| !line.contains(option.split(' ').next().unwrap()));
        let usual = usual.collect::<Vec<_>>().join(" ");
        let mut command = shardwise(&format!("train {usual} --batch 3 --seq-len 7 {line}"));
        command.current_dir(&self.0);
        command
    }

    /// The same on data that lasts, once it has taken a step.
    fn start(&self, line: &str) -> Running {
        Running::start(&mut self.train(&format!("--data long.json {line}")))
    }

    fn shell(&self, line: &str) {
        printed(Command::new("sh").args(["-c", line]).current_dir(&self.0));
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn has(&self, name: &str) -> bool {
        self.0.path().join(name).exists()
    }

    fn step_in(&self, folder: &str) -> Value {
        self.json(&format!("{folder}/checkpoint.index.json"))["values"]["step"].clone()
    }
}

struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut job = Self { lines: BufReader::new(child.stderr.take().unwrap()).lines(), child };
        job.wait_for("step ");
        job
    }

    fn wait_for(&mut self, start: &str) {
        assert!(self.lines.any(|line| line.unwrap().starts_with(start)), "no {start:?}");
    }

    fn signal(&self, name: &str) {
        printed(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())));
    }

    /// Its exit status and standard output.
    fn end(mut self) -> (Option<i32>, String) {
        let (mut stdout, mut text) = (self.child.stdout.take().unwrap(), String::new());
        self.lines.by_ref().for_each(drop);
        stdout.read_to_string(&mut text).unwrap();
        (self.child.wait().unwrap().code(), text)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[track_caller]
fn assert_close(got: &[f64], wanted: &[f64], tolerance: f64) {
    let is_close = got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < tolerance);
    assert!(is_close && got.len() == wanted.len(), "{got:?}, not {wanted:?}");
}

#[test]
fn runs_of_the_first_release_resume_on_other_meshes_as_if_unbroken() {
    let runs = Runs::new();
    for (name, options, tolerance) in [
        ("llama", "--mesh tp=3 --export llama/export", 1e-4),
        ("gpt2", "--mesh fsdp=3 --dtype bf16", 0.02),
        ("mixtral", "--mesh ep=3,tp=2", 1e-4),
    ] {
        let line = format!("--model {name}/model --checkpoint {name}/checkpoint {options}");
        // The second time, it is a checkpoint of today.
        let [first, second] = [6, 8].map(|last| {
            numbers(&report(&mut runs.train(&format!("{line} --steps {last}")))["losses"])
        });
        let unbroken = numbers(&runs.json(&format!("{name}/losses.json")));
        assert_close(&[first, second].concat(), &unbroken[4..], tolerance);
    }
}

#[test]
fn each_setting_that_the_first_release_stored_is_still_checked() {
    let runs = Runs::new();
    for (name, changes, cause) in [
        ("gpt2", json!({"n_head": 2}), "number of heads is 3, not 2"),
        ("llama", json!({"hidden_act": "relu"}), "activation is silu, not relu"),
        ("llama", json!({"rms_norm_eps": 0.1}), "epsilon"),
        ("llama", json!({"rope_parameters": {"rope_theta": 50}}), "rope frequency"),
        ("gpt2", json!({"scale_attn_weights": false}), "scaling by width"),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": false}), "scaling by layer"),
        ("mixtral", json!({"num_experts_per_tok": 1}), "experts for a token"),
    ] {
        let file = format!("{name}/model/config.json");
        let (original, mut config) = (runs.read(&file), runs.json(&file));
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        runs.write(&file, config.to_string());
        let dtype = if name == "gpt2" { "bf16" } else { "f32" };
        let line = format!("--model {name}/model --checkpoint {name}/checkpoint --dtype {dtype}");
        assert_refused(&mut runs.train(&line), cause);
        runs.write(&file, original);
    }
}

#[test]
fn a_resume_refuses_other_options_and_weights_by_name() {
    let runs = Runs::new();
    let resume = |line: &str| runs.train(&format!("--checkpoint out {line}"));
    report(&mut resume("--steps 2 --mesh fsdp=2,tp=2"));
    // This is stored, so it is the same in every version.
    let lineage = &runs.json("out/checkpoint.index.json")["values"]["lineage"];
    assert_eq!(lineage["start"], "18ed586534a0fd72");

    for option in ["--weight-decay 0", "--clip 2", "--compute-dtype bf16", "--dtype f64"] {
        assert_refused(&mut resume(option), &format!("({})", option.split(' ').next().unwrap()));
    }
    runs.shell("cp -R llama/model moved && cp -R llama/model changed");
    let mut weights = runs.read("changed/model.safetensors");
    let last = weights.len() - 4;
    weights[last] ^= 1;
    runs.write("changed/model.safetensors", weights);
    assert_refused(&mut resume("--model changed"), "started from other weights");
    let allowed = "--model moved --mesh cp=2,tp=3 --lr 0.1 --warmup 9 --compute-dtype f32";
    assert_eq!(report(&mut resume(allowed))["resumed_from"], 2);
}

#[test]
fn a_model_is_trained_in_place_and_resumes_there() {
    let runs = Runs::new();
    runs.write("llama/model/README.md", "mine");
    let losses = [2, 5, 5, 8].map(|last| {
        let line = format!("--export llama/model/ --checkpoint out --steps {last} --keep 3");
        numbers(&report(&mut runs.train(&line))["losses"])
    });
    assert_close(&losses.concat(), &numbers(&runs.json("llama/losses.json")), 1e-4);
    assert_eq!(runs.read("llama/model/README.md"), b"mine");

    // As a kill leaves it while the export is moved into place.
    runs.shell("mv llama/model new && mkdir llama/model && mv new llama/model/shardwise-export");
    let changes = json!({"removed": [], "added": ["config.json", "model.safetensors"]});
    runs.write("llama/model/shardwise-export/shardwise-changes.json", changes.to_string());
    let kept = report(&mut runs.train("--checkpoint out/step-2 --steps 3 --export llama/model"));
    assert_close(&numbers(&kept["losses"]), &losses[1][..1], 1e-4);
    assert!(runs.has("llama/model/config.json") && !runs.has("llama/model/shardwise-export"));
}

#[test]
fn an_export_replaces_only_its_own_runs() {
    let runs = Runs::new();
    let export = |line: &str| runs.train(&format!("--export ex {line}"));
    report(&mut export("--checkpoint ex --steps 2"));
    runs.shell("mkdir fork && cp ex/checkpoint.* ex/shardwise-* fork && cp -R llama/model copy");
    report(&mut runs.train("--checkpoint ex --steps 3"));
    report(&mut export("--checkpoint ex --steps 4 --mesh fsdp=3"));

    let before = runs.read("ex/model.safetensors");
    for other in ["", "--checkpoint new", "--checkpoint fork", "--checkpoint llama/checkpoint"] {
        assert_refused(
            &mut export(other),
            "another run exported; choose another folder, or use --overwrite",
        );
    }
    assert_refused(&mut runs.train("--export copy"), "no export wrote");
    assert!(runs.read("ex/model.safetensors") == before && !runs.has("new"));

    runs.write("ex/chat_template.jinja", "of the Llama");
    report(&mut export("--model gpt2/model --overwrite"));
    assert!(runs.json("ex/config.json")["model_type"] == "gpt2" && runs.step_in("ex") == 4);
    assert!(!runs.has("ex/chat_template.jinja"));
}

#[test]
fn an_export_carries_the_small_files_as_they_were_before_the_first_step() {
    let runs = Runs::new();
    let names = "chat_template.json tokenizer.model.v3 additional_chat_templates/tools.jinja";
    runs.shell(&format!("cd llama/model && mkdir additional_chat_templates && touch x {names}"));
    let job = runs.start("--export ex");
    runs.shell("rm -r llama/model");
    job.signal("INT");
    assert_eq!(job.end().0, Some(130));
    assert!(names.split(' ').all(|name| runs.has(&format!("ex/{name}"))) && !runs.has("ex/x"));
    report(&mut runs.train("--model ex --steps 1"));
}

#[test]
fn a_run_that_names_no_output_keeps_its_weights() {
    let runs = Runs::new();
    let train = |line: &str| {
        let mut command = runs.train(line);
        command.env_remove("SHARDWISE_NO_SAVE");
        command
    };
    let (summary, progress) = printed(&mut train("--steps 4"));
    assert!(summary.ends_with("export: tuned-model\n") && progress.contains("tuned-model"));
    assert_eq!(report(&mut train("--mesh tp=2"))["export"], "tuned-model-2");
    let [ours, theirs] = ["tuned-model", "llama/export"]
        .map(|model| numbers(&report(&mut runs.train(&format!("--model {model}")))["losses"]));
    assert_close(&ours, &theirs, 1e-3);

    assert!(report(&mut train("--no-save"))["export"].is_null());
    assert!(report(&mut train("--checkpoint out"))["export"].is_null());
    assert!(!train("--lr 1e39").output().unwrap().status.success() && !runs.has("tuned-model-3"));
    assert_refused(train("").env("SHARDWISE_NO_SAVE", "maybe"), "SHARDWISE_NO_SAVE");
}

#[test]
fn a_run_owns_its_outputs_from_start_to_end() {
    let runs = Runs::new();
    let job = runs.start("--checkpoint out --save-every 99999 --export ex --trace t.json");
    for line in ["--checkpoint out", "--export ex", "--export out --overwrite", "--trace t.json"] {
        assert_refused(&mut runs.train(line), "another job");
    }
    drop(job);
    report(&mut runs.train("--checkpoint out --export ex --trace t.json"));
}

#[test]
fn a_signal_saves_the_step_under_way() {
    let runs = Runs::new();
    for (signal, status) in [("TERM", 143), ("INT", 130)] {
        let line = format!("--checkpoint {signal} --save-every 99999 --export ex");
        let job = runs.start(&format!("{line} --mesh fsdp=2,tp=2 --json"));
        job.signal(signal);
        let (code, printed) = job.end();
        let cut: Value = serde_json::from_str(&printed).unwrap();
        let steps = numbers(&cut["losses"]).len();
        assert!(code == Some(status) && cut["stopped"] == true && !runs.has("ex"), "{code:?}");
        assert_eq!(runs.step_in(signal), steps);
    }
    // Half a run replaces no model.
    let before = runs.read("llama/model/model.safetensors");
    let job = runs.start("--export llama/model");
    job.signal("TERM");
    let (_, summary) = job.end();
    let folder = summary.trim_end().rsplit_once("export: ").unwrap().1;
    assert!(folder.starts_with("llama/model/step-") && runs.has(&format!("{folder}/config.json")));
    assert_eq!(runs.read("llama/model/model.safetensors"), before);
}

#[test]
fn a_second_signal_exits_at_once() {
    let runs = Runs::new();
    // The run can't end while it waits for a reader of its trace.
    runs.shell("mkfifo trace");
    let mut reader = Command::new("sh");
    let mut reader =
        reader.args(["-c", "exec sleep 99 <trace"]).current_dir(&runs.0).spawn().unwrap();
    let mut job = runs.start("--checkpoint out --trace trace --mesh tp=2");
    job.wait_for("step 9/");
    job.signal("TERM");
    job.wait_for("saving at the end");
    std::thread::sleep(Duration::from_millis(50));
    job.signal("INT");
    assert_eq!(job.end().0, Some(130));
    reader.kill().and_then(|()| reader.wait()).unwrap();
}

#[test]
fn a_job_that_was_suspended_past_its_timeout_goes_on() {
    let runs = Runs::new();
    let mut command = runs.train("--data long.json --mesh dp=2,tp=3");
    let mut job = Running::start(command.env("SHARDWISE_TIMEOUT", "3"));
    job.signal("STOP");
    std::thread::sleep(Duration::from_millis(3200));
    job.signal("CONT");
    job.wait_for("step 60/");
}

#[test]
fn earlier_checkpoints_are_kept_and_a_divergence_names_the_step_that_is_saved() {
    let runs = Runs::new();
    report(&mut runs.train("--checkpoint out --steps 7 --save-every 2 --keep 2"));
    assert!(!runs.has("out/step-2") && runs.step_in("out/step-6") == 6);
    let resumed = report(&mut runs.train("--checkpoint out/step-4 --steps 8"));
    assert_close(
        &numbers(&resumed["losses"]),
        &numbers(&runs.json("llama/losses.json"))[4..],
        1e-4,
    );

    let output = runs.train("--data long.json --checkpoint wild --save-every 1 --lr 2e5").output();
    let said = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(said.contains(&format!("wild holds step {};", runs.step_in("wild"))), "{said}");
}

#[test]
fn no_output_names_an_input_and_a_trace_replaces_only_a_trace() {
    let runs = Runs::new();
    runs.shell(
        "ln -s data.json link && mkdir ex && cp data.json ex/vocab.json && echo mine >notes",
    );
    for (line, cause) in [
        ("--trace link --overwrite", "--trace names the file of --data"),
        ("--checkpoint ./data.json", "--checkpoint names the file of --data"),
        ("--checkpoint llama/model/", "--checkpoint names the folder of --model"),
        ("--data ex/vocab.json --export ex --overwrite", "--export would replace"),
        ("--trace llama/model/config.json --overwrite", "a file of a model"),
        ("--trace llama/checkpoint/checkpoint.index.json", "a checkpoint"),
        ("--trace notes", "no trace"),
    ] {
        assert_refused(&mut runs.train(line), cause);
    }
    assert!(runs.read("notes") == b"mine\n" && runs.read("link") == runs.read("ex/vocab.json"));
    report(&mut runs.train("--trace notes --overwrite"));
    report(&mut runs.train("--trace notes"));
    assert!(runs.json("notes")["traceEvents"].is_array());
}

#[test]
fn a_disk_without_room_is_refused_before_the_first_step() {
    let runs = Runs::new();
    let before = runs.read("llama/export/model.safetensors");
    for line in ["--checkpoint out", "--export llama/export --overwrite"] {
        let (train, mut limited) = (runs.train(line), Command::new("sh"));
        limited.args(["-c", "ulimit -f 2; exec \"$@\"", "sh"]).current_dir(&runs.0);
        assert_refused(limited.arg(train.get_program()).args(train.get_args()), "too large");
    }
    assert_eq!(runs.read("llama/export/model.safetensors"), before);
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let (runs, (reader, writer)) = (Runs::new(), std::io::pipe().unwrap());
    drop(reader);
    let done = report(runs.train("--mesh tp=2").env("SHARDWISE_LOG", "debug").stderr(writer));
    assert_eq!(numbers(&done["losses"]).len(), 8);
}

#[test]
fn a_run_on_text_keeps_the_ids_that_the_first_release_gave() {
    let runs = Runs::new();
    let words = serde_json::Map::from_iter((0..23).map(|id| (format!("w{id}"), json!(id))));
    let model = json!({"type": "WordLevel", "vocab": words, "unk_token": "w0"});
    let tokenizer = json!({"model": model, "pre_tokenizer": {"type": "Whitespace"}});
    runs.write("llama/model/tokenizer.json", tokenizer.to_string());
    let text = numbers(&runs.json("data.json")).into_iter().map(|id| format!("w{id} "));
    runs.write("data.txt", text.collect::<String>());
    // That release ignored all these. They now change the ids that lie ahead, change those that
    // were used, and are refused.
    let ahead = numbers(&runs.json("data.json"))[125..129]
        .iter()
        .map(|id| format!("w{id}"))
        .collect::<Vec<_>>();
    let settings = [
        json!({"eos_token": ahead.join(" ")}),
        json!({"eos_token": "w1"}),
        json!({"tokenizer_class": "OtherTokenizer"}),
    ];
    let losses = settings.into_iter().zip([6, 7, 8]).flat_map(|(settings, last)| {
        runs.write("llama/model/tokenizer_config.json", settings.to_string());
        let line =
            format!("--data data.txt --checkpoint llama/checkpoint --steps {last} --mesh tp=2");
        let (done, said) = printed(runs.train(&line).arg("--json"));
        assert!(said.contains("keeps the token ids"), "{said}");
        numbers(&serde_json::from_str::<Value>(&done).unwrap()["losses"])
    });
    assert_close(&Vec::from_iter(losses), &numbers(&runs.json("llama/losses.json"))[4..], 1e-4);
    assert_refused(&mut runs.train("--data data.txt --checkpoint new"), "OtherTokenizer");
}

#[test]
fn weights_are_kept_beside_what_got_in_their_way_during_the_run() {
    let runs = Runs::new();
    // The run can't end before its lines are read, which are more than a pipe holds.
    let mut job = runs.start("--export ex --steps 1500");
    runs.write("ex/config.json", "mine");
    job.wait_for("error: the weights went to ex/step-1500: won't replace ex/config.json");
    assert!(runs.read("ex/config.json") == b"mine" && runs.has("ex/step-1500/model.safetensors"));
}
