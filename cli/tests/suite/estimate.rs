use crate::{assert_refused, printed, report, shardwise};

const WORKLOAD: &str = "--batch 5 --seq-len 11";

#[test]
fn the_estimate_is_what_train_reports() {
    let options = format!("--model models/llama --mesh fsdp=2,tp=2 {WORKLOAD}");
    let real = report(&mut shardwise(&format!("train {options} --data train.json --steps 3")));
    let estimate = report(&mut shardwise(&format!("estimate {options}")));
    assert_eq!(estimate["collectives_per_step"], real["collectives_per_step"]);
    let ratio = estimate["peak_bytes"].as_f64().unwrap() / real["peak_bytes"].as_f64().unwrap();
    assert!((0.95..=1.05).contains(&ratio), "{ratio}");
}

#[test]
fn train_and_estimate_recompute_alike() {
    let peaks = ["none", "selective", "full"].map(|how| {
        let options = format!("--model models/llama --mesh tp=2 {WORKLOAD} --recompute {how}");
        let real = report(&mut shardwise(&format!("train {options} --data train.json --steps 2")));
        let estimate = report(&mut shardwise(&format!("estimate {options}")));
        assert_eq!(estimate["collectives_per_step"], real["collectives_per_step"]);
        let long =
            format!("estimate --model llama-405b.json --mesh fsdp=64 --batch 64 --seq-len 8192 --recompute {how}");
        report(&mut shardwise(&long))["peak_bytes"].as_u64().unwrap()
    });
    assert!(peaks[0] > peaks[1] && peaks[1] > peaks[2], "{peaks:?}");
    let line = format!("estimate --model models/llama {WORKLOAD} --recompute");
    assert_refused(shardwise(&line).arg("most"), "none, selective, full");
    assert_refused(shardwise(&line).args(["full", "--max-new-tokens", "2"]), "--max-new-tokens");
}

#[test]
fn a_ranking_says_that_its_times_are_a_model() {
    let line = format!("estimate --model models/mixtral/config.json {WORKLOAD} --ranks 2 --memory");
    let (table, _) = printed(shardwise(&line).arg("1.5 GiB"));
    assert!(table.contains("ep=2") && table.contains("a model, not a measurement"), "{table}");
    assert_eq!(report(shardwise(&line).arg("80GiB"))["meshes"].as_array().unwrap().len(), 7);
    assert_refused(shardwise(&line).arg("1KiB"), "no mesh of 2 ranks fits in 1.0 KiB");
    assert_refused(shardwise(&line).arg("plenty"), "--memory");
    assert_refused(shardwise(&line).args(["1GB", "--mesh", "tp=2"]), "--mesh");
}

#[test]
fn the_options_of_a_row_reproduce_it() {
    let common = "estimate --model models/llama --batch 6 --seq-len 32 --hardware a100";
    let search = format!("{common} --dtype bf16 --narrow-wire --ranks 2 --memory");
    let found = report(&mut shardwise(&format!("{search} 1GB --search all")));
    assert_eq!(found["meshes"].as_array().unwrap().len(), 8);
    for row in found["meshes"].as_array().unwrap() {
        let options = row["options"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
        let alone = report(shardwise(common).args(options));
        assert!(
            ["peak_bytes", "modelled_seconds"].iter().all(|key| alone[key] == row[key]),
            "{row}"
        );
    }
    assert_refused(shardwise(&search).arg("1KB"), "--search all");
    assert_refused(
        shardwise(&search).args(["1GB", "--search", "all", "--micro-batches", "2"]),
        "itself",
    );
    assert_refused(shardwise(common).args(["--hardware", "abacus"]), "a100, h100");
}
