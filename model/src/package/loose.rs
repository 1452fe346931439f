//! GGUFs with no variant files, as other projects publish them: how their names make up variants.

use m3_quant::DType;

use crate::Component;

/// Below this the depth decoder picks other codes, so our own specs stop there too.
const LEAST_FOR_DEPTH: DType = DType::Q8_0;

/// What follows a component's name in the name of a GGUF at the top of a package: `q4_0-slim` for
/// `language_model_q4_0_slim.gguf`, and `q5_k_m` for `MiniMax-Music3-language_model-Q5_K_M.gguf`.
pub fn tag(file_name: &str, component: Component) -> Option<String> {
    let name = file_name.to_lowercase();
    let stem = name.strip_suffix(".gguf").filter(|stem| !stem.starts_with('.') && !stem.contains('/'))?;
    Some(stem.rsplit_once(component.name())?.1.trim_start_matches(['_', '-']).replace("_slim", "-slim"))
}

/// The type that a tag begins with.
pub fn dtype(tag: &str) -> Option<DType> {
    DType::all().find(|dtype| tag.starts_with(dtype.name()))
}

/// The `component` that goes with a language model of type `model`: one of that type, or else of the next wider, or
/// else the widest. `offers` has the widest first.
pub fn companion<T>(
    component: Component,
    model: DType,
    offers: &[T],
    dtype: impl Fn(&T) -> Option<DType>,
) -> Option<&T> {
    let is_too_narrow = component == Component::DepthDecoder && width(model) < width(LEAST_FOR_DEPTH);
    let wanted = if is_too_narrow { LEAST_FOR_DEPTH } else { model };
    let is_wider = |offer: &&T| dtype(offer).is_some_and(|dtype| width(dtype) > width(wanted));
    let alike = offers.iter().find(|offer| dtype(offer) == Some(wanted));
    alike.or(offers.iter().rev().find(is_wider)).or(offers.first())
}

fn width(dtype: DType) -> usize {
    dtype.row_bytes(256)
}
