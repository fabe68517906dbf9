//! Random sequences of calls, with the tables checked after each, and the outcomes against an oracle.

#[macro_use]
mod memory;
mod actor;
mod findings;
mod oracle;
mod scopes;
mod settling;
mod tasks;

use actor::Actor;
use tasks::Tasks;

use crate::harness::*;

/// With no grace, a deadline withdraws a message in the middle of its transfer.
fn hasty(ranks: usize) -> Job {
    Job::of(ranks).set("register_from", "2k").set_on(0, "grace", "0s").set_on(1, "grace", "1ms")
}

on! { [shm = "shm", simulated]
    any_calls_of_one_endpoint_keep_the_promises: hasty(1),
    any_calls_of_a_pair_keep_the_promises: hasty(2).seeds(48),
    any_calls_of_three_keep_the_promises: hasty(3).set("one_sided", "emulated"),
}

// The simulator's ranks share a thread, which can be inside only one handle at a time.
in_processes! {
    any_futures_and_streams_keep_the_promises: hasty(2),
}

fn any_futures_and_streams_keep_the_promises(r: Rank) {
    let (handle, mut driver) = r.ep.into_driven().unwrap();
    for round in 0..rounds() {
        Tasks::new(&handle, &mut driver, &*r.stage, &r.world, r.seed, round).play();
    }
}

use play as any_calls_of_one_endpoint_keep_the_promises;
use play as any_calls_of_a_pair_keep_the_promises;
use play as any_calls_of_three_keep_the_promises;

/// A simulation plays one round for each seed. Real processes are dear, and play many.
fn rounds() -> u64 {
    let effort = std::env::var("SUITE_EFFORT").map_or(1, |text| text.parse().unwrap());
    if processes::is_rank() { 12 * effort } else { 1 }
}

fn play(mut r: Rank) {
    let rounds = rounds();
    for round in 0..rounds {
        let disconnects = round + 1 == rounds && (r.seed + round) % 4 == 3;
        Actor::new(&mut r, round, disconnects).play();
    }
}
