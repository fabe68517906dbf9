//! Puts and gets: their forms, their completion, and the memory that they work on.

use matchwire::{Atomics, ErrorKind, Flush, Level, Match, Op, Rights, Sharing};

use crate::harness::*;

on_every_path! {
    every_size_goes_there_and_back: Job::of(2),
    many_overlap_in_a_scope_and_in_the_queue: Job::of(2).set("max_pending", "8"),
    a_notice_comes_after_every_byte: Job::of(2),
    a_flush_waits_for_puts_that_completed_early: Job::of(3),
    too_many_pending_are_refused_whole: Job::of(2).set("max_pending", "8"),
    a_target_that_computes_is_reached_or_said_to_be_needed: Job::of(2),
    ranges_of_a_segment_are_sources_and_sinks: Job::of(2),
    a_buffer_becomes_a_segment_and_a_buffer_again: Job::of(2),
    foreign_memory_is_served_by_its_owner: Job::of(2),
    a_large_segment_works_with_or_without_huge_pages: Job::of(2).seeds(1),
    an_owner_that_is_closing_takes_no_new_access: Job::of(2),
    closing_finishes_what_was_posted: Job::of(2),
}

fn every_size_goes_there_and_back(mut r: Rank) {
    let (segment, remote) = r.neighbours(400_000, Sharing::new());
    let own = r.ep.grant(&segment, .., Rights::ALL).unwrap();
    for remote in [remote, r.ep.attach(&own).unwrap()] {
        for (mark, len) in (0..).zip(SIZES) {
            r.ep.put(remote.at(7), &pattern(len, mark)).unwrap();
            r.barrier();
            assert!(contents(&segment)[7..7 + len] == pattern(len, mark));
            let mut sink = r.ep.alloc(len).unwrap();
            r.ep.get(remote.at(7), &mut sink).unwrap();
            assert!(sink[..] == pattern(len, mark));
            r.barrier();
        }
    }
}

fn many_overlap_in_a_scope_and_in_the_queue(mut r: Rank) {
    let ((_segment, remote), source) = (r.neighbours(LONG, Sharing::new()), pattern(LONG, 1));
    r.ep.scope(|scope| {
        for (n, piece) in source.chunks(1000).enumerate() {
            scope.post(Op::put(remote.at(n * 1000), piece))?;
        }
        Ok(())
    })
    .unwrap();
    for n in 0..5 {
        r.ep.post(Op::get(remote.at(n * 20_000), vec![0u8; 20_000]).token(n as u64)).unwrap();
    }
    for _ in 0..5 {
        let mut done = r.ep.wait_next().unwrap();
        assert_eq!(done.result().unwrap().len(), 20_000);
        assert!(
            done.take_vec::<u8>().unwrap() == source[done.token() as usize * 20_000..][..20_000]
        );
    }
    r.barrier();
}

fn a_notice_comes_after_every_byte(mut r: Rank) {
    let (segment, remote) = r.neighbours(300_001, Sharing::new());
    for (mark, len) in (0..).zip(SIZES) {
        let id = r.ep.post(Op::put(remote.at(0), pattern(len, mark)).notify(5, mark)).unwrap();
        assert_eq!(r.expect(r.from(5), 0, 0).data(), mark);
        assert!(contents(&segment)[..len] == pattern(len, mark));
        let mut done = r.ep.wait(id).unwrap();
        assert_eq!(
            (done.result().unwrap().len(), done.take_vec::<u8>().unwrap().len()),
            (len, len)
        );
        r.barrier();
    }
}

fn a_flush_waits_for_puts_that_completed_early(mut r: Rank) {
    let (segment, remote) = r.neighbours(LONG, Sharing::new());
    for (mark, which) in (0..).zip([Flush::Peer(r.other), Flush::All]) {
        for (n, piece) in pattern(LONG, mark).chunks(5000).enumerate() {
            r.ep.post(Op::put(remote.at(n * 5000), piece.to_vec()).until(Level::Reusable)).unwrap();
        }
        r.ep.flush(Flush::Local).unwrap();
        assert_eq!(std::iter::from_fn(|| r.ep.poll()).count(), 20);
        r.ep.flush(which).unwrap();
        // Not a message, which would merely follow the puts.
        r.stage.raise(&format!("flushed-{mark}-{}", (r.rank + 1) % 3));
        r.progress_until(&format!("flushed-{mark}-{}", r.rank));
        assert!(contents(&segment) == pattern(LONG, mark));
        r.barrier();
    }
}

