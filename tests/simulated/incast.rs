//! Senders that flood a receiver are made to hold their messages, any of which can still be had.

use matchwire::{ErrorKind, Match, Op};

use crate::harness::{simulation::run_seeds, *};

const SENDERS: usize = 4;
const EACH: u64 = 150;

fn job() -> Job {
    let mut job = Job::of(1 + SENDERS).set("unexpected_budget", "0").seeds(12);
    job.header_limit = 20;
    job
}

/// Returns on rank 0 once the flood has stopped, and on the others when they may end.
fn flood(r: &mut Rank) {
    if r.rank > 0 {
        let root = r.world.peer(0);
        (0..EACH).for_each(|tag| _ = r.ep.post(Op::send(root, tag, vec![tag]).data(tag)).unwrap());
        return;
    }
    (0..20).for_each(|_| r.nap());
    // Beyond the limit, each sender has a light share and one window.
    assert!(r.ep.statistics().total().unexpected() <= 20 + SENDERS * (16 + 8));
}

#[test]
fn a_flood_is_received_in_any_order_from_senders_that_are_leaving_simulated() {
    run_seeds(&job(), |mut r| {
        flood(&mut r);
        for tag in (0..EACH).rev().take_while(|_| r.rank == 0) {
            let mut word = [0u64];
            let (first, second) = (r.world.peer(1), r.world.peer(2));
            assert_eq!(r.ep.probe(Match::tag(tag).from(first)).unwrap().data(), tag);
            r.ep.recv(Match::tag(tag).from(first), &mut word).unwrap();
            assert_eq!(word, [tag]);
            let claim = r.ep.claim(Match::tag(tag).from(second)).unwrap();
            assert_eq!(r.ep.run(Op::recv_claimed(claim, vec![0u64])).1, [tag]);
            for _ in 2..SENDERS {
                assert_eq!(r.ep.recv_vec::<u64>(Match::tag(tag)).unwrap().0, [tag]);
            }
        }
    });
}

#[test]
fn a_receive_that_none_of_a_leaving_senders_messages_matches_fails_simulated() {
    run_seeds(&job(), |mut r| {
        flood(&mut r);
        if r.rank == 0 {
            // It is among the tags by which the senders sum up what they hold.
            let absent = Match::tag(EACH + 1);
            let outcome = match r.seed % 4 {
                0 => r.ep.recv(absent.from(r.other), &mut [0u64]),
                1 => r.ep.recv(absent, &mut [0u64]),
                2 => r.ep.probe(absent.from(r.other)),
                _ => r.ep.probe(absent),
            };
            assert_eq!(kind_of(outcome), ErrorKind::PeerLost);
        }
    });
}
