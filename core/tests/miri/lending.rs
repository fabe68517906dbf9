//! Buffers lent to an endpoint that has no provider and sends to itself, and how they come back.

use std::{
    io::{IoSlice, IoSliceMut},
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use matchwire_core::{
    CountUnit, Endpoint, ErrorKind, Layout, Level, Match, Op, Result, Slices, SlicesMut,
    setup::{AnyProvider, Config, Host, Setup},
};
use matchwire_transport::{
    Budget, Connector, ConnectorEvent, EndpointId,
    wireup::{Admission, Secret},
};

const EAGER_LIMIT: usize = 64;
/// A message that is copied when it is sent, and one that waits for its receive.
const LENGTHS: [usize; 2] = [24, 4 * EAGER_LIMIT];

struct Alone;

impl Host for Alone {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn yield_now(&mut self) {}

    fn sleep(&mut self, _: &[AnyProvider], timeout: Option<Duration>, _: Duration) {
        std::thread::sleep(timeout.expect("nothing could end this wait"));
    }
}

impl Connector for Alone {
    fn route(&self) -> Vec<u8> {
        Vec::new()
    }

    fn set_waker(&mut self, _: Box<dyn Fn() + Send + Sync>) {}

    fn connect(&mut self, _: EndpointId, _: &[u8]) -> Result<(), String> {
        Err("it has no provider".to_owned())
    }

    fn poll(&mut self) -> Option<ConnectorEvent> {
        None
    }
}

fn open() -> Endpoint {
    let unexpected_budget = 1 << 20;
    let setup = Setup {
        config: Config { eager_limit: EAGER_LIMIT, unexpected_budget, ..Config::default() },
        admission: Admission {
            id: EndpointId { job: 1, rank: 0 },
            secret: Secret::new(b"alone"),
            budget: Budget::new(unexpected_budget),
        },
        size: 1,
        directory: None,
        providers: Vec::new(),
        connector: Box::new(Alone),
        host: Box::new(Alone),
    };
    Endpoint::open(setup).unwrap().0
}

fn counting(len: usize) -> Vec<u8> {
    (0..len).map(|n| n as u8).collect()
}

/// Checks that no receive is left to take a message with tag 1, which would land in freed memory.
fn assert_nothing_is_posted(ep: &mut Endpoint) -> Result<()> {
    ep.send(ep.me(), 1, &[7u8; 8])?;
    assert!(ep.try_probe(Match::tag(1))?.is_some());
    assert_eq!(ep.recv_vec::<u8>(Match::tag(1))?.0, [7; 8]);
    Ok(())
}

#[test]
fn owned_buffers_come_back_whichever_side_is_posted_first() -> Result<()> {
    let mut ep = open();
    for len in LENGTHS {
        for is_expected in [false, true] {
            let post_receive = |ep: &mut Endpoint| -> Result<_> {
                Ok(ep.post(Op::recv(Match::tag(1), vec![0u8; len]))?)
            };
            let early = is_expected.then(|| post_receive(&mut ep));
            let send = ep.post(Op::send(ep.me(), 1, counting(len)))?;
            let receive = early.unwrap_or_else(|| post_receive(&mut ep))?;
            assert_eq!(ep.wait(receive)?.take_vec(), Some(counting(len)));
            assert_eq!(ep.wait(send)?.take_vec(), Some(counting(len)));
        }
    }
    Ok(())
}

#[test]
fn receives_stay_valid_while_the_request_table_grows() -> Result<()> {
    let mut ep = open();
    let me = ep.me();
    let mut sinks = [[0u64]; 100];
    ep.scope(|scope| {
        for (tag, sink) in (0..).zip(&mut sinks) {
            _ = scope.post(Op::recv(Match::tag(tag), sink))?;
        }
        (0..100).rev().try_for_each(|tag| scope.post(Op::send(me, tag, vec![tag])).map(drop))
    })?;
    assert!(sinks.into_iter().eq((0..100).map(|tag| [tag])));
    Ok(())
}

#[test]
fn a_layout_and_slices_touch_only_their_own_bytes() -> Result<()> {
    let mut ep = open();
    let me = ep.me();
    let pieces = Layout::pieces::<u8>([1..3, 5..8])?;
    let mut sink = [0u8; 9];
    let parts = [IoSlice::new(&[1, 2, 3]), IoSlice::new(&[]), IoSlice::new(&[4, 5])];
    let send = Op::send(me, 1, Slices::new(&parts));
    ep.send_recv(send, Op::recv(Match::tag(1), pieces.over(&mut sink)))?;
    assert_eq!(sink, [0, 1, 2, 0, 0, 3, 4, 5, 0]);

    let mut head = [0u8; 1];
    let mut tail = [0u8; 4];
    let mut parts = [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)];
    ep.send(me, 1, pieces.over(&sink))?;
    ep.recv(Match::tag(1), SlicesMut::new(&mut parts))?;
    assert_eq!((head, tail), ([1], [2, 3, 4, 5]));
    Ok(())
}

