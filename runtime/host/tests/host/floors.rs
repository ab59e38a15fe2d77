//! The crate's floors, as ARCHITECTURE.md draws them, checked against its source.

use std::path::{Path, PathBuf};

const FLOORS: [&[&str]; 9] = [
    &["base"],
    &["data"],
    &["store"],
    &["env"],
    &["job"],
    &["state"],
    &["driver"],
    &["location", "session", "plugin", "tool", "backend"],
    &["host", "agent", "testing"],
];

struct Source {
    path: PathBuf,
    module: String,
    /// Without its comments, whose links may point anywhere.
    code: String,
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |file: PathBuf| {
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let path = file.strip_prefix(&root).unwrap().to_owned();
        let module = path.iter().next().unwrap().to_string_lossy().into_owned();
        Source { path, module, code: code.collect::<Vec<_>>().join("\n") }
    };
    files_under(&root).into_iter().map(read).filter(|source| source.module != "lib.rs").collect()
}

fn floor_of(module: &str) -> Option<usize> {
    FLOORS.iter().position(|modules| modules.contains(&module))
}

/// The paths in `source` that go up a floor, or go through `lib.rs`.
fn upward_paths(source: &Source) -> Vec<String> {
    let own = floor_of(&source.module).unwrap_or_else(|| panic!("{:?} has no floor", source.path));
    let depth = source.path.iter().count() - usize::from(source.path.ends_with("mod.rs"));
    let roots = ["crate::".to_owned(), "super::".repeat(depth)];
    let paths = roots.iter().flat_map(|root| source.code.split(root.as_str()).skip(1));
    let is_allowed = |path: &&str| {
        let first = path.split(|c: char| !c.is_alphanumeric() && c != '_').next();
        first.and_then(floor_of).is_some_and(|floor| floor <= own)
    };
    let name = |path: &str| format!("{:?}: {}", source.path, path.lines().next().unwrap());
    paths.filter(|path| !is_allowed(path)).map(name).collect()
}

#[test]
fn no_floor_imports_a_higher_one() {
    // `agent/` imports as outside code does, and `agent_outside` checks that it needs no more.
    let inner = sources().into_iter().filter(|source| source.module != "agent");
    assert_eq!(inner.flat_map(|source| upward_paths(&source)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_check_sees_each_way_up() {
    for code in
        ["use crate::session::Session;", "crate::Job", "use crate::{Job};", "super::super::tool"]
    {
        let source = Source { path: "job/spec.rs".into(), module: "job".into(), code: code.into() };
        assert_eq!(upward_paths(&source).len(), 1, "{code}");
    }
}

#[test]
fn each_floor_keeps_to_its_rule() {
    for Source { path, module, code } in sources() {
        let banned: &[&str] = match module.as_str() {
            "data" => &["async ", "Mutex", "Scope"],
            "state" => &["async ", ".await", "dyn Store", "crate::env"],
            _ => &[],
        };
        for word in banned {
            assert!(!code.contains(word), "{path:?} has {word:?}");
        }
        for (block, home) in [("impl Session {", "session"), ("impl State {", "state")] {
            assert!(module == home || !code.contains(block), "{path:?} has {block:?}");
        }
    }
}
