//! What HOT-Step's trainer adds to PEFT's form: a marker of the kind, and PiSSA as a difference from starting factors
//! that all the adapters of one base share, in a second file.

use std::hash::Hasher;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use twox_hash::XxHash64;

use super::Base;
use super::delta::Term;
use super::matrix::Matrix;
use super::parts::Part;
use super::settings::{Kind, Settings};
use crate::container::Container;

const METHOD: &str = "hot_step.param_method";
/// The rank, the scale, the range of layers, and the size of the base's file in two parts.
const META: &str = "hot_step.pissa.meta";
/// 1, and then the XXH64 of the starting factors' file in 16-bit words, lowest first.
const FINGERPRINT: &str = "hot_step.pissa.fingerprint";
/// The tensors that are no weights.
pub const MARKERS: [&str; 3] = [METHOD, META, FINGERPRINT];

/// The key of the config that names the starting factors' file.
pub const STARTING_FACTORS: &str = "hot_step_pissa_residual";
/// The key of the metadata that only a PiSSA delta has.
pub const DELTA_NOTE: &str = "hot_step_pissa_delta";

/// How far above an adapter HOT-Step's own folder of models may be.
const FOLDERS_UP: usize = 5;

fn matrix(file: &Container, key: &str) -> Result<Matrix> {
    Part { key, raw: file.tensors.get(key).with_context(|| format!("{key} is missing"))? }.matrix()
}

pub fn marker(adapter: &Container) -> Result<Option<Kind>> {
    let Some(raw) = adapter.tensors.get(METHOD) else {
        return Ok(adapter.tensors.contains_key(META).then_some(Kind::PissaDelta));
    };
    let kind = match (Part { key: METHOD, raw }).scalar()? {
        0.0 => Kind::Lora,
        1.0 => Kind::Dora,
        2.0 => Kind::Hira,
        3.0 => Kind::Loha,
        4.0 => Kind::PissaDelta,
        other => bail!("its {METHOD} is {other}, a kind that m3 does not know"),
    };
    let has_meta = adapter.tensors.contains_key(META);
    ensure!(kind == Kind::PissaDelta || !has_meta, "it has a PiSSA delta's {META}, but is marked as {kind}");
    Ok(Some(kind))
}

pub fn is_starting_factors(name: &str) -> bool {
    name.contains(".pissa-r") && name.ends_with(".safetensors")
}

/// They come from a randomised decomposition, so they cannot be worked out again.
pub struct StartingFactors {
    file: Container,
    scale: f32,
}

impl StartingFactors {
    /// Looks beside the adapter and above it, in the `mm3` folders there, and beside the model.
    pub fn find(adapter: &Container, settings: &Settings, model: &Base) -> Result<Self> {
        let &[rank, scale, _, _, size_high, size_low] = &matrix(adapter, META)?.values[..] else {
            bail!("its {META} is not the six numbers of a PiSSA delta")
        };
        ensure!(scale > 0.0, "its {META} has a scale of {scale}");
        let fingerprint =
            adapter.tensors.contains_key(FINGERPRINT).then(|| matrix(adapter, FINGERPRINT)).transpose()?;
        let is_it = |path: &Path| -> Result<Option<Container>> {
            let file = Container::open(path)?;
            let meta = matrix(&file, "pissa.meta")?.values;
            let is_alike = matches!(meta[..], [1.0, r, _, _, _, _, high, low, ..] if [r, high, low] == [rank, size_high, size_low]);
            let is_same = |wanted: &Matrix| fingerprint_of(path).is_ok_and(|own| wanted.values == own);
            Ok((is_alike && fingerprint.as_ref().is_none_or(is_same)).then_some(file))
        };

        let named = settings.values(STARTING_FACTORS).find_map(|name| name.as_str()?.rsplit(['/', '\\']).next());
        let own = std::path::absolute(&adapter.path)?;
        let above = own.ancestors().skip(1).take(FOLDERS_UP);
        let folders = above.flat_map(|folder| ["", "mm3", "models/mm3"].map(|inner| folder.join(inner)));
        let paths = folders.chain(model.folder.map(Into::into)).flat_map(|it| files::list(&it).unwrap_or_default());
        let may_be = |name: String| is_starting_factors(&name) || named == Some(&name);
        let mut other = None;
        for path in paths.filter(|path| may_be(files::name_of(path))) {
            match is_it(&path) {
                Ok(Some(file)) => return Ok(Self { file, scale }),
                Ok(None) => other = Some(format!(" ({} has other factors)", path.display())),
                Err(error) => other = Some(format!(" ({}: {error:#})", path.display())),
            }
        }
        let name = named.map_or_else(|| format!("BASE.pissa-r{rank}.safetensors"), Into::into);
        bail!(
            "it is a PiSSA delta, and needs the starting factors that it was trained from{}; copy {name} from beside \
             HOT-Step's language model into {}",
            other.unwrap_or_default(),
            files::folder_of(&own).display()
        )
    }

    /// With the starting factors A₀ and B₀, the adapter's A and B stand for B (A₀ / √s + A) + √s B₀ A.
    pub fn complete(&self, term: Term, weight: &str) -> Result<Term> {
        let site = weight.strip_prefix("model.layers.").and_then(|rest| rest.strip_suffix(".weight"));
        let (Some(site), Term::LowRank { up, down }) = (site, term) else {
            bail!("a PiSSA delta changes only the language model's layers")
        };
        let read = |name| matrix(&self.file, &format!("pissa.L{site}.{name}"));
        let within = || format!("in {}", self.file.path.display());
        let (first_up, first_down) = (read("B0").with_context(within)?, read("A0").with_context(within)?);
        let fits = [first_up.shape(), first_down.shape()] == [up.shape(), down.shape()];
        ensure!(fits, "its starting factors {} are of other shapes", within());
        let root = self.scale.sqrt();
        let trained = Matrix::from_fn(down.shape(), |row, col| first_down.row(row)[col] / root + down.row(row)[col]);
        Ok(Term::LowRank { up: up.beside(&first_up.scaled(root)), down: trained.above(&down) })
    }
}

fn fingerprint_of(path: &Path) -> Result<[f32; 5]> {
    let mut hasher = XxHash64::with_seed(0);
    files::stream(path, |piece| hasher.write(piece))?;
    let word = |index: u32| f32::from((hasher.finish() >> (16 * index)) as u16);
    Ok([1.0, word(0), word(1), word(2), word(3)])
}
