//! Dropped triggers, panics inside the library, and buffers that are swapped after their check.

use std::{
    os::unix::process::ExitStatusExt,
    panic::{AssertUnwindSafe, catch_unwind},
    process::Command,
    time::{Duration, Instant},
};

use matchwire::{Builder, CountUnit, Endpoint, ErrorKind, Match, Op, Reduce, Rights, Sharing};
use matchwire_core::setup::{AnyProvider, Host, Setup};
use matchwire_transport::{
    Budget, Capabilities, Connector, ConnectorEvent, EndpointId, Event, LinkId, Network, Provider,
    Room, Unfenced,
    wireup::{Admission, Secret},
};

use super::{silence::*, ways::*};
use crate::harness::{executor::block_on, processes::Running, *};

on_every_provider! {
    a_dropped_triggered_put_harms_no_other_operation: Job::of(2).set("one_sided", "emulated").seeds(4),
    a_prepared_operation_checks_its_element_type_at_each_start: Job::of(2).seeds(2),
}

fn a_dropped_triggered_put_harms_no_other_operation(mut r: Rank) {
    let (segment, far) = r.neighbours(8, Sharing::new());
    segment.write(0, &[9u8; 8]).unwrap();
    let mut silence = Silence::agree(&mut r);
    if r.rank == 1 {
        silence.keep(&*r.stage);
        (0..4).for_each(|tag| r.ep.send(r.other, 10 + tag, &pattern(64, tag)).unwrap());
        return r.barrier();
    }
    let key = r.ep.grant(&segment, .., Rights::ALL).unwrap();
    let own = r.ep.attach(&key).unwrap();
    let (get, receives) = silence.during(&*r.stage, Cause::Computing, || {
        let ep = &mut r.ep;
        let get = ep.post(Op::get(far.at(0), vec![0u8; 8])).unwrap();
        let go = ep.alloc_counter(CountUnit::Operations);
        let mut put =
            ep.prepare(Op::put(own.at(0), vec![1u8; 8]).notify(5, 0).after(go, 1)).unwrap();
        ep.start(&mut put).unwrap();
        drop(put);
        ep.post(Op::increment(go, 1)).unwrap();
        ep.check_invariants();
        let receives =
            [0, 1, 2, 3].map(|tag| ep.post(Op::recv(Match::tag(10 + tag), vec![0u8; 64])).unwrap());
        (get, receives)
    });
    for (mark, id) in (0..).zip(receives) {
        assert_eq!(r.ep.wait(id).unwrap().take_vec(), Some(pattern(64, mark)));
    }
    assert_eq!(r.ep.wait(get).unwrap().take_vec(), Some(vec![9u8; 8]));
    assert_eq!(r.ep.try_probe(Match::tag(5)).unwrap(), None);
    assert_eq!(contents(&segment), [9; 8]);
    r.ep.check_invariants();
    r.barrier();
}

fn a_prepared_operation_checks_its_element_type_at_each_start(mut r: Rank) {
    let whole = r.ep.alloc(16).unwrap().typed::<u64>();
    let mut sum = r.ep.prepare(Op::allreduce(&r.world, whole, Reduce::Sum)).unwrap();
    for _ in 0..2 {
        *sum.buffer_mut().unwrap() = r.ep.alloc(12).unwrap();
        assert_eq!(kind_of(r.ep.start(&mut sum)), ErrorKind::Misaligned);
        assert_eq!(sum.buffer().unwrap().len(), 12);
        *sum.buffer_mut().unwrap() = r.registered(&[1; 24]);
        r.ep.start(&mut sum).unwrap();
        r.ep.finish(&mut sum).unwrap();
        assert_eq!(sum.buffer().unwrap()[..], [2; 24]);
    }
}

/// A provider that carries nothing, and a connector that panics when it is asked to connect.
struct Faulty;

impl Connector for Faulty {
    fn route(&self) -> Vec<u8> {
        Vec::new()
    }

