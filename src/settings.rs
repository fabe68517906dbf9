//! The one table of settings, and how their values are read.

use std::{
    ffi::OsString, fmt, num::NonZeroU8, ops::RangeInclusive, path::PathBuf, str::FromStr,
    time::Duration,
};

use matchwire_core::setup::{Config, Kind, WaitMode};

use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "MATCHWIRE_";
pub(crate) const PMIX_LIBRARY: &str = "libpmix.so.2";

/// The values of all the settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    pub(crate) config: Config,
    /// `None` leaves the choice to the library.
    pub(crate) provider: Option<String>,
    pub(crate) node: Option<String>,
    pub(crate) tuning_file: PathBuf,
    pub(crate) held_ranks: Vec<RangeInclusive<u32>>,
    pub(crate) pmix_library: PathBuf,
    pub(crate) verbs: matchwire_verbs::Options,
    pub(crate) fabric: matchwire_fabric::Options,
}

/// One row of [`SETTINGS`].
#[derive(Clone, Copy)]
pub struct Setting {
    name: &'static str,
    default: &'static str,
    accepts: &'static str,
    meaning: &'static str,
    apply: fn(&mut Values, &str) -> Option<()>,
}

const SIZE: &str = "a size, such as 4096, 64k or 1.5 MiB";
const TIME: &str = "a time with its unit, such as 500ms or 2s";

macro_rules! algorithm_of {
    ($kind:ident, $name:literal) => {
        Setting {
            name: concat!("coll_", $name),
            default: "auto",
            accepts: Kind::$kind.choices(),
            meaning: concat!("The algorithm of `", $name, "`, wherever that applies."),
            apply: |values, text| values.config.collectives.set(Kind::$kind, text),
        }
    };
}

