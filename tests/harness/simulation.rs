//! A whole job in one thread: each rank is a coroutine, and time is a number.
//!
//! A failure names its seed.

use std::{
    cell::{RefCell, RefMut},
    collections::{BTreeSet, HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    rc::Rc,
    time::{Duration, Instant},
};

use corosensei::{Coroutine, CoroutineResult, Yielder};
use matchwire::{Address, Endpoint, Result};
use matchwire_core::setup::{AnyProvider, Config, Directory, Host, Setup, WaitMode};
use matchwire_transport::{
    Budget, EndpointId,
    wireup::{Admission, Secret},
};

use super::{
    Backstage, Job, Rank,
    connector::SimulatedConnector,
    network::{Fault, Network, Port},
    placement::Placement,
    shm::SimulatedShm,
    shm_control::ShmControl,
};

/// The virtual time after which a job counts as hung.
const DOOM: Duration = Duration::from_secs(600);

/// What a rank is waiting for.
#[derive(Clone, Copy)]
enum Wait {
    Turn,
    Until(Duration),
    News(Option<Duration>),
    /// It is dead, and runs again only once the others have ended.
    Others,
}

struct World {
    network: RefCell<Network>,
    shm: RefCell<ShmControl>,
    ranks: usize,
    epoch: Instant,
    flags: RefCell<HashSet<String>>,
    addresses: RefCell<HashMap<u32, Address>>,
}

/// One rank's place in the world.
#[derive(Clone)]
pub struct Seat {
    world: Rc<World>,
    pub rank: usize,
    yielder: *const Yielder<(), Wait>,
}

// SAFETY: no test moves a simulated endpoint to another thread.
unsafe impl Send for Seat {}

struct Died;

thread_local! {
    /// For shm's callbacks, which are given no context.
    static RUNNING: RefCell<Option<Seat>> = const { RefCell::new(None) };
}

impl Seat {
    /// The seat of the rank whose turn it is.
    pub fn running() -> Self {
        RUNNING.with_borrow(|seat| seat.clone().expect("a rank is running"))
    }

    pub(super) fn shm(&self) -> RefMut<'_, ShmControl> {
        self.world.shm.borrow_mut()
    }

    pub fn network(&self) -> RefMut<'_, Network> {
        self.world.network.borrow_mut()
    }

    fn suspend(&self, wait: Wait) {
        // SAFETY: a seat is used only inside its coroutine.
        unsafe { &*self.yielder }.suspend(wait);
        RUNNING.set(Some(self.clone()));
    }

    pub fn maybe_switch(&self) {
        if self.network().rng.u8(..4) == 0 {
            self.suspend(Wait::Turn);
        }
    }

    /// Lets other ranks run where, on the network, the next `poll` would.
    fn maybe_switch_on_shm(&self) {
        if self.shm().is_in_use() {
            self.maybe_switch();
        }
    }

    /// Takes a step on shm, and returns whether it is the one that fails.
    pub fn shm_step_breaks(&self) -> bool {
        let breaks = self.network().step_breaks();
        let steps = self.network().steps;
        if matches!(self.network().fault, Some(Fault::Kill(step)) if step == steps) {
            self.raise(&format!("killed-{}", self.rank));
            self.die_on_shm();
        }
        self.maybe_switch();
        breaks
    }

    /// Takes a step that cannot fail, but at which a rank that has shm can be killed.
    fn step_on_shm(&self) {
        if self.shm().is_in_use() {
            self.shm_step_breaks();
        }
    }

    /// Ends a peer's sleep. The peer may then run first, and so take its half of a cooperative copy.
    pub fn wake(&self, peer: usize) {
        self.step_on_shm();
        self.network().nudge(peer);
        if self.network().rng.bool() {
            let later = self.network().later();
            self.suspend(Wait::Until(later));
        }
    }

    /// A dead process closes no channel and revokes no key, so no destructor may run while a peer could see it.
    fn die_on_shm(&self) {
        self.network().remove(self.rank);
        self.shm().remove(&mut self.network(), self.rank);
        self.suspend(Wait::Others);
    }
}

impl Host for Seat {
    fn now(&self) -> Instant {
        self.maybe_switch_on_shm();
        self.world.epoch + self.network().now
    }

