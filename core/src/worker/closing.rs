//! The orderly end of an endpoint.

use hashbrown::HashMap;

use super::{Worker, report};
use crate::{
    Deadline, Error, ErrorKind, Flush, OpId, Peer,
    conn::{Labels, Shutdown},
    request::{Owner, Receive, Request, Send, SendPhase, State},
    unwind,
};

/// How often a closing endpoint tries to free its keys, between the events of peers that go on calling.
const FREEING_TRIES: usize = 1024;

/// The most passes that take in what has arrived before a close, however fast more comes.
const LAST_PASSES: usize = 1024;

/// The ranks for which a closing endpoint has messages that have yet to start, with the channels and tags of those.
pub(super) type Unstarted = HashMap<Peer, Labels>;

/// A close that has begun.
pub(crate) struct Closing {
    /// The sends and accesses that were open then, whose failures it reports.
    outgoing: Vec<OpId>,
}

/// The wait for the requests that have started, for those that they trigger, and for all that has completed to
/// have left.
pub(crate) struct Drain {
    open: Vec<OpId>,
    /// How many triggered operations had not started when `open` was listed.
    triggered: usize,
    /// A peer that was last found to be owed answers.
    owed: Option<Peer>,
}

impl Worker {
    /// Stops receiving, lets open sends finish until the deadline, and ends every link. Returns an error if
    /// some of those sends did not reach their peer.
    pub(crate) fn close(&mut self, deadline: Deadline) -> Option<Error> {
        let (closing, mut drain) = Closing::begin(self);
        self.wait_until(deadline, |worker| drain.is_over(worker));
        closing.finish(self)
    }

    /// Closes as `close` does, waiting for the ranks of the job for as long as they live, and for other peers up to
    /// `linger`.
    pub(crate) fn leave(&mut self) -> Option<Error> {
        let (closing, mut drain) = Closing::begin(self);
        if self.wait_until(self.cx.config.linger.into(), |worker| drain.is_over(worker)) {
            return closing.finish(self);
        }
        let peers = self.cx.conn.peers();
        let (externals, ranks): (Vec<_>, Vec<_>) =
            peers.linked().into_iter().partition(|&peer| peers.is_external(peer));
        if !ranks.is_empty() {
            for peer in externals {
                self.end_link(
                    peer,
                    "this endpoint was dropped, and the `linger` setting had run out",
                );
            }
            self.wait_until(Deadline::NEVER, |worker| {
                drain.is_over(worker) || !worker.cx.conn.peers().has_links()
            });
        }
        closing.finish(self)
    }

    fn stop_receiving(&mut self) {
        self.cx.conn.stop_listening();
        for id in self.cx.requests.select_open(|it| matches!(it.state, State::Collective(_))) {
            if let Some(index) = self.cx.requests.find_open(id) {
                self.coll.stop(&mut self.tag, &mut self.cx, index);
            }
        }
        self.tag.receiver.close(&mut self.cx);
        self.dispatch_upcalls();
        // A stream gives what has arrived before it ends.
        if !self.cx.requests.wakeups.streams.is_empty() {
            let _passes = (0..LAST_PASSES).take_while(|_| self.progress()).count();
        }
    }

    /// Tells every rank that is connected what this one may still send, unless that has been done and nothing
    /// has changed.
    fn shut_down(&mut self) {
        let has_all_started = self.triggers.is_empty() && self.rma.is_idle();
        if self.shutdown.as_ref().is_some_and(|told| told.is_empty() || !has_all_started) {
            return;
        }
        let mut unstarted = Unstarted::new();
        for envelope in self.triggers.messages().chain(self.rma.pending_notices()) {
            unstarted
                .entry(envelope.peer)
                .or_insert_with(|| Labels::of(&envelope))
                .include(&envelope);
        }
        let told = self.shutdown.replace(unstarted);
        for peer in self.cx.conn.peers().linked() {
            if told.as_ref().is_none_or(|told| told.contains_key(&peer)) {
                self.send_shutdown(peer);
            }
        }
    }

    /// Tells a peer that has a link, if it is a rank and the time has come.
    pub(super) fn send_shutdown(&mut self, peer: Peer) {
        if let Some(unstarted) = &self.shutdown
            && !self.cx.conn.peers().is_external(peer)
        {
            let shutdown =
                unstarted.get(&peer).copied().map_or(Shutdown::Complete, Shutdown::Except);
            self.tag.sender.shut_down(&mut self.cx, peer, shutdown);
        }
    }

    /// Ends the requests that wait for nothing that a link could bring.
    fn give_up_local_waits(&mut self) {
        for id in self.cx.requests.select_open(|_| true) {
            let Some(index) = self.cx.requests.find_open(id) else { continue };
            let state = self.cx.requests[index].state;
            if let State::Triggered | State::Probing(_) = state {
                self.request_cancel(index);
            } else if let State::Access(_) | State::Revoking = state {
                self.rma.give_up(&mut self.cx, index);
            }
        }
        self.dispatch_upcalls();
    }

    /// Prints and writes what the settings ask for at the end.
    fn sign_off(&mut self) {
        if self.cx.config.prints_statistics {
            report::print(&self.statistics().to_string());
        }
        if let Some(trace) = self.cx.requests.take_trace() {
            let peers = self.cx.conn.peers();
            let describe = |peer| Some((peers.id_of(peer)?, peers.name(peer)));
            self.cx.host.write_trace(&trace.to_events(peers.id(), peers.ranks(), describe));
        }
    }
}

