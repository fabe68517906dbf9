//! A rank that is killed during `init`, in a job that keeps going, is a failed member.

use std::time::Duration;

use matchwire::Reduce;

use crate::harness::{processes::Flags, *};

in_processes! {
    rank_0_dies_before_it_joins: Job::of(3).losing(0).after(|rank| die(rank == 0)),
    the_last_rank_dies_before_it_joins: Job::of(3).losing(2).after(|rank| die(rank == 2)),
    rank_0_dies_while_it_waits_for_the_others: Job::of(3).losing(0).after(|rank| match rank {
        0 => stage().die_after(Duration::from_millis(100)),
        _ => std::thread::sleep(Duration::from_millis(300)),
    }),
}

#[test]
fn a_rank_killed_at_any_moment_of_init_is_left_out() {
    for seed in seeds(20).take(if processes::is_rank() { 1 } else { usize::MAX }) {
        let job = Job::of(3).losing(seed as usize % 3).round(seed).after(|rank| {
            let seed = seeds(0).start;
            // All start together, so that the moment falls anywhere.
            stage().raise(&format!("up-{rank}"));
            (0..3).for_each(|rank| stage().await_flag(&format!("up-{rank}")));
            if rank == seed as usize % 3 {
                stage()
                    .die_after(Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..6000)));
            }
        });
        let path = concat!(module_path!(), "::a_rank_killed_at_any_moment_of_init_is_left_out");
        processes::run(path, job, |r| {
            if r.rank == r.seed as usize % 3 {
                r.stage.await_flag("never");
            }
            go_on(r);
        });
    }
}

fn stage() -> Flags {
    Flags(std::env::var_os("SUITE_STAGE").unwrap().into())
}

fn die(is_victim: bool) {
    if is_victim {
        stage().die();
    }
}

fn go_on(mut r: Rank) {
    assert!(r.ep.barrier(&r.world).is_err());
    let rest = r.ep.shrink(&r.world).unwrap();
    let mut count = [1];
    r.ep.allreduce(&rest, &mut count, Reduce::Sum).unwrap();
    assert_eq!((r.world.size(), count), (3, [2u32]));
}

fn rank_0_dies_before_it_joins(r: Rank) {
    go_on(r);
}

fn the_last_rank_dies_before_it_joins(r: Rank) {
    go_on(r);
}

fn rank_0_dies_while_it_waits_for_the_others(r: Rank) {
    go_on(r);
}
