//! Why a collective has failed on this rank.

use super::group::{Cause, Farewells};
use crate::{Error, ErrorKind, Peer, conn::Connections};

/// An error, and what to tell the other members.
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) cause: Cause,
}

impl Failure {
    pub(super) const CANCELLED: Self = Self { error: Error::CANCELLED, cause: Cause::GaveUp };

    /// For an error that no other member has caused.
    #[cold]
    pub(super) fn local(error: Error) -> Self {
        Self { error, cause: Cause::Failed }
    }

    #[cold]
    pub(super) fn disagreement(conn: &Connections, peer: Peer) -> Self {
        let text = format_args!(
            "{} called this collective or an earlier one with another length, root, type, reduction or counts, or called another one",
            conn.name(peer)
        );
        let error = Error::new(ErrorKind::Mismatch, text).with_peer(peer);
        Self { error, cause: Cause::Disagreed }
    }

    /// For a member that will never start the collective.
    #[cold]
    pub(super) fn absence(conn: &Connections, peer: Peer) -> Self {
        Self { error: Cause::Left.explain(conn, peer), cause: Cause::Left }
    }

    /// What the error of a step means for the collective with this number.
    #[cold]
    pub(super) fn of_step(
        conn: &Connections,
        error: Error,
        farewells: &Farewells,
        number: u64,
    ) -> Self {
        let peer = error.peer().unwrap_or(conn.me());
        match error.kind() {
            ErrorKind::Truncated => Self::disagreement(conn, peer),
            // The peer has played its whole part, and this step was not in it.
            ErrorKind::PeerLost if farewells.has_finished(peer, number) => {
                Self::disagreement(conn, peer)
            }
            ErrorKind::PeerLost => Self { error, cause: Cause::Lost },
            ErrorKind::Undelivered => Self::absence(conn, peer),
            ErrorKind::Cancelled => Self { error, cause: Cause::GaveUp },
            _ => Self::local(error),
        }
    }

    /// The member to blame, which is `me` unless a peer is lost or has left.
    pub(super) fn culprit(&self, me: Peer) -> Peer {
        match self.cause {
            Cause::Lost | Cause::Left => self.error.peer().unwrap_or(me),
            Cause::GaveUp | Cause::Disagreed | Cause::Failed | Cause::Revoked => me,
        }
    }
}
