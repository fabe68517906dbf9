//! Jobs that span two nodes, and so mix shared memory with a network.

use matchwire::{Atomics, ErrorKind, Match, Rights, Sharing};

use crate::{
    conformance::collective::{
        groups::each_node_has_a_group_and_a_leader,
        model::long_ones_equal_the_model as collectives_span_two_nodes,
    },
    contract::traffic::random_traffic_keeps_its_order_and_its_bytes as random_traffic,
    harness::*,
};

mod over_verbs {
    use super::*;

    on! { [verbs]
        one_job_mixes_shm_and_a_network: two_nodes(3),
        collectives_span_two_nodes: two_nodes(4),
        the_device_does_the_atomics_of_owner_neighbour_and_stranger: two_nodes(3),
    }
}

mod without_a_device {
    use super::*;

    on! { [tcp]
        one_job_mixes_shm_and_a_network: two_nodes(3).set("port", "255"),
        collectives_span_two_nodes: two_nodes(4).set("port", "255"),
        each_node_has_a_group_and_a_leader: two_nodes(5).set("port", "255"),
    }
}

/// The even ranks share one node, and the odd another.
fn two_nodes(ranks: usize) -> Job {
    (0..ranks).fold(Job::of(ranks), |job, rank| job.set_on(rank, "node", ["even", "odd"][rank % 2]))
}

fn one_job_mixes_shm_and_a_network(mut r: Rank) {
    r.barrier();
    if r.rank == 0 {
        let [far, near] = [1, 2].map(|rank| r.ep.provider(r.world.peer(rank)).unwrap());
        let has_verbs = r.builder.clone().set("provider", "verbs").open().is_ok();
        assert!(near == "shm" && far == if has_verbs { "verbs" } else { "tcp" }, "{far}");
    }
    random_traffic(r);
}

fn the_device_does_the_atomics_of_owner_neighbour_and_stranger(mut r: Rank) {
    let (segment, remote) =
        r.first_ranks_segment(8, Sharing::new().atomics(Atomics::AddAndCompare));
    assert_eq!(remote.needs_progress(Rights::ATOMIC), r.rank == 2);
    assert_eq!(kind_of(r.ep.swap(remote.at(0), 1u64)), ErrorKind::Forbidden);
    let tickets: Vec<u64> = (0..200).map(|_| r.ep.fetch_add(remote.at(0), 1u64).unwrap()).collect();
    r.ep.send(r.world.peer(0), 2, tickets).unwrap();
    if segment.is_some() {
        let mut all: Vec<_> =
            (0..3).flat_map(|_| r.ep.recv_vec::<u64>(Match::tag(2)).unwrap().0).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..600));
    }
    for turn in 0..3 {
        r.barrier();
        if turn == r.rank as u64 {
            assert_eq!(
                [0, 600 + turn]
                    .map(|expected| r.ep.compare_swap(remote.at(0), expected, 601 + turn).unwrap()),
                [600 + turn; 2]
            );
        }
    }
    r.barrier();
}
