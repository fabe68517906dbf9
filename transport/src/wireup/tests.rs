//! Whole wire-ups with mock providers, over Unix sockets.

use std::{
    net::IpAddr,
    os::fd::BorrowedFd,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    time::Duration,
};

use super::*;
use crate::{Budget, Connector, ConnectorEvent, EndpointId, LinkId, Network, Result, unavailable};

const PATIENCE: Duration = Duration::from_secs(60);

/// How many offers an agent named `busy` has had. Its first three errors may pass.
static ANSWERS: AtomicUsize = AtomicUsize::new(0);

/// An agent with this name, which makes offers and turns down those of others.
struct Refusing(&'static str);

impl Agent for Refusing {
    fn name(&self) -> &'static str {
        self.0
    }

    fn offer(&mut self, _: &Meeting) -> Result<(LinkId, Message), ConnectError> {
        Ok((LinkId(0), Message::default()))
    }

    fn answer(&mut self, _: &Meeting, _: Message) -> Result<(LinkId, Message), ConnectError> {
        let may_pass = self.0 == "busy" && ANSWERS.fetch_add(1, Ordering::Relaxed) < 3;
        Err(ConnectError { reason: format!("{} will not", self.0), may_pass, awaits_room: false })
    }

    fn complete(&mut self, _: LinkId, _: Message) -> Result<Readiness, ConnectError> {
        unreachable!("no offer is answered")
    }

    fn open(&mut self, _: &mut Connections, _: Opening) {}

    fn abandon(&mut self, _: LinkId) {}

    fn ended(&mut self, _: &mut Connections, _: LinkId, _: End) {}

    fn wait_on<'a>(&'a self, _: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        None
    }

    fn work(&mut self, _: &mut Connections, _: bool) {}

    fn leave(&mut self, _: &mut Connections) {}

    fn departure(&self) -> Departure {
        Departure::Gone
    }
}

/// Counts the providers that it is asked to open, and opens none.
#[derive(Default)]
struct Failing(AtomicUsize);

impl Opener for Failing {
    fn obstacle(&self, _: &str) -> Option<String> {
        None
    }

    fn open(&self, _: &Control, name: &str, _: Option<IpAddr>) -> Result<Box<dyn Network>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Err(unavailable(name, "there is no device"))
    }
}

struct Side {
    wire_up: WireUp,
    opener: Arc<Failing>,
    wakes: mpsc::Receiver<()>,
}

impl Side {
    fn new(rank: u32, providers: &[&'static str]) -> Self {
        let id = EndpointId { job: 1, rank };
        let admission = Admission { id, secret: Secret::new(b"s"), budget: Budget::new(0) };
        let mut wire_up = WireUp::new(admission).unwrap();
        for name in providers {
            wire_up.control().attach(Refusing(name));
        }
        let (wake, wakes) = mpsc::channel();
        wire_up.set_waker(Box::new(move || _ = wake.send(())));
        let options = Options { takes_unix: true, keepalive: PATIENCE, ..Options::default() };
        let opener = Arc::new(Failing::default());
        let wire_up = wire_up.start(options, opener.clone(), Box::new(|_, _| {})).unwrap();
        Self { wire_up, opener, wakes }
    }

    fn call(&mut self, other: &Self) {
        let peer = other.wire_up.control().admission().id;
        self.wire_up.connect(peer, &other.wire_up.route()).unwrap();
    }

    fn failure(&mut self) -> String {
        self.wakes.recv_timeout(PATIENCE).unwrap();
        let Some(ConnectorEvent::Unreachable(_, why)) = self.wire_up.poll() else { panic!() };
        why
    }
}

#[test]
fn a_provider_that_cannot_be_opened_is_not_tried_again_for_each_peer() {
    let mut caller = Side::new(0, &[]);
    for rank in 1..4 {
        let listener = Side::new(rank, &["absent"]);
        caller.call(&listener);
        assert!(caller.failure().contains("there is no device"));
    }
    assert_eq!(caller.opener.0.load(Ordering::Relaxed), 1);
}

#[test]
fn calls_that_cross_and_find_no_provider_both_fail_with_every_reason() {
    for _ in 0..100 {
        let [mut first, mut second] = [0, 1].map(|rank| Side::new(rank, &["fast", "slow"]));
        first.call(&second);
        second.call(&first);
        for why in [first.failure(), second.failure()] {
            assert!(why.contains("fast: it refused: fast will not; slow: it refused"), "{why}");
        }
    }
}

#[test]
fn a_caller_that_keeps_offering_is_hung_up_on() {
    static NAMES: LazyLock<[String; 20]> =
        LazyLock::new(|| std::array::from_fn(|number| format!("p{number}")));
    let names = NAMES.each_ref().map(String::as_str);
    let [mut caller, listener] = [0, 1].map(|rank| Side::new(rank, &names));
    caller.call(&listener);
    let why = caller.failure();
    assert!(why.contains("p15 will not") && !why.contains("p16 will not"), "{why}");
}

#[test]
fn a_provider_is_offered_again_while_its_error_may_pass() {
    let [mut caller, listener] = [0, 1].map(|rank| Side::new(rank, &["busy"]));
    caller.call(&listener);
    assert_eq!(caller.failure().matches("busy will not").count(), 1);
    assert_eq!(ANSWERS.load(Ordering::Relaxed), 4);
}
