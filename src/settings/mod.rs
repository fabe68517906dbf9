//! Gives each setting its value: the default, the environment's or the program's.

mod choice;
mod syntax;
mod table;

use std::{ffi::OsString, fmt, ops::RangeInclusive, path::PathBuf, time::Duration};

pub use choice::{Choice, Origin, algorithms};
use matchwire_core::setup::Config;
use matchwire_transport::wireup::Secret;
pub use syntax::parse_size;
pub use table::SETTINGS;

use crate::{Error, ErrorKind, Result, providers::Network};

const PREFIX: &str = "MATCHWIRE_";
pub(crate) const PMIX_LIBRARY: &str = "libpmix.so.2";

/// The values of all the settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    pub(crate) config: Config,
    /// `None` leaves the choice to the library.
    pub(crate) provider: Option<String>,
    pub(crate) node: Option<String>,
    pub(crate) secret: Option<Secret>,
    pub(crate) trace: Option<PathBuf>,
    pub(crate) report_signal: Option<i32>,
    pub(crate) choices: Vec<Choice>,
    pub(crate) tuning_file: PathBuf,
    pub(crate) held_ranks: Vec<RangeInclusive<u32>>,
    pub(crate) pmix_library: PathBuf,
    pub(crate) join_timeout: Duration,
    pub(crate) join_port: Option<u16>,
    pub(crate) network: Network,
    /// It comes from the builder alone.
    pub(crate) access: matchwire_transport::Access,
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

    fn set(&self, values: &mut Values, label: &str, text: &str, origin: Origin) -> Result<()> {
        values.note(self, text.trim(), origin);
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
    let likeness = |setting: &Setting| {
        if setting.name.contains(name) {
            1.0
        } else {
            strsim::normalized_damerau_levenshtein(setting.name, name)
        }
    };
    SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| {
        SETTINGS.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&SETTINGS[0])
    })
}

pub(crate) fn is_secret(name: &str) -> bool {
    find(name).is_ok_and(|setting| setting.name == "secret")
}

impl Values {
    fn note(&mut self, setting: &Setting, text: &str, origin: Origin) {
        let is_hidden = is_secret(setting.name) && origin != Origin::Default;
        let choice = Choice {
            setting: *setting,
            value: if is_hidden { "(hidden)" } else { text }.to_owned(),
            origin,
        };
        match self.choices.iter_mut().find(|old| old.setting.name == setting.name) {
            Some(old) => *old = choice,
            None => self.choices.push(choice),
        }
    }

    pub(crate) fn override_secret(&mut self, secret: Option<Secret>) {
        self.secret = secret;
        if let Ok(setting) = find("secret") {
            self.note(setting, "", Origin::Program);
        }
    }

    /// The defaults, overridden by the environment and then by what the program `chose`. A variable
    /// that is empty counts as unset.
    pub(crate) fn resolve(
        environment: impl Iterator<Item = (OsString, OsString)>,
        chosen: &[(String, String)],
        mut warn: impl FnMut(String),
    ) -> Result<Self> {
        let mut values = Self::default();
        for setting in SETTINGS {
            setting.set(&mut values, setting.name, setting.default, Origin::Default)?;
        }
        for (variable, text) in environment {
            let variable = variable.to_string_lossy();
            let text = text.to_string_lossy();
            match variable.starts_with(PREFIX).then(|| find(&variable)) {
                Some(Ok(setting)) if !text.trim().is_empty() => {
                    setting.set(&mut values, &variable, &text, Origin::Environment)?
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
            setting.set(
                &mut values,
                &format!("the setting {}", setting.name),
                text,
                Origin::Program,
            )?;
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use matchwire_core::setup::WaitMode;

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
    fn the_builder_overrides_the_environment_which_overrides_the_defaults() {
        let environment = [
            ("MATCHWIRE_EAGER_LIMIT", "1k"),
            ("MATCHWIRE_WAIT", " Sleep "),
            ("MATCHWIRE_GRACE", ""),
        ];
        let config = resolve(&environment, &[("Eager-Limit", "2k")]).0.unwrap().config;
        assert_eq!((config.eager_limit, config.wait), (2048, WaitMode::Sleep));
        assert_eq!(config.grace, Duration::from_millis(100));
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
