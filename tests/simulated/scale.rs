//! How a rank's share of the work grows with its job.

use matchwire::{Op, Reduce};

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

/// Each of the collectives that connect a rank to all others in a small job, with blocks that are long for their kind.
fn long_collectives(mut r: Rank) {
    const BLOCK: usize = 160;
    let size = r.world.size();
    let rank = r.rank as u64;
    let blocks = |of: &dyn Fn(u64) -> u64| {
        Vec::from_iter((0..size * BLOCK).map(|place| of((place / BLOCK) as u64)))
    };
    let mut values = blocks(&|to| rank << 32 | to);
    r.ep.run(Op::alltoall(&r.world, &mut values)).0.unwrap();
    assert!(values == blocks(&|from| from << 32 | rank));
    let mut sums = blocks(&|block| block);
    r.ep.run(Op::reduce(&r.world, 5, &mut sums, Reduce::Sum)).0.unwrap();
    assert!(rank != 5 || sums == blocks(&|block| block * size as u64));
    let mut sums = blocks(&|block| block);
    r.ep.run(Op::reduce_scatter(&r.world, &mut sums, Reduce::Sum)).0.unwrap();
    assert!(sums[r.rank * BLOCK..][..BLOCK] == [rank * size as u64; BLOCK]);
}

#[test]
fn no_default_collective_connects_a_rank_of_a_large_job_to_all() {
    let job = Job::of(300).on_nodes(|rank| rank as u64 / 16);
    let Traffic { connections, .. } = run(&job, 0, None, long_collectives);
    assert!(connections <= 90, "{connections}");
}

#[test]
#[ignore = "it takes gigabytes and minutes, so ci/test-long runs it"]
fn a_job_of_64_nodes_with_128_ranks_each_makes_a_group_and_few_connections() {
    let job = Job::of(64 * 128).on_nodes(|rank| rank as u64 / 128);
    let Traffic { connections, messages, .. } = run(&job, 0, None, |mut r| {
        let copy = r.ep.duplicate(&r.world).unwrap();
        r.ep.barrier(&copy).unwrap();
        barrier_and_allreduce(r);
    });
    println!("at most {messages} messages and {connections} connections");
    assert!(connections <= 3 * 13, "{connections}");
}
