//! The consensus under seeded schedules, in which members die and links break at any step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::consensus::{Body, Consensus, Message, Outbox, Reach, Suspect, Value, Vote};

const INSTANCES: usize = 3;

enum Item {
    Message(Message),
    Loss { is_eviction: bool },
}

#[derive(Default)]
struct Network {
    /// What is on its way, by sender and receiver. A pair that has an entry is connected, or has been.
    queues: BTreeMap<(u32, u32), VecDeque<Item>>,
    /// The members that each has marked as lost, and whether it has evicted them.
    lost: BTreeMap<(u32, u32), bool>,
    broken: BTreeSet<(u32, u32)>,
    dead: BTreeSet<u32>,
}

impl Network {
    fn queue(&mut self, from: u32, to: u32) -> &mut VecDeque<Item> {
        self.queues.entry((from, to)).or_default()
    }

    /// Ends a link. Only some of what was on its way arrives.
    fn sever(&mut self, rng: &mut Rng, a: u32, b: u32) {
        for pair in [(a, b), (b, a)] {
            if self.broken.insert(pair) && self.queues.contains_key(&pair) {
                let is_eviction = self.lost.get(&pair) == Some(&true);
                let queue = self.queue(pair.0, pair.1);
                queue.truncate(rng.usize(..=queue.len()));
                queue.push_back(Item::Loss { is_eviction });
            }
        }
    }
}

struct Port<'a>(&'a mut Network, u32);

impl Outbox for Port<'_> {
    fn send(&mut self, to: u32, reach: Reach, instance: u64, view: &[Suspect], body: &Body) {
        let Self(network, from) = self;
        let is_new = !network.queues.contains_key(&(*from, to));
        if is_new && reach == Reach::IfConnected || network.lost.contains_key(&(*from, to)) {
            return;
        }
        network.queue(*from, to);
        network.queue(to, *from);
        if !network.broken.contains(&(*from, to)) {
            let message = Message { instance, view: view.to_vec(), body: body.clone() };
            network.queue(*from, to).push_back(Item::Message(message));
        } else if is_new {
            let is_eviction = network.lost.get(&(to, *from)) == Some(&true);
            network.queue(to, *from).push_back(Item::Loss { is_eviction });
            network.queue(*from, to).push_back(Item::Loss { is_eviction: false });
        }
    }
}

struct Member {
    consensus: Consensus,
    decided: Vec<Value>,
}

struct Run {
    rng: Rng,
    network: Network,
    members: Vec<Member>,
}

fn vote_of(rank: u32, instance: usize) -> Vote {
    Vote { all: !(1 << rank), any: 1 << rank, highest: instance as u64 }
}

impl Run {
    fn kill(&mut self, rank: u32) {
        self.network.dead.insert(rank);
        for other in (0..self.members.len() as u32).filter(|&other| other != rank) {
            self.network.sever(&mut self.rng, rank, other);
        }
    }

    fn may_vote(&self, rank: u32) -> bool {
        let member = &self.members[rank as usize];
        !self.network.dead.contains(&rank)
            && !member.consensus.has_voted()
            && member.decided.len() < INSTANCES
    }

