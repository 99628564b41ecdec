//! Checkpoints among damage, strangers' files, full disks and kills.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::{Value, json};
use shardwise_dtensor::DTensor;
use shardwise_mesh::{DeviceMesh, World};
use shardwise_parallel::{Checkpoint, OutputFolder, Param, Save};
use shardwise_tensor::Result;
use tempfile::tempdir;

use crate::checkpoint::{INDEX, assert_says, counting, data_files, listing, on_mesh};

/// Saves a tensor that counts from `step`.
fn save(mesh: &DeviceMesh, folder: impl AsRef<Path>, step: usize, rows: usize) -> Result<()> {
    let x = counting(step, &[rows, 4], mesh, "S(0)")?;
    Save::new(mesh).tensor("x", &x).value("step", &step).write(folder)
}

/// The step that `folder` holds, whose tensor must be that step's.
fn load(folder: impl AsRef<Path>, rows: usize) -> Result<usize> {
    let mesh = DeviceMesh::new(&World::solo(), [("a", 1)])?;
    let (saved, mut x) = (Checkpoint::open(&mesh, folder)?, DTensor::zeros([rows, 4], &mesh, "R")?);
    saved.restore().tensor("x", &mut x).run()?;
    let step = saved.value("step")?;
    assert!(x.to_vec::<f32>()? == counting(step, &[rows, 4], &mesh, "R")?.to_vec::<f32>()?);
    Ok(step)
}

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// Edits the index, and gives it a checksum that fits.
fn edit_index(folder: &Path, original: &str, edit: impl FnOnce(&mut Value)) {
    let mut index: Value = serde_json::from_str(original).unwrap();
    index.as_object_mut().unwrap().remove("crc32");
    edit(&mut index);
    let body = &index.to_string()[1..];
    let text = format!("{{\"crc32\":{},\n{body}", crc32fast::hash(body.as_bytes()));
    fs::write(folder.join(INDEX), text).unwrap();
}

#[test]
fn a_flipped_bit_anywhere_is_noticed() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| save(mesh, &folder, 7, 3))?;
    for name in listing(&folder) {
        let path = folder.path().join(&name);
        for at in 0..path.metadata().unwrap().len() as usize {
            flip(&path, at);
            assert_says(load(&folder, 3), &[&name, if name == INDEX { "" } else { "\"x\"" }]);
            flip(&path, at);
        }
    }
    assert_eq!(load(&folder, 3)?, 7);
    Ok(())
}

