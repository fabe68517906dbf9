//! Up to all but one rank are killed at random moments, many of them while the others recover.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use fastrand::Rng;
use matchwire::{Completion, ErrorKind, Op, Reduce, Result, action::Action, buffer::OwnedBuffer};

use crate::harness::{network::Fault, *};

fn job(seed: u64) -> Job {
    // Beyond 17 ranks an agreement's tree has three levels.
    let ranks = if seed % 100 == 9 { 20 } else { 2 + seed as usize % 7 };
    Job::of(ranks).needs(Need::NoSharedLocks).losing_the_doomed().round(seed)
}

rounds! {
    job, outlive_real_kills;
    shm: 20 = "shm",
    tcp: 8 = "tcp",
    fabric: 3 = devices::fabric(),
    verbs: 2 = "verbs",
}

#[test]
fn simulated() {
    for seed in seeds(200) {
        simulation::run(&job(seed), seed, None, |r| outlive_the_doomed(r, true));
    }
}

/// When a rank is to die.
struct Fuse {
    rng: Rng,
    is_simulated: bool,
    is_lit: bool,
    /// In a simulation, how many more short waits it lives for.
    waits: Option<u32>,
}

impl Fuse {
    fn light(&mut self, r: &Rank) {
        if std::mem::replace(&mut self.is_lit, true) {
        } else if self.is_simulated {
            self.waits = Some(self.rng.u32(..60));
        } else {
            r.stage.die_after(Duration::from_micros(self.rng.u64(..3000)));
        }
    }

    fn run(&mut self, r: &mut Rank, op: Op<impl Action, impl OwnedBuffer>) -> Result<Completion> {
        let id = r.ep.post(op)?;
        while let Some(waits) = &mut self.waits {
            *waits = waits.checked_sub(1).unwrap_or_else(|| r.stage.die());
            if let Ok(done) = r.ep.wait_timeout(id, Duration::from_micros(2)) {
                return done.result().map(|_| done);
            }
        }
        let done = r.ep.wait_timeout(id, PATIENCE).expect("it hangs");
        done.result().map(|_| done)
    }
}

fn outlive_real_kills(r: Rank) {
    outlive_the_doomed(r, false);
}

fn outlive_the_doomed(mut r: Rank, is_simulated: bool) {
    let mut rng = Rng::with_seed(r.seed);
    let mut order = Vec::from_iter(0..r.world.size());
    rng.shuffle(&mut order);
    let doomed = order[..rng.usize(1..order.len())].to_vec();
    let mut fuse = Fuse {
        rng: Rng::with_seed(r.seed << 8 | r.rank as u64),
        is_simulated,
        is_lit: false,
        waits: None,
    };
    let is_doomed = doomed.contains(&r.rank);
    if is_doomed {
        r.stage.raise(&format!("doomed-{}", r.rank));
    }
    if r.rank == doomed[0] || is_doomed && fuse.rng.u8(..3) == 0 {
        fuse.light(&r);
    }
    let mut group = r.world.clone();
    let mut history = DefaultHasher::new();
    loop {
        let in_job = Vec::from_iter(group.peers().map(|peer| r.world.rank_of(peer).unwrap()));
        assert!(
            order.iter().all(|rank| doomed.contains(rank) || in_job.contains(rank)),
            "a survivor was left out"
        );
        in_job.hash(&mut history);
        let digest = history.finish();
        let compared = fuse.run(&mut r, Op::allreduce(&group, vec![digest, !digest], Reduce::Max));
        let is_ok = compared
            .map(|mut done| assert_eq!(done.take_vec(), Some(vec![digest, !digest])))
            .is_ok();
        if !is_ok {
            if fuse.rng.bool() {
                r.ep.revoke_group(&group).unwrap();
            }
            if is_doomed {
                fuse.light(&r);
            }
        }
        let vote = !(2 << r.rank | u64::from(!is_ok));
        let agreement =
            fuse.run(&mut r, Op::agree(&group, vote)).unwrap().take_agreement().unwrap();
        let voters = (0..group.size()).filter(|rank| !agreement.failed().contains(rank));
        assert_eq!(!agreement.value() >> 1, voters.fold(0, |bits, rank| bits | 1 << in_job[rank]));
        assert!(agreement.failed().iter().all(|&rank| doomed.contains(&in_job[rank])));
        (agreement.value(), agreement.failed()).hash(&mut history);
        if agreement.value() & 1 == 0 || !agreement.failed().is_empty() {
            if is_doomed {
                fuse.light(&r);
            }
            group = fuse.run(&mut r, Op::shrink(&group)).unwrap().take_group().unwrap();
        } else if group.size() + doomed.len() == order.len() {
            return;
        }
    }
}

/// The two ends of the link each take the other for lost, and everybody else can reach both.
#[test]
fn a_broken_link_costs_at_most_its_two_ends_in_the_simulator() {
    fn body(mut r: Rank) {
        let mut group = r.world.clone();
        let mut rounds = 0;
        let outcome = (|| {
            while rounds < 3 {
                let is_ok = r.ep.run(Op::alltoall(&group, vec![0u8; group.size()])).0.is_ok();
                if r.ep.agree(&group, is_ok.into())?.value() == 1 {
                    rounds += 1;
                } else {
                    group = r.ep.shrink(&group)?;
                }
            }
            Result::<()>::Ok(())
        })();
        let members =
            group.peers().fold(0, |bits, peer| bits | 1 << r.world.rank_of(peer).unwrap());
        match outcome {
            Ok(()) => {
                assert!(group.size() + 2 >= r.world.size());
                r.stage.raise(&format!("ended-with-{members}"));
                let is_rival = |other: u32| {
                    other != members && r.stage.is_raised(&format!("ended-with-{other}"))
                };
                assert!(!(0..1 << r.world.size()).any(is_rival));
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Excluded),
        }
        r.stage.raise(&format!("done-{}", r.rank));
        for rank in 0..r.world.size() {
            r.progress_until(&format!("done-{rank}"));
        }
    }
    let job = Job::of(5).needs(Need::NoSimulatedShm);
    for seed in seeds(300) {
        simulation::run(&job, seed, Some(Fault::Break(Rng::with_seed(seed).u64(1..200))), body);
    }
}
