//! Reads sizes, times, lists and switches as people type them.

use std::{ops::RangeInclusive, str::FromStr, time::Duration};

use crate::{Error, ErrorKind, Result};

pub(super) const SIZE: &str = "a size, such as 4096, 64k or 1.5 MiB";
pub(super) const TIME: &str = "a time with its unit, such as 500ms or 2s";

/// Reads a number of bytes as the settings do: `4096`, `64k`, `64 KB`, `1.5 MiB`. Every unit is a
/// power of 1024, in any case.
pub fn parse_size(text: &str) -> Result<usize> {
    let refusal = || Error::new(ErrorKind::InvalidInput, format_args!("{text:?} is not {SIZE}"));
    size(text).ok_or_else(refusal)
}

pub(super) fn size(text: &str) -> Option<usize> {
    let text = text.trim();
    // No size needs more digits, and the library's arithmetic can overflow on them.
    if text.bytes().filter(u8::is_ascii_digit).count() > 19 {
        return None;
    }
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok()?;
    // A fraction without a unit is more likely a thousands separator than a part of a byte.
    let is_ambiguous =
        text.contains('.') && text.trim_end_matches(['b', 'B']).trim().parse::<f64>().is_ok();
    isize::try_from(bytes).ok().filter(|_| !is_ambiguous).map(|bytes| bytes as usize)
}

pub(super) fn or_auto<T: FromStr>(text: &str) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("auto") {
        Some(None)
    } else {
        text.parse().ok().filter(|_| !text.is_empty()).map(Some)
    }
}

/// A list of numbers and ranges, such as `0, 3, 8-11`.
fn ranges<T: FromStr + PartialOrd>(list: &str) -> Option<Vec<RangeInclusive<T>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
            .filter(|range| !range.is_empty())
    };
    list.trim_end_matches(',').split(',').map(range).collect()
}

pub(super) fn ranks(text: &str) -> Option<Vec<RangeInclusive<u32>>> {
    match &*text.to_lowercase() {
        "none" => Some(Vec::new()),
        "all" => Some(vec![0..=u32::MAX]),
        list => ranges(list),
    }
}

/// Firewalls write a range as `7000:7100` too.
pub(super) fn ports(text: &str) -> Option<Vec<RangeInclusive<u16>>> {
    match &*text.to_lowercase().replace([':', '–'], "-") {
        "any" | "auto" => Some(Vec::new()),
        list => ranges(list).filter(|ports| ports.iter().all(|range| !range.contains(&0))),
    }
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "yes" | "y" | "true" | "on" | "1" => Some(true),
        "no" | "n" | "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

pub(super) fn is_off(text: &str) -> bool {
    switch(text) == Some(false)
        || ["none", "never"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub(super) fn time(text: &str) -> Option<Duration> {
    humantime::parse_duration(&text.to_lowercase()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64k", "64K", " 64 KiB ", "64kb", "64 KB", "0.0625M", "65_536"] {
            assert_eq!(size(text), Some(65536), "{text}");
        }
        for text in [
            "",
            "-1",
            "64q",
            "k",
            "65.536",
            "65,536",
            "99999999 TiB",
            "1e30",
            "184467440737095516155",
        ] {
            assert_eq!(size(text), None, "{text}");
        }
    }

    #[test]
    fn times_need_a_unit() {
        for text in ["1500ms", "1.5s", "1s 500ms", "1.5 S", "1.5 seconds"] {
            assert_eq!(time(text), Some(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!((time("0"), time("5")), (Some(Duration::ZERO), None));
    }

    #[test]
    fn ports_are_listed_as_people_type_them() {
        for text in ["7000-7100", "7000 - 7100", "7000:7100", "7000–7100,"] {
            assert_eq!(ports(text), Some(vec![7000..=7100]), "{text}");
        }
        assert_eq!((ports("Any"), ports("22, 80")), (Some(vec![]), Some(vec![22..=22, 80..=80])));
        for text in ["", "0-10", "7100-7000", "7000-70000", "http"] {
            assert_eq!(ports(text), None, "{text}");
        }
    }

    #[test]
    fn ranks_are_listed_as_people_type_them() {
        for text in ["0,2-3", "0, 2 - 3", "0,2-3,"] {
            assert_eq!(ranks(text), Some(vec![0..=0, 2..=3]), "{text}");
        }
        assert_eq!((ranks("ALL"), ranks("None")), (Some(vec![0..=u32::MAX]), Some(vec![])));
        for text in ["", "3-2", "-1", "1-", "0,,1", "first"] {
            assert_eq!(ranks(text), None, "{text}");
        }
    }
}
