//! How a rank's share of the work grows with its job.

use matchwire::Reduce;

use crate::harness::{
    simulation::{Traffic, run},
    *,
};

fn barrier_and_allreduce(mut r: Rank) {
    let (size, mut sum) = (r.world.size() as u64, [r.rank as u64, 1]);
    r.ep.barrier(&r.world).unwrap();
    r.ep.allreduce(&r.world, &mut sum, Reduce::Sum).unwrap();
    assert_eq!(sum, [size * (size - 1) / 2, size]);
}

#[test]
fn messages_and_connections_grow_as_the_logarithm_up_to_4096_ranks() {
    let placements: [fn(usize) -> u64; 2] = [|rank| rank as u64, |rank| rank as u64 / 16];
    for (bits, node_of) in [6, 9, 12].into_iter().flat_map(|n| placements.map(|place| (n, place))) {
        let job = Job::of(1 << bits).on_nodes(node_of);
        let Traffic { messages, connections, .. } = run(&job, 0, None, barrier_and_allreduce);
        println!("{} ranks: at most {messages} messages and {connections} connections", 1 << bits);
        assert!((bits..=3 * bits).contains(&messages) && connections as u64 <= 2 * bits);
    }
}
