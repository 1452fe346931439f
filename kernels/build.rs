//! Works out `m3_kernels::FINGERPRINT`.

#[path = "src/fingerprint.rs"]
mod fingerprint;

fn main() -> std::io::Result<()> {
    for folder in fingerprint::FOLDERS {
        println!("cargo:rerun-if-changed={folder}");
    }
    println!("cargo:rustc-env=M3_KERNELS_FINGERPRINT={}", fingerprint::of(".".as_ref())?);
    Ok(())
}
