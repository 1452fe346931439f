use std::path::Path;
pub fn tags_beside(_: &Path) -> crate::audio::Tags {
    Default::default()
}
