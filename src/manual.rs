//! Makes the code in the README and the manual into doctests.

macro_rules! pages {
    ($($(#[$needs:meta])? $name:ident $path:literal)*) => {
        $(
            $(#[$needs])?
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../", $path))]
            mod $name {}
        )*
        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),*];
    };
}

pages! {
    readme "README.md"
    checkpoints "docs/checkpoints.md"
    clusters "docs/clusters.md"
    compile "docs/compile.md"
    concepts "docs/concepts.md"
    data_parallel "docs/data-parallel.md"
    debugging "docs/debugging.md"
    estimate "docs/estimate.md"
    #[cfg(all(feature = "hub", feature = "tokenizer"))]
    fine_tuning "docs/fine-tuning.md"
    #[cfg(all(feature = "hub", feature = "tokenizer"))]
    generation "docs/generation.md"
    #[cfg(all(feature = "hub", feature = "tokenizer"))]
    hub "docs/hub.md"
    interop "docs/interop.md"
    models "docs/models.md"
    pipelines "docs/pipelines.md"
    styles "docs/styles.md"
    training "docs/training.md"
}

#[test]
fn every_rust_block_is_compiled() -> std::io::Result<()> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pages = vec!["README.md".to_owned()];
    for entry in root.join("docs").read_dir()? {
        pages.push(format!("docs/{}", entry?.file_name().display()));
    }
    for page in pages.iter().filter(|page| page.ends_with(".md")) {
        let text = std::fs::read_to_string(root.join(page))?;
        for tag in text.lines().filter_map(|line| line.trim().strip_prefix("```")).step_by(2) {
            assert!(!tag.is_empty(), "{page} has a block that names no language");
            assert!(!tag.contains("ignore"), "{page} has an ignored block");
            let is_compiled = PAGES.contains(&page.as_str());
            assert!(is_compiled || !tag.starts_with("rust"), "add {page} to {}", file!());
        }
    }
    Ok(())
}

#[test]
fn the_readme_shows_the_quickstart() {
    let block = concat!("```rust\n", include_str!("../examples/quickstart.rs"), "```\n");
    assert!(include_str!("../README.md").contains(block), "paste examples/quickstart.rs into it");
}
