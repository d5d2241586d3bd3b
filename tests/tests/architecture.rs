//! The rules that `docs/architecture.md` states, held against the source.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Imports point down this list.
const ROOMS: [&str; 13] = [
    "cli", "server", "confine", "engine", "backends", "state", "text", "plan", "formats", "models", "images", "files",
    "hub",
];

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("crates")
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let nested = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    nested.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// Without comments and unit tests.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

#[test]
fn imports_point_down_and_no_tensor_library_reaches_the_plan() {
    assert_eq!(crates().read_dir().unwrap().count(), ROOMS.len());
    for (index, room) in ROOMS.iter().enumerate() {
        let manifest = fs::read_to_string(crates().join(room).join("Cargo.toml")).unwrap();
        let needs = |name: &str| manifest.lines().any(|line| line.starts_with(name));
        assert!(!ROOMS[..index].iter().any(|above| needs(&format!("tare-{above}."))), "{room}");
        assert!(!(needs("candle") && ROOMS[6..].contains(room)), "{room}");
    }
}

#[test]
fn the_plan_asks_nothing_of_the_system_and_no_front_end_decides_what_fits() {
    let uses_none = |room: &str, names: &[&str]| {
        for file in sources(&crates().join(room).join("src")) {
            assert_eq!(names.iter().find(|name| code(&file).contains(*name)), None, "{}", file.display());
        }
    };
    uses_none("plan", &["std::fs", "std::env", "tare_system"]);
    uses_none("cli", &["FreeMemory::", "BY_QUALITY", "tare_plan::choose"]);
    uses_none("server", &["FreeMemory::", "BY_QUALITY", "tare_plan::choose", "Plan::new"]);
}

#[test]
fn only_the_models_name_a_family() {
    let families =
        ["qwen", "llama", "mistral", "mixtral", "gemma", "deepseek", "gpt_oss", "gptoss", "bert", "family::"];
    for room in ["engine", "backends", "state", "plan", "files", "hub"] {
        for file in sources(&crates().join(room).join("src")) {
            // A message to the user may give an example.
            let outside_strings: String = code(&file).split('"').step_by(2).collect::<String>().to_lowercase();
            let named = families.iter().find(|family| outside_strings.contains(*family));
            assert_eq!(named, None, "{}", file.display());
        }
    }
}

/// The files that a file imports. A name that comes through a `mod.rs` or a `lib.rs` counts as that file's.
fn imports(file: &Path, root: &Path) -> Vec<PathBuf> {
    let own = if file.ends_with("mod.rs") { file.parent().unwrap().to_owned() } else { file.with_extension("") };
    // An inner module's imports are of its own file.
    let source = code(file).replace("    use ", "    ");
    let statements = source.split(';').filter_map(|statement| {
        let start = ["use crate::", "use super::", "use self::"].iter().find_map(|start| statement.find(start))?;
        Some(statement[start + 4..].split_whitespace().collect::<String>())
    });
    let paths = statements.flat_map(|path| match path.split_once('{') {
        Some((stem, names)) => names.trim_end_matches('}').split(',').map(|name| format!("{stem}{name}")).collect(),
        None => vec![path],
    });
    let file_of = |path: String| {
        let mut found = None;
        let mut at = own.clone();
        for part in path.split("::") {
            match part {
                "crate" => at = root.into(),
                "super" => at = at.parent().unwrap().into(),
                "self" => {}
                name => at.push(name),
            }
            found = [at.with_extension("rs"), at.join("mod.rs"), at.join("lib.rs"), at.join("main.rs")]
                .into_iter()
                .find(|it| it.exists())
                .or(found);
        }
        found.filter(|found| found != file)
    };
    paths.filter(|path| !path.ends_with("::")).filter_map(file_of).collect()
}

#[test]
fn the_files_of_a_room_form_no_cycle() {
    for room in ROOMS {
        let root = crates().join(room).join("src");
        let mut left: BTreeMap<_, _> =
            sources(&root).into_iter().map(|file| (file.clone(), imports(&file, &root))).collect();
        let top = root.join(if room == "cli" { "main.rs" } else { "lib.rs" });
        left.get_mut(&top).unwrap().extend(sources(&root).into_iter().filter(|file| *file != top));
        // A file that imports none of those left, or that none of them imports, is on no cycle.
        while let Some(free) = left.keys().find(|&file| {
            !left[file].iter().any(|import| left.contains_key(import)) || !left.values().any(|all| all.contains(file))
        }) {
            left.remove(&free.clone());
        }
        assert!(left.is_empty(), "{:#?}", left.keys());
    }
}
