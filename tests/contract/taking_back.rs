//! Once a long transfer's buffer is back with its owner, nothing reads or writes it, wherever its peer had stopped.

use std::time::Duration;

use matchwire::{Op, Result};

use crate::harness::*;

on_every_provider! {
    a_sink_that_is_back_is_written_no_more: job(),
    a_source_that_is_back_is_read_no_more: job(),
}

const LEN: usize = 300_000;
/// The peer stops after each of these numbers of passes.
const STOPS: [usize; 6] = [0, 1, 2, 4, 8, 24];
const SOON: Duration = Duration::from_millis(20);

/// The pieces are short, so that a message has several.
fn job() -> Job {
    Job::of(2).set("register_from", "8k").set("grace", "0s").seeds(12)
}

fn rounds() -> impl Iterator<Item = (u64, usize, bool)> {
    (0..)
        .zip(STOPS.into_iter().flat_map(|passes| [(passes, false), (passes, true)]))
        .map(|(round, (passes, is_timed))| (round, passes, is_timed))
}

/// Makes some passes, and then none until the other rank has its buffer back.
fn stop_after(r: &mut Rank, passes: usize, round: u64) {
    for _ in 0..passes {
        r.stage.pause();
        r.ep.progress();
    }
    r.stage.await_flag(&format!("back-{round}"));
}

/// Makes progress in a scope for a while, and then leaves that with an error.
fn give_up(scope: &mut matchwire::Scope<'_, '_>, other: matchwire::Peer) -> Result<()> {
    let never = scope.post(Op::recv(matchwire::Match::tag(99).from(other), Vec::<u8>::new()))?;
    scope.select_timeout(&[never.id()], SOON).map(drop)
}

fn a_sink_that_is_back_is_written_no_more(mut r: Rank) {
    for (round, passes, is_timed) in rounds() {
        r.barrier();
        if r.rank == 0 {
            let id = r.ep.post(Op::send(r.other, 1, pattern(LEN, round))).unwrap();
            stop_after(&mut r, passes, round);
            r.ep.wait(id).unwrap().result().unwrap();
            r.ep.send(r.other, 1, &NOTHING).unwrap();
            continue;
        }
        let (mut sink, selector, other) = (vec![0u8; LEN], r.from(1), r.other);
        let may_have_it = if is_timed {
            r.ep.run_timeout(Op::recv(selector, &mut sink[..]), SOON).0.is_ok()
        } else {
            r.ep.scope(|scope| {
                scope.post(Op::recv(selector, &mut sink[..])).and_then(|_| give_up(scope, other))
            })
            .is_err()
        };
        let was_whole = sink == pattern(LEN, round);
        sink.fill(0xa5);
        r.stage.raise(&format!("back-{round}"));
        let next = r.ep.recv_vec::<u8>(selector).unwrap().0;
        if next.is_empty() {
            assert!(may_have_it && was_whole);
        } else {
            assert!(next == pattern(LEN, round));
            r.expect(selector, 0, 0);
        }
        assert!(sink.iter().all(|&byte| byte == 0xa5));
    }
}

fn a_source_that_is_back_is_read_no_more(mut r: Rank) {
    for (round, passes, is_timed) in rounds() {
        r.barrier();
        if r.rank == 1 {
            let id = r.ep.post(Op::recv(r.from(1), vec![0u8; LEN])).unwrap();
            stop_after(&mut r, passes, round);
            let mut completion = r.ep.wait(id).unwrap();
            if !completion.result().unwrap().is_empty() {
                assert!(completion.take_vec::<u8>().unwrap() == pattern(LEN, round));
                r.expect(r.from(1), 0, 0);
            }
            continue;
        }
        let (mut source, other) = (pattern(LEN, round), r.other);
        if is_timed {
            let _either = r.ep.run_timeout(Op::send(other, 1, &source[..]), SOON).0;
        } else {
            r.ep.scope(|scope| {
                scope.post(Op::send(other, 1, &source[..])).and_then(|_| give_up(scope, other))
            })
            .unwrap_err();
        }
        source.fill(0xa5);
        r.stage.raise(&format!("back-{round}"));
        r.ep.send(other, 1, &NOTHING).unwrap();
    }
    r.barrier();
}
