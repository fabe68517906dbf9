//! The tests between two ranks.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use matchwire::{Endpoint, ErrorKind, Match, Op, Peer, internal::MAX_OPERATIONS};

use super::{
    Case, Options, Test,
    memory::{self, Memory, Piece},
    one_sided,
    outcome::Outcome,
    overlap,
    timing::{self, Method, Party, Timing},
};
use crate::payload;

pub(super) const DATA_TAG: u64 = 1;
pub(super) const ACK_TAG: u64 = 2;
const SYNC_TAG: u64 = 3;
const IDLE_TAG: u64 = 100;
const WINDOW: usize = 64;
/// Long messages get a smaller window, so that it takes no more memory than this.
const WINDOW_BYTES: usize = 1 << 30;
pub(super) const NOTHING: [u8; 0] = [];

pub(super) struct Pair<'a> {
    pub(super) ep: &'a mut Endpoint,
    pub(super) other: Peer,
    /// Whether this is the rank that sends first, and keeps the time.
    pub(super) leads: bool,
    pub(super) verify: bool,
    pub(super) rewrite: bool,
    /// Either of those, so that a plain send tests one flag.
    changes: bool,
    method: Method,
    window: Option<u32>,
    both: bool,
    wants_spread: bool,
    /// Payloads so far, if they change. When verifying, both ranks count those of both directions.
    messages: u64,
}

impl Party for Pair<'_> {
    fn method(&self) -> Method {
        self.method
    }

    fn leads(&self) -> bool {
        self.leads
    }

    fn meet(&mut self) -> Result<()> {
        let recv = Op::recv(Match::tag(SYNC_TAG).from(self.other), &mut [0u8; 0]);
        Ok(self.ep.send_recv(Op::send(self.other, SYNC_TAG, &NOTHING), recv).map(drop)?)
    }

    fn copied(&mut self) -> u64 {
        self.ep.statistics().total().copied()
    }

    fn sum(&mut self, ours: u64) -> Result<u64> {
        Ok(ours + self.exchange(ours)?)
    }

    fn agree(&mut self, ours: f64) -> Result<f64> {
        let theirs = f64::from_bits(self.exchange(ours.to_bits())?);
        Ok(if self.leads { ours } else { theirs })
    }
}

impl<'a> Pair<'a> {
    pub(super) fn new(ep: &'a mut Endpoint, other: Peer, leads: bool, options: &Options) -> Self {
        let Options { verify, rewrite, window, both, .. } = *options;
        let method = options.method();
        Self {
            ep,
            other,
            leads,
            verify,
            rewrite,
            changes: verify || rewrite,
            method,
            window,
            both,
            wants_spread: false,
            messages: 0,
        }
    }

    /// Swaps a number with the other rank, which makes it a barrier too.
    fn exchange(&mut self, ours: u64) -> Result<u64> {
        let mut theirs = [0];
        let recv = Op::recv(Match::tag(SYNC_TAG).from(self.other), &mut theirs);
        self.ep.send_recv(Op::send(self.other, SYNC_TAG, &[ours]), recv)?;
        Ok(theirs[0])
    }

