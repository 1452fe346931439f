//! Parsers name Rust's types in their errors, which mean nothing to a user.

/// The text of such an error, with what was expected in plain words.
pub fn plainly(error: &str) -> String {
    let Some((before, rest)) = error.rsplit_once("expected ") else { return error.into() };
    let end = [" at line ", "\n"].iter().filter_map(|next| rest.find(next)).min().unwrap_or(rest.len());
    let plain = match &rest[..end] {
        "usize" | "u8" | "u16" => "a whole number from 0 up",
        "u64" => "a whole number from 0 to 2^64 - 1",
        "u32" => "a whole number from 0 to 2^32 - 1",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a sequence" => "an array",
        "string or map" | "variant identifier" => "a string",
        kind if kind.starts_with("a tuple") || kind.starts_with("tuple struct") => "an array of another length",
        kind if kind.starts_with("enum ") => "one of its names",
        kind if kind.starts_with("struct ") || kind == "a map" => "an object",
        kind => kind,
    };
    format!("{before}expected {plain}{}", &rest[end..])
}