/// Every setting. Each is given by [`Builder::set`](crate::Builder::set), or else by the variable
/// `MATCHWIRE_` followed by its name in capitals.
pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "provider",
        default: "auto",
        accepts: "auto, shm, verbs, fabric, or fabric:NAME, such as fabric:tcp",
        meaning: "The only provider to use. One that is unavailable is an error.",
        apply: |values, text| {
            let text = text.to_lowercase().replace(char::is_whitespace, "");
            let inner = text.strip_prefix("fabric:");
            values.fabric.provider = inner.map(str::to_owned);
            values.provider =
                Some(inner.map_or(&*text, |_| "fabric").to_owned()).filter(|name| name != "auto");
            (!inner.unwrap_or(&text).is_empty()).then_some(())
        },
    },
    Setting {
        name: "eager_limit",
        default: "16 KiB",
        accepts: SIZE,
        meaning: "The longest message that is sent without waiting for its receive.",
        apply: |values, text| size(text).map(|bytes| values.config.eager_limit = bytes),
    },
    Setting {
        name: "unexpected_budget",
        default: "64 MiB",
        accepts: SIZE,
        meaning: "The memory for messages that arrive before their receive, from all peers together.",
        apply: |values, text| size(text).map(|bytes| values.config.unexpected_budget = bytes),
    },
    Setting {
        name: "wait",
        default: "auto",
        accepts: "auto, spin or sleep",
        meaning: "How a wait passes the time. auto spins, then yields, then sleeps.",
        apply: |values, text| {
            values.config.wait = match &*text.to_lowercase() {
                "auto" => WaitMode::Auto,
                "spin" => WaitMode::Spin,
                "sleep" => WaitMode::Sleep,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "one_sided",
        default: "auto",
        accepts: "auto or emulated",
        meaning: "With emulated, accesses to a peer's segments go by messages even where they could be direct.",
        apply: |values, text| {
            let choice =
                ["auto", "emulated"].iter().position(|choice| choice.eq_ignore_ascii_case(text));
            choice.map(|choice| values.config.emulate_one_sided = choice == 1)
        },
    },
    Setting {
        name: "max_pending",
        default: "4096",
        accepts: "a number from 1 up, such as 256 or 4k",
        meaning: "The most one-sided operations under way at once. Beyond it a scope waits, and a post is refused.",
        apply: |values, text| size(text).filter(|&n| n > 0).map(|n| values.config.max_pending = n),
    },
    Setting {
        name: "grace",
        default: "5s",
        accepts: TIME,
        meaning: "How long a peer may ignore the cancellation of a borrowed buffer before it is disconnected.",
        apply: |values, text| time(text).map(|time| values.config.grace = time),
    },
    Setting {
        name: "linger",
        default: "10s",
        accepts: TIME,
        meaning: "How long a dropped endpoint waits for its open sends.",
        apply: |values, text| time(text).map(|time| values.config.linger = time),
    },
    Setting {
        name: "node",
        default: "auto",
        accepts: "auto, or any name",
        meaning: "The node that this rank plays, by default the launcher's. Ranks on one machine with different names do not share memory.",
        apply: |values, text| or_auto(text).map(|name| values.node = name),
    },
    Setting {
        name: "hold",
        default: "none",
        accepts: "none, all, or ranks, such as 0, 3, 8-11",
        meaning: "The ranks that stop in `init` until a debugger has attached, or they are sent SIGCONT.",
        apply: |values, text| ranks(text).map(|ranks| values.held_ranks = ranks),
    },
    Setting {
        name: "pmix_library",
        default: PMIX_LIBRARY,
        accepts: "a library's name or path",
        meaning: "The library through which to reach a PMIx launcher.",
        apply: |values, text| (!text.is_empty()).then(|| values.pmix_library = text.into()),
    },
    Setting {
        name: "device",
        default: "auto",
        accepts: "auto, or an RDMA device's name, such as mlx5_0",
        meaning: "The RDMA device to use, or libfabric's domain.",
        apply: |values, text| {
            or_auto(text)
                .map(|name| (values.fabric.device, values.verbs.device) = (name.clone(), name))
        },
    },
    Setting {
        name: "interface",
        default: "auto",
        accepts: "auto, or a network interface's name, such as eth0",
        meaning: "The network interface whose address is listened on and connected from.",
        apply: |values, text| {
            or_auto(text).map(|name| {
                (values.fabric.interface, values.verbs.interface) = (name.clone(), name)
            })
        },
    },
    Setting {
        name: "keepalive",
        default: "10s",
        accepts: "a time from 1s to 1h",
        meaning: "How long a peer's machine may be silent, over libfabric, before the peer is lost.",
        apply: |values, text| {
            time(text)
                .filter(|time| (1..=3600).contains(&time.as_secs()))
                .map(|time| values.fabric.keepalive = time)
        },
    },
    Setting {
        name: "port",
        default: "auto",
        accepts: "auto, or a port's number, from 1",
        meaning: "The port of that device.",
        apply: |values, text| {
            or_auto::<NonZeroU8>(text).map(|port| values.verbs.port = port.map(NonZeroU8::get))
        },
    },
    Setting {
        name: "address",
        default: "auto",
        accepts: "auto, or an IPv4 or IPv6 address of this machine",
        meaning: "The address to listen on and connect from, which decides the device, port and GID.",
        apply: |values, text| {
            or_auto(text.trim_matches(['[', ']']))
                .map(|address| (values.fabric.address, values.verbs.address) = (address, address))
        },
    },
    Setting {
        name: "traffic_class",
        default: "0",
        accepts: "a number from 0 to 255",
        meaning: "The type of service of RDMA packets: the DSCP times 4, plus the ECN bits.",
        apply: |values, text| text.parse().ok().map(|class| values.verbs.traffic_class = class),
    },
    Setting {
        name: "verbs_inline",
        default: "256",
        accepts: "a size from 0 to 4k",
        meaning: "The longest send that is copied into its work request, if the device allows as much.",
        apply: |values, text| size(text).filter(|&n| n <= 4096).map(|n| values.verbs.inline = n),
    },
    Setting {
        name: "verbs_depth",
        default: "64",
        accepts: "a number from 4 to 4096",
        meaning: "The length of each connection's send queue, and the most frames that it has in flight.",
        apply: |values, text| {
            size(text).filter(|n| (4..=4096).contains(n)).map(|n| values.verbs.depth = n)
        },
    },
    Setting {
        name: "verbs_srq",
        default: "yes",
        accepts: "yes or no",
        meaning: "Whether connections share a receive queue, where the device has one.",
        apply: |values, text| switch(text).map(|on| values.verbs.uses_srq = on),
    },
    Setting {
        name: "reproducible",
        default: "no",
        accepts: "yes or no",
        meaning: "Whether reductions give the same bits in every run, wherever the ranks are. They are then not tuned.",
        apply: |values, text| switch(text).map(|on| values.config.collectives.is_reproducible = on),
    },
    Setting {
        name: "tune",
        default: "no",
        accepts: "yes or no",
        meaning: "Whether a group's first collectives of each size try every algorithm, and keep the fastest.",
        apply: |values, text| switch(text).map(|on| values.config.collectives.tunes = on),
    },
    Setting {
        name: "tuning_file",
        default: "matchwire.tuning",
        accepts: "a path",
        meaning: "Where tuning keeps its results for later runs.",
        apply: |values, text| (!text.is_empty()).then(|| values.tuning_file = text.into()),
    },
    algorithm_of!(Barrier, "barrier"),
    algorithm_of!(Broadcast, "broadcast"),
    algorithm_of!(Reduce, "reduce"),
    algorithm_of!(Allreduce, "allreduce"),
    algorithm_of!(ReduceScatter, "reduce_scatter"),
    algorithm_of!(Scan, "scan"),
    algorithm_of!(Gather, "gather"),
    algorithm_of!(Scatter, "scatter"),
    algorithm_of!(Allgather, "allgather"),
    algorithm_of!(Alltoall, "alltoall"),
];

/// Reads a number of bytes as the settings do: `4096`, `64k`, `64 KB`, `1.5 MiB`. Every unit is a
/// power of 1024, in any case.
pub fn parse_size(text: &str) -> Result<usize> {
    let refusal = || Error::new(ErrorKind::InvalidInput, format_args!("{text:?} is not {SIZE}"));
    size(text).ok_or_else(refusal)
}

fn size(text: &str) -> Option<usize> {
    let text = text.trim();
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok()?;
    // A fraction without a unit is more likely a thousands separator than a part of a byte.
    let is_ambiguous =
        text.contains('.') && text.trim_end_matches(['b', 'B']).trim().parse::<f64>().is_ok();
    isize::try_from(bytes).ok().filter(|_| !is_ambiguous).map(|bytes| bytes as usize)
}

fn or_auto<T: FromStr>(text: &str) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("auto") {
        Some(None)
    } else {
        text.parse().ok().filter(|_| !text.is_empty()).map(Some)
    }
}

