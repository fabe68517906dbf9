//! Scoped, posted and prepared operations, and the ways to wait for them.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

use matchwire::{ErrorKind, Fresh, Layout, Match, Op};

use crate::harness::*;

on_every_provider! {
    a_scope_gives_back_one_borrow_while_others_run: Job::of(2),
    a_scope_reports_a_failure_that_nobody_collected: Job::of(2),
    leaving_a_scope_early_cancels_what_is_left: Job::of(2),
    a_forgotten_ticket_is_still_waited_for: Job::of(2),
    completions_come_once_and_only_to_whoever_asks: Job::of(2),
    a_timeout_leaves_a_posted_operation_running: Job::of(2),
    a_prepared_operation_runs_again_and_again: Job::of(2),
    a_prepared_operation_refuses_misuse_and_can_be_dropped: Job::of(2),
}

const SOON: Duration = Duration::from_millis(2);

fn a_scope_gives_back_one_borrow_while_others_run(mut r: Rank) {
    let (mut first, mut second, mut never) = (vec![0u8; LONG], [0u8; 8], [7u8]);
    let (source, other, from) = (pattern(LONG, 1), r.other, [1, 2, 3].map(|tag| r.from(tag)));
    r.ep.scope(|scope| {
        let late = scope.post(Op::recv(from[1], &mut second))?;
        let never = scope.post(Op::recv(from[2], &mut never))?;
        let early = scope.post(Op::recv(from[0], &mut first))?;
        scope.post(Op::send(other, 1, &source))?;
        assert_eq!(scope.select(&[never.id(), early.id()])?, 1);
        let (result, bytes) = scope.wait(early);
        assert_eq!(result?.len(), LONG);
        bytes[0] ^= 1;
        scope.post(Op::send(other, 2, &bytes[..8]))?;
        scope.wait(late).0?;
        assert!(!scope.is_done(&never));
        assert_eq!(kind_of(scope.select_timeout(&[never.id()], SOON)), ErrorKind::TimedOut);
        scope.cancel(&never);
        Ok(())
    })
    .unwrap();
    assert_eq!((second[0] ^ 1, &second[1..], never), (source[0], &source[1..8], [7]));
    r.barrier();
}

fn a_scope_reports_a_failure_that_nobody_collected(mut r: Rank) {
    let (other, from, mut small) = (r.other, r.from(1), [0u8; 2]);
    let result = r.ep.scope(|scope| {
        scope.post(Op::recv(from, &mut small))?;
        scope.post(Op::send(other, 1, b"abc"))?;
        Ok(())
    });
    assert_eq!((result.unwrap_err().lengths(), &small), (Some((3, 2)), b"ab"));
}

fn leaving_a_scope_early_cancels_what_is_left(mut r: Rank) {
    for panics in [false, true] {
        let (source, mut sink, other, from) = (pattern(LONG, 1), [7u8; 8], r.other, r.from(2));
        r.barrier();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            r.ep.scope_with_error(|scope| -> Result<(), Box<dyn std::error::Error>> {
                scope.post(Op::send(other, 1, &source))?;
                scope.post(Op::recv(from, &mut sink))?;
                if panics { resume_unwind(Box::new(())) } else { Err("early".into()) }
            })
        }));
        assert_eq!(
            outcome.ok().map(|result| result.unwrap_err().to_string()),
            (!panics).then(|| "early".into())
        );
        r.barrier();
        r.ep.send(r.other, 2, &pattern(8, 2)).unwrap();
        r.expect(Match::any(), 8, 2);
        assert_eq!(sink, [7; 8]);
    }
}

#[allow(clippy::forget_non_drop)]
fn a_forgotten_ticket_is_still_waited_for(mut r: Rank) {
    let (source, mut sink, other, from) = (pattern(LONG, 1), vec![0u8; LONG], r.other, r.from(1));
    r.ep.scope(|scope| {
        std::mem::forget(scope.post(Op::recv(from, &mut sink))?);
        std::mem::forget(scope.post(Op::send(other, 1, &source))?);
        Ok(())
    })
    .unwrap();
    assert!(sink == source);
}