fn too_many_pending_are_refused_whole(mut r: Rank) {
    let (_segment, remote) = r.neighbours(8, Sharing::new());
    if r.rank == 1 {
        r.stage.raise("computing");
        r.stage.await_flag("posted");
        return r.barrier();
    }
    r.stage.await_flag("computing");
    let refusal =
        (0..20u64).find_map(|n| Some((n, r.ep.post(Op::get(remote.at(0), vec![n])).err()?)));
    assert!(refusal.is_some() || !remote.needs_progress(Rights::READ));
    if let Some((n, refused)) = refusal {
        assert!(n == 8 || n > 8 && !remote.needs_progress(Rights::READ));
        assert_eq!(
            (refused.error().kind(), refused.into_inner().into_buffer()),
            (ErrorKind::Limit, vec![n])
        );
    }
    r.stage.raise("posted");
    r.ep.flush(Flush::All).unwrap();
    r.ep.post(Op::get(remote.at(0), vec![0u64])).unwrap();
    r.barrier();
}

fn a_target_that_computes_is_reached_or_said_to_be_needed(mut r: Rank) {
    if r.rank == 1 {
        let segment =
            r.ep.alloc_segment(64, Sharing::new().atomics(Atomics::AddAndCompare)).unwrap();
        let key = r.ep.grant(&segment, .., Rights::ALL).unwrap();
        r.ep.send(r.other, 1, key.to_bytes()).unwrap();
        r.stage.await_flag("tried");
        r.barrier();
        return assert_eq!(segment.load::<u64>(0).unwrap(), 42);
    }
    let remote = r.attach_from(r.other);
    let id = r.ep.post(Op::put(remote.at(0), vec![40u64])).unwrap();
    assert!(!remote.needs_progress(Rights::WRITE) || r.ep.try_wait(id).unwrap().is_none());
    // A device may have writes and no atomics.
    if remote.needs_progress(Rights::ALL) {
        r.stage.raise("tried");
    }
    r.ep.wait(id).unwrap().result().unwrap();
    let mut value = [0u64];
    assert_eq!(r.ep.fetch_add(remote.at(0), 2u64).unwrap(), 40);
    r.ep.get(remote.at(0), &mut value).unwrap();
    assert_eq!(value, [42]);
    r.stage.raise("tried");
    r.barrier();
}

fn ranges_of_a_segment_are_sources_and_sinks(mut r: Rank) {
    let (segment, remote) = r.neighbours(4 * LONG, Sharing::new());
    let [first, second, _, fourth] =
        [0, 1, 2, 3].map(|n| segment.range(n * LONG..(n + 1) * LONG).unwrap());
    let filler = first.clone();
    std::thread::spawn(move || filler.write(0, &pattern(LONG, 1))).join().unwrap().unwrap();
    r.ep.send_recv(Op::send(r.other, 1, first), Op::recv(r.from(1), second.clone())).unwrap();
    r.ep.put(remote.at(2 * LONG), second).unwrap();
    let id = r.ep.post(Op::get(remote.at(2 * LONG), fourth)).unwrap();
    assert!(contents(&r.ep.wait(id).unwrap().take_range().unwrap()) == pattern(LONG, 1));
    // A persistent receive into a segment must not lend out its bytes.
    r.ep.post(Op::recv_many(Match::tag(2), segment.range(..64).unwrap(), 0)).unwrap();
    r.ep.send(r.other, 2, "abc").unwrap();
    let event = r.ep.wait_next().unwrap();
    assert_eq!((r.ep.packed(&event).ok(), &contents(&segment)[..3]), (None, &b"abc"[..]));
    r.barrier();
}

