//! Revoking keys, and losing their holders or their owner.

use matchwire::{ErrorKind, Flush, Level, Op, Rights, Sharing};

use crate::harness::*;

on_every_path! {
    keys_are_revoked_one_by_one_or_with_their_segment: Job::of(2),
    // Direct puts never call a provider, so a simulated rank that streams them never lets the owner run.
    nothing_lands_after_a_stream_of_puts_is_revoked: Job::of(3).seeds(8).needs(Need::NoSimulatedShm),
    a_holder_that_computes_does_not_delay_a_revocation: Job::of(2),
    a_holder_that_is_killed_does_not_delay_a_revocation: Job::of(2).losing(1),
    the_death_of_an_owner_fails_every_access_by_name: Job::of(2).losing(1),
}

fn keys_are_revoked_one_by_one_or_with_their_segment(mut r: Rank) {
    let segment = r.ep.alloc_segment(16, Sharing::new()).unwrap();
    let keys = [0..8, 8..16].map(|bytes| r.ep.grant(&segment, bytes, Rights::ALL).unwrap());
    let remotes = [r.swap_keys(&keys[0]), r.swap_keys(&keys[1]), r.ep.attach(&keys[0]).unwrap()];
    r.ep.revoke(&keys[0]).unwrap();
    r.ep.revoke(&keys[0]).unwrap();
    r.barrier();
    let outcomes = |r: &mut Rank| {
        remotes.map(|remote| r.ep.put(remote.at(0), &[1u64]).err().map(|error| error.kind()))
    };
    let revoked = Some(ErrorKind::Revoked);
    assert_eq!(outcomes(&mut r), [revoked, None, revoked]);
    assert_eq!(r.ep.attach(&keys[0]).err().map(|error| error.kind()), revoked);
    r.barrier();
    assert_eq!([0, 8].map(|at| segment.load::<u64>(at).unwrap()), [0, 1]);
    drop(segment);
    r.ep.progress();
    r.barrier();
    assert_eq!(outcomes(&mut r), [revoked; 3]);
    r.barrier();
}

fn nothing_lands_after_a_stream_of_puts_is_revoked(mut r: Rank) {
    for _ in 0..10 {
        let (segment, remote) = r.first_ranks_segment(LONG, Sharing::new());
        let Some(segment) = segment else {
            let source = vec![1u8; LONG];
            let error = (0..1_000_000).find_map(|_| r.ep.put(remote.at(0), &source).err()).unwrap();
            assert_eq!(error.kind(), ErrorKind::Revoked);
            r.barrier();
            continue;
        };
        while segment.load::<u64>(LONG - 8).unwrap() == 0 {
            r.nap();
        }
        let mut buf = r.ep.reclaim(segment).unwrap();
        buf.fill(2);
        r.barrier();
        assert!(buf.iter().all(|&byte| byte == 2));
    }
}

fn a_holder_that_computes_does_not_delay_a_revocation(mut r: Rank) {
    let (segment, remote) = r.first_ranks_segment(8, Sharing::new());
    r.ep.put(remote.at(0), &[1u64]).unwrap();
    r.barrier();
    // Where a device does its accesses, a holder must acknowledge.
    let must_acknowledge = !remote.needs_progress(Rights::WRITE)
        && !matches!(r.ep.provider(r.other), Some("shm" | "tcp"));
    if let Some(segment) = segment {
        assert_eq!(r.ep.reclaim(segment).unwrap().len(), 8);
        r.stage.raise("revoked");
    }
    if must_acknowledge {
        r.progress_until("revoked")
    } else {
        r.stage.await_flag("revoked")
    }
    assert_eq!(kind_of(r.ep.fetch_add(remote.at(0), 1u64)), ErrorKind::Revoked);
    r.barrier();
}

fn a_holder_that_is_killed_does_not_delay_a_revocation(mut r: Rank) {
    const LEN: usize = 1 << 20;
    let (segment, remote) = r.first_ranks_segment(LEN, Sharing::new());
    let Some(segment) = segment else {
        r.ep.put(remote.at(0), &[1u64]).unwrap();
        r.ep.post(Op::put(remote.at(0), vec![1u8; LEN])).unwrap();
        r.stage.die();
    };
    while segment.load::<u64>(0).unwrap() == 0 {
        r.nap();
    }
    assert_eq!(r.ep.reclaim(segment).unwrap().len(), LEN);
    assert_eq!(kind_of(r.ep.probe(r.from(9))), ErrorKind::PeerLost);
}

fn the_death_of_an_owner_fails_every_access_by_name(mut r: Rank) {
    let (_segment, remote) = r.neighbours(LONG, Sharing::new());
    r.barrier();
    if r.rank == 1 {
        r.stage.raise("computing");
        r.stage.await_flag("posted");
        r.stage.die();
    }
    r.stage.await_flag("computing");
    r.ep.post(Op::put(remote.at(0), vec![1u8]).until(Level::Reusable)).unwrap();
    let get = r.ep.post(Op::get(remote.at(0), vec![0u8; LONG])).unwrap();
    r.stage.raise("posted");
    let mut done = r.ep.wait(get).unwrap();
    assert_eq!(done.take_vec::<u8>().unwrap().len(), LONG);
    if remote.needs_progress(Rights::READ) {
        assert_eq!(
            [kind_of(done.result()), kind_of(r.ep.flush(Flush::All))],
            [ErrorKind::PeerLost; 2]
        );
    }
    assert_eq!(kind_of(r.ep.probe(r.from(9))), ErrorKind::PeerLost);
    for error in [
        r.ep.put(remote.at(0), &[1u8]).unwrap_err(),
        r.ep.fetch_add(remote.at(0), 1u32).unwrap_err(),
    ] {
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().starts_with("rank 1 "),
            "{error}"
        );
    }
}
