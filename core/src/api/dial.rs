//! Connecting by host and port: asks for the address there, and connects to that.

use std::{sync::mpsc, time::Instant};

use matchwire_transport::wireup::spawn;

use super::Endpoint;
use crate::{Address, Deadline, Error, ErrorKind, Peer, Result, worker::Worker};

enum Stage {
    /// The listener is being asked for its address, in a thread that then wakes the endpoint.
    LookingUp(mpsc::Receiver<Result<Address>>),
    /// A connection was there already, and the listener may have ended it.
    Confirming(Address, Peer),
    Connecting(Peer),
}

pub(super) struct Dial {
    place: String,
    started: Instant,
    stage: Stage,
}

impl Dial {
    pub(super) fn start(worker: &Worker, place: &str) -> Result<Self> {
        let absent = || Error::new(ErrorKind::Unavailable, "this endpoint has no means to dial");
        let dialer = worker.host().dialer().ok_or_else(absent)?;
        let place = place.trim().to_owned();
        let (sender, receiver) = mpsc::channel();
        let signal = worker.drop_signal().clone();
        let wanted = place.clone();
        let look_up = move || {
            let _ = sender.send(dialer.look_up(&wanted));
            signal.wake();
        };
        spawn("dial", look_up).map_err(|cause| Error::system("start a thread to dial", cause))?;
        Ok(Self { place, started: Instant::now(), stage: Stage::LookingUp(receiver) })
    }

    /// Goes as far as it can now, and returns the outcome if there is one.
    pub(super) fn advance(&mut self, worker: &mut Worker) -> Option<Result<Peer>> {
        loop {
            self.stage = match self.stage {
                Stage::LookingUp(ref answer) => match answer.try_recv().ok()? {
                    Ok(address) => connect(worker, address),
                    Err(error) => return Some(Err(error)),
                },
                Stage::Confirming(ref address, peer) => {
                    if worker.conn().peers().lost(peer).is_none() {
                        return worker.is_confirmed(peer, self.started).then_some(Ok(peer));
                    }
                    connect(worker, address.clone())
                }
                Stage::Connecting(peer) => {
                    let conn = worker.conn();
                    let Some(cause) = conn.peers().lost(peer) else {
                        return (peer == conn.me() || conn.is_connected(peer)).then_some(Ok(peer));
                    };
                    let text = format_args!("cannot connect to {}: {cause}", self.place);
                    return Some(Err(Error::new(ErrorKind::Unreachable, text)));
                }
            };
        }
    }
}

fn connect(worker: &mut Worker, address: Address) -> Stage {
    let conn = worker.conn();
    match conn.peers().find(address.id).filter(|&peer| conn.is_connected(peer)) {
        Some(peer) => Stage::Confirming(address, peer),
        None => Stage::Connecting(worker.reach(&address)),
    }
}

impl Endpoint {
    /// Connects to the endpoint that listens at `place`, which is `host:port`, through the best
    /// provider that both can use. It needs no progress from that endpoint. A connection that
    /// is there already is used, unless either side has ended it.
    ///
    /// If that is a provider which this endpoint does not have, it is opened. Fails with
    /// [`Unreachable`](ErrorKind::Unreachable) if nothing answers, which may pass, and with
    /// [`Rejected`](ErrorKind::Rejected) if the secrets or the versions differ.
    pub fn dial(&mut self, place: impl std::fmt::Display) -> Result<Peer> {
        self.dial_timeout(place, Deadline::NEVER)
    }

    /// Like [`dial`](Self::dial), with a deadline.
    pub fn dial_timeout(
        &mut self,
        place: impl std::fmt::Display,
        deadline: impl Into<Deadline>,
    ) -> Result<Peer> {
        let mut dial = Dial::start(self.worker(), &place.to_string())?;
        self.worker().wait_for_outcome(deadline.into(), |worker| dial.advance(worker))
    }
}
