//! The connections that have yet to prove the secret, and which of them makes way when there are too many.

use std::{
    collections::VecDeque,
    net::IpAddr,
    time::{Duration, Instant},
};

use hashbrown::HashMap;

use super::ConnId;

/// The most strangers at once. One more displaces another.
const MAX_STRANGERS: usize = 128;
/// How long a stranger has to prove the secret.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a stranger is safe from being displaced, so that many honest ones all get their turn.
const GRACE: Duration = Duration::from_millis(100);

/// The IP address that a stranger calls from, or nothing over a Unix socket.
type Source = Option<IpAddr>;

struct Stranger {
    conn: ConnId,
    source: Source,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Strangers {
    /// Oldest first.
    queue: VecDeque<Stranger>,
    counts: HashMap<Source, usize>,
}

impl Strangers {
    /// Adds a stranger, and returns the one that must be turned away for it.
    pub(super) fn add(&mut self, conn: ConnId, source: Source) -> Option<ConnId> {
        let displaced = self.next_displaced().map(|stranger| stranger.conn);
        self.queue.push_back(Stranger { conn, source, since: Instant::now() });
        *self.counts.entry(source).or_default() += 1;
        displaced
    }

    pub(super) fn remove(&mut self, conn: ConnId) {
        let place = self.queue.iter().position(|stranger| stranger.conn == conn);
        if let Some(Stranger { source, .. }) = place.and_then(|place| self.queue.remove(place)) {
            self.counts
                .entry(source)
                .and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
        }
    }

    /// If there is no room, the oldest of the source that has the most. So a flood displaces only itself.
    fn next_displaced(&self) -> Option<&Stranger> {
        if self.queue.len() < MAX_STRANGERS {
            return None;
        }
        let most = self.counts.values().max()?;
        self.queue.iter().find(|stranger| self.counts[&stranger.source] == *most)
    }

    /// Until when further callers should stay in the kernel's queue. A source that has most of the room gets no
    /// grace, since it would otherwise fill that queue too.
    pub(super) fn crowded_until(&self) -> Option<Instant> {
        let stranger = self.next_displaced()?;
        (self.counts[&stranger.source] <= MAX_STRANGERS / 2).then(|| stranger.since + GRACE)
    }

    /// The oldest, and when its time is up.
    pub(super) fn first_due(&self) -> Option<(ConnId, Instant)> {
        self.queue.front().map(|stranger| (stranger.conn, stranger.since + PATIENCE))
    }
}
