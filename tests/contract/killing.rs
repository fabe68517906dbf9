//! A random rank is killed at a random moment of mixed traffic.

use std::{collections::HashMap, time::Duration};

use fastrand::Rng;
use matchwire::{
    Channel, Completion, ErrorKind, Fresh, Key, Level, Match, Op, OpId, Reduce, Remote, Rights,
    Sharing,
};

use crate::harness::{network::Fault, *};

const RANKS: usize = 4;
/// Each origin has a word and then this many bytes in every segment.
const ROOM: usize = 3000;
const SHARE: usize = 8 + ROOM;
const REPORTS: Channel = Channel::new(1);
const KEYS: Channel = Channel::new(2);

/// The victim may die in the middle of a call.
fn job(seed: u64) -> Job {
    Job::of(RANKS)
        .needs(Need::NoSharedLocks)
        .set("eager_limit", "2k")
        .losing(seed as usize % RANKS)
        .round(seed)
}

rounds! {
    job, with_sound_links;
    shm: 20 = "shm",
    tcp: 8 = "tcp",
    fabric: 4 = devices::fabric(),
    verbs: 1 = "verbs",
}

/// In every other job a link breaks as well.
#[test]
fn simulated() {
    for seed in seeds(100) {
        match seed / RANKS as u64 % 2 {
            0 => simulation::run(&job(seed), seed, None, with_sound_links),
            _ => simulation::run(
                &job(seed),
                seed,
                Some(Fault::Break(Rng::with_seed(seed).u64(1..400))),
                |r| survive(r, false),
            ),
        };
    }
}

fn with_sound_links(r: Rank) {
    survive(r, true);
}

enum Errand {
    Send(usize, u64),
    Recv,
    Put(usize),
    Get(usize),
    Add(usize),
    Allreduce(usize, u64),
    Report(usize),
    Telling,
}

/// What a rank knows of its dealings with another.
#[derive(Default)]
struct Ledger {
    next_tag: u64,
    delivered: Vec<u64>,
    received: Vec<u64>,
    /// What the other says that it delivered, or nothing if it is lost.
    report: Option<Option<Vec<u64>>>,
    /// Absent during an access, and after one has failed.
    remote: Option<Remote>,
    busy: Option<Remote>,
    puts: u64,
    sum: u64,
}

struct Trader {
    r: Rank,
    rng: Rng,
    open: HashMap<OpId, Errand>,
    ledgers: [Ledger; RANKS],
    is_poisoned: bool,
}

impl Trader {
    fn post_recv(&mut self) {
        let id = match self.rng.bool() {
            true => self.r.ep.post(Op::recv(Match::any(), Fresh::<u8>::new())).unwrap(),
            false => {
                let buf = self.r.ep.alloc(60_000).unwrap();
                self.r.ep.post(Op::recv(Match::any(), buf)).unwrap()
            }
        };
        self.open.insert(id, Errand::Recv);
    }

    fn post_allreduce(&mut self, round: u64) {
        let len = [1, 40, 700][round as usize % 3];
        let op = Op::allreduce(&self.r.world, vec![round + self.r.rank as u64; len], Reduce::Sum);
        self.open.insert(self.r.ep.post(op).unwrap(), Errand::Allreduce(len, round));
    }

    fn start_something(&mut self) {
        let (rank, place) = (self.rng.usize(..RANKS), self.r.rank * SHARE);
        let (peer, ledger) = (self.r.world.peer(rank), &mut self.ledgers[rank]);
        if let Some(remote) = ledger.remote.take_if(|_| self.rng.bool()) {
            ledger.busy = Some(remote);
            let (id, errand) = match self.rng.u8(..3) {
                0 => (
                    self.r.ep.post(Op::fetch_op(remote.at(place), 1u64, Reduce::Sum)).unwrap(),
                    Errand::Add(rank),
                ),
                1 if ledger.puts > 0 => (
                    self.r.ep.post(Op::get(remote.at(place + 8), vec![0u8; ROOM])).unwrap(),
                    Errand::Get(rank),
                ),
                _ => (
                    self.r
                        .ep
                        .post(Op::put(remote.at(place + 8), pattern(ROOM, ledger.puts)))
                        .unwrap(),
                    Errand::Put(rank),
                ),
            };
            self.open.insert(id, errand);
            return;
        }
        let (tag, len) =
            (ledger.next_tag, [0, 8, 8, 300, 300, 1500, 5000, 5000, 60_000][self.rng.usize(..9)]);
        ledger.next_tag += 1;
        let (bytes, level) = (
            pattern(len, tag),
            [Level::Reusable, Level::Delivered, Level::Matched][self.rng.usize(..3)],
        );
        let id = match self.rng.bool() {
            true => self.r.ep.post(Op::send(peer, tag, bytes).until(level)).unwrap(),
            false => {
                let buf = self.r.registered(&bytes);
                self.r.ep.post(Op::send(peer, tag, buf).until(level)).unwrap()
            }
        };
        self.open.insert(id, Errand::Send(rank, tag));
        if self.rng.u8(..4) == 0 {
            (0..self.rng.u8(..3)).for_each(|_| _ = self.r.ep.progress());
            self.r.ep.cancel(id);
        }
    }