    pub(super) fn measure(&mut self, case: Case) -> Result<Outcome> {
        let len = if case.test.takes_depth() { 8 } else { case.arg };
        let streams = case.test.streams();
        let usual = (WINDOW_BYTES / len.max(1)).clamp(1, WINDOW);
        let window = if streams { self.window.map_or(usual, |window| window as usize) } else { 1 };
        self.wants_spread = case.test.unit() == super::units::Unit::Time;
        // A stream's messages share one source, unless each must be different.
        let sources = if self.verify { window } else { 1 };
        let available = memory::available();
        let available = available.min(self.exchange(available)?);
        let needed = |copies: usize| (copies * (sources + window)) as u128 * len as u128;
        memory::check(
            if case.test.is_one_sided() {
                (2 + window) as u128 * len as u128
            } else {
                needed(1 + usize::from(self.both))
            },
            available,
        )?;
        // With no memory for two buffers each, a ping-pong sends back the one that it received into.
        let (outgoing, incoming) = match (streams, self.leads) {
            _ if matches!(case.test, Test::PutLatency | Test::Overlap) => (1, 0),
            _ if case.test.is_one_sided() => (window * usize::from(self.leads), 0),
            _ if self.both => (sources, window),
            (true, true) => (sources, 0),
            (true, false) => (0, window),
            (false, _) => (usize::from(needed(2) <= u128::from(available / 4 * 3)), 1),
        };
        let before = self.ep.statistics();
        let timing = match case.memory {
            Memory::Heap | Memory::Allocator => {
                let mut first = Vec::new();
                let mut second = Vec::new();
                let outgoing = memory::on_heap(case.memory, &mut first, outgoing, len)?;
                self.run(
                    case,
                    window,
                    outgoing,
                    memory::on_heap(case.memory, &mut second, incoming, len)?,
                )?
            }
            Memory::Registered => {
                let outgoing = memory::registered(self.ep, outgoing, len)?;
                let incoming = memory::registered(self.ep, incoming, len)?;
                self.run(case, window, outgoing, incoming)?
            }
        };
        let each = match case.test {
            _ if streams => window * (1 + usize::from(self.both)),
            test if test.is_one_sided() && test != Test::PutLatency => 1,
            Test::Overlap => 1,
            _ => 2,
        };
        let outcome = Outcome::new(case, &timing, (window, each), &before, self.ep, &[self.other]);
        // Neither leaves while the other is looking at its connection.
        self.meet().map(|()| outcome)
    }

    fn run<P: Piece>(
        &mut self,
        case: Case,
        window: usize,
        mut outgoing: Vec<P>,
        mut incoming: Vec<P>,
    ) -> Result<Timing> {
        if case.test.is_one_sided() {
            return one_sided::run(self, case, &mut outgoing);
        }
        if case.test == Test::Overlap {
            return overlap::run(self, &mut outgoing[0]);
        }
        if matches!(case.test, Test::Rate | Test::Bandwidth) {
            return match self.leads {
                _ if self.both => self.time(|pair| pair.swap_windows(&mut outgoing, &mut incoming)),
                true => self.time(|pair| pair.send_window(&mut outgoing, window)),
                false => self.time(|pair| pair.receive_window(&mut incoming)),
            };
        }
        let mut out = outgoing.first_mut();
        let into = &mut incoming[0];
        let mut ping_pong =
            |pair: &mut Self| pair.time(|pair| pair.ping_pong(out.as_deref_mut(), into));
        let depth = case.arg as u64;
        ensure!(
            !case.test.takes_depth() || case.arg < MAX_OPERATIONS,
            "the depth must be less than {MAX_OPERATIONS}"
        );
        match case.test {
            Test::Posted => self.behind_posted(depth, Some(self.other), ping_pong),
            Test::PostedAny => self.behind_posted(depth, None, ping_pong),
            Test::Unexpected => self.behind_unexpected(depth, ping_pong),
            _ => ping_pong(self),
        }
    }

    pub(super) fn time(&mut self, step: impl FnMut(&mut Self) -> Result<()>) -> Result<Timing> {
        timing::measure(self, self.wants_spread, step)
    }

    #[inline]
    fn stamp(&mut self, piece: &mut impl Piece) {
        if self.changes {
            self.change(piece);
        }
    }

    #[inline(never)]
    fn change(&mut self, bytes: &mut [u8]) {
        self.messages += 1;
        if self.verify {
            payload::fill(bytes, self.messages);
        } else {
            memory::rewrite(bytes, self.messages);
        }
    }