    fn yield_now(&mut self) {
        self.step_on_shm();
        let now = self.network().now;
        self.suspend(Wait::Until(now + Duration::from_micros(20)));
    }

    fn sleep(&mut self, _: &[AnyProvider], timeout: Option<Duration>, _: Duration) {
        self.step_on_shm();
        let now = self.network().now;
        self.suspend(Wait::News(timeout.map(|timeout| now + timeout)));
        self.network().nudged[self.rank] = false;
    }
}

impl Directory for Seat {
    fn publish(&mut self, address: &Address) -> Result<()> {
        self.world.addresses.borrow_mut().insert(self.rank as u32, address.clone());
        while self.world.addresses.borrow().len() < self.world.ranks {
            self.suspend(Wait::Turn);
        }
        Ok(())
    }

    fn lookup(&mut self, rank: u32) -> Result<Address> {
        Ok(self.world.addresses.borrow()[&rank].clone())
    }
}

impl Backstage for Seat {
    fn raise(&self, flag: &str) {
        self.world.flags.borrow_mut().insert(flag.to_owned());
    }

    fn is_raised(&self, flag: &str) -> bool {
        self.maybe_switch_on_shm();
        self.world.flags.borrow().contains(flag)
    }

    fn pause(&self) {
        let now = self.network().now;
        self.suspend(Wait::Until(now + Duration::from_millis(1)));
    }

    fn die(&self) -> ! {
        if self.shm().is_in_use() {
            self.die_on_shm();
        } else {
            self.network().remove(self.rank);
        }
        resume_unwind(Box::new(Died))
    }
}

pub fn run_seeds(job: &Job, body: fn(Rank)) {
    for seed in super::seeds(job.seeds) {
        run(job, seed, None, body);
    }
}

/// What the providers carried.
#[derive(Debug, PartialEq, Eq)]
pub struct Traffic {
    pub steps: u64,
    /// The virtual time that the job took.
    pub elapsed: Duration,
    /// The most that any one rank sent on the network.
    pub messages: u64,
    /// The most of any one rank.
    pub connections: usize,
}

pub fn run(job: &Job, seed: u64, fault: Option<Fault>, body: fn(Rank)) -> Traffic {
    let wait = if seed % 4 == 3 { WaitMode::Auto } else { WaitMode::Sleep };
    let placement = Placement::of(job, seed);
    let config = |rank| Config {
        wait,
        header_limit: job.header_limit,
        node: placement.node(job, seed, rank),
        ..job.builder(rank).config().unwrap()
    };
    let admission = |rank| Admission {
        id: EndpointId { job: seed, rank },
        secret: Secret::new(b""),
        budget: Budget::new(config(rank as usize).unexpected_budget),
    };
    let admissions: Vec<_> = (0..job.ranks as u32).map(admission).collect();
    let mut network = Network::new(seed, admissions.clone());
    network.fault = fault;
    let shm = match placement {
        Placement::Network => ShmControl::default(),
        Placement::Shm | Placement::Mixed => ShmControl::new(&mut network, &admissions),
    };
    let world = Rc::new(World {
        network: network.into(),
        shm: shm.into(),
        ranks: job.ranks,
        epoch: Instant::now(),
        flags: RefCell::default(),
        addresses: RefCell::default(),
    });
    let start = |(rank, admission)| {
        let (world, config, size, is_victim) =
            (world.clone(), config(rank), job.ranks as u32, job.victim == Some(rank));
        let coroutine = Coroutine::new(move |yielder: &Yielder<(), Wait>, ()| {
            let seat = Seat { world, rank, yielder };
            RUNNING.set(Some(seat.clone()));
            let providers = providers(&seat, placement);
            let node = (!matches!(placement, Placement::Network)).then_some(config.node);
            let connector = Box::new(SimulatedConnector { seat: seat.clone(), node });
            let (directory, host) = (Some(Box::new(seat.clone()) as _), Box::new(seat.clone()));
            let setup = Setup { config, admission, size, directory, providers, connector, host };
            let stage = seat.clone();
            let doom = format!("doomed-{rank}");
            let rank = Rank::new(
                Endpoint::open(setup).unwrap(),
                matchwire::Builder::new(),
                Box::new(seat),
                seed,
            );
            let outcome = catch_unwind(AssertUnwindSafe(|| body(rank)));
            let is_victim = is_victim || stage.world.flags.borrow().contains(&doom);
            match outcome {
                Ok(()) => !is_victim,
                Err(panic) => is_victim && panic.is::<Died>(),
            }
        });
        Some((Wait::Turn, coroutine))
    };
    let mut ranks: Vec<_> = admissions.into_iter().enumerate().map(start).collect();
    let outcome = schedule(&world, &mut ranks);
    RUNNING.set(None);
    if let Err(what) = outcome {
        // Unwinding them would run their endpoints' destructors, which wait.
        std::mem::forget(ranks);
        panic!(
            "{what} of {}, on {placement:?}, with SUITE_SEED={seed} and fault {fault:?}",
            job.ranks
        );
    }
    let network = world.network.borrow();
    let connections = |rank| network.connections(rank) + world.shm.borrow().connections(rank);
    Traffic {
        steps: network.steps,
        elapsed: network.now,
        messages: network.messages.iter().copied().max().unwrap(),
        connections: (0..job.ranks).map(connections).max().unwrap(),
    }
}

