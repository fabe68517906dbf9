//! Quantities, as people type and read them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Time,
    Bandwidth,
    Rate,
    Share,
}

impl Unit {
    /// The unit's symbol in JSON and CSV.
    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Time => "ns",
            Self::Bandwidth => "GB/s",
            Self::Rate => "Mmsg/s",
            Self::Share => "%",
        }
    }

    /// How many times as bad as `other` a value is.
    pub(super) fn badness(self, value: f64, other: f64) -> f64 {
        if self == Self::Time { value / other } else { other / value }
    }

    pub(super) fn show(self, value: f64) -> String {
        let (value, symbol) = match (self, value) {
            (Self::Time, 1e9..) => (value / 1e9, "s"),
            (Self::Time, 1e6..) => (value / 1e6, "ms"),
            (Self::Time, 1e3..) => (value / 1e3, "µs"),
            (Self::Bandwidth, ..1e-3) => (value * 1e6, "kB/s"),
            (Self::Bandwidth, ..1.0) => (value * 1e3, "MB/s"),
            (Self::Rate, ..1.0) => (value * 1e3, "kmsg/s"),
            _ => (value, self.symbol()),
        };
        format!("{} {symbol}", digits(value))
    }
}

/// With three significant digits, or more if they are whole, and at most four decimals.
pub(super) fn digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// Two decimals, or three significant digits if that is more.
pub(super) fn rounded(value: f64) -> f64 {
    let scale = 10f64.powf((2.0 - value.log10().floor()).clamp(2.0, 9.0));
    (value * scale).round() / scale
}

pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// In the largest unit that divides it.
pub(super) fn show_size(bytes: usize) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}

/// Sizes and ranges, such as `8,4k..1M`. A range doubles, and includes both of its ends.
pub(super) fn sizes(text: &str) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for item in text.trim().trim_end_matches(',').split(',') {
        let is_digit_group = item.len() == 3 && item.bytes().all(|byte| byte.is_ascii_digit());
        ensure!(
            sizes.is_empty()
                || !is_digit_group
                || text.split(',').any(|other| other.trim().parse::<u64>().is_err())
                || text.split(',').skip(1).any(|other| other.len() != 3),
            "{text:?} could be one number or several; leave the commas out, or put a space after each"
        );
        let ends = ["..", ":", "-"].iter().find_map(|between| item.split_once(between));
        let (first, last) = ends.unwrap_or((item, item));
        let first = matchwire::internal::parse_size(first)?;
        let last = matchwire::internal::parse_size(last)?;
        ensure!(first <= last, "the range {:?} ends before it starts", item.trim());
        let doubled =
            std::iter::successors(Some(first), |size| size.checked_mul(2).map(|size| size.max(1)));
        sizes.extend(doubled.take_while(|&size| size < last).chain([last]));
    }
    Ok(sizes)
}

pub fn time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(&text.trim().to_lowercase().replace(['µ', 'μ'], "u")).ok();
    time.filter(|time| !time.is_zero()).context("give a time with its unit, such as 1.5us or 2s")
}

/// A positive number, and what follows it less a decimal prefix.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let number = number.parse::<f64>().ok().filter(|&number| number > 0.0)?;
    let rest = rest.trim_start();
    let power = rest.chars().next().and_then(|prefix| "kmgt".find(prefix.to_ascii_lowercase()));
    Some(match power.filter(|_| !rest.to_lowercase().starts_with("msg")) {
        Some(power) => (number * 1e3f64.powi(power as i32 + 1), rest[1..].trim_start()),
        None => (number, rest),
    })
}

/// In GB/s.
pub(super) fn bandwidth(text: &str) -> Result<f64> {
    let is_lower_case = text == text.to_lowercase();
    Ok(match quantity(text) {
        Some((_, "b/s" | "b")) if is_lower_case => {
            bail!("that could be bits or bytes; write Gb/s or GB/s")
        }
        Some((bytes, "B/s" | "B" | "Bps")) => bytes / 1e9,
        Some((bits, "b/s" | "b" | "bps" | "bit/s" | "bit")) => bits / 8e9,
        _ => bail!("give a bandwidth with its unit, such as 12GB/s or 100Gb/s"),
    })
}

/// In millions a second.
pub(super) fn rate(text: &str) -> Result<f64> {
    let rate =
        quantity(text).filter(|(_, unit)| ["", "/s", "msg/s"].contains(&&*unit.to_lowercase()));
    Ok(rate.context("give messages a second, such as 500k or 10M")?.0 / 1e6)
}

pub(super) fn percentage(text: &str) -> Result<f64> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    Ok(number
        .filter(|number| (0.0..1e9).contains(number))
        .context("give a percentage with its sign, such as 10%")?
        / 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_listed_and_ranged_as_people_type_them() {
        for text in
            ["1k..4k", " 1 KiB - 4 KiB ", "1024:4096", "1k, 2k,4k,", "1k,2k..4k", "1024,2048,4096"]
        {
            assert_eq!(sizes(text).unwrap(), [1024, 2048, 4096], "{text}");
        }
        assert_eq!(sizes("0..5").unwrap(), [0, 1, 2, 4, 5]);
        assert_eq!(
            (sizes("8, 256").unwrap(), sizes("8,64,256").unwrap()),
            (vec![8, 256], vec![8, 64, 256])
        );
        for text in ["", "4k..1k", "1..", "-1", "65,536", "1,048,576", "8,,16"] {
            assert!(sizes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn thresholds_need_a_unit_that_is_plain() {
        for text in ["12.5GB/s", "12.5 GB", "12500 MB/s", "100Gb/s", "100 gbit/s", "100Gbps"] {
            assert_eq!(bandwidth(text).unwrap(), 12.5, "{text}");
        }
        assert!(
            ["100", "100gb/s", "GB/s", "0GB/s", "1 GiB/s"]
                .iter()
                .all(|text| bandwidth(text).is_err())
        );
        assert!(
            ["2M", "2000k", "2000000", "2 Mmsg/s", "2000000 msg/s", "2M/s"]
                .iter()
                .all(|text| rate(text).unwrap() == 2.0)
        );
        assert!(
            ["1.5us", "1.5 µs", "1500ns"].iter().all(|text| time(text).unwrap().as_nanos() == 1500)
        );
        assert!(
            time("2").is_err() && percentage("10").is_err() && percentage(" 10 % ").unwrap() == 0.1
        );
    }
}
