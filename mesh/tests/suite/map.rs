//! The maps of the crate's modules are true.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

/// The sources of the module at `path`, which is a folder or lacks its `.rs`.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The word after each `prefix` in the code of `file`. A `{` makes an empty one.
fn words_after(file: &Path, prefix: &str) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.lines().take_while(|line| !line.ends_with("mod tests {"));
    let code = code.filter(|line| !line.trim_start().starts_with("//")).join("\n");
    let word = |rest: &str| rest.chars().take_while(|&c| c == '_' || c.is_alphanumeric()).collect();
    code.split(prefix).skip(1).map(word).collect()
}

/// The modules in the table of `file`, which must be all that it declares.
fn map(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let cells = text.lines().filter_map(|line| line.strip_prefix("//! |")?.split('|').next());
    let listed = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map_into().collect_vec();
    let declared = words_after(file, "mod ").into_iter().filter(|name| name != "tests");
    itertools::assert_equal(listed.iter().cloned().sorted(), declared.sorted());
    listed
}

#[test]
fn each_part_uses_only_those_above_it_in_the_map() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let parts = map(&root.join("lib.rs"));
    for (at, part) in parts.iter().enumerate() {
        for file in sources(&root.join(part)) {
            // A name that the root exports would hide which part it is from, so that fails too.
            for used in words_after(&file, "crate::") {
                assert!(parts[..=at].contains(&used), "{} uses crate::{used}", file.display());
            }
        }
    }
}

#[test]
fn so_does_each_module_of_a_large_part() {
    for part in ["monitor", "rendezvous", "backend", "backend/mpi", "backend/nccl", "world"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(part);
        let modules = map(&folder.join("mod.rs"));
        for (at, module) in modules.iter().enumerate() {
            // In a folder, only the top file's `super` is the part.
            let files =
                [format!("{module}.rs"), format!("{module}/mod.rs")].map(|it| folder.join(it));
            for file in files.iter().filter(|file| file.exists()) {
                for used in words_after(file, "super::") {
                    assert!(modules[..at].contains(&used), "{} uses super::{used}", file.display());
                }
            }
        }
    }
}
