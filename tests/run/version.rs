//! The commit that `--version` names, and the build script that finds it.

use std::fs;
use std::process::Command;

use m3_test_support::common::{Folder, ends_with};

#[test]
fn both_programs_give_the_version_of_the_library() {
    for (name, program) in [("m3-run", env!("CARGO_BIN_EXE_m3-run")), ("m3-convert", env!("CARGO_BIN_EXE_m3-convert"))]
    {
        let output = ends_with(0, Command::new(program).arg("--version"));
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), format!("{name} {}", m3::VERSION));
    }
}

/// A crate of one line with our build script, in `outer/m3`.
struct Source(Folder);

impl Source {
    fn new() -> Self {
        let folder = Folder::new();
        fs::create_dir_all(folder.path("outer/m3/src")).unwrap();
        folder.write("outer/m3/Cargo.toml", "[package]\nname = 'm3'\nversion = '1.2.3'\nedition = '2024'\n[workspace]");
        folder.write("outer/m3/build.rs", include_str!("../../build.rs"));
        folder.write("outer/m3/src/main.rs", r#"fn main() { print!(env!("M3_VERSION")) }"#);
        Self(folder)
    }

    fn git(&self, folder: &str, words: &str) -> String {
        let mut git = Command::new("git");
        // In a hook, git's own variables would point these commands at the real repository.
        git.env_clear().envs(std::env::vars_os().filter(|(name, _)| !name.to_string_lossy().starts_with("GIT_")));
        git.args("-c user.name=m3 -c user.email=m3@example.com -c commit.gpgsign=false".split(' '));
        String::from_utf8(ends_with(0, git.current_dir(self.0.path(folder)).args(words.split(' '))).stdout).unwrap()
    }

    /// The version that names the new commit.
    fn commit(&self, folder: &str) -> String {
        self.git(folder, "commit --allow-empty --message change");
        format!("1.2.3 ({})", &self.git(folder, "rev-parse HEAD")[..7])
    }

    /// The version, and whether anything had to be compiled.
    fn build(&self, given: &str) -> (String, bool) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["run", "--offline", "--target-dir", "../../target"]).env("CARGO_TERM_QUIET", "false");
        let output = ends_with(0, cargo.current_dir(self.0.path("outer/m3")).env("M3_COMMIT", given));
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8_lossy(&output.stderr).contains("Compiling"))
    }
}

#[test]
fn a_checkout_follows_its_commit_and_is_not_built_again_for_anything_else() {
    let source = Source::new();
    source.git("outer/m3", "init");
    let first = source.commit("outer/m3");
    source.git("outer/m3", "pack-refs --all");
    assert_eq!(source.build(""), (first.clone(), true));
    source.git("outer/m3", "add .");
    source.git("outer/m3", "branch other");
    assert_eq!(source.build(""), (first.clone(), false));

    // The branch is packed the first time, and has a file of its own the second.
    for _ in 0..2 {
        let next = source.commit("outer/m3");
        assert_eq!(source.build(""), (next, true));
    }
    source.git("outer/m3", "switch --detach");
    source.git("outer/m3", "reset --soft other");
    assert_eq!(source.build("").0, first);
}

#[test]
fn a_copy_in_another_repository_names_no_commit_unless_it_is_told_one() {
    let source = Source::new();
    source.git("outer", "init");
    source.commit("outer");
    assert_eq!(source.build("").0, "1.2.3");

    source.0.write("outer/m3/.cargo_vcs_info.json", r#"{ "git": { "sha1": "0123456789" }, "path_in_vcs": "" }"#);
    assert_eq!(source.build("abcdef0123").0, "1.2.3 (abcdef0)");
    assert_eq!(source.build("").0, "1.2.3 (0123456)");
}