#[test]
fn a_message_that_is_too_long_stays_inside_its_buffer() -> Result<()> {
    let mut ep = open();
    for len in LENGTHS {
        ep.post(Op::send(ep.me(), 1, counting(len)))?;
        let error = ep.recv(Match::tag(1), &mut vec![0u8; len - 1][..]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Truncated);
    }
    Ok(())
}

#[test]
fn a_scope_that_panics_leaves_no_borrowed_buffer_posted() -> Result<()> {
    let mut ep = open();
    let mut sink = vec![0u8; 8];
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        ep.scope(|scope| -> Result<()> {
            _ = scope.post(Op::recv(Match::tag(1), &mut sink[..]))?;
            panic!("on purpose");
        })
    }));
    assert!(outcome.is_err());
    drop(sink);
    assert_nothing_is_posted(&mut ep)
}

#[test]
fn a_receive_that_times_out_or_is_cancelled_is_withdrawn() -> Result<()> {
    let mut ep = open();
    assert!(ep.recv_timeout(Match::tag(1), &mut vec![0u8; 8][..], Duration::ZERO).is_err());
    assert_nothing_is_posted(&mut ep)?;
    let receive = ep.post(Op::recv(Match::tag(1), vec![0u8; 8]))?;
    ep.cancel(receive);
    assert_eq!(ep.wait(receive)?.result().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_nothing_is_posted(&mut ep)
}

#[test]
fn a_cancelled_send_is_never_read_again() -> Result<()> {
    let mut ep = open();
    for len in LENGTHS {
        let send = ep.post(Op::send(ep.me(), 1, counting(len)).until(Level::Matched))?;
        ep.cancel(send);
        assert_eq!(ep.wait(send)?.result().unwrap_err().kind(), ErrorKind::Cancelled);
        assert!(ep.try_probe(Match::any())?.is_none());
    }
    Ok(())
}

#[test]
fn a_prepared_receive_is_reused_and_then_dropped_while_it_is_posted() -> Result<()> {
    let mut ep = open();
    let mut receive = ep.prepare(Op::recv(Match::tag(1), vec![0u8; 8]))?;
    for round in 0..3 {
        ep.start(&mut receive)?;
        ep.send(ep.me(), 1, &[round; 8])?;
        ep.finish(&mut receive)?;
        assert_eq!(receive.buffer(), Some(&vec![round; 8]));
    }
    ep.start(&mut receive)?;
    drop(receive);
    ep.progress();
    assert_nothing_is_posted(&mut ep)
}

#[test]
fn a_triggered_send_keeps_its_buffer_until_it_starts() -> Result<()> {
    let mut ep = open();
    let gate = ep.alloc_counter(CountUnit::Operations);
    ep.post(Op::send(ep.me(), 1, counting(8)).after(gate, 1))?;
    assert!(ep.try_probe(Match::any())?.is_none());
    ep.run(Op::increment(gate, 1)).0?;
    assert_eq!(ep.recv_vec::<u8>(Match::tag(1))?.0, counting(8));
    Ok(())
}

#[test]
fn closing_gives_back_the_buffers_that_are_still_posted() -> Result<()> {
    let mut ep = open();
    ep.post(Op::recv(Match::tag(1), counting(8)))?;
    let mut completions = ep.close(Duration::ZERO)?;
    assert_eq!(completions.len(), 1);
    assert_eq!(completions[0].take_vec(), Some(counting(8)));
    Ok(())
}
