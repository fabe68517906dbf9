//! What the settings have come to, and what the collectives' can be.

use matchwire_core::setup::Kind;

use super::Setting;

/// Where a setting's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing gave it one.
    Default,
    /// Its variable.
    Environment,
    /// The [`Builder`](crate::Builder).
    Program,
}

/// A setting with its value, from [`Builder::settings`](crate::Builder::settings).
#[derive(Clone, Debug)]
pub struct Choice {
    pub(super) setting: Setting,
    pub(super) value: String,
    pub(super) origin: Origin,
}

impl Choice {
    /// The setting.
    pub fn setting(&self) -> &Setting {
        &self.setting
    }

    /// Its value as it was given. A secret is hidden.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Where that comes from.
    pub fn origin(&self) -> Origin {
        self.origin
    }
}

/// Each collective with each of its algorithms, and when that applies.
pub fn algorithms() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let of = |kind: Kind| {
        kind.algorithms().iter().map(move |one| (kind.name(), one.name(), one.condition()))
    };
    Kind::ALL.into_iter().flat_map(of)
}
