//! What must hold between the requests and the receiver's queues, whenever the program has control.

use super::{
    Receiver,
    adverts::is_posted,
    unexpected::{Body, Origin, Place},
};
use crate::{
    context::Context,
    request::{Request, RequestIndex, Send, SendPhase, State, Transfer},
};

fn is_loopback_send(request: &Request) -> bool {
    matches!(request.state, State::Send(Send { phase: SendPhase::Loopback, .. }))
}

impl Receiver {
    /// Panics if they disagree. It takes time in proportion to the square of their sizes.
    pub(in crate::tag) fn check_invariants(&self, cx: &Context) {
        let requests = &cx.requests;
        let probes = requests.iter().filter(|request| matches!(request.state, State::Probing(_)));
        assert_eq!(probes.count(), self.probes.len(), "the probes");
        let records = requests.iter().map(|request| request.id().index().number() + 1).max();
        for number in 0..records.unwrap_or(0) {
            let state = &requests[RequestIndex::from_number(number)].state;
            let is_posted = state.is_unmatched() && !matches!(state, State::Probing(_));
            assert_eq!(self.posted.pattern_of(number).is_some(), is_posted, "the posted queue");
        }
        for request in requests.iter() {
            let index = request.id().index();
            let has_message = is_loopback_send(request) || request.is_requeued();
            let place = self.unexpected.place_of(Origin::Own(index));
            assert_eq!(place.is_some(), has_message, "the unexpected queue");
            if let Some(claim) = request.state.parked_on() {
                let taker = self.unexpected.taker(Place::Claimed(claim));
                assert_eq!(taker, Some(index), "a parked receive");
            }
        }
        let origins = self.unexpected.origins();
        for &origin in &origins {
            let place = self.unexpected.place_of(origin).expect("it has just been listed");
            match self.unexpected.get(place).body {
                Body::Loopback(index) => assert!(is_loopback_send(&requests[index])),
                Body::Requeued(index) => {
                    let request = &requests[index];
                    assert!(request.is_requeued() && !matches!(request.state, State::Free));
                }
                Body::Eager { .. } | Body::Rendezvous(_) | Body::Failed(_) => {}
            }
        }
        for source in cx.conn.peers().linked() {
            let is_open_send =
                |origin: &&Origin| matches!(origin, Origin::Remote { peer, .. } if *peer == source);
            let open_sends = origins.iter().filter(is_open_send).count();
            assert_eq!(open_sends, self.unexpected.open_sends_of(source), "the peer's open sends");
            let from_source = requests.iter().filter(|request| request.envelope.peer == source);
            let transfers = from_source.filter_map(|request| request.state.rendezvous());
            let streamed = transfers
                .filter(|it| matches!(it.transfer, Transfer::Streamed | Transfer::Written { .. }))
                .count();
            let listed = self.peers.get(source).map_or(0, |inbound| inbound.streamed.len());
            assert_eq!(streamed, listed, "the receives that have sent a CTS");
            let inbound = self.peers.get(source);
            for receive in inbound.iter().flat_map(|inbound| inbound.adverts.promised()) {
                assert!(is_posted(requests, receive), "a promised receive");
            }
        }
    }
}
