//! This process's membership of its job, which lasts from its first `init` until it exits.

use std::sync::{Mutex, OnceLock, PoisonError};

use matchwire_core::setup::MAX_RANKS;

use super::{Claim, Launcher, Placement, connect, ending, failure, rounds::Rounds};
use crate::{Result, settings::Values};

static SESSION: OnceLock<Session> = OnceLock::new();

pub(crate) struct Session {
    pub(super) launcher: Box<dyn Launcher>,
    pub(super) rounds: Rounds,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// An error here matters only to a rank whose settings name no node.
    pub(crate) placement: Result<Placement>,
    /// See [`Launcher::key`].
    pub(super) key: Option<[u8; 32]>,
    /// The process that joined. A forked child must not speak for it.
    process: u32,
    _claim: Claim,
}

impl Session {
    /// The session, which the first call starts, or nothing if there is no launcher.
    pub(crate) fn join(values: &Result<Values>) -> Result<Option<&'static Self>> {
        static JOINING: Mutex<()> = Mutex::new(());
        let _alone = JOINING.lock().unwrap_or_else(PoisonError::into_inner);
        if SESSION.get().is_some() {
            let forked = || failure("a process that a rank has forked cannot join that rank's job");
            return Self::current().map(Some).ok_or_else(forked);
        }
        let Some((launcher, claim)) = connect(values)? else { return Ok(None) };
        let (rank, size) = launcher.rank_and_size();
        if rank >= size || size > MAX_RANKS {
            return Err(failure(format_args!(
                "the launcher made this rank {rank} of {size}, and a job has 1 to {MAX_RANKS} ranks"
            )));
        }
        let placement = if size == 1 { Ok(Placement::Together) } else { launcher.placement() };
        let key =
            if matches!(placement, Ok(Placement::Together)) { None } else { launcher.key()? };
        let session = SESSION.get_or_init(|| Self {
            launcher,
            rounds: Rounds::default(),
            rank,
            size,
            placement,
            key,
            process: std::process::id(),
            _claim: claim,
        });
        ending::watch_exit();
        Ok(Some(session))
    }

    /// The session that this very process has started.
    pub(super) fn current() -> Option<&'static Self> {
        SESSION.get().filter(|session| session.process == std::process::id())
    }
}
