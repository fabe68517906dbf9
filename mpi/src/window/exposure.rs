//! A segment on each rank of a communicator, as the others reach it.

use std::{cell::Cell, rc::Rc};

use matchwire::{Atomics, Key, Op, Reduce, Remote, Rights, Segment, Sharing, action::Atomic};

use crate::{
    collective::internal,
    comm::Comm,
    engine::{self, helper::Helper, transfer::Transfer, waiting::block_on},
    error::Result,
};

pub struct Exposure {
    /// The keys of each rank in turn, which all have one length.
    keys: Vec<u8>,
    remotes: Vec<Cell<Option<Remote>>>,
}

impl Exposure {
    pub fn exchange(comm: &Comm, key: &Key) -> Result<Self> {
        Ok(Self {
            keys: internal::allgather_lists(comm, &key.to_bytes())?,
            remotes: vec![Cell::new(None); comm.members()?.size()],
        })
    }

    #[inline(always)]
    pub fn remote(&self, rank: usize) -> Result<Remote> {
        self.remotes[rank].get().map_or_else(|| self.attach(rank), Ok)
    }

    #[cold]
    fn attach(&self, rank: usize) -> Result<Remote> {
        let len = self.keys.len() / self.remotes.len();
        let remote =
            engine::endpoint()?.attach(&Key::from_bytes(&self.keys[rank * len..][..len])?)?;
        self.remotes[rank].set(Some(remote));
        Ok(remote)
    }

    /// Whether the next rank must make progress for this one's accesses. Between them, the ranks so try every segment,
    /// and a way between nodes if there is one.
    pub fn next_needs_progress(&self, comm: &Comm) -> Result<bool> {
        let next = self.remote((comm.members()?.rank + 1) % self.remotes.len())?;
        Ok(self.remotes.len() > 1 && !next.is_empty() && next.needs_progress(Rights::ALL))
    }

    pub fn detach_all(&self) -> Result<()> {
        self.remotes
            .iter()
            .filter_map(Cell::take)
            .try_for_each(|remote| Ok(engine::endpoint()?.detach(remote)?))
    }
}

/// Starts the progress thread on every rank, if any finds that it is needed.
pub fn helper_if(comm: &Comm, is_needed: Result<bool>) -> Result<Option<Rc<Helper>>> {
    let is_wanted = internal::greatest(comm, matches!(is_needed, Ok(true)).into())? != 0;
    internal::all_succeed(comm, is_needed.and_then(|_| is_wanted.then(Helper::get).transpose()))
}

/// Some words of 64 bits on each rank, which start as zero and which any rank can change atomically.
pub struct Words {
    _own: Segment,
    pub all: Exposure,
}

impl Words {
    pub fn new(comm: &Comm, count: usize) -> Result<Self> {
        let allocate = || {
            let mut endpoint = engine::endpoint()?;
            let segment = endpoint.alloc_segment(
                count * size_of::<u64>(),
                Sharing::new().atomics(Atomics::AddAndCompare),
            )?;
            Ok((endpoint.grant(&segment, .., Rights::ALL)?, segment))
        };
        let (key, own) = internal::all_succeed(comm, allocate())?;
        Ok(Self { _own: own, all: Exposure::exchange(comm, &key)? })
    }

    /// Returns the old value.
    pub fn add(&self, rank: usize, word: usize, amount: u64) -> Result<u64> {
        fetch(Op::fetch_op(self.all.remote(rank)?.at(word * size_of::<u64>()), amount, Reduce::Sum))
    }

    pub fn load(&self, rank: usize, word: usize) -> Result<u64> {
        self.add(rank, word, 0)
    }

    /// Returns whether it had the expected value.
    pub fn replace(&self, rank: usize, word: usize, expected: u64, new: u64) -> Result<bool> {
        Ok(fetch(Op::compare_swap(
            self.all.remote(rank)?.at(word * size_of::<u64>()),
            expected,
            new,
        ))? == expected)
    }
}

fn fetch(op: Op<Atomic, ()>) -> Result<u64> {
    match Transfer::start(op.queued(), false)? {
        Transfer::Ended(Ok(envelope)) => Ok(envelope.fetched()),
        transfer => Ok(block_on(transfer)?.fetched()),
    }
}
