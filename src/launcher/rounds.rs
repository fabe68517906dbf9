//! Opens a job's endpoints one after another, in the same order on every rank.
//!
//! A launcher has one barrier, with no name, and threads reach it in any order. So each opening is
//! a *round* of two barriers. Before the first, rank 0 announces (*calls*) an index, and gives the
//! seed that providers need before they can listen. Before the second, each rank's thread with that
//! index publishes its address. The addresses of one round are its *book*.
//!
//! In a job that keeps going, the barriers do without a rank that has ended. If rank 0 has left no call, rank 1 makes one
//! before another barrier, and so on.
//!
//! A launcher that has put every rank on one machine does not know whether they are in containers. So in such a
//! job one more barrier comes first, after which rank 0 works out how far the ranks must listen.

use std::{
    collections::HashMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use matchwire_core::setup::Directory;
use matchwire_transport::random;

use super::{Placement, Session, ending, failure, say};
use crate::{
    Address, Error, ErrorKind, Result,
    wire_up::{Locality, Reach},
};

/// Random, the same for all the ranks, and new in each round: an id and then a secret.
pub(crate) type Seed = [u8; 40];

/// Starts what a rank publishes in place of an address. No address has this version.
const DECLINED: u8 = 0;
/// How long an index may be called before a rank says that none of its threads has it.
const SUSPICIOUS: Duration = Duration::from_secs(10);

#[derive(Default)]
enum Turn {
    #[default]
    Free,
    /// A thread is talking to the launcher, or opening its providers.
    Taken,
    /// The round is waiting for the thread that has this index.
    Called(u32, Seed, Reach),
    /// There will be no more rounds.
    Over(Error),
}

#[derive(Default)]
struct State {
    turn: Turn,
    /// How many rounds have ended.
    count: u64,
    /// The indexes in use, each with its book once its round has ended.
    endpoints: HashMap<u32, Option<Arc<Book>>>,
    /// How many of those are closing.
    closing: usize,
    /// The first rank that was lost since the last round, before this one began to close.
    first_lost: Option<u32>,
}

#[derive(Default)]
pub(super) struct Rounds {
    state: Mutex<State>,
    changed: Condvar,
}

/// The addresses that were published in one round.
struct Book {
    key: String,
    /// Empty, unless they have all had to be fetched ahead.
    copies: Mutex<Vec<Result<Vec<u8>>>>,
}

/// An endpoint's place in its job. It holds the turn until it has published.
pub(crate) struct Place {
    session: &'static Session,
    index: u32,
    pub(crate) seed: Seed,
    pub(crate) reach: Reach,
    book: Arc<Book>,
    has_published: bool,
    is_closing: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rounds {
    /// Allows no more rounds, and returns whether the last one ended well.
    pub(super) fn stop(&self) -> bool {
        let over = Turn::Over(failure("the process is exiting"));
        matches!(std::mem::replace(&mut lock(&self.state).turn, over), Turn::Free)
    }

    pub(super) fn first_lost(&self) -> Option<u32> {
        lock(&self.state).first_lost
    }

    fn pass(&self, state: &mut State, turn: Result<Turn>) {
        state.turn = turn.unwrap_or_else(Turn::Over);
        self.changed.notify_all();
    }
}

impl Session {
    /// Waits until every rank is ready to open its endpoint `index`.
    pub(crate) fn enter(&'static self, index: u32, locality: Locality) -> Result<Place> {
        let mut state = lock(&self.rounds.state);
        let mut has_warned = false;
        if state.endpoints.contains_key(&index) {
            let text = format_args!(
                "this rank's endpoint {index} is open already; close it, or choose another with \
                 `Builder::index`"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        state.endpoints.insert(index, None);
        loop {
            let round = state.count;
            match state.turn {
                Turn::Free => {
                    state.turn = Turn::Taken;
                    let books: Vec<_> = state.endpoints.values().flatten().cloned().collect();
                    drop(state);
                    books.iter().for_each(|book| self.fetch_ahead(book));
                    let called = self.call(round, index, locality);
                    state = lock(&self.rounds.state);
                    self.rounds.pass(&mut state, called);
                }
                Turn::Called(called, seed, reach) if called == index => {
                    state.turn = Turn::Taken;
                    let book = Book { key: format!("address-{round}"), copies: Mutex::default() };
                    let book = Arc::new(book);
                    return Ok(Place {
                        session: self,
                        index,
                        seed: self.harden(seed),
                        reach,
                        book,
                        has_published: false,
                        is_closing: false,
                    });
                }
                Turn::Over(ref error) => {
                    let error = error.clone();
                    state.endpoints.remove(&index);
                    return Err(error);
                }
                Turn::Taken | Turn::Called(..) => {
                    let waited = self.rounds.changed.wait_timeout(state, SUSPICIOUS);
                    let (woken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
                    state = woken;
                    if let Turn::Called(called, ..) = state.turn
                        && wait.timed_out()
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        say(format_args!(
                            "warning: rank {} cannot open its endpoint {index} before its endpoint \
                             {called}, which rank 0 is opening",
                            self.rank
                        ));
                    }
                }
            }
        }
    }

    /// Makes a seed that others may have read into one that only the ranks know.
    fn harden(&self, mut seed: Seed) -> Seed {
        if let Some(key) = &self.key {
            blake3::Hasher::new_keyed(key).update(&seed).finalize_xof().fill(&mut seed);
        }
        seed
    }

    /// An endpoint that is open must not wait for a barrier in order to reach a peer, since the
    /// peer may be waiting for its message before it enters that barrier.
    fn fetch_ahead(&self, book: &Book) {
        let mut copies = lock(&book.copies);
        if self.launcher.is_serial() && copies.is_empty() {
            copies.extend((0..self.size).map(|rank| self.launcher.get(rank, &book.key)));
        }
    }

    /// How far apart the ranks that have published their localities are.
    fn survey(&self, key: &str, locality: Locality) -> Reach {
        let others = (0..self.size).filter(|&rank| rank != self.rank);
        let reaches = others.filter_map(|rank| self.launcher.get(rank, key).ok()).map(|theirs| {
            bytemuck::try_pod_read_unaligned(&theirs)
                .map_or(Reach::Network, |theirs| locality.reach(theirs))
        });
        reaches.max().unwrap_or(Reach::Node)
    }

    /// Starts a round, which is for `index` if this is the first rank that has not ended.
    fn call(&self, round: u64, index: u32, locality: Locality) -> Result<Turn> {
        let localities =
            matches!(self.placement, Ok(Placement::Together)).then(|| format!("locality-{round}"));
        if let Some(key) = &localities {
            self.launcher.share(key, bytemuck::bytes_of(&locality))?;
        }
        let key = format!("call-{round}");
        let mut caller = 0;
        let call = loop {
            if self.rank == caller {
                let reach = localities.map_or(Reach::Network, |key| self.survey(&key, locality));
                let seed: Seed = random()?;
                self.launcher
                    .put(&key, &[&index.to_le_bytes()[..], &seed, &[reach as u8]].concat())?;
                return self.launcher.barrier().map(|()| Turn::Called(index, seed, reach));
            }
            self.launcher.barrier()?;
            match self.launcher.get(caller, &key) {
                Ok(call) => break call,
                Err(_) if self.launcher.is_built_in() => caller += 1,
                Err(error) => return Err(error),
            }
        };
        let turn = call.split_first_chunk().and_then(|(index, rest)| {
            let (seed, &[reach]) = rest.split_first_chunk()? else { return None };
            let reach = *[Reach::Node, Reach::Machine, Reach::Network].get(usize::from(reach))?;
            Some(Turn::Called(u32::from_le_bytes(*index), *seed, reach))
        });
        turn.ok_or_else(|| failure("the launcher damaged the job's seed"))
    }
}

impl Place {
    /// Ends the round without an endpoint. The ranks that look for it are told why.
    pub(crate) fn decline(&mut self, why: impl std::fmt::Display) {
        let _ = self.end_round(&[&[DECLINED], why.to_string().as_bytes()].concat());
    }

    fn end_round(&mut self, entry: &[u8]) -> Result<()> {
        let Session { launcher, rounds, .. } = self.session;
        self.has_published = true;
        let outcome = launcher.share(&self.book.key, entry);
        let mut state = lock(&rounds.state);
        state.count += 1;
        state.first_lost = None;
        state.endpoints.insert(self.index, Some(self.book.clone()));
        rounds.pass(&mut state, outcome.clone().map(|()| Turn::Free));
        outcome
    }
}

impl Directory for Place {
    fn publish(&mut self, address: &Address) -> Result<()> {
        self.end_round(&address.to_bytes())
    }

    fn lookup(&mut self, rank: u32) -> Result<Address> {
        // While this is held, no round can get as far as its barrier without making the copies.
        let copies = lock(&self.book.copies);
        let fetch = || self.session.launcher.get(rank, &self.book.key);
        match &copies.get(rank as usize).cloned().unwrap_or_else(fetch)?[..] {
            [DECLINED, why @ ..] => Err(failure(format_args!(
                "it could not open its endpoint: {}",
                String::from_utf8_lossy(why)
            ))),
            address => Address::from_bytes(address),
        }
    }

    fn note_closing(&mut self) {
        if std::thread::panicking() {
            ending::panicked(self.session);
        }
        if std::mem::replace(&mut self.is_closing, true) {
            return;
        }
        let mut state = lock(&self.session.rounds.state);
        state.closing += 1;
        if state.closing == state.endpoints.len() {
            self.session.launcher.note_closed(state.first_lost);
        }
    }

    fn note_lost(&mut self, rank: u32) {
        if !self.is_closing {
            lock(&self.session.rounds.state).first_lost.get_or_insert(rank);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if std::thread::panicking() {
            ending::panicked(self.session);
        }
        if !self.has_published {
            self.decline("its own error says why");
        }
        self.note_closing();
        let mut state = lock(&self.session.rounds.state);
        state.endpoints.remove(&self.index);
        state.closing -= 1;
    }
}
