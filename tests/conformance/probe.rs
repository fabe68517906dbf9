//! Probe and claim.

use std::time::Duration;

use matchwire::{ErrorKind, Fresh, Level, Match, Op};

use crate::harness::*;

on_every_provider! {
    a_probe_reports_what_a_receive_would_take: Job::of(2),
    a_claim_hides_its_message_until_it_is_received: Job::of(2),
    a_dropped_claim_discards_its_message_and_releases_the_sender: Job::of(2),
}

fn a_probe_reports_what_a_receive_would_take(mut r: Rank) {
    assert_eq!(
        kind_of(r.ep.probe_timeout(Match::any(), Duration::from_millis(2))),
        ErrorKind::TimedOut
    );
    r.barrier();
    for (tag, len) in [(1, LONG), (2, SHORT)] {
        r.ep.post(Op::send(r.other, tag, pattern(len, tag)).data(tag + 10)).unwrap();
    }
    assert_eq!(r.ep.probe(r.from(2)).unwrap().len(), SHORT);
    for (tag, len) in [(1, LONG), (2, SHORT)] {
        let seen = r.ep.probe(Match::any()).unwrap();
        assert_eq!((seen.data(), r.ep.try_probe(Match::any()).unwrap()), (tag + 10, Some(seen)));
        assert_eq!(r.expect(Match::any(), len, tag), seen);
    }
    r.barrier();
}

fn a_claim_hides_its_message_until_it_is_received(mut r: Rank) {
    for peer in [r.other, r.ep.me()] {
        for len in [SHORT, LONG] {
            let selector = Match::tag(1).from(peer);
            let first =
                r.ep.post(Op::send(peer, 1, pattern(len, 1)).until(Level::Matched)).unwrap();
            r.ep.send(peer, 1, &pattern(8, 2)).unwrap();
            let claim = r.ep.claim(selector).unwrap();
            assert_eq!(claim.envelope().len(), len);
            r.expect(selector, 8, 2);
            r.barrier();
            assert!(r.ep.try_wait(first).unwrap().is_none(), "a claim is not a receive");
            r.barrier();
            let (result, bytes) = r.ep.run(Op::recv_claimed(claim, Fresh::<u8>::new()));
            assert!(result.is_ok() && bytes == pattern(len, 1));
            r.ep.wait(first).unwrap().result().unwrap();
        }
    }
}

fn a_dropped_claim_discards_its_message_and_releases_the_sender(mut r: Rank) {
    for peer in [r.other, r.ep.me()] {
        for len in [SHORT, LONG] {
            let send = r.ep.post(Op::send(peer, 1, pattern(len, 1)).until(Level::Matched)).unwrap();
            drop(r.ep.claim(Match::tag(1).from(peer)).unwrap());
            r.ep.wait(send).unwrap().result().unwrap();
        }
    }
    r.barrier();
    assert_eq!(r.ep.try_probe(Match::any()).unwrap(), None);
}
