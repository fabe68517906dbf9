//! When a wait gives up.

use std::time::{Duration, Instant};

use crate::setup::Host;

/// When to stop waiting. Waits take an [`Instant`] or a [`Duration`] wherever they take this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(When);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    Never,
    At(Instant),
    After(Duration),
}

impl Deadline {
    /// Waits for as long as it takes.
    pub const NEVER: Self = Self(When::Never);

    /// The moment itself, with a duration counted from now.
    #[inline]
    pub(crate) fn moment(self, host: &dyn Host) -> Option<Instant> {
        match self.0 {
            When::Never => None,
            When::At(moment) => Some(moment),
            When::After(duration) => host.now().checked_add(duration),
        }
    }
}

impl From<Instant> for Deadline {
    fn from(moment: Instant) -> Self {
        Self(When::At(moment))
    }
}

impl From<Duration> for Deadline {
    fn from(duration: Duration) -> Self {
        Self(When::After(duration))
    }
}

impl<T: Into<Self>> From<Option<T>> for Deadline {
    fn from(deadline: Option<T>) -> Self {
        deadline.map_or(Self::NEVER, Into::into)
    }
}
