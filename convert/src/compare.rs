//! Whether two packages hold the same tensors, whatever their headers say.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_model::hub;
use m3_model::package::open::{open_model, variants};
use m3_model::rows::{Rows, Run};

/// Fails unless each variant of `earlier`, or just `variant`, is in `package` with the same tensors, byte for byte. It
/// returns their names.
pub fn same_tensors(package: &Path, earlier: &Path, variant: Option<&str>) -> Result<Vec<String>> {
    let (new, old) = (hub::cached(package)?.path, hub::cached(earlier)?.path);
    let names = variant.map_or_else(|| variants(&old), |name| Ok(vec![name.into()]))?;
    ensure!(!names.is_empty(), "{} holds no package to compare with", old.display());
    for name in &names {
        let [new, old] = [&new, &old].map(|dir| open_model(dir, Some(name), &mut |_| ()));
        let ((_, new), (_, old)) = (new?, old?);
        let differs = || format!("the variant {name} has other tensors than in {}", earlier.display());
        ensure!(new.design.inventory() == old.design.inventory(), differs());
        for (component, tensors) in &new.tensors {
            let changed = tensors.iter().find(|(name, rows)| !is_same(rows, &old.tensors[component][*name]));
            let first = changed.map(|(name, _)| anyhow::anyhow!("the first to differ is {name} of the {component}"));
            first.map_or(Ok(()), Err).with_context(differs)?;
        }
    }
    Ok(names)
}

fn is_same(a: &Rows, b: &Rows) -> bool {
    let is_same = a
        .stored()
        .zip(b.stored())
        .is_some_and(|(a, b)| a.dtype() == b.dtype() && a.bytes() == b.bytes() && a.scale_bytes() == b.scale_bytes());
    a.runs().iter().chain(b.runs()).for_each(Run::release);
    is_same
}
