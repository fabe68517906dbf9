//! Reproducible reductions, and tuning.

use std::cell::RefCell;

use matchwire::{Op, Reduce};

use crate::{
    conformance::collective::model,
    harness::{simulation::run, *},
};

thread_local! {
    static SUMS: RefCell<Vec<Vec<u64>>> = RefCell::default();
}

/// How many different results some placements, seeds and repeats give for one sum of floats.
fn distinct_sums(job: &Job) -> usize {
    let placements: [fn(usize) -> u64; 4] =
        [|_| 0, |rank| rank as u64, |rank| rank as u64 / 3, |rank| rank as u64 % 2];
    for (seed, node_of) in (0..8).zip(placements.into_iter().cycle()) {
        run(&job.clone().on_nodes(node_of), seed, None, |mut r| {
            for _ in 0..3 {
                let sum = [100, 5000].map(|len| model::sum_of_floats(&mut r, len)).concat();
                SUMS.with_borrow_mut(|sums| sums.push(sum));
            }
        });
    }
    let mut sums = SUMS.take();
    sums.sort_unstable();
    sums.dedup();
    sums.len()
}

#[test]
fn a_reproducible_sum_has_the_same_bits_wherever_the_ranks_are() {
    let pinned = Job::of(7).set("reproducible", "Yes");
    assert_eq!([distinct_sums(&pinned), distinct_sums(&pinned.set("tune", "on"))], [1, 1]);
    assert!(distinct_sums(&Job::of(7)) > 1);
}

#[test]
fn results_are_right_while_tuning_tries_each_algorithm() {
    for (seed, ranks) in (0..).zip([2, 5, 6]) {
        let job = Job::of(ranks).set("tune", "yes").on_nodes(|rank| rank as u64 / 3);
        run(&job, seed, None, model::short_ones_equal_the_model_at_every_root);
        // Several are under way whenever the ranks stop to agree.
        run(&job, seed, None, |mut r| {
            for batch in 0..50 {
                let op = |n| Op::allreduce(&r.world, vec![n], Reduce::Sum).token(n);
                let ids = Vec::from_iter((0..7).map(|n| r.ep.post(op(7 * batch + n)).unwrap()));
                for id in ids {
                    let mut done = r.ep.wait(id).unwrap();
                    done.result().unwrap();
                    let sum = r.world.size() as u64 * done.token();
                    assert_eq!(done.take_vec::<u64>().unwrap(), [sum]);
                }
            }
        });
    }
}