fn ranks(text: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
            .filter(|range| !range.is_empty())
    };
    match &*text.to_lowercase() {
        "none" => Some(Vec::new()),
        "all" => Some(vec![0..=u32::MAX]),
        list => list.trim_end_matches(',').split(',').map(range).collect(),
    }
}

fn switch(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "yes" | "y" | "true" | "on" | "1" => Some(true),
        "no" | "n" | "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn time(text: &str) -> Option<Duration> {
    humantime::parse_duration(&text.to_lowercase()).ok()
}

impl Setting {
    /// Its name for [`Builder::set`](crate::Builder::set).
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its environment variable.
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_uppercase())
    }

    /// Its value when none is given.
    pub fn default_value(&self) -> &'static str {
        self.default
    }

    /// The values that it takes, in words.
    pub fn accepts(&self) -> &'static str {
        self.accepts
    }

    /// What it does.
    pub fn meaning(&self) -> &'static str {
        self.meaning
    }

    fn set(&self, values: &mut Values, label: &str, text: &str) -> Result<()> {
        (self.apply)(values, text.trim()).ok_or_else(|| {
            let text = format_args!("{label} is {text:?}, but it accepts {}", self.accepts);
            Error::new(ErrorKind::InvalidSetting, text)
        })
    }
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Setting({})", self.name)
    }
}

/// The setting that is named, in any of the ways that people write it, or else the nearest.
fn find(name: &str) -> Result<&'static Setting, &'static Setting> {
    let name = name.trim().to_lowercase().replace(['-', ' '], "_");
    let name = name.strip_prefix("matchwire_").unwrap_or(&name);
    let likeness = |setting: &Setting| match setting.name.contains(name) {
        true => 1.0,
        false => strsim::normalized_damerau_levenshtein(setting.name, name),
    };
    SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| {
        SETTINGS.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&SETTINGS[0])
    })
}