impl Closing {
    pub(crate) fn begin(worker: &mut Worker) -> (Self, Drain) {
        unwind::or_abort(|| {
            worker.take_dropped();
            let requests = &mut worker.cx.requests;
            let outgoing = requests.select_open(|request| {
                matches!(request.state, State::Send(_) | State::Access(_) | State::Triggered)
                    && (!request.is_abandoned() || request.counter().is_some())
            });
            for id in &outgoing {
                // Its outcome must outlast it, for the report.
                if requests[id.index()].is_abandoned() {
                    requests.set_owner(id.index(), Owner::Caller);
                }
            }
            worker.cx.conn.begin_closing();
            worker.coll.bid_farewell(&mut worker.tag, &mut worker.cx);
            worker.stop_receiving();
            let open = worker.cx.requests.select_open(is_awaited);
            (Self { outgoing }, Drain { open, triggered: worker.triggers.len(), owed: None })
        })
    }

    pub(crate) fn finish(self, worker: &mut Worker) -> Option<Error> {
        if worker.is_closed() {
            return None;
        }
        unwind::or_abort(|| {
            worker.give_up_local_waits();
            worker.rma.revoke_all(&mut worker.cx);
            worker.progress();
            worker.cx.conn.close();
            for peer in worker.cx.conn.peers().linked() {
                worker.end_link(peer, "this endpoint closed before the operation had ended");
            }
            worker.resume_collectives();
            // No key is freed while an shm event waits, since that may be of a new peer which is using it.
            for _ in 0..FREEING_TRIES {
                if worker.rma.free_keys_at_close(&mut worker.cx) {
                    break;
                }
                if worker.cx.conn.take_ready_bits() {
                    worker.take_shm_events();
                }
            }
            worker.rma.abandon(&mut worker.cx);
            worker.peer_events.wake_readers();
            worker.sign_off();
            self.report(worker)
        })
    }

    fn report(&self, worker: &Worker) -> Option<Error> {
        let requests = &worker.cx.requests;
        let outgoing = self.outgoing.iter().filter_map(|&id| Some(&requests[requests.find(id)?]));
        let mut errors = outgoing
            .filter(|request| request.step().is_none())
            .filter_map(|request| request.error.as_ref())
            .filter(|error| {
                !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::NotTriggered)
            });
        let text = match (errors.next(), errors.count()) {
            (Some(first), 0) => format!("a send was not delivered: {first}"),
            (Some(first), more) => {
                format!("{} sends were not delivered; the first because {first}", more + 1)
            }
            (None, _) if !worker.is_unflushed => return None,
            (None, _) => {
                "messages or one-sided operations were still on their way when the deadline passed"
                    .to_owned()
            }
        };
        Some(Error::new(ErrorKind::Undelivered, text))
    }
}

/// Whether closing waits for a request. It does not for what has been given up, and only tidies up.
fn is_awaited(request: &Request) -> bool {
    if request.step().is_some() || request.is_requeued() {
        return false;
    }
    let is_given_up =
        request.is_abandoned() && request.counter().is_none() && !request.state.is_notice();
    match request.state {
        State::Matched(Receive::Parked { .. }) => !request.mode().belongs_to_stream(),
        State::Send(Send {
            phase: SendPhase::Streaming { .. } | SendPhase::Writing(_), ..
        }) => true,
        State::Posted
        | State::Matched(Receive::Rendezvous(_))
        | State::Send(_)
        | State::MultiRecv(_)
        | State::Access(_)
        | State::Revoking => !is_given_up,
        State::Free
        | State::Starting
        | State::Finished
        | State::Probing(_)
        | State::Collective(_)
        | State::Agreeing(_)
        | State::Triggered => false,
    }
}

impl Drain {
    pub(crate) fn is_over(&mut self, worker: &mut Worker) -> bool {
        if self.have_requests_ended(worker) && !self.owes_answers(worker) {
            let is_flushed =
                worker.rma.has_drained(&mut worker.cx, Flush::All) && worker.cx.conn.is_flushed();
            worker.is_unflushed = !is_flushed;
            if is_flushed {
                return true;
            }
        }
        worker.shut_down();
        false
    }

    fn have_requests_ended(&mut self, worker: &Worker) -> bool {
        let requests = &worker.cx.requests;
        while self.open.pop_if(|id| requests.find_open(*id).is_none()).is_some() {}
        let triggered = worker.triggers.len();
        if self.open.is_empty() && std::mem::replace(&mut self.triggered, triggered) != triggered {
            self.open = requests.select_open(is_awaited);
        }
        self.open.is_empty() && !requests.counters.has_ready_triggers()
    }

    /// Whether frames are left to send on which a peer's operations, or its groups, depend.
    fn owes_answers(&mut self, worker: &Worker) -> bool {
        let conn = &worker.cx.conn;
        let is_owed = |&peer: &Peer| {
            conn.link(peer).is_some_and(|link| link.owes_answers() || worker.rma.owes_answers(peer))
        };
        self.owed = self.owed.filter(is_owed).or_else(|| conn.backlogged().find(is_owed));
        self.owed.is_some()
    }
}