fn completions_come_once_and_only_to_whoever_asks(mut r: Rank) {
    assert_eq!(kind_of(r.ep.wait_next()), ErrorKind::InvalidInput);
    assert_eq!(kind_of(r.ep.wait_any(&[])), ErrorKind::InvalidInput);
    let ids =
        [0, 1, 2, 3].map(|tag| r.ep.post(Op::recv(r.from(tag), vec![0u64]).token(tag)).unwrap());
    r.barrier();
    [2, 0, 1].into_iter().for_each(|tag| r.ep.send(r.other, tag, &[tag]).unwrap());
    let mut done = r.ep.wait_any(&[ids[3], ids[1]]).unwrap();
    assert_eq!((done.take_vec::<u32>(), done.take_vec::<u64>()), (None, Some(vec![1])));
    assert_eq!(r.ep.try_wait(ids[0]).unwrap().unwrap().token(), 0);
    assert_eq!(r.ep.poll().unwrap().id(), ids[2]);
    assert!(r.ep.poll().is_none());
    assert_eq!(kind_of(r.ep.try_wait(ids[2])), ErrorKind::InvalidInput);
    r.barrier();
}

fn a_timeout_leaves_a_posted_operation_running(mut r: Rank) {
    let id = r.ep.post(Op::recv(r.from(1), Fresh::<u8>::new())).unwrap();
    assert_eq!(kind_of(r.ep.wait_timeout(id, SOON)), ErrorKind::TimedOut);
    assert_eq!(kind_of(r.ep.wait_any_timeout(&[id], Duration::ZERO)), ErrorKind::TimedOut);
    assert_eq!(kind_of(r.ep.wait_next_timeout(Some(SOON))), ErrorKind::TimedOut);
    r.barrier();
    r.ep.send(r.other, 1, "late").unwrap();
    assert_eq!(r.ep.wait_timeout(id, Duration::MAX).unwrap().take_vec::<u8>().unwrap(), b"late");
}

fn a_prepared_operation_runs_again_and_again(mut r: Rank) {
    for len in [8, LONG] {
        let odd = Layout::strided::<u8>(1, 1, &[(len, 2)]).unwrap();
        let source = r.ep.alloc(len).unwrap();
        let mut send = r.ep.prepare(Op::send(r.other, 1, source)).unwrap();
        let mut recv = r.ep.prepare(Op::recv(r.from(1), odd.over(vec![0u8; 2 * len]))).unwrap();
        for round in 0..4 {
            send.buffer_mut().unwrap().copy_from_slice(&pattern(len, round));
            r.ep.start(&mut recv).unwrap();
            r.ep.start(&mut send).unwrap();
            assert!(send.buffer_mut().is_none());
            r.ep.finish(&mut send).unwrap();
            assert_eq!(r.ep.finish(&mut recv).unwrap().len(), len);
            assert!(recv.buffer_mut().unwrap().iter().skip(1).step_by(2).eq(&pattern(len, round)));
        }
        assert_eq!(send.into_buffer().unwrap().len(), len);
    }
}

fn a_prepared_operation_refuses_misuse_and_can_be_dropped(mut r: Rank) {
    assert!(r.ep.prepare(Op::recv(r.from(1), Fresh::<u8>::new())).is_err());
    let mut recv = r.ep.prepare(Op::recv(r.from(1), vec![7u8; 8])).unwrap();
    assert_eq!(kind_of(r.ep.finish(&mut recv)), ErrorKind::InvalidInput);
    r.ep.start(&mut recv).unwrap();
    assert_eq!(kind_of(r.ep.start(&mut recv)), ErrorKind::InvalidInput);
    assert_eq!(kind_of(r.ep.finish_timeout(&mut recv, SOON)), ErrorKind::TimedOut);
    r.ep.cancel_prepared(&recv);
    assert_eq!(kind_of(r.ep.finish(&mut recv)), ErrorKind::Cancelled);
    r.ep.start(&mut recv).unwrap();
    drop(recv);
    r.barrier();
    r.ep.send(r.other, 1, &pattern(8, 1)).unwrap();
    r.expect(r.from(1), 8, 1);
}
