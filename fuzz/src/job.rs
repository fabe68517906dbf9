//! The three ranks, what their programs can do, and what must hold at the end.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use matchwire_core::{
    Channel, Completion, Endpoint, Fresh, Group, Key, Layout, Level, Match, Op, OpId, Reduce,
    Remote, Rights, Segment, Sharing,
    setup::{AnyProvider, Config, Host, Setup, WaitMode},
};
use matchwire_transport::{
    Budget, Capabilities, EndpointId, MIN_FRAME,
    wireup::{Admission, Secret},
};

use crate::network::{HONEST, Network, NoConnector, Port, ROGUE, VICTIM};

/// Lengths for each protocol: inline, staged, in fragments, announced, and copied by both sides.
const LENGTHS: [usize; 8] = [0, 8, 64, 200, 1200, 2000, 2400, 50_000];
const EAGER_LIMIT: usize = 2000;
/// The bytes of a key's range, and of the margin on each side of it.
const GRANTED: usize = 2048;
const MARGIN: usize = 64;
const SOON: Duration = Duration::from_millis(1);
/// More passes than a healthy exchange takes.
const PASSES: usize = 1000;

/// The settings, and what the provider can do.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Options {
    has_long_frames: bool,
    has_reads: bool,
    has_mrs: bool,
    is_emulated: bool,
    has_small_budget: bool,
    starts_busy: bool,
}

/// What the program of the victim or the rogue does. Numbers are taken modulo their ranges.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Act {
    Send { tag: u8, len: u8, level: u8, is_registered: bool },
    Receive { tag: u8, len: u8, form: u8 },
    Access { verb: u8, len: u8, is_strided: bool },
    Allreduce,
    Cancel(u8),
    Revoke,
    Detach,
    Progress,
}

/// Each look at it moves it on, so every deadline passes.
struct Clock(Cell<Instant>);

impl Host for Clock {
    fn now(&self) -> Instant {
        self.0.replace(self.0.get() + SOON / 10)
    }

    fn yield_now(&mut self) {}

    fn sleep(&mut self, _: &[AnyProvider], _: Option<Duration>, _: Duration) {}
}

struct Rank {
    ep: Endpoint,
    world: Group,
    /// The operations that have yet to complete.
    open: Vec<OpId>,
}

/// A rank's segment and its key, and the other's key once attached.
struct Share {
    segment: Segment,
    key: Key,
    remote: Option<Remote>,
}

pub struct Job {
    network: Arc<Mutex<Network>>,
    ranks: [Rank; 3],
    shares: [Share; 2],
}

fn complete(open: &mut Vec<OpId>, done: &Completion) {
    let at = open.iter().position(|&id| id == done.id()).expect("an operation completed twice");
    if done.is_final() {
        open.remove(at);
    }
}

