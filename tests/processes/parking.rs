//! Links give way when a device has fewer QPs than a rank has peers, and nothing is lost or reordered by that.

use matchwire::{Builder, Endpoint, ErrorKind, Match, Op, Sharing};

use crate::harness::{devices::StandIn, processes::eventually, *};

const RANKS: usize = 6;

/// Ranks of which each can have only three QPs at once, as the device says or else finds.
fn crowded(driver: &'static str, limits: &'static str) -> Job {
    let job =
        Job::of(RANKS).set("provider", "verbs").set("wait", "sleep").behind(StandIn::Verbs, driver);
    job.with_variable("STAND_IN_LIMITS", limits)
}

mod stated {
    use super::*;

    on! { [verbs]
        messages_keep_their_order_as_links_give_way_on_verbs: crowded("mlx5-roce", "max_qp=3"),
        a_parked_link_is_resumed_without_its_target_and_tells_of_its_death_on_verbs: crowded("mlx5-roce", "max_qp=16").losing(1),
    }
}

mod found {
    use super::*;

    on! { [verbs] messages_keep_their_order_as_links_give_way_on_verbs: crowded("irdma-roce", "free_qps=3"), }
}

mod for_a_short_cq {
    use super::*;

    on! { [verbs] messages_keep_their_order_as_links_give_way_on_verbs: crowded("bnxt_re", "max_cqe=255"), }
}

fn counter(ep: &mut Endpoint, name: &str) -> u64 {
    ep.statistics().providers().find(|count| count.0 == name).unwrap().1
}

fn messages_keep_their_order_as_links_give_way_on_verbs(mut r: Rank) {
    let mark = |round: usize, rank: usize, len: usize| (round * 100 + rank * 10 + len % 7) as u64;
    for round in 0..4 {
        for distance in 1..RANKS {
            let source = (r.rank + RANKS - distance) % RANKS;
            let to = r.world.peer((r.rank + distance) % RANKS);
            let lengths = [8, 5000, 9, 20_000, 300_000];
            let sends = lengths.map(|len| {
                r.ep.post(Op::send(to, 1, pattern(len, mark(round, r.rank, len)))).unwrap()
            });
            for len in lengths {
                r.expect(Match::tag(1).from(r.world.peer(source)), len, mark(round, source, len));
            }
            for send in sends {
                r.ep.wait(send).unwrap().result().unwrap();
            }
        }
    }
    assert!(counter(&mut r.ep, "parked_connections") > 0);
    r.barrier();
}

/// With two QPs for each rank, the first goes round the others while they poll, and then while they do not.
fn a_parked_link_is_resumed_without_its_target_and_tells_of_its_death_on_verbs(mut r: Rank) {
    let first = r.world.peer(0);
    if r.rank > 0 {
        let segment = r.ep.alloc_segment(8, Sharing::new()).unwrap();
        let key = r.ep.grant(&segment, .., matchwire::Rights::WRITE).unwrap();
        r.ep.send(first, 1, &key.to_bytes()[..]).unwrap();
        eventually(|| (r.ep.poll().is_none() && r.stage.is_raised("parked")).then_some(()));
        if r.rank == 1 {
            r.stage.die();
        }
        r.stage.raise(&format!("idle-{}", r.rank));
        r.stage.await_flag("written");
        return assert_eq!(segment.load::<u64>(0).unwrap(), 7);
    }
    let remotes = Vec::from_iter((1..RANKS).map(|rank| {
        let key = r.ep.recv_vec::<u8>(Match::tag(1).from(r.world.peer(rank))).unwrap().0;
        r.ep.attach(&matchwire::Key::from_bytes(&key).unwrap()).unwrap()
    }));
    eventually(|| {
        (r.ep.poll().is_none() && counter(&mut r.ep, "parked_connections") >= 3).then_some(())
    });
    r.stage.raise("parked");
    let from_dead = Match::tag(2).from(r.world.peer(1));
    assert_eq!(kind_of(r.ep.recv(from_dead, &mut [0u8; 0])), ErrorKind::PeerLost);
    for (rank, remote) in (1..).zip(&remotes).skip(1) {
        r.stage.await_flag(&format!("idle-{rank}"));
        r.ep.put(remote.at(0), &[7u64]).unwrap();
    }
    r.stage.raise("written");
}

#[test]
fn a_busy_peer_is_lent_receives_beside_many_idle_ones_on_verbs() {
    if !devices::can_run(
        "a_busy_peer_is_lent_receives_beside_many_idle_ones_on_verbs",
        !devices::rdma().is_empty(),
        "an RDMA device",
    ) {
        return;
    }
    let open = || Builder::new().set("provider", "verbs").secret("s").open().unwrap();
    let mut hub = open();
    let mut spokes = Vec::from_iter((0..50).map(|_| open()));
    let mut greet = |spoke: &mut Endpoint, count| {
        let peer = spoke.connect(&hub.address());
        for _ in 0..count {
            spoke.send(peer, 1, &NOTHING).unwrap();
            hub.recv(Match::any(), &mut [0u8; 0]).unwrap();
        }
        peer
    };
    spokes.iter_mut().for_each(|spoke| _ = greet(spoke, 1));
    let peer = greet(&mut spokes[0], 400);
    // The hub now takes nothing, so only the receives that it has posted let these complete.
    for _ in 0..24 {
        let send = spokes[0].post(Op::send(peer, 1, vec![0u8; 8])).unwrap();
        spokes[0].wait_timeout(send, PATIENCE).unwrap().result().unwrap();
    }
}
