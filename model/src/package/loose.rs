//! GGUFs with no variant files, as other projects publish them: how their names make up variants.

use m3_quant::DType;

use crate::Component;

/// Below this the depth decoder picks other codes, so our own specs stop there too.
const LEAST_FOR_DEPTH: DType = DType::Q8_0;

/// How HOT-Step's file of all the components but the language model begins.
const BUNDLE: &str = "mm3-synth-";

/// What follows a component's name in the name of a GGUF at the top of a package: `q4_0-slim` for
/// `language_model_q4_0_slim.gguf`, and `q5_k_m` for `MiniMax-Music3-language_model-Q5_K_M.gguf` or
/// `mm3-lm-Q5_K_M.gguf`.
pub fn tag(file_name: &str, component: Component) -> Option<String> {
    let name = file_name.to_lowercase();
    let stem = name.strip_suffix(".gguf").filter(|stem| !stem.starts_with('.') && !stem.contains('/'))?;
    if let Some(tag) = hot_step_prefixes(component).iter().find_map(|prefix| stem.strip_prefix(prefix)) {
        return Some(tag.into());
    }
    Some(stem.rsplit_once(component.name())?.1.trim_start_matches(['_', '-']).replace("_slim", "-slim"))
}

fn hot_step_prefixes(component: Component) -> &'static [&'static str] {
    match component {
        Component::LanguageModel => &["mm3-lm-"],
        Component::DepthDecoder => &["mm3-depth-", BUNDLE],
        Component::ConditionEncoder => &["mm3-cond-", BUNDLE],
        Component::Transformer => &["mm3-dit-", BUNDLE],
        Component::Vocoder => &["mm3-voc-", BUNDLE],
        Component::Codec => &[],
    }
}

/// Whether a file of this name holds several components.
pub fn is_bundle(file_name: &str) -> bool {
    file_name.to_lowercase().starts_with(BUNDLE)
}

/// The type that a tag begins with.
pub fn dtype(tag: &str) -> Option<DType> {
    DType::all().find(|dtype| tag.starts_with(dtype.name()))
}

/// What a file is chosen by.
pub struct Label {
    pub tag: String,
    /// Of most of its matrices.
    pub dtype: Option<DType>,
}

/// The `component` that goes with a language model: one with its tag, since `q4_k_s` and `q4_k_m` share a type, or else
/// of its type, or else of the next wider, or else the widest. `offers` has the widest first.
pub fn companion<'a, T>(
    component: Component,
    model: &Label,
    offers: &'a [T],
    label: impl Fn(&T) -> Label,
) -> Option<&'a T> {
    let own = model.dtype?;
    let is_too_narrow = component == Component::DepthDecoder && width(own) < width(LEAST_FOR_DEPTH);
    let (tag, dtype) = if is_too_narrow { (LEAST_FOR_DEPTH.name(), LEAST_FOR_DEPTH) } else { (&*model.tag, own) };
    let namesake = offers.iter().find(|offer| !tag.is_empty() && label(offer).tag == tag);
    let alike = || offers.iter().find(|offer| label(offer).dtype == Some(dtype));
    let wider = || offers.iter().rev().find(|offer| label(offer).dtype.is_some_and(|it| width(it) > width(dtype)));
    namesake.or_else(alike).or_else(wider).or(offers.first())
}

fn width(dtype: DType) -> usize {
    dtype.row_bytes(256)
}
