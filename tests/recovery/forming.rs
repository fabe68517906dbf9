//! Groups that their members make alone.

use std::time::Duration;

use matchwire::{Endpoint, ErrorKind, Match, Op, Peer, Reduce, Sharing};

use crate::harness::*;

on_every_provider! {
    some_ranks_form_groups_while_the_rest_do_nothing: Job::of(4),
    a_spare_takes_the_place_of_a_lost_rank: Job::of(4).losing(1),
    lists_in_different_orders_are_a_mismatch: Job::of(2),
    a_lost_member_fails_the_forming_on_all: Job::of(3).losing(2),
    a_group_that_is_formed_between_two_calls_goes_to_the_second: Job::of(2).set("grace", "60s"),
    the_same_holds_among_four: Job::of(4).set("grace", "60s"),
    a_late_member_is_named_and_then_joins: Job::of(3).set("grace", "60s"),
}

on_real_providers! {
    endpoints_of_no_job_run_collectives_and_shrink: Job::of(1),
}

in_processes! {
    a_bad_list_is_refused: Job::of(2),
}

fn some_ranks_form_groups_while_the_rest_do_nothing(mut r: Rank) {
    if r.rank == 1 {
        return r.stage.await_flag("done");
    }
    let peers = [3, 0, 2].map(|rank| r.world.peer(rank));
    let ids = [(); 3].map(|()| r.ep.post(Op::form_group(&peers)).unwrap());
    let groups = ids.map(|id| r.ep.wait(id).unwrap().take_group().unwrap());
    assert!(
        groups[0].channel() != groups[1].channel() && groups[1].channel() != groups[2].channel()
    );
    for group in &groups {
        let mut all = [0; 3];
        r.ep.run(Op::allgather(group, &mut all).source(&[r.rank])).0.unwrap();
        assert_eq!(all, [3, 0, 2]);
    }
    r.stage.raise("done");
}

fn a_spare_takes_the_place_of_a_lost_rank(mut r: Rank) {
    let workers = r.ep.subset(&r.world, &[0, 1, 2]).unwrap();
    r.barrier();
    r.stage.raise(&format!("ready-{}", r.rank));
    if r.rank == 1 {
        (0..4).for_each(|rank| r.progress_until(&format!("ready-{rank}")));
        r.stage.die();
    }
    if let Some(workers) = workers {
        assert_eq!(r.ep.agree(&workers, 0).unwrap().failed(), [1]);
    }
    let team = r.ep.form_group(&[0, 3, 2].map(|rank| r.world.peer(rank))).unwrap();
    let mut sum = [r.rank];
    r.ep.allreduce(&team, &mut sum, Reduce::Sum).unwrap();
    assert_eq!((sum, team.peer(1)), ([5], r.world.peer(3)));
}

fn lists_in_different_orders_are_a_mismatch(mut r: Rank) {
    assert_eq!(kind_of(r.ep.form_group(&[r.ep.me(), r.other])), ErrorKind::Mismatch);
    let pair = r.ep.form_group(&Vec::from_iter(r.world.peers())).unwrap();
    r.ep.barrier(&pair).unwrap();
}

fn a_lost_member_fails_the_forming_on_all(mut r: Rank) {
    if r.rank == 2 {
        r.stage.die();
    }
    let peers = Vec::from_iter(r.world.peers());
    let error = r.ep.form_group(&peers).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(peers[2])));
    assert_eq!(r.ep.form_group(&peers[..2]).unwrap().size(), 2);
}

fn a_group_that_is_formed_between_two_calls_goes_to_the_second(mut r: Rank) {
    let peers = Vec::from_iter(r.world.peers());
    if r.rank == r.seed as usize % peers.len() {
        assert_eq!(
            kind_of(r.ep.form_group_timeout(&peers, Duration::from_millis(1))),
            ErrorKind::TimedOut
        );
        r.stage.raise("timed-out");
        r.progress_until("formed");
    } else {
        r.progress_until("timed-out");
    }
    let group = r.ep.form_group(&peers).unwrap();
    r.stage.raise("formed");
    r.ep.barrier(&group).unwrap();
}

fn the_same_holds_among_four(r: Rank) {
    a_group_that_is_formed_between_two_calls_goes_to_the_second(r);
}

fn a_late_member_is_named_and_then_joins(mut r: Rank) {
    let peers = Vec::from_iter(r.world.peers());
    if r.rank == 0 {
        r.progress_until("timed-out");
    } else if r.rank == 1 {
        r.progress_until("posted");
        let error = r.ep.form_group_timeout(&peers, Duration::from_millis(5)).unwrap_err();
        assert_eq!((error.kind(), error.absent()), (ErrorKind::TimedOut, &[0][..]));
        r.stage.raise("timed-out");
    }
    let id = r.ep.post(Op::form_group(&peers)).unwrap();
    r.stage.raise("posted");
    let group = r.ep.wait(id).unwrap().take_group().unwrap();
    r.ep.barrier(&group).unwrap();
}

fn endpoints_of_no_job_run_collectives_and_shrink(r: Rank) {
    let endpoints = [(); 3].map(|()| r.open("s"));
    let addresses = endpoints.each_ref().map(Endpoint::address);
    std::thread::scope(|threads| {
        for (rank, mut ep) in endpoints.into_iter().enumerate() {
            let peers = addresses.each_ref().map(|address| ep.connect(address));
            threads.spawn(move || {
                let group = ep.form_group(&peers).unwrap();
                let mut sum = vec![rank as u64; LONG];
                ep.allreduce(&group, &mut sum, Reduce::Sum).unwrap();
                assert!(sum.iter().all(|&value| value == 3));
                let window = ep.alloc_window(&group, 8, Sharing::new()).unwrap();
                let first = ep.remote(&window, 0).unwrap();
                ep.fetch_add(first.at(0), 1u64).unwrap();
                ep.fence(&window).unwrap();
                assert_eq!(window.segment().load::<u64>(0).unwrap(), if rank == 0 { 3 } else { 0 });
                ep.agree(&group, 0).unwrap();
                if rank == 0 {
                    return;
                }
                assert!(ep.barrier(&group).is_err());
                let rest = ep.shrink(&group).unwrap();
                let other = rest.peer(1 - rest.rank());
                let receive = Op::recv(Match::any().channel(rest.channel()), &mut sum);
                ep.send_recv(Op::send(other, 1, &[7u64]).channel(rest.channel()), receive).unwrap();
                assert_eq!((rest.size(), sum[0]), (2, 7));
            });
        }
    });
}

fn a_bad_list_is_refused(mut r: Rank) {
    let me = r.ep.me();
    let foreign = r.open("s").me();
    for peers in
        [&[][..], &[r.other], &[me, me], &[me, Peer::NULL], &[me, foreign], &[me, r.world.peer(2)]]
    {
        assert_eq!(kind_of(r.ep.form_group(peers)), ErrorKind::InvalidInput, "{peers:?}");
    }
    assert_eq!(r.ep.form_group(&[me]).unwrap().size(), 1);
}
