//! Packages as cf71757 wrote them, before GGUFs named their licence and source.

use std::fs;
use std::path::Path;

use m3_model::files::sha256;
use m3_model::package::Sums;
use m3_quant::Bytes;
use m3_quant::gguf::{ALIGNMENT, Gguf};

/// Cuts the text `keys` out of each GGUF of a package, and requires that it then has the hash in an earlier `list`. So
/// nothing else has changed, and the package is left as that release made it.
pub fn restore(package: &Path, keys: &[&str], list: &Path) {
    for (name, hash) in Sums::read(list).unwrap().0.into_iter().filter(|(name, _)| name.ends_with(".gguf")) {
        let file = fs::read(package.join(&name)).unwrap();
        let gguf = Gguf::parse(&Bytes::from(file.clone())).unwrap();
        let data_len: usize = gguf.records.iter().map(|record| record.bytes.len().next_multiple_of(ALIGNMENT)).sum();
        let (header, data) = file.split_at(file.len() - data_len);
        let mut header = header.to_vec();
        for key in keys {
            let start =
                header.windows(8 + key.len()).position(|it| *it == [&key.len().to_le_bytes(), key.as_bytes()].concat());
            let start = start.unwrap_or_else(|| panic!("{name} has no {key}"));
            header.drain(start..start + 8 + key.len() + 4 + 8 + gguf.text(key).unwrap().len());
            // The count of keys.
            header[16] -= 1;
        }
        // The padding is now a little short, or a little long.
        let padded = [0, 1].map(|more| {
            let mut header = header.clone();
            header.resize((header.len() / ALIGNMENT + more) * ALIGNMENT, 0);
            [&header, data].concat()
        });
        let earlier = padded.into_iter().find(|bytes| sha256(bytes) == hash);
        fs::write(package.join(&name), earlier.unwrap_or_else(|| panic!("{name} has changed beyond its keys")))
            .unwrap();
    }
    fs::copy(list, package.join("SHA256SUMS")).unwrap();
}