    fn collect(&mut self, mut done: Completion) {
        let (errand, result) =
            (self.open.remove(&done.id()).expect("it ended twice"), done.result());
        if let Err(error) = &result {
            let is_expected = match (error.kind(), &errand) {
                (ErrorKind::PeerLost, _) => error.peer().is_some(),
                (ErrorKind::Cancelled, Errand::Send(..)) => true,
                (ErrorKind::Poisoned, Errand::Add(_))
                | (ErrorKind::GroupFailed, Errand::Allreduce(..)) => true,
                _ => false,
            };
            assert!(is_expected, "{error:?}");
        }
        match (errand, result) {
            (Errand::Send(rank, tag), Ok(_)) => self.ledgers[rank].delivered.push(tag),
            (Errand::Recv, result) => {
                if let Ok(envelope) = result {
                    let bytes = done
                        .take_vec()
                        .unwrap_or_else(|| done.take_buf().unwrap()[..envelope.len()].to_vec());
                    assert!(bytes == pattern(envelope.len(), envelope.tag().bits()));
                    self.ledgers[self.r.world.rank_of(envelope.peer()).unwrap()]
                        .received
                        .push(envelope.tag().bits());
                }
                self.post_recv();
            }
            (
                errand @ (Errand::Put(rank) | Errand::Get(rank) | Errand::Add(rank)),
                Ok(envelope),
            ) => {
                let ledger = &mut self.ledgers[rank];
                match errand {
                    Errand::Put(_) => ledger.puts += 1,
                    Errand::Get(_) => {
                        assert!(done.take_vec::<u8>().unwrap() == pattern(ROOM, ledger.puts - 1))
                    }
                    _ => {
                        ledger.sum = 1 + Some(envelope.fetched())
                            .filter(|&old: &u64| old == ledger.sum)
                            .unwrap()
                    }
                }
                ledger.remote = ledger.busy;
            }
            (Errand::Allreduce(len, round), Ok(_)) => {
                assert!(
                    done.take_vec::<u64>().unwrap()
                        == vec![RANKS as u64 * round + (0..RANKS as u64).sum::<u64>(); len]
                );
                self.post_allreduce(round + 1);
            }
            (Errand::Allreduce(..), Err(_)) => self.is_poisoned = true,
            (Errand::Report(rank), result) => {
                self.ledgers[rank].report = Some(result.ok().and(done.take_vec()))
            }
            _ => {}
        }
    }

    fn collect_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        while !is_over(self) {
            let done = self.r.ep.wait_next_timeout(PATIENCE / 2).unwrap();
            self.collect(done);
        }
    }
}

fn survive(mut r: Rank, has_sound_links: bool) {
    let (victim, mut rng) = (r.seed as usize % RANKS, Rng::with_seed(r.seed * 64 + r.rank as u64));
    let (last_step, delay) = (rng.u32(..60), Duration::from_micros(rng.u64(..300)));
    let peers: [_; RANKS] = std::array::from_fn(|rank| r.world.peer(rank));
    if r.rank == victim && last_step == 0 {
        r.stage.die_after(delay);
    }
    let segment = r.ep.alloc_segment(RANKS * SHARE, Sharing::new()).unwrap();
    let key = r.ep.grant(&segment, .., Rights::ALL).unwrap().to_bytes();
    peers.into_iter().for_each(|peer| _ = r.ep.run(Op::send(peer, 0, &key).channel(KEYS)));
    let ledgers = peers.map(|peer| {
        let key = r.ep.recv_vec::<u8>(Match::any().from(peer).channel(KEYS));
        Ledger {
            remote: key.and_then(|key| r.ep.attach(&Key::from_bytes(&key.0)?)).ok(),
            ..Ledger::default()
        }
    });
    let mut t = Trader { r, rng, open: HashMap::new(), ledgers, is_poisoned: false };
    (0..3).for_each(|_| t.post_recv());
    t.post_allreduce(0);

    // The traffic goes on for a while after the victim has been missed.
    let mut steps_left = 8;
    for step in 1.. {
        assert!(step < 1_000_000, "the victim was never missed");
        if t.r.rank == victim && step == last_step {
            t.r.stage.die_after(delay);
        }
        if t.open.len() < 16 {
            t.start_something();
        }
        if let Ok(done) = t.r.ep.wait_next_timeout(Duration::from_micros(100)) {
            t.collect(done);
        }
        steps_left -=
            u32::from(t.r.rank != victim && t.is_poisoned && t.r.ep.watch(peers[victim]).is_err());
        if steps_left == 0 {
            break;
        }
    }

    t.collect_until(|t| t.open.values().all(|errand| matches!(errand, Errand::Recv)));
    for (rank, peer) in peers.into_iter().enumerate() {
        let report = Op::send(peer, 0, t.ledgers[rank].delivered.clone()).channel(REPORTS);
        t.open.insert(t.r.ep.post(report).unwrap(), Errand::Telling);
        let report = Op::recv(Match::any().from(peer).channel(REPORTS), Fresh::<u64>::new());
        t.open.insert(t.r.ep.post(report).unwrap(), Errand::Report(rank));
    }
    let is_settled = |ledger: &Ledger| {
        ledger.report.as_ref().is_some_and(|report| {
            report.as_ref().is_none_or(|tags| tags.len() <= ledger.received.len())
        })
    };
    t.collect_until(|t| t.ledgers.iter().all(is_settled) && t.open.len() == 3);
    for (rank, ledger) in t.ledgers.iter_mut().enumerate() {
        assert!(
            !has_sound_links || rank == victim || ledger.report != Some(None),
            "rank {rank} was lost too"
        );
        let Some(Some(tags)) = &mut ledger.report else { continue };
        tags.sort_unstable();
        ledger.received.sort_unstable();
        assert_eq!(*tags, ledger.received);
    }
    let rest = t.r.ep.close(PATIENCE).unwrap();
    assert!(rest.iter().all(|done| t.open.remove(&done.id()).is_some()) && t.open.is_empty());
}
