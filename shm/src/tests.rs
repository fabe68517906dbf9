//! The fence of `disconnect`, between two providers that have no core above them.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use matchwire_transport::{
    Budget, Connector, EndpointId, Network,
    wireup::{Admission, Opener, Options, Secret, WireUp},
};

use super::*;

#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(120) {
        if let Some(found) = look() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("it never happened");
}

struct NoOthers;

impl Opener for NoOthers {
    fn obstacle(&self, _: &str) -> Option<String> {
        Some("there is only shm".to_owned())
    }

    fn open(&self, _: &Control, _: &str, _: Option<IpAddr>) -> Result<Box<dyn Network>> {
        unreachable!()
    }
}

/// Two providers, each with its link to the other and its control thread.
fn connected() -> [(Shm, LinkId, WireUp); 2] {
    let id = |rank| EndpointId { job: 1, rank };
    let [mut caller, callee] = [0, 1].map(|rank| {
        let admission =
            Admission { id: id(rank), secret: Secret::new(b"s"), budget: Budget::new(1 << 20) };
        let wire_up = WireUp::new(admission).unwrap();
        let shm = Shm::open(wire_up.control(), true).unwrap();
        let options = Options { takes_unix: true, ..Options::default() };
        (shm, wire_up.start(options, Arc::new(NoOthers), Box::new(|_, _| {})).unwrap())
    });
    caller.1.connect(id(1), &callee.1.route()).unwrap();
    [caller, callee].map(|(mut side, wire_up)| {
        let link = eventually(|| match side.poll()? {
            Event::Connected(connection) => Some(connection.link),
            _ => panic!("they did not connect"),
        });
        (side, link, wire_up)
    })
}

#[test]
fn the_fence_passes_when_the_peer_disconnects_too_and_not_when_it_only_hears() {
    let [(mut first, to_second, _thread), (mut second, to_first, _other)] = connected();
    let fence = first.disconnect(to_second).writes.unwrap();
    assert!(eventually(|| second.poll().map(|event| matches!(event, Event::Lost(..)))));
    assert!(!fence.has_passed());
    assert!(second.disconnect(to_first).writes.is_none());
    eventually(|| fence.has_passed().then_some(()));
}

#[test]
fn two_sides_that_disconnect_at_once_both_pass() {
    let mut sides = connected();
    let fences = sides.each_mut().map(|(side, link, _)| side.disconnect(*link).writes.unwrap());
    eventually(|| fences.iter().all(Fence::has_passed).then_some(()));
}

#[test]
fn what_is_quarantined_is_freed_even_after_its_own_provider_has_gone() {
    let [(mut first, to_second, thread), second] = connected();
    let memory = Arc::new(());
    first.disconnect(to_second).writes.unwrap().quarantine(memory.clone());
    drop((thread, first));
    assert_eq!(Arc::strong_count(&memory), 2);
    drop(second);
    eventually(|| (Arc::strong_count(&memory) == 1).then_some(()));
}