impl Values {
    /// The defaults, overridden by the environment and then by what the program `chose`. A variable
    /// that is empty counts as unset.
    pub(crate) fn resolve(
        environment: impl Iterator<Item = (OsString, OsString)>,
        chosen: &[(String, String)],
        mut warn: impl FnMut(String),
    ) -> Result<Self> {
        let mut values = Self::default();
        for setting in SETTINGS {
            setting.set(&mut values, setting.name, setting.default)?;
        }
        for (variable, text) in environment {
            let (variable, text) = (variable.to_string_lossy(), text.to_string_lossy());
            match variable.starts_with(PREFIX).then(|| find(&variable)) {
                Some(Ok(setting)) if !text.trim().is_empty() => {
                    setting.set(&mut values, &variable, &text)?
                }
                Some(Err(near)) => {
                    warn(format!("{variable} is not a setting; did you mean {}?", near.variable()));
                }
                _ => {}
            }
        }
        for (name, text) in chosen {
            let setting = find(name).map_err(|near| {
                let text = format_args!("{name:?} is not a setting; did you mean {}?", near.name);
                Error::new(ErrorKind::InvalidSetting, text)
            })?;
            setting.set(&mut values, &format!("the setting {}", setting.name), text)?;
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(
        environment: &[(&str, &str)],
        chosen: &[(&str, &str)],
    ) -> (Result<Values>, Vec<String>) {
        let environment = environment.iter().map(|&(name, text)| (name.into(), text.into()));
        let chosen: Vec<_> =
            chosen.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let mut warnings = vec![];
        (Values::resolve(environment, &chosen, |warning| warnings.push(warning)), warnings)
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "64k", "64K", " 64 KiB ", "64kb", "64 KB", "0.0625M", "65_536"] {
            assert_eq!(size(text), Some(65536), "{text}");
        }
        for text in ["", "-1", "64q", "k", "65.536", "65,536", "99999999 TiB", "1e30"] {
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
    fn ranks_are_listed_as_people_type_them() {
        for text in ["0,2-3", "0, 2 - 3", "0,2-3,"] {
            assert_eq!(ranks(text), Some(vec![0..=0, 2..=3]), "{text}");
        }
        assert_eq!((ranks("ALL"), ranks("None")), (Some(vec![0..=u32::MAX]), Some(vec![])));
        for text in ["", "3-2", "-1", "1-", "0,,1", "first"] {
            assert_eq!(ranks(text), None, "{text}");
        }
    }

    #[test]
    fn the_builder_overrides_the_environment_which_overrides_the_defaults() {
        let environment = [
            ("MATCHWIRE_EAGER_LIMIT", "1k"),
            ("MATCHWIRE_WAIT", " Sleep "),
            ("MATCHWIRE_GRACE", ""),
        ];
        let config = resolve(&environment, &[("Eager-Limit", "2k")]).0.unwrap().config;
        assert_eq!((config.eager_limit, config.wait), (2048, WaitMode::Sleep));
        assert_eq!(config.grace, Duration::from_secs(5));
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_accepts() {
        let error = resolve(&[("MATCHWIRE_WAIT", "busy")], &[]).0.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert_eq!(
            error.to_string(),
            r#"MATCHWIRE_WAIT is "busy", but it accepts auto, spin or sleep"#
        );
    }

    #[test]
    fn an_unknown_name_gets_the_nearest_real_one() {
        let (values, warnings) = resolve(
            &[("MATCHWIRE_EAGRE_LIMT", "1"), ("MATCHWIRE_BUDGET", "1"), ("PATH", "/")],
            &[],
        );
        assert!(values.is_ok());
        assert_eq!(warnings.len(), 2);
        assert!(warnings[0].ends_with("MATCHWIRE_EAGER_LIMIT?"), "{warnings:?}");
        assert!(warnings[1].ends_with("MATCHWIRE_UNEXPECTED_BUDGET?"), "{warnings:?}");
        assert!(resolve(&[], &[("lingre", "1s")]).0.unwrap_err().to_string().ends_with("linger?"));
    }

    #[test]
    fn the_manual_has_every_row() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md"))
                .unwrap();
        for setting in SETTINGS {
            let row =
                format!("| `{}` | {} | {} |", setting.variable(), setting.default, setting.meaning);
            assert!(manual.contains(&row), "{row}");
        }
    }
}