impl Job {
    pub fn new(options: Options, has_shm: bool) -> Self {
        let config = Config {
            eager_limit: EAGER_LIMIT,
            unexpected_budget: if options.has_small_budget { 4096 } else { 1 << 20 },
            wait: WaitMode::Sleep,
            emulate_one_sided: options.is_emulated,
            max_pending: 1 << 10,
            ..Config::default()
        };
        let limits = Capabilities {
            max_frame: if options.has_long_frames { 8192 } else { MIN_FRAME * 4 },
            max_transfer: if options.has_reads { 1 << 14 } else { 0 },
            max_gather: 1,
            has_mrs: options.has_reads && options.has_mrs,
            ..Capabilities::default()
        };
        let admissions = [0, 1, 2].map(|rank| Admission {
            id: EndpointId { job: 1, rank },
            secret: Secret::new(b""),
            budget: Budget::new(config.unexpected_budget),
        });
        let limits = if has_shm { Capabilities::default() } else { limits };
        let network = Arc::new(Mutex::new(Network::new(&admissions, limits, has_shm)));
        let mut ranks = admissions.map(|admission| {
            let (mut ep, world) = Endpoint::open(Setup {
                config: config.clone(),
                providers: vec![Port::open(network.clone(), admission.id.rank as usize)],
                admission,
                size: 3,
                directory: None,
                connector: Box::new(NoConnector),
                host: Box::new(Clock(Instant::now().into())),
            })
            .unwrap();
            ep.progress();
            Rank { ep, world, open: vec![] }
        });
        let shares = [VICTIM, ROGUE].map(|rank| {
            let ep = &mut ranks[rank].ep;
            let segment = ep.alloc_segment(GRANTED + 2 * MARGIN, Sharing::new()).unwrap();
            let key = ep.grant(&segment, MARGIN..MARGIN + GRANTED, Rights::ALL).unwrap();
            Share { segment, key, remote: None }
        });
        let mut job = Self { network, ranks, shares };
        for n in (0..8).filter(|_| options.starts_busy) {
            for is_rogue in [false, true] {
                job.act(is_rogue, Act::Receive { tag: n, len: 7 - n % 2 * 4, form: n / 2 });
                job.act(is_rogue, Act::Send { tag: n, len: n, level: n, is_registered: n == 7 });
                job.act(is_rogue, Act::Access { verb: n, len: 3, is_strided: n % 2 == 0 });
            }
        }
        job
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    pub fn act(&mut self, is_rogue: bool, act: Act) {
        let (me, other) = if is_rogue { (ROGUE, VICTIM) } else { (VICTIM, ROGUE) };
        let Rank { ep, world, open } = &mut self.ranks[me];
        let (peer, length) = (world.peer(other), |n: u8| LENGTHS[usize::from(n) % LENGTHS.len()]);
        macro_rules! post {
            ($op:expr) => {
                open.extend(ep.post($op).ok())
            };
        }
        match act {
            Act::Send { tag, len, level, is_registered } => {
                let (tag, len) = (u64::from(tag % 8), length(len));
                let level = [Level::Reusable, Level::Delivered, Level::Matched][level as usize % 3];
                match is_registered.then(|| ep.alloc(len).unwrap()) {
                    Some(buf) => post!(Op::send(peer, tag, buf).until(level)),
                    None => post!(Op::send(peer, tag, vec![1u8; len]).until(level)),
                }
            }
            Act::Receive { tag, len, form } => {
                let (wanted, len) = (Match::tag(u64::from(tag % 8)), length(len));
                match form % 6 {
                    0 => post!(Op::recv(wanted.from(peer), vec![0u8; len])),
                    1 => post!(Op::recv(wanted, Fresh::<u8>::up_to_bytes(len))),
                    2 => post!(Op::recv_many(wanted, vec![0u8; len], 64)),
                    3 => {
                        let buf = ep.alloc(len).unwrap();
                        post!(Op::recv(wanted.from(peer), buf))
                    }
                    4 => post!(Op::recv(Match::any(), vec![0u8; len])),
                    _ => {
                        let Ok(Some(claim)) = ep.try_claim(wanted) else { return };
                        post!(Op::recv_claimed(claim, vec![0u8; len]))
                    }
                }
            }
            Act::Access { verb, len, is_strided } => {
                let attach = || ep.attach_timeout(&self.shares[other].key, SOON).ok();
                self.shares[me].remote = self.shares[me].remote.or_else(attach);
                let Some(remote) = self.shares[me].remote else { return };
                let values = vec![1u64; length(len).min(GRANTED) / 8];
                let target = match Layout::strided::<u64>(0, 1, &[(values.len(), 2)]) {
                    Ok(layout) if is_strided => remote.at(8).layout(&layout),
                    _ => remote.at(0),
                };
                match verb % 7 {
                    0 => post!(Op::put(target, values).until(Level::Delivered)),
                    1 => post!(Op::put(target, values).notify(0, 0)),
                    2 | 3 => post!(Op::get(target, values)),
                    4 => post!(Op::accumulate(target, values, Reduce::<u64>::Sum)),
                    5 => post!(Op::get_accumulate(target, values, Reduce::<u64>::Sum)),
                    _ => post!(Op::compare_swap(remote.at(0), 0u32, 1)),
                }
            }
            Act::Allreduce => post!(Op::allreduce(world, vec![1u64; 4], Reduce::<u64>::Sum)),
            Act::Cancel(n) => open.get(usize::from(n)).into_iter().for_each(|&id| ep.cancel(id)),
            Act::Revoke => post!(Op::revoke(&self.shares[me].key)),
            Act::Detach => drop(self.shares[me].remote.take().map(|remote| ep.detach(remote))),
            Act::Progress => self.progress(me),
        }
    }

    /// Lets a rank work until it is idle.
    pub fn progress(&mut self, rank: usize) {
        let Rank { ep, open, .. } = &mut self.ranks[rank];
        assert!((0..100 * PASSES).any(|_| !ep.progress()), "rank {rank} is never idle");
        std::iter::from_fn(|| ep.poll()).for_each(|done| complete(open, &done));
    }

    /// Checks that a message gets through whole. No other receive is on its channel.
    fn exchange(&mut self, from: usize, to: usize, len: usize) {
        let (bytes, channel) = (vec![0xa5u8; len], Channel::new(1));
        let (source, sink) = (self.ranks[to].world.peer(from), self.ranks[from].world.peer(to));
        let [sender, receiver] = self.ranks.get_disjoint_mut([from, to]).unwrap();
        let send = Op::send(sink, 0, bytes.clone()).channel(channel);
        sender.open.push(sender.ep.post(send).unwrap());
        let receive = Op::recv(Match::tag(0).from(source).channel(channel), vec![0u8; len]);
        let id = receiver.ep.post(receive).unwrap();
        let done = (0..PASSES).find_map(|_| {
            sender.ep.progress();
            receiver.ep.try_wait(id).unwrap()
        });
        let mut done = done.expect("the honest link has stalled");
        assert_eq!(done.result().unwrap().len(), len);
        assert!(done.take_vec::<u8>().unwrap() == bytes);
    }

    /// Checks the invariants, with the rogue still connected or after its death.
    pub fn finish(mut self, is_lost: bool) {
        if is_lost {
            self.network().lose(VICTIM, ROGUE);
        }
        self.progress(VICTIM);
        for len in [8, EAGER_LIMIT + 1] {
            self.exchange(HONEST, VICTIM, len);
            self.exchange(VICTIM, HONEST, len);
        }
        // A peer on shared memory can damage whatever it maps.
        for at in [0, MARGIN + GRANTED].into_iter().filter(|_| self.network().shared.is_empty()) {
            let mut margin = [0u8; MARGIN];
            self.shares[VICTIM].segment.read(at, &mut margin).unwrap();
            assert_eq!(margin, [0; MARGIN], "bytes outside the key's range have changed");
        }
        for Rank { ep, mut open, .. } in self.ranks {
            let rest = ep.close(SOON).unwrap_or_else(|undelivered| undelivered.into_completions());
            rest.iter().for_each(|done| complete(&mut open, done));
            assert!(open.is_empty(), "{open:?} never completed");
        }
    }
}
