//! Collectives that overlap, and those that users write.

use matchwire::{Match, Op, Part, Reduce, Reduction, Schedule};

use crate::harness::*;

on_every_provider! {
    many_run_at_once_beside_messages_and_end_in_any_order: Job::of(4),
    a_scope_overlaps_them_and_a_prepared_one_repeats: Job::of(3),
    a_call_like_the_last_uses_its_own_buffers_and_function: Job::of(3),
    elements_of_any_size_and_registered_buffers_work: Job::of(3),
    a_schedule_of_the_programs_own_runs: Job::of(5),
    a_bad_schedule_is_refused: Job::of(1).seeds(1),
}

fn many_run_at_once_beside_messages_and_end_in_any_order(mut r: Rank) {
    let wildcard = r.ep.post(Op::recv(Match::any(), vec![0u8; 8])).unwrap();
    let len = |n: u64| if n % 8 == 3 { 10_000 } else { 2 };
    let op = |n| Op::allreduce(&r.world, vec![n; len(n)], Reduce::Sum).token(n);
    let mut ids: Vec<_> = (0..40).map(|n| r.ep.post(op(n)).unwrap()).collect();
    fastrand::Rng::with_seed(r.rank as u64).shuffle(&mut ids);
    for id in ids {
        let mut done = r.ep.wait(id).unwrap();
        done.result().unwrap();
        assert!(done.take_vec::<u64>().unwrap() == vec![4 * done.token(); len(done.token())]);
    }
    r.ep.send(r.other, 7, &[0u8; 3]).unwrap();
    assert_eq!(r.ep.wait(wildcard).unwrap().result().unwrap().len(), 3);
}

fn a_scope_overlaps_them_and_a_prepared_one_repeats(mut r: Rank) {
    let (own, mut all, mut most) = ([r.rank as i32], [0; 3], [0]);
    r.ep.scope(|scope| {
        scope.post(Op::allgather(&r.world, &mut all).source(&own))?;
        scope.post(Op::barrier(&r.world))?;
        scope.post(Op::allreduce(&r.world, &mut most, Reduce::Max).source(&own))?;
        Ok(())
    })
    .unwrap();
    assert_eq!((all, most), ([0, 1, 2], [2]));
    let mut triple = r.ep.prepare(Op::allreduce(&r.world, vec![1u32], Reduce::Sum)).unwrap();
    for _ in 0..4 {
        r.ep.start(&mut triple).unwrap();
        r.ep.finish(&mut triple).unwrap();
    }
    assert_eq!(triple.buffer_mut().unwrap(), &[81]);
}

fn a_call_like_the_last_uses_its_own_buffers_and_function(mut r: Rank) {
    for len in [1, 3000] {
        let mut results = vec![vec![0; len]; 12];
        for (round, result) in (0u64..).zip(&mut results) {
            // Each group is a new one, with the number of the last.
            let group =
                (round % 6 > 3).then(|| r.ep.subset(&r.world, &[2, 0, 1]).unwrap().unwrap());
            let pick = Reduction::ordered(if round % 2 == 0 { |a, _| a } else { |_, b| b });
            let source = vec![10 * round + r.rank as u64; len];
            let op = Op::allreduce(group.as_ref().unwrap_or(&r.world), result, pick);
            r.ep.run(op.source(&source)).0.unwrap();
        }
        let kept = [0, 2, 0, 2, 2, 1];
        for (round, result) in results.iter().enumerate() {
            assert!(*result == vec![10 * round as u64 + kept[round % 6]; len], "{round}");
        }
    }
}

fn elements_of_any_size_and_registered_buffers_work(mut r: Rank) {
    for len in [1, 200_000] {
        let mut triples = vec![[r.rank as u8, 7, 9 - r.rank as u8]; len];
        r.ep.allreduce(&r.world, &mut triples, Reduction::commutative(<[u8; 3]>::max)).unwrap();
        assert!(triples == vec![[2, 7, 7]; len]);
        let buf = r.registered(&pattern(len, r.rank as u64));
        let (outcome, buf) = r.ep.run(Op::broadcast(&r.world, 1, buf.typed::<u8>()));
        assert!(outcome.is_ok() && *buf == pattern(len, 1));
    }
    let buf = r.registered(&200usize.to_ne_bytes());
    let (outcome, buf) = r.ep.run(Op::allreduce(&r.world, buf.typed::<usize>(), Reduce::Sum));
    assert!(outcome.is_ok() && buf.as_slice::<usize>().unwrap() == [200 * r.world.size()]);
    r.ep.allreduce(&r.world, &mut [(); 5], Reduction::ordered(|(), ()| ())).unwrap();
}

fn a_schedule_of_the_programs_own_runs(mut r: Rank) {
    let (rank, size) = (r.rank, r.world.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let neighbourhood = Schedule::with(Reduce::Sum)
        .send(left, Part::source(0..2))
        .send(right, Part::source(0..2))
        .recv(right, Part::scratch(0..2))
        .recv(left, Part::scratch(2..4))
        .copy(Part::source(0..2), Part::buffer(0..2))
        .wait()
        .combine(Part::buffer(0..2), Part::scratch(0..2))
        .combine(Part::buffer(0..2), Part::scratch(2..4));
    for round in 0..3 {
        let mut sum = [0; 2];
        r.ep.run(Op::schedule(&r.world, &neighbourhood, &mut sum).source(&[rank as u64, round]))
            .0
            .unwrap();
        assert_eq!(sum, [(left + rank + right) as u64, 3 * round]);
    }
}

fn a_bad_schedule_is_refused(mut r: Rank) {
    let (new, one) = (Schedule::<u32>::new, || Part::buffer(0..1));
    for (schedule, complaint) in [
        (new().send(1, one()), "step 0 of the schedule names a rank"),
        (new().wait().send(0, Part::buffer(1..3)), "step 1 of the schedule reaches outside"),
        (new().recv(0, Part::scratch(0..usize::MAX)), "reaches outside"),
        (new().recv(0, Part::source(0..1)), "writes to the source"),
        (new().copy(one(), Part::scratch(0..2)), "different lengths"),
        (new().combine(one(), one()), "no reduction"),
        (new().copy(one(), Part::scratch(1 << 58..(1 << 58) + 1)), "cannot allocate"),
    ] {
        let group = r.ep.duplicate(&r.world).unwrap();
        let error =
            r.ep.run(Op::schedule(&group, &schedule, &mut [0; 2]).source(&[0])).0.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
