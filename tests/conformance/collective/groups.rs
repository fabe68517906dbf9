//! Making groups, and their channels.

use matchwire::{ErrorKind, Group, Match, Op, internal::MAX_GROUPS};

use crate::harness::*;

on_every_provider! {
    split_and_subset_order_and_translate_their_ranks: Job::of(6),
    groups_have_channels_of_their_own: Job::of(2),
    duplicates_from_several_groups_overlap: Job::of(4),
}

on! {
    [shm, simulated]
    running_out_is_an_error_everywhere_and_freed_channels_are_reused: Job::of(3).seeds(1),
}

on! {
    [simulated]
    each_node_has_a_group_and_a_leader: Job::of(5).on_nodes(|rank| rank as u64 % 2),
}

/// The members' ranks in the job, by a collective, which must agree with the translation.
pub fn members(r: &mut Rank, group: &Group) -> Vec<usize> {
    let mut all = vec![0; group.size()];
    r.ep.run(Op::allgather(group, &mut all).source(&[r.rank])).0.unwrap();
    for rank in 0..r.world.size() {
        let place = all.iter().position(|&member| member == rank);
        assert_eq!(group.rank_of(r.world.peer(rank)), place);
        assert!(place.is_none_or(|place| group.peer(place) == r.world.peer(rank)));
    }
    assert_eq!(all[group.rank()], r.rank);
    all
}

fn split_and_subset_order_and_translate_their_ranks(mut r: Rank) {
    let colour = (r.rank != 3).then_some(r.rank as u64 % 2 * u64::MAX);
    let half = r.ep.split(&r.world, colour, -(r.rank as i64 / 4)).unwrap();
    assert_eq!(half.is_none(), r.rank == 3);
    if let Some(half) = half {
        let expected = [&[4, 0, 2][..], &[5, 1]][r.rank % 2];
        assert_eq!(members(&mut r, &half), expected);
        let pair = r.ep.subset(&half, &[1, 0]).unwrap();
        let found = pair.map(|pair| members(&mut r, &pair));
        assert_eq!(found, (r.rank != 2).then(|| vec![expected[1], expected[0]]));
        assert_eq!(kind_of(r.ep.send(half.peer(3), 0, &NOTHING)), ErrorKind::InvalidInput);
    }
    assert!(r.ep.subset(&r.world, &[]).unwrap().is_none());
}

fn groups_have_channels_of_their_own(mut r: Rank) {
    let groups = [(); 2].map(|()| r.ep.duplicate(&r.world).unwrap());
    let channels = [r.world.channel(), groups[0].channel(), groups[1].channel()];
    for (mark, channel) in (0..).zip(channels) {
        r.ep.run(Op::send(r.other, 1, pattern(8, mark)).channel(channel)).0.unwrap();
    }
    // What is left on a channel does not reach the next group to have its number.
    r.ep.run(Op::send(r.other, 1, pattern(8, 9)).channel(channels[1])).0.unwrap();
    (0..3).rev().for_each(|at| _ = r.expect(Match::any().channel(channels[at]), 8, at as u64));
    drop(groups);
    for _ in 0..20 {
        let group = r.ep.duplicate(&r.world).unwrap();
        assert_eq!(r.ep.try_probe(Match::any().channel(group.channel())).unwrap(), None);
    }
}

fn duplicates_from_several_groups_overlap(mut r: Rank) {
    let mut parents = vec![r.world.clone(), r.ep.duplicate(&r.world).unwrap()];
    for colour in [r.rank / 2, r.rank % 2, r.rank / 3] {
        parents.extend(r.ep.split(&r.world, Some(colour as u64), 0).unwrap());
    }
    let mut order: Vec<_> = (0..15).map(|n| n % parents.len()).collect();
    fastrand::Rng::with_seed(r.seed + r.rank as u64).shuffle(&mut order);
    let post = |&parent: &usize| (parent, r.ep.post(Op::duplicate(&parents[parent])).unwrap());
    let mut ids: Vec<_> = order.iter().map(post).collect();
    ids.sort_by_key(|id| id.0);
    let mut copies: Vec<Group> = Vec::new();
    for (parent, id) in ids {
        let copy = r.ep.wait(id).unwrap().take_group().unwrap();
        assert_eq!(members(&mut r, &copy), members(&mut r, &parents[parent]));
        assert!(parents.iter().chain(&copies).all(|other| other.channel() != copy.channel()));
        copies.push(copy);
    }
}

fn running_out_is_an_error_everywhere_and_freed_channels_are_reused(mut r: Rank) {
    let alone = r.ep.subset(&r.world, &[1]).unwrap();
    let mut hoard = Vec::from_iter(alone.iter().flat_map(|alone| {
        Vec::from_iter((0..=MAX_GROUPS).map_while(|_| r.ep.duplicate(alone).ok()))
    }));
    assert_eq!(hoard.len(), if r.rank == 1 { MAX_GROUPS - 2 } else { 0 });
    let error = r.ep.duplicate(&r.world).unwrap_err();
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("drop some"));
    hoard.pop();
    for _ in 0..50 {
        let group = r.ep.duplicate(&r.world).unwrap();
        r.ep.barrier(&group).unwrap();
    }
}

/// The even ranks are on one node, and the odd on another.
pub fn each_node_has_a_group_and_a_leader(mut r: Rank) {
    let node = r.ep.node_group(&r.world).unwrap();
    assert_eq!(members(&mut r, &node), Vec::from_iter((r.rank % 2..5).step_by(2)));
    let backwards = r.ep.subset(&r.world, &[4, 3, 2, 1, 0]).unwrap().unwrap();
    for (group, expected) in [(r.world.clone(), [0, 1]), (backwards, [4, 3])] {
        let leaders = r.ep.leader_group(&group).unwrap().map(|group| members(&mut r, &group));
        assert_eq!(leaders, expected.contains(&r.rank).then(|| expected.to_vec()));
    }
}
