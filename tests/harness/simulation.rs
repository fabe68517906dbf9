//! A whole job in one thread: each rank is a coroutine, and time is a number.
//!
//! A failure names its seed, and `SUITE_SEED=N` runs that one alone. `SUITE_EFFORT=N` runs N times
//! as many seeds.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    rc::Rc,
    time::{Duration, Instant},
};

use corosensei::{Coroutine, CoroutineResult, Yielder};
use matchwire::{Address, Endpoint, Result};
use matchwire_core::{
    provider::{Admission, Budget, EndpointId, Provider, Secret},
    setup::{Config, Directory, Host, Setup, WaitMode},
};

use super::{
    Backstage, Job, Rank,
    network::{Fault, Network, Port},
};

/// The virtual time after which a job counts as hung.
const DOOM: Duration = Duration::from_secs(600);

/// What a rank is waiting for.
#[derive(Clone, Copy)]
enum Wait {
    Turn,
    Until(Duration),
    News(Option<Duration>),
}

struct World {
    network: RefCell<Network>,
    epoch: Instant,
    flags: RefCell<HashSet<String>>,
    addresses: RefCell<HashMap<u32, Address>>,
    /// Ranks that have had room made for their frames since they last slept.
    nudged: Vec<Cell<bool>>,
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

impl Seat {
    pub fn network(&self) -> RefMut<'_, Network> {
        self.world.network.borrow_mut()
    }

    fn suspend(&self, wait: Wait) {
        // SAFETY: a seat is used only inside its coroutine.
        unsafe { &*self.yielder }.suspend(wait);
    }

    pub fn maybe_switch(&self) {
        if self.network().rng.u8(..4) == 0 {
            self.suspend(Wait::Turn);
        }
    }

    pub fn nudge(&self, rank: usize) {
        self.world.nudged[rank].set(true);
    }
}

impl Host for Seat {
    fn now(&self) -> Instant {
        self.world.epoch + self.network().now
    }

    fn yield_now(&mut self) {
        let now = self.network().now;
        self.suspend(Wait::Until(now + Duration::from_micros(20)));
    }

    fn sleep(&mut self, _: &[Box<dyn Provider>], timeout: Option<Duration>, _: Duration) {
        let now = self.network().now;
        self.suspend(Wait::News(timeout.map(|timeout| now + timeout)));
        self.world.nudged[self.rank].set(false);
    }
}

impl Directory for Seat {
    fn publish(&mut self, address: &Address) -> Result<()> {
        self.world.addresses.borrow_mut().insert(self.rank as u32, address.clone());
        while self.world.addresses.borrow().len() < self.world.nudged.len() {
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
        self.world.flags.borrow().contains(flag)
    }

    fn pause(&self) {
        let now = self.network().now;
        self.suspend(Wait::Until(now + Duration::from_millis(1)));
    }

    fn die(&self) -> ! {
        self.network().remove(self.rank);
        resume_unwind(Box::new(Died))
    }
}

pub fn run_seeds(job: &Job, body: fn(Rank)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let all = 0..job.seeds * number("SUITE_EFFORT").unwrap_or(1);
    for seed in number("SUITE_SEED").map_or(all, |seed| seed..seed + 1) {
        run(job, seed, None, body);
    }
}

/// Returns how many steps the network took.
pub fn run(job: &Job, seed: u64, fault: Option<Fault>, body: fn(Rank)) -> u64 {
    let wait = if seed % 4 == 3 { WaitMode::Auto } else { WaitMode::Sleep };
    let config = |rank| Config { wait, ..job.builder(rank).config().unwrap() };
    let admission = |rank| Admission {
        id: EndpointId { job: seed, rank },
        secret: Secret::new(b""),
        budget: Budget::new(config(rank as usize).unexpected_budget),
    };
    let admissions: Vec<_> = (0..job.ranks as u32).map(admission).collect();
    let mut network = Network::new(seed, admissions.clone());
    network.fault = fault;
    let (flags, addresses, nudged) =
        (RefCell::default(), RefCell::default(), vec![false.into(); job.ranks]);
    let world =
        Rc::new(World { network: network.into(), epoch: Instant::now(), flags, addresses, nudged });
    let start = |(rank, admission)| {
        let (world, config, size, is_victim) =
            (world.clone(), config(rank), job.ranks as u32, job.victim == Some(rank));
        let coroutine = Coroutine::new(move |yielder: &Yielder<(), Wait>, ()| {
            let seat = Seat { world, rank, yielder };
            let port = Port { seat: seat.clone(), outgoing: vec![], incoming: vec![] };
            let (directory, host) = (Some(Box::new(seat.clone()) as _), Box::new(seat.clone()));
            let setup = Setup {
                config,
                admission,
                size,
                directory,
                providers: vec![Box::new(port)],
                unavailable: vec![],
                host,
            };
            let rank = Rank::new(
                Endpoint::open(setup).unwrap(),
                matchwire::Builder::new(),
                Box::new(seat),
                seed,
            );
            match catch_unwind(AssertUnwindSafe(|| body(rank))) {
                Ok(()) => !is_victim,
                Err(panic) => is_victim && panic.is::<Died>(),
            }
        });
        (rank, Wait::Turn, coroutine)
    };
    let mut ranks = admissions.into_iter().enumerate().map(start).collect();
    if let Err(what) = schedule(&world, &mut ranks) {
        // Unwinding them would run their endpoints' destructors, which wait.
        std::mem::forget(ranks);
        panic!("{what}, with SUITE_SEED={seed} and fault {fault:?}");
    }
    world.network.borrow().steps
}

type Seated = (usize, Wait, Coroutine<(), Wait, bool>);

fn schedule(world: &World, ranks: &mut Vec<Seated>) -> Result<(), String> {
    while !ranks.is_empty() {
        let mut network = world.network.borrow_mut();
        let due = |&(rank, wait, _): &Seated| match wait {
            Wait::News(_) if world.nudged[rank].get() => network.now,
            Wait::News(timeout) => {
                timeout.into_iter().chain(network.next_news(rank)).min().unwrap_or(DOOM)
            }
            Wait::Until(moment) => moment,
            Wait::Turn => network.now,
        };
        let now = ranks.iter().map(due).min().unwrap().max(network.now);
        if now >= DOOM {
            return Err(format!(
                "ranks {:?} hang",
                ranks.iter().map(|seated| seated.0).collect::<Vec<_>>()
            ));
        }
        let ready: Vec<_> = (0..ranks.len()).filter(|&at| due(&ranks[at]) <= now).collect();
        let at = ready[network.rng.usize(..ready.len())];
        network.now = now + Duration::from_nanos(200);
        drop(network);
        match ranks[at].2.resume(()) {
            CoroutineResult::Yield(wait) => ranks[at].1 = wait,
            CoroutineResult::Return(true) => drop(ranks.remove(at)),
            CoroutineResult::Return(false) => return Err(format!("rank {} failed", ranks[at].0)),
        }
    }
    Ok(())
}
