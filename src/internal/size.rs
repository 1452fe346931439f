//! Sizes of memory, as users type them.

/// As in `du`: G and GiB are powers of 1024, and GB of 1000.
pub fn parse(text: &str) -> Result<u64, &'static str> {
    let text = text.to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scales =
        ["k", "m", "g", "t"].into_iter().zip(1..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
            "" | "ib" => Some(1024f64.powi(power)),
            "b" => Some(1000f64.powi(power)),
            _ => None,
        });
    let bytes = number.trim().parse::<f64>().ok().zip(scales.or(matches!(unit, "" | "b").then_some(1.0)));
    let bytes = bytes.map(|(number, scale)| number * scale).filter(|bytes| (1000.0..1e18).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("give a size with its unit, such as 8GiB or 7500MB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_units() {
        let sizes = ["8GiB", "7.5 gib", "8G", "8GB", "512MiB", "1048576"].map(|text| parse(text).unwrap());
        assert_eq!(sizes, [8 << 30, 15 << 29, 8 << 30, 8_000_000_000, 512 << 20, 1 << 20]);
        assert!(["8", "-1G", "8,5GB", "GiB", "8GiBs", "1e30"].iter().all(|text| parse(text).is_err()));
    }
}
