//! Flags' numbers, as people write them.

/// A count of tokens, where `32k` is 32,768.
pub fn tokens(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    count.map(|count| count as usize).ok_or_else(|| "expected a count of tokens, such as 4096 or 32k".into())
}

pub fn positive_tokens(text: &str) -> Result<usize, String> {
    tokens(text).and_then(|count| if count == 0 { Err("must be at least 1".into()) } else { Ok(count) })
}

pub fn yarn_factor(text: &str) -> Result<f64, String> {
    let factor = text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0);
    factor.ok_or_else(|| "expected a factor of at least 1, such as 4".into())
}

/// An amount of memory. No model runs in a bare number this small, so its unit has been forgotten.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    match text.trim() {
        bare if bare.parse().is_ok_and(|number: f64| (0.0..1e6).contains(&number)) => {
            Err(format!("give a unit, such as {bare}GB or {bare}MB; a bare number is bytes"))
        }
        _ => parse_size(text),
    }
}

/// `8GB` is 8×10⁹ and `8GiB` is 8×2³⁰, in any letter case. A bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || "expected a size, such as 8GB, 7.5GiB or 512MB".to_owned();
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start().strip_suffix('b').unwrap_or(unit.trim_start());
    let (prefix, base) = unit.strip_suffix('i').filter(|p| !p.is_empty()).map_or((unit, 1000u128), |p| (p, 1024));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).ok_or_else(wrong)?;
    // Whole numbers throughout, so that a size is exact to the byte.
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok().filter(|_| fraction.len() < 20).ok_or_else(wrong)?;
    let bytes = u128::from(digits) * base.pow(power as u32) / 10u128.pow(fraction.len() as u32);
    u64::try_from(bytes).ok().filter(|&bytes| bytes > 0).ok_or_else(wrong)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_exact_in_both_kinds_of_unit() {
        let sizes =
            [("8GB", 8_000_000_000), ("8GiB", 8 << 30), ("7.5 gib", 15 << 29), ("8.2G", 8_200_000_000), ("17", 17)];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GB", "-1GB", "0", "8,5GB", "1.2.3", "8XB", "8iB", "99999999999TB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