    #[inline]
    pub(super) fn check(&mut self, piece: &impl Piece) -> Result<()> {
        if self.verify {
            self.messages += 1;
            payload::check(piece, self.messages)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send(&mut self, piece: &mut impl Piece) -> Result<()> {
        self.stamp(piece);
        Ok(self.ep.send(self.other, DATA_TAG, piece.source())?)
    }

    #[inline(always)]
    fn ping_pong<P: Piece>(&mut self, mut out: Option<&mut P>, into: &mut P) -> Result<()> {
        if self.leads {
            self.send(out.as_deref_mut().unwrap_or(into))?;
        }
        self.ep.recv(Match::tag(DATA_TAG).from(self.other), into.sink())?;
        self.check(into)?;
        if !self.leads {
            self.send(out.unwrap_or(into))?;
        }
        Ok(())
    }

    fn send_window(&mut self, pieces: &mut [impl Piece], window: usize) -> Result<()> {
        pieces.iter_mut().for_each(|piece| self.stamp(piece));
        let other = self.other;
        let pieces = &*pieces;
        self.ep.scope(|scope| {
            for piece in pieces.iter().cycle().take(window) {
                scope.post(Op::send(other, DATA_TAG, piece.source()))?;
            }
            Ok(())
        })?;
        self.ep.recv(Match::tag(ACK_TAG).from(other), &mut [0u8; 0])?;
        Ok(())
    }

    fn receive_window(&mut self, pieces: &mut [impl Piece]) -> Result<()> {
        let selector = Match::tag(DATA_TAG).from(self.other);
        let sinks = pieces.iter_mut();
        self.ep.scope(|scope| {
            for piece in sinks {
                scope.post(Op::recv(selector, piece.sink()))?;
            }
            Ok(())
        })?;
        if self.verify {
            pieces.iter().try_for_each(|piece| self.check(piece))?;
        }
        Ok(self.ep.send(self.other, ACK_TAG, &NOTHING)?)
    }

    /// Each side's receives stand for the acknowledgement of its last window.
    fn swap_windows<P: Piece>(&mut self, outgoing: &mut [P], incoming: &mut [P]) -> Result<()> {
        let other = self.other;
        let window = incoming.len();
        let first = self.messages;
        outgoing.iter_mut().for_each(|piece| self.stamp(piece));
        let sources = outgoing.iter().cycle().take(window);
        let sinks = incoming.iter_mut();
        self.ep.scope(|scope| {
            for piece in sinks {
                scope.post(Op::recv(Match::tag(DATA_TAG).from(other), piece.sink()))?;
            }
            for piece in sources {
                scope.post(Op::send(other, DATA_TAG, piece.source()))?;
            }
            Ok(())
        })?;
        if self.verify {
            self.messages = first;
        }
        incoming.iter().try_for_each(|piece| self.check(piece))
    }

    fn behind_posted(
        &mut self,
        depth: u64,
        source: Option<Peer>,
        measure: impl FnOnce(&mut Self) -> Result<Timing>,
    ) -> Result<Timing> {
        let idle = (0..depth).map(|n| {
            let selector = source.into_iter().fold(Match::tag(IDLE_TAG + n), Match::from);
            self.ep.post(Op::recv(selector, Vec::<u8>::new())).map_err(matchwire::Error::from)
        });
        let idle = idle.collect::<Result<Vec<_>, _>>()?;
        let timing = measure(self)?;
        for id in idle {
            self.ep.cancel(id);
            _ = self.ep.wait(id)?;
        }
        Ok(timing)
    }

    /// The idle messages are posted, since those beyond the receiver's budget stay open.
    fn behind_unexpected(
        &mut self,
        depth: u64,
        measure: impl FnOnce(&mut Self) -> Result<Timing>,
    ) -> Result<Timing> {
        let mut sent = 0;
        let mut completed = 0;
        while sent < depth {
            match self.ep.post(Op::send(self.other, IDLE_TAG + sent, Vec::<u8>::new())) {
                Ok(_) => sent += 1,
                Err(refused) if refused.error().kind() == ErrorKind::Limit => {
                    let room = self.ep.wait_next_timeout(Duration::from_secs(2));
                    room.context("this depth needs a larger MATCHWIRE_UNEXPECTED_BUDGET")?
                        .result()?;
                    completed += 1;
                }
                Err(refused) => return Err(refused.into()),
            }
        }
        let timing = measure(self)?;
        for n in 0..depth {
            self.ep.recv(Match::tag(IDLE_TAG + n).from(self.other), &mut [0u8; 0])?;
        }
        for _ in completed..depth {
            self.ep.wait_next()?.result()?;
        }
        Ok(timing)
    }
}
