//! Finds the commit that `--version` names.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rerun-if-env-changed=M3_COMMIT");
    let given = env::var("M3_COMMIT").ok().filter(|commit| !commit.is_empty());
    if let Some(commit) = &given {
        assert!(is_commit(commit), "M3_COMMIT is {commit:?}, and must be at least 7 digits of a commit's hash");
    }
    let version = env!("CARGO_PKG_VERSION");
    match given.or_else(packaged).or_else(checked_out).filter(|commit| is_commit(commit)) {
        Some(commit) => println!("cargo:rustc-env=M3_VERSION={version} ({})", &commit[..7]),
        None => println!("cargo:rustc-env=M3_VERSION={version}"),
    }
}

fn is_commit(text: &str) -> bool {
    text.len() >= 7 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What `cargo package` noted: `{"git": {"sha1": "..."}}`.
fn packaged() -> Option<String> {
    let note = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    watch(Path::new(".cargo_vcs_info.json"));
    note.split('"').skip_while(|&word| word != "sha1").nth(2).map(String::from)
}

fn checked_out() -> Option<String> {
    let commit = git(&["rev-parse", "HEAD"])?;
    // Not the index, nor other branches: they change with most git commands, and each change compiles this crate again.
    let inside = |name: &str| git(&["rev-parse", "--git-path", name]).map(PathBuf::from);
    watch(&inside("HEAD")?);
    if let Some(branch) = git(&["symbolic-ref", "--quiet", "HEAD"]) {
        // Cargo takes a missing file for a changed one. A packed branch has none until it moves, which its log shows.
        let file = inside(&branch)?;
        let moves = [Some(file.clone()), inside("reftable"), inside("logs/HEAD")];
        let folders = file.ancestors().map(PathBuf::from);
        watch(&moves.into_iter().flatten().chain(folders).find(|path| path.exists())?);
    }
    Some(commit)
}

fn watch(path: &Path) {
    println!("cargo:rerun-if-changed={}", path.display());
}

/// Naming the repository keeps git from finding another one above a vendored copy.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--git-dir=.git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