    fn set_waker(&mut self, _: Box<dyn Fn() + Send + Sync>) {}

    fn connect(&mut self, _: EndpointId, _: &[u8]) -> Result<(), String> {
        panic!("the connector has a bug");
    }

    fn poll(&mut self) -> Option<ConnectorEvent> {
        None
    }
}

impl Provider for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn disconnect(&mut self, _: LinkId) -> Unfenced {
        Unfenced::default()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        None
    }
}

impl Network for Faulty {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn reserve(&mut self, _: LinkId, _: usize) -> Option<Room<'_>> {
        None
    }

    fn commit(&mut self, _: LinkId, _: usize) {}
}

/// A host that panics when the endpoint would wait.
struct Sleepless;

impl Host for Sleepless {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn yield_now(&mut self) {
        panic!("the host has a bug");
    }

    fn sleep(&mut self, _: &[AnyProvider], _: Option<Duration>, _: Duration) {
        panic!("the host has a bug");
    }
}

/// Knows the address of the other rank.
struct Roll(Option<matchwire::Address>);

impl matchwire_core::setup::Directory for Roll {
    fn publish(&mut self, _: &matchwire::Address) -> matchwire::Result<()> {
        Ok(())
    }

    fn lookup(&mut self, _: u32) -> matchwire::Result<matchwire::Address> {
        Ok(self.0.clone().expect("only rank 0 looks up"))
    }
}

fn faulty_rank(rank: u32, other: Option<matchwire::Address>) -> (Endpoint, matchwire::Group) {
    let config = Builder::new().config().unwrap();
    let budget = Budget::new(config.unexpected_budget);
    let admission = Admission { id: EndpointId { job: 1, rank }, secret: Secret::new(b""), budget };
    let setup = Setup {
        config,
        admission,
        size: 2,
        directory: Some(Box::new(Roll(other))),
        providers: vec![AnyProvider::Network(Box::new(Faulty))],
        connector: Box::new(Faulty),
        host: Box::new(Sleepless),
    };
    Endpoint::open(setup).unwrap()
}

/// Names the call in which a child process meets the panic.
const CALL: &str = "SUITE_PANIC_IN";

fn meet_panic(call: &str) {
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
    let (mut ep, world) = faulty_rank(0, Some(faulty_rank(1, None).0.address()));
    let mut sink = vec![0u8; 64];
    let (from_other, from_me) = (Match::any().from(world.peer(1)), Match::any().from(ep.me()));
    let _ = catch_unwind(AssertUnwindSafe(move || match call {
        "borrowed" => drop(ep.recv(from_other, &mut sink)),
        "wait" => drop(ep.recv_timeout(from_me, &mut sink, PATIENCE)),
        "scope" => drop(ep.scope(|scope| {
            scope.post(Op::recv(from_me, &mut sink))?;
            scope.post(Op::send(world.peer(1), 1, &NOTHING)).map(drop)
        })),
        "async" => drop(block_on(ep.into_handle().unwrap().run(Op::recv(from_other, sink)))),
        way => {
            drop(Way::ALL[way.parse::<usize>().unwrap()].run(&mut ep, Op::recv(from_other, sink)))
        }
    }));
}

#[test]
fn a_panic_inside_the_library_aborts() {
    if let Ok(call) = std::env::var(CALL) {
        return meet_panic(&call);
    }
    let name = concat!(module_path!(), "::a_panic_inside_the_library_aborts");
    for call in ["borrowed", "wait", "scope", "async", "0", "1", "2", "3"] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", name.split_once("::").unwrap().1, "--nocapture"]);
        let ended = Running::start(command.env(CALL, call).env("RUST_BACKTRACE", "0")).finish();
        assert_eq!(ended.status.signal(), Some(nix::libc::SIGABRT), "{call}: {ended:?}");
        let has_said = |text| ended.stderr.contains(text);
        assert!(has_said("has a bug") && has_said("matchwire: aborting"), "{call}: {ended:?}");
    }
}
