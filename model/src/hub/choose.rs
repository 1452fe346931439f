//! Which of a repository's files a conversion needs. Their content is not here yet, so this alone goes by names.

use std::cmp::Reverse;

use super::file::RemoteFile;
use crate::Component;
use crate::package::LEGAL;
use crate::source::higgs;

/// One whole checkpoint's files, or none. A repository may hold the model several times over.
pub fn checkpoint(files: &[RemoteFile]) -> Vec<&str> {
    let listing = Vec::from_iter(files.iter().map(|file| (file.name.as_str(), file.size)));
    let Some(mut names) = music3(&listing).or_else(|| higgs(&listing)) else { return Vec::new() };
    names.extend(listing.iter().map(|file| file.0).filter(|name| LEGAL.contains(name)));
    names
}

fn music3<'a>(listing: &[(&'a str, u64)]) -> Option<Vec<&'a str>> {
    let all = |wanted: &dyn Fn(&str) -> bool| -> Vec<&'a str> {
        listing.iter().map(|file| file.0).filter(|name| wanted(name)).collect()
    };
    let weights_in = |folder: &str| -> Option<Vec<&'a str>> {
        let endings = [".safetensors", ".safetensors.index.json", "/config.json"];
        let found =
            all(&|name| name.starts_with(&format!("{folder}/")) && endings.iter().any(|end| name.ends_with(end)));
        found.iter().any(|name| name.ends_with(".safetensors")).then_some(found)
    };
    // Pruning loses nothing; otherwise the larger file is the more precise.
    let best = |part: &str, ending: &str| -> Option<Vec<&'a str>> {
        let offers = listing.iter().filter(|(name, _)| name.contains(part) && name.ends_with(ending));
        offers.min_by_key(|(name, size)| (!name.contains("pruned_bf16"), Reverse(*size))).map(|file| vec![file.0])
    };

    let diffusers = Component::ALL.map(|component| weights_in(component.name())).to_vec();
    let comfy = ["text_encoders/", "diffusion_models/", "vae/"].map(|folder| best(folder, ".safetensors")).to_vec();
    let original = vec![weights_in("qwen_7B"), best("flowmatching_vae", ".pth"), best("dav", ".pth")];
    let ggufs = Component::ALL.map(|component| best(component.name(), ".gguf")).to_vec();
    for (parts, sidecars) in [(diffusers, "tokenizer/"), (comfy, ""), (original, "qwen_7B/"), (ggufs, "tokenizer/")] {
        if let Some(parts) = parts.into_iter().collect::<Option<Vec<_>>>() {
            let is_tokenizer =
                |name: &str| !sidecars.is_empty() && name.starts_with(sidecars) && name.ends_with("/tokenizer.json");
            let is_config = |name: &str| parts[0][0].ends_with(".gguf") && name.starts_with("config/");
            return Some([parts.concat(), all(&|name| is_tokenizer(name) || is_config(name))].concat());
        }
    }
    None
}

/// Higgs Audio's checkpoint lies at the top of its repository.
fn higgs<'a>(listing: &[(&'a str, u64)]) -> Option<Vec<&'a str>> {
    let find = |wanted| listing.iter().map(|file| file.0).find(|name| *name == wanted);
    [higgs::WEIGHTS, "config.json", "tokenizer.json"].into_iter().map(find).collect()
}