fn a_buffer_becomes_a_segment_and_a_buffer_again(mut r: Rank) {
    let buf = r.registered(b"before");
    let (address, segment) = (buf.as_ptr(), r.ep.share(buf, Sharing::new()).unwrap());
    let key = r.ep.grant(&segment, 2..=3, Rights::WRITE).unwrap();
    let remote = r.swap_keys(&key);
    r.ep.put(remote.at(0), "FO").unwrap();
    r.barrier();
    let range = segment.range(..).unwrap();
    let refused = r.ep.reclaim(segment).unwrap_err();
    assert!(refused.to_string().contains("still in use"), "{refused}");
    drop(range);
    let buf = r.ep.reclaim(refused.into_inner()).unwrap();
    assert_eq!((buf.as_ptr(), &buf[..]), (address, &b"beFOre"[..]));
    r.barrier();
}

fn foreign_memory_is_served_by_its_owner(mut r: Rank) {
    let mut memory = vec![5u64; 1000];
    // SAFETY: the vector is left alone until the segment has been reclaimed.
    let segment =
        unsafe { r.ep.share_foreign(memory.as_mut_ptr().cast(), 8000, Sharing::new()) }.unwrap();
    let key = r.ep.grant(&segment, .., Rights::ALL).unwrap();
    let (remote, own) = (r.swap_keys(&key), r.ep.attach(&key).unwrap());
    assert_eq!(remote.needs_progress(Rights::ATOMIC), r.ep.provider(r.other) != Some("tcp"));
    assert!(!own.needs_progress(Rights::ALL));
    assert_eq!(
        // SAFETY: the pointers are only compared.
        unsafe { [remote, own].map(|remote| r.ep.remote_ptr(remote)) },
        [None, Some(segment.as_ptr())]
    );
    for remote in [remote, own] {
        r.ep.accumulate(remote.at(0), &[2u64; 1000], matchwire::Reduce::Product).unwrap();
    }
    r.barrier();
    assert!(r.ep.reclaim(segment).unwrap().is_empty());
    assert!(memory.iter().all(|&value| value == 20));
}

fn a_large_segment_works_with_or_without_huge_pages(mut r: Rank) {
    const LEN: usize = 5 << 20;
    let (segment, remote) = r.neighbours(LEN, Sharing::new());
    r.ep.put(remote.at(LEN - LONG), &pattern(LONG, 1)).unwrap();
    r.barrier();
    let buf = r.ep.reclaim(segment).unwrap();
    assert!(
        buf[LEN - LONG..] == pattern(LONG, 1) && buf[..LEN - LONG].iter().all(|&byte| byte == 0)
    );
}

fn an_owner_that_is_closing_takes_no_new_access(mut r: Rank) {
    let (_segment, remote) = r.neighbours(8, Sharing::new());
    if r.rank == 0 {
        // This keeps it closing, with its key still valid, until the other rank receives.
        r.ep.post(Op::send(r.world.peer(1), 1, [7u8]).until(Level::Matched)).unwrap();
        assert_eq!(r.ep.close(PATIENCE).unwrap().len(), 1);
    } else {
        assert_eq!(kind_of(r.ep.probe(r.from(2))), ErrorKind::PeerLost);
        assert_eq!(kind_of(r.ep.put(remote.at(0), &[0u8])), ErrorKind::PeerLost);
        assert_eq!(kind_of(r.ep.get(remote.at(0), &mut [0u8])), ErrorKind::PeerLost);
        assert_eq!(kind_of(r.ep.fetch_add(remote.at(0), 1u64)), ErrorKind::PeerLost);
        r.ep.recv(r.from(1), &mut [0u8]).unwrap();
    }
}

fn closing_finishes_what_was_posted(mut r: Rank) {
    let (segment, remote) = r.neighbours(1 << 20, Sharing::new());
    if r.rank == 0 {
        r.ep.post(Op::put(remote.at(0), pattern(1 << 20, 1)).notify(1, 0)).unwrap();
        assert_eq!(r.ep.close(PATIENCE).unwrap().len(), 1);
    } else {
        r.expect(r.from(1), 0, 0);
        assert!(contents(&segment) == pattern(1 << 20, 1));
        assert_eq!(kind_of(r.ep.probe(r.from(2))), ErrorKind::PeerLost);
        assert_eq!(kind_of(r.ep.put(remote.at(0), &[0u8])), ErrorKind::PeerLost);
    }
}
