//! The one thing that a listener needs of a style sheet. Calibre raises marks with classes such as `calibre7`.

use std::collections::HashSet;

use crate::pattern;

/// Whether these declarations raise their text.
pub fn raises(declarations: &str) -> bool {
    pattern!(r"(?i)vertical-align\s*:\s*super").is_match(declarations)
}

/// The classes that end a selector of a rule that raises.
pub fn raised_classes(sheet: &str) -> impl Iterator<Item = String> {
    let rules = sheet.split('}').filter_map(|rule| rule.rsplit_once('{'));
    let selectors = rules.filter(|(_, declarations)| raises(declarations)).flat_map(|(list, _)| list.split(','));
    selectors.filter_map(|selector| Some(pattern!(r"\.([\w-]+)\s*$").captures(selector)?[1].into()))
}

/// Those of a page's own `<style>` elements.
pub fn raised_classes_of_page(html: &str) -> HashSet<String> {
    let sheets = pattern!(r"(?is)<style[\s>].*?</style").find_iter(html);
    sheets.flat_map(|sheet| raised_classes(sheet.as_str())).collect()
}