#[test]
fn damage_that_one_rank_meets_is_every_ranks_error_and_changes_nothing() -> Result<()> {
    type Damage = fn(&Path);
    let faults: [(Damage, &str); 3] = [
        (|file| flip(file, file.metadata().unwrap().len() as usize - 1), "checksum"),
        (|file| fs::write(file, "short").unwrap(), "5 bytes"),
        (|file| fs::remove_file(file).unwrap(), "No such file"),
    ];
    for (damage, cause) in faults {
        let folder = tempdir().unwrap();
        on_mesh("a=3", |mesh| save(mesh, &folder, 1, 3))?;
        damage(&data_files(&folder)[2]);
        on_mesh("a=3", |mesh| {
            let x = Param::new("x", &DTensor::zeros([3, 4], mesh, "S(0)")?);
            let saved = Checkpoint::open(mesh, &folder)?;
            assert_says(saved.restore().module("x", &x).run(), &["\"x\"", cause]);
            assert_eq!(x.value()?.to_vec::<f32>()?, [0.0; 12]);
            Ok(())
        })?;
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn a_rank_reads_little_more_than_its_part() -> Result<()> {
    let bytes_read = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let (folder, rows) = (tempdir().unwrap(), 1 << 16);
    on_mesh("a=1", |mesh| save(mesh, &folder, 0, rows))?;
    on_mesh("a=5", |mesh| {
        let (mut x, before) = (DTensor::zeros([rows, 4], mesh, "S(0)")?, bytes_read());
        Checkpoint::open(mesh, &folder)?.restore().tensor("x", &mut x).run()?;
        let (read, needed) = (bytes_read() - before, x.local_tensor().bytes());
        assert!((needed..needed * 4 / 3).contains(&read), "{read} bytes for {needed}");
        Ok(())
    })
    .map(drop)
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() -> Result<()> {
    let outer = tempdir().unwrap();
    let folder = outer.path().join("inner");
    on_mesh("a=1", |mesh| save(mesh, &folder, 0, 3))?;
    let (name, index) =
        (listing(&folder).remove(1), fs::read_to_string(folder.join(INDEX)).unwrap());
    let outside = outer.path().join(&name);
    fs::copy(folder.join(&name), &outside).unwrap();
    for path in
        [format!("../{name}"), outside.display().to_string(), format!("{name}/../../{name}")]
    {
        edit_index(&folder, &index.replace(&name, &path), |_| ());
        assert_says(load(&folder, 3), &["not a data file within the folder"]);
    }
    Ok(())
}

#[test]
fn no_index_causes_a_panic_or_a_wrong_value() -> Result<()> {
    fn mutate(value: &mut Value, random: &mut fastrand::Rng) {
        let odd = json!([
            0,
            1,
            2,
            3,
            5,
            64,
            -1,
            0.5,
            1u64 << 32,
            1u64 << 62,
            u64::MAX,
            null,
            "",
            "..",
            "f64",
            "u8",
            [],
            [[]],
            [0, 0],
            [[0, 9]],
            {}
        ]);
        let deeper = random.u8(..8) > 0;
        match value {
            Value::Array(items) if !items.is_empty() => {
                let at = random.usize(..items.len());
                match random.u8(..10) {
                    0 => drop(items.remove(at)),
                    1 => items.push(items[at].clone()),
                    _ => mutate(&mut items[at], random),
                }
            }
            Value::Object(fields) if deeper && !fields.is_empty() => {
                let at = random.usize(..fields.len());
                mutate(fields.values_mut().nth(at).unwrap(), random);
            }
            _ => *value = random.choice(odd.as_array().unwrap()).unwrap().clone(),
        }
    }
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| save(mesh, &folder, 0, 5))?;
    let index = fs::read_to_string(folder.path().join(INDEX)).unwrap();
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..2000 {
        edit_index(folder.path(), &index, |index| {
            for _ in 0..random.u8(1..3) {
                mutate(
                    &mut index[if random.u8(..4) == 0 { "files" } else { "tensors" }],
                    &mut random,
                );
            }
        });
        refused += usize::from(load(&folder, 5).is_err());
    }
    assert!((1500..2000).contains(&refused), "{refused}");
    Ok(())
}

#[test]
fn a_save_clears_its_own_leavings_and_nothing_else() -> Result<()> {
    let folder = tempdir().unwrap();
    let theirs = ["index.json", "model.safetensors", "shardwise-best-0.safetensors", "x.tmp"];
    let ours = [
        "shardwise-0123456789abcdef-7.safetensors",
        "shardwise-0123456789abcdef-0.tmp",
        "shardwise-first-save",
    ];
    theirs.iter().chain(&ours).for_each(|name| fs::write(folder.path().join(name), name).unwrap());
    on_mesh("a=2", |mesh| {
        assert!(Checkpoint::find(mesh, &folder)?.is_none());
        save(mesh, &folder, 1, 2).and(save(mesh, &folder, 2, 2))
    })?;
    assert_eq!(listing(&folder).len(), theirs.len() + 3);
    assert!(
        theirs.iter().all(|name| fs::read(folder.path().join(name)).unwrap() == name.as_bytes())
    );
    Ok(())
}

#[test]
fn a_strangers_index_a_later_version_and_a_busy_folder_are_left_alone() -> Result<()> {
    let folder = tempdir().unwrap();
    let save = || on_mesh("a=2", |mesh| save(mesh, &folder, 1, 2));
    save()?;
    let (files, index) = (listing(&folder), fs::read_to_string(folder.path().join(INDEX)).unwrap());

    let other_job = OutputFolder::claim(&DeviceMesh::new(&World::solo(), [("a", 1)])?, &folder)?;
    assert_says(save(), &["another job"]);
    drop(other_job);

    edit_index(folder.path(), &index, |index| index["version"] = 3.into());
    assert_says(load(&folder, 2), &["version 3"]);
    assert_says(save(), &["won't replace", "version 3"]);
    fs::write(folder.path().join(INDEX), "my notes").unwrap();
    assert_says(save(), &["won't replace"]);
    assert_eq!(listing(&folder), files);
    Ok(())
}

/// Names the folder to a test that runs again as a process of its own.
const CHILD: &str = "SHARDWISE_TEST_SAVE_TO";

/// This test program, for the one test `name`, after the shell has run `setup`.
fn child(name: &str, setup: &str, folder: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup} exec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", &format!("checkpoint_faults::{name}"), "--nocapture"]);
    command.env(CHILD, folder).stdout(Stdio::piped());
    command
}

/// A limit on the size of files fails a write midway, as a full disk does.
#[test]
fn a_full_disk_leaves_the_earlier_checkpoint() -> Result<()> {
    if let Some(folder) = env::var_os(CHILD) {
        return on_mesh("a=2", |mesh| {
            let (small, large) =
                (counting(0, &[2], mesh, "S(0)")?, counting(0, &[1, 9000], mesh, "S(0)")?);
            let save = || Save::new(mesh).tensor("small", &small);
            assert_says(
                save().tensor("large", &large).write(&folder),
                &[".safetensors", "too large"],
            );
            assert_says(
                save().value("long", &"x".repeat(9000)).write(&folder),
                &[INDEX, "too large"],
            );
            Ok(())
        })
        .map(drop);
    }
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| save(mesh, &folder, 4, 3))?;
    let (files, name) = (listing(&folder), "a_full_disk_leaves_the_earlier_checkpoint");
    let output = child(name, "trap '' XFSZ; ulimit -f 4;", folder.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    assert_eq!((load(&folder, 3)?, listing(&folder)), (4, files));
    Ok(())
}

#[test]
fn a_hundred_kills_while_saving_lose_nothing() -> Result<()> {
    const ROWS: usize = 3000;
    const IN_BACKGROUND: &str = "SHARDWISE_TEST_IN_BACKGROUND";
    if let Some(folder) = env::var_os(CHILD) {
        return on_mesh("a=3", |mesh| {
            (0..1000).try_for_each(|step| {
                let x = counting(step, &[ROWS, 4], mesh, "S(0)")?;
                let save = Save::new(mesh).tensor("x", &x).value("step", &step);
                match env::var_os(IN_BACKGROUND) {
                    Some(_) => save.start(&folder)?.wait()?,
                    None => save.write(&folder)?,
                }
                if mesh.world().rank() == 0 {
                    println!("saved {step}");
                }
                Ok(())
            })
        })
        .map(drop);
    }
    let (folder, mut random, mut midway) = (tempdir().unwrap(), fastrand::Rng::with_seed(5), 0);
    for kill in 0..100 {
        let name = "a_hundred_kills_while_saving_lose_nothing";
        let mut saver = child(name, "", folder.path())
            .envs((kill % 2 == 1).then_some((IN_BACKGROUND, "1")))
            .spawn()
            .unwrap();
        let lines = BufReader::new(saver.stdout.take().unwrap()).lines().map_while(Result::ok);
        let mut saved = lines.filter_map(|line| line.split_once("saved ")?.1.parse::<usize>().ok());
        // One save's time says how long to wait for a random moment within another.
        let (_, started, second) = (saved.next(), Instant::now(), saved.next().unwrap());
        thread::sleep(started.elapsed().mul_f64(random.f64()));
        saver.kill().unwrap();
        saver.wait().unwrap();

        let (last, step) = (saved.last().unwrap_or(second), load(&folder, ROWS)?);
        assert!(step == last || step == last + 1, "step {last} was saved, and {step} is there");
        let files = listing(&folder).into_iter().filter(|name| name != "shardwise.lock").count();
        assert!(files <= 8, "leavings pile up");
        midway += usize::from(files > 4);
    }
    assert!(midway > 0, "no kill met a save");
    Ok(())
}

#[test]
fn a_lost_index_is_damage_but_a_killed_first_save_is_no_checkpoint() -> Result<()> {
    let (folder, mesh) = (tempdir().unwrap(), DeviceMesh::new(&World::solo(), [("a", 1)])?);
    save(&mesh, &folder, 1, 3)?;
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    let files = listing(&folder);
    assert_says(Checkpoint::find(&mesh, &folder), &["data files, but not its", INDEX]);
    assert_says(save(&mesh, &folder, 2, 3), &["data files, but not its", INDEX]);
    assert_eq!(listing(&folder), files);

    fs::write(folder.path().join("shardwise-first-save"), "").unwrap();
    assert!(Checkpoint::find(&mesh, &folder)?.is_none());
    save(&mesh, &folder, 2, 3)?;
    assert_eq!((load(&folder, 3)?, listing(&folder).len()), (2, 2));
    Ok(())
}
