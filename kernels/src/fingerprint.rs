//! A hash of this crate's sources, for its build script.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

pub const FOLDERS: [&str; 2] = ["ptx", "src"];

/// It depends on names and contents, and not on dates or on where `root` is.
pub fn of(root: &Path) -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    FOLDERS.iter().try_for_each(|folder| add(&root.join(folder), &mut hasher))?;
    Ok(format!("{:016x}", hasher.finish()))
}

fn add(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    // Editors keep their locks in hidden files.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    for name in names {
        name.hash(hasher);
        match folder.join(name) {
            path if path.is_dir() => add(&path, hasher)?,
            path => fs::read(path)?.hash(hasher),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_fingerprint_is_that_of_these_sources() {
        assert_eq!(of(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap(), crate::FINGERPRINT);
    }

    #[test]
    fn an_edit_to_any_kernel_changes_it_and_another_copy_does_not() {
        let copy = |ptx: &str, shader: &str| {
            let root = tempfile::tempdir().unwrap();
            for (folder, name, text) in [("ptx", "a.ptx", ptx), ("src/wgpu", "a.wgsl", shader)] {
                fs::create_dir_all(root.path().join(folder)).unwrap();
                fs::write(root.path().join(folder).join(name), text).unwrap();
            }
            of(root.path()).unwrap()
        };
        assert_eq!(copy("add", "+"), copy("add", "+"));
        assert_ne!(copy("add", "+"), copy("sub", "+"));
        assert_ne!(copy("add", "+"), copy("add", "-"));
    }
}
