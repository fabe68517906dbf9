//! What the fuzzer does with the bytes that a stranger or a peer can send to the wire-up.

use super::{
    Admission, Options, Route, Secret,
    candidates::Planner,
    handshake::Nonces,
    packet::{self, Packet},
};
use crate::{Budget, EndpointId};

/// Checks that a packet is decoded only when whole, keeps its meaning, and proves no secret that it does not know.
pub fn packet(bytes: &[u8]) {
    let Ok(packet) = Packet::decode(bytes) else { return };
    for end in 0..bytes.len() {
        let len = packet::length(&bytes[..end]).expect("the start of a packet is not refused");
        assert!(end < len && len <= bytes.len());
    }
    let encoded = packet.encode();
    assert!(Packet::decode(&encoded).is_ok_and(|again| again.encode() == encoded));
    let secret = Secret::new(b"unknown");
    let nonces = Nonces { listener: [1; _], caller: [2; _] };
    match packet {
        Packet::Hello(hello) => {
            let id = hello.to.unwrap_or(EndpointId { job: 1, rank: 0 });
            let admission = Admission { id, secret, budget: Budget::new(0) };
            assert!(hello.verify(&admission, nonces.listener).is_err());
        }
        Packet::Welcome(welcome) => assert!(welcome.verify(&secret, nonces).is_none()),
        Packet::Refusal(refusal) => assert!(!refusal.to_string().contains(char::is_control)),
        Packet::Challenge(_)
        | Packet::Offer { .. }
        | Packet::Answer { .. }
        | Packet::Decline(_)
        | Packet::Confirm
        | Packet::Message(_)
        | Packet::Evicted
        | Packet::ReadBoard { .. }
        | Packet::BoardValue { .. } => {}
    }
}

/// Checks that a route keeps its meaning, and that each of its addresses would be tried or explained. Nothing is
/// called.
pub fn route(bytes: &[u8]) {
    let Some(route) = Route::from_bytes(bytes) else { return };
    let encoded = route.to_bytes();
    assert!(Route::from_bytes(&encoded).is_some_and(|again| again.to_bytes() == encoded));
    let (candidates, useless) = Planner::new(&Options::default()).plan(&route);
    let paths = Vec::from_iter(candidates.iter().filter_map(|candidate| candidate.path()));
    for address in route.addresses() {
        let is_tried = paths.iter().any(|path| path.to.ip() == address.ip());
        assert!(is_tried || useless.iter().any(|why| why.starts_with(&address.to_string())));
    }
}