fn providers(seat: &Seat, placement: Placement) -> Vec<AnyProvider> {
    let shm = || AnyProvider::Shm(Box::new(SimulatedShm::new(seat.clone())));
    let network = || {
        let port = Port { seat: seat.clone(), outgoing: vec![], incoming: vec![], fetched: vec![] };
        AnyProvider::Network(Box::new(port))
    };
    match placement {
        Placement::Network => vec![network()],
        Placement::Shm => vec![shm()],
        Placement::Mixed => vec![shm(), network()],
    }
}

/// Absent once it has ended.
type Seated = Option<(Wait, Coroutine<(), Wait, bool>)>;

fn schedule(world: &World, ranks: &mut [Seated]) -> Result<(), String> {
    // A rank that has not ended is ready, dead, or waiting until the moment noted for it.
    let (mut ready, mut waiting) = (Vec::from_iter(0..ranks.len()), BTreeSet::new());
    let mut moments = vec![None; ranks.len()];
    let mut dead = Vec::new();
    loop {
        let mut network = world.network.borrow_mut();
        world.shm.borrow_mut().deliver(&mut network);
        for rank in std::mem::take(&mut network.stirred) {
            let (Some(old), Some((wait, _))) = (moments[rank], &ranks[rank]) else { continue };
            let due = match *wait {
                Wait::News(timeout) if !network.nudged[rank] => {
                    timeout.into_iter().chain(network.next_news(rank)).min().unwrap_or(DOOM)
                }
                Wait::Until(moment) => moment,
                Wait::News(_) | Wait::Turn | Wait::Others => network.now,
            };
            waiting.remove(&(old, rank));
            waiting.insert((due, rank));
            moments[rank] = Some(due);
        }
        if ready.is_empty() {
            let next_packet = world.shm.borrow().next_due();
            let next_rank = waiting.first().map(|&(moment, _)| moment);
            match next_rank.into_iter().chain(next_packet).min() {
                Some(next) => network.now = network.now.max(next),
                None if dead.is_empty() => return Ok(()),
                None => ready.append(&mut dead),
            }
        }
        if network.now >= DOOM {
            let left: Vec<_> = (0..ranks.len()).filter(|&rank| ranks[rank].is_some()).collect();
            return Err(format!("ranks {left:?} hang"));
        }
        while let Some(&(_, rank)) = waiting.first().filter(|first| first.0 <= network.now) {
            waiting.pop_first();
            moments[rank] = None;
            ready.push(rank);
        }
        if ready.is_empty() {
            continue;
        }
        let rank = ready.swap_remove(network.rng.usize(..ready.len()));
        network.now += Duration::from_nanos(200);
        network.stirred.push(rank);
        drop(network);
        let (wait, coroutine) = ranks[rank].as_mut().unwrap();
        match coroutine.resume(()) {
            CoroutineResult::Yield(Wait::Others) => dead.push(rank),
            CoroutineResult::Yield(next) => (*wait, moments[rank]) = (next, Some(DOOM)),
            CoroutineResult::Return(true) => ranks[rank] = None,
            CoroutineResult::Return(false) => return Err(format!("rank {rank} failed")),
        }
    }
}