    /// Takes one step that is due, or returns false if there is none.
    fn step(&mut self) -> bool {
        let network = &self.network;
        let arrivals = network
            .queues
            .iter()
            .filter(|((_, to), queue)| !queue.is_empty() && !network.dead.contains(to));
        let votes = (0..self.members.len() as u32)
            .filter(|&rank| self.may_vote(rank))
            .map(|rank| (rank, rank));
        let steps = Vec::from_iter(arrivals.map(|(&pair, _)| pair).chain(votes));
        let Some((from, rank)) = self.rng.choice(steps) else { return false };
        let item = (from != rank).then(|| self.network.queue(from, rank).pop_front()).flatten();
        let is_cut = self.network.lost.contains_key(&(rank, from));
        let Member { consensus, decided } = &mut self.members[rank as usize];
        let port = &mut Port(&mut self.network, rank);
        match item {
            None => consensus.vote(vote_of(rank, decided.len()), port),
            Some(_) if is_cut => {}
            Some(Item::Message(message)) => consensus.receive(from, message, port),
            Some(Item::Loss { is_eviction: true }) if !consensus.suspects(from) => {
                consensus.exclude()
            }
            Some(Item::Loss { .. }) => {
                port.0.lost.insert((rank, from), false);
                consensus.suspect(&[Suspect { rank: from, has_left: false }], port);
            }
        }
        let is_excluded = consensus.is_excluded();
        if let Some(decision) = consensus.take_decision() {
            decided.push(decision.value);
            for suspect in decision.to_cut {
                self.network.lost.entry((rank, suspect)).or_insert(true);
                self.network.sever(&mut self.rng, rank, suspect);
            }
        }
        if is_excluded {
            self.kill(rank);
        }
        true
    }
}

fn check(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    // Beyond 17 members the tree has three levels.
    let size = if seed.is_multiple_of(50) { rng.u32(18..40) } else { rng.u32(1..9) };
    let breaks_links = seed % 3 == 2;
    let member = |rank| Member { consensus: Consensus::new(rank, size), decided: Vec::new() };
    let mut faults = rng.u32(..size);
    let odds = rng.u32(2..12 * size);
    let mut run =
        Run { rng, network: Network::default(), members: (0..size).map(member).collect() };
    let mut steps = 0;
    while run.step() {
        steps += 1;
        assert!(steps < 1_000_000, "seed {seed} never ends");
        if faults > 0 && run.rng.u32(..odds) == 0 {
            faults -= 1;
            let alive = Vec::from_iter((0..size).filter(|rank| !run.network.dead.contains(rank)));
            let (Some(&root), Some(&any)) = (alive.first(), run.rng.choice(&alive)) else { break };
            let (first, second) = (if run.rng.bool() { root } else { any }, run.rng.u32(..size));
            if breaks_links && first != second && run.rng.bool() {
                run.network.sever(&mut run.rng, first, second);
            } else {
                run.kill(first);
            }
        }
    }
    let survivors = Vec::from_iter((0..size).filter(|rank| !run.network.dead.contains(rank)));
    assert!(breaks_links || !survivors.is_empty(), "seed {seed}");
    for (rank, member) in (0..).zip(&run.members) {
        assert!(
            member.decided.len() == INSTANCES || !survivors.contains(&rank),
            "rank {rank} hangs with seed {seed}"
        );
        for (instance, value) in member.decided.iter().enumerate() {
            let voters = (0..size)
                .filter(|rank| !value.failed.contains(rank))
                .fold(0, |bits, rank| bits | 1 << rank);
            assert_eq!(
                value.vote,
                Vote { all: !voters, any: voters, highest: instance as u64 },
                "seed {seed}"
            );
            assert!(!value.failed.contains(&rank), "seed {seed}");
            assert!(
                breaks_links || value.failed.iter().all(|rank| !survivors.contains(rank)),
                "seed {seed}"
            );
        }
        for (other, theirs) in (0..).zip(&run.members) {
            let is_trusted =
                |third| !member.consensus.suspects(third) && !theirs.consensus.suspects(third);
            // Even a member that has died since must have decided the same, unless the two were partitioned. In a
            // group of two, a death is such a partition: the dead member's vote may have been lost.
            if (!breaks_links || (0..size).any(is_trusted))
                && (size != 2 || run.network.broken.is_empty())
            {
                let agree = member.decided.iter().zip(&theirs.decided).all(|(a, b)| a == b);
                assert!(agree, "ranks {rank} and {other} disagree with seed {seed}");
            }
        }
    }
}

#[test]
fn survivors_decide_alike_whoever_dies_and_whichever_links_break() {
    (0..100_000).for_each(check);
}
