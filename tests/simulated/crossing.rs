//! Sets the results of matching beside those of a plain list, while adverts, wants, messages and cancels cross.
//!
//! Once the cancelled ones are left out, the receives in their order each take the first message that they match and
//! that no earlier one took, whatever the timing.

use fastrand::Rng;
use matchwire::{
    Buf, Channel, Completion, Envelope, ErrorKind, Level, Match, Op, OpId, insight::Protocol,
};

use crate::harness::{simulation::run_seeds, *};

const STEPS: usize = 120;
const TAGS: u64 = 4;
const ROOM: usize = 3000;
const REPORTS: Channel = Channel::new(7);

fn job() -> Job {
    Job::of(2).set("eager_limit", "256").set("register_from", "600").seeds(150)
}

#[test]
fn receives_that_are_sent_ahead_match_as_a_plain_list_does_simulated() {
    run_seeds(&job(), play);
    assert!(WRITTEN.get() > 0 || std::env::var_os("SUITE_SEED").is_some());
}

#[test]
fn messages_that_are_held_match_as_a_plain_list_does_simulated() {
    for header_limit in [0, 3] {
        let mut job = job().set("unexpected_budget", "4k");
        job.header_limit = header_limit;
        run_seeds(&job, play);
    }
}

thread_local! {
    static WRITTEN: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// A message's tag and length, by its number, which is also its header data.
fn message(seed: u64, number: u64) -> (u64, usize) {
    let mut rng = Rng::with_seed(seed << 16 | number);
    (rng.u64(..TAGS), [0, 100, 257, 1000, 2000, ROOM, ROOM + 1][rng.usize(..7)])
}

fn play(mut r: Rank) {
    let mut rng = Rng::with_seed(2 * r.seed + r.rank as u64);
    if r.seed.is_multiple_of(2) {
        r.barrier();
    }
    if r.rank == 0 { send(&mut r, &mut rng) } else { receive(&mut r, &mut rng) }
}

fn dawdle(r: &mut Rank, rng: &mut Rng) {
    match rng.u8(..12) {
        0 => r.stage.pause(),
        1 => r.nap(),
        2..6 => _ = r.ep.progress(),
        _ => {}
    }
}

fn send(r: &mut Rank, rng: &mut Rng) {
    let mut sends = Vec::new();
    for number in 0..STEPS as u64 {
        let (tag, len) = message(r.seed, number);
        let bytes = pattern(len, number);
        let level = [Level::Reusable, Level::Delivered, Level::Matched][rng.usize(..3)];
        sends.push(if rng.bool() {
            let source = r.registered(&bytes);
            r.ep.post(Op::send(r.other, tag, source).data(number).until(level)).unwrap()
        } else {
            r.ep.post(Op::send(r.other, tag, bytes).data(number).until(level)).unwrap()
        });
        if rng.u8(..8) == 0 {
            r.ep.cancel(sends[rng.usize(sends.len().saturating_sub(4)..sends.len())]);
        }
        dawdle(r, rng);
    }
    let is_delivered = |id| match r.ep.wait(id).unwrap().result() {
        Ok(_) => 1u8,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
            0
        }
    };
    let delivered = Vec::from_iter(sends.into_iter().map(is_delivered));
    r.ep.run(Op::send(r.other, 0, delivered).channel(REPORTS).until(Level::Matched)).0.unwrap();
}

struct Receive {
    tag: u64,
    ignore: u64,
    id: OpId,
    /// The message that a probe found for it.
    probed: Option<u64>,
}

fn receive(r: &mut Rank, rng: &mut Rng) {
    let mut receives = Vec::<Receive>::new();
    // In some runs the messages come first.
    (0..[0, 0, 30][rng.usize(..3)]).for_each(|_| r.nap());
    for _ in 0..STEPS {
        let (tag, ignore) = (rng.u64(..TAGS), [0, 0, 0, 1, 2, u64::MAX][rng.usize(..6)]);
        let any_source = Match::tag(tag).ignore(ignore);
        let selector = if rng.u8(..8) == 0 { any_source } else { any_source.from(r.other) };
        let sink = r.ep.alloc(ROOM).unwrap();
        let kind = rng.u8(..12);
        let tries = rng.usize(1..40);
        let probed =
            (0..tries).take_while(|_| kind == 0).find_map(|_| r.ep.try_probe(selector).unwrap());
        let claim =
            (0..tries).take_while(|_| kind == 1).find_map(|_| r.ep.try_claim(selector).unwrap());
        let id = match claim {
            Some(claim) => r.ep.post(Op::recv_claimed(claim, sink)).unwrap(),
            None if kind == 2 => r.ep.post(Op::recv(selector, vec![0u8; ROOM])).unwrap(),
            None => r.ep.post(Op::recv(selector, sink)).unwrap(),
        };
        receives.push(Receive { tag, ignore, id, probed: probed.map(|envelope| envelope.data()) });
        if rng.u8(..6) == 0 {
            r.ep.cancel(receives[rng.usize(receives.len().saturating_sub(4)..receives.len())].id);
        }
        dawdle(r, rng);
    }
    let report = r.ep.post(Op::recv(Match::any().channel(REPORTS), vec![0u8; STEPS])).unwrap();
    for _ in 0..STEPS {
        let sink = r.ep.alloc(ROOM).unwrap();
        let id = r.ep.post(Op::recv(Match::any().from(r.other), sink)).unwrap();
        receives.push(Receive { tag: 0, ignore: u64::MAX, id, probed: None });
    }
    let delivered = r.ep.wait(report).unwrap().take_vec::<u8>().unwrap();
    let mut left =
        Vec::from_iter((0..STEPS as u64).filter(|&number| delivered[number as usize] == 1));
    for Receive { tag, ignore, id, probed } in receives {
        r.ep.cancel(id);
        let Some(number) = checked(r.seed, r.ep.wait(id).unwrap()) else { continue };
        let first =
            left.iter().position(|&number| (message(r.seed, number).0 ^ tag) & !ignore == 0);
        assert_eq!(Some(number), first.map(|position| left.remove(position)));
        assert!(probed.is_none_or(|probed| probed == number || delivered[probed as usize] == 0));
    }
    assert_eq!(left, [0; 0]);
    WRITTEN.set(WRITTEN.get() + r.ep.statistics().total().received(Protocol::Written).count);
}

/// The number of a receive's message, whose bytes are right, unless it has none.
fn checked(seed: u64, mut completion: Completion) -> Option<u64> {
    let result = completion.result();
    let envelope: Envelope = match &result {
        Ok(envelope) => *envelope,
        Err(error) if error.kind() == ErrorKind::Truncated => error.envelope().unwrap(),
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLost), "{error}");
            return None;
        }
    };
    let (tag, len) = message(seed, envelope.data());
    assert_eq!((envelope.tag().bits(), envelope.len(), result.is_ok()), (tag, len, len <= ROOM));
    let sink = completion
        .take_buf()
        .map(|buf: Buf| buf.to_vec())
        .or_else(|| completion.take_vec())
        .unwrap();
    let kept = len.min(ROOM);
    assert!(
        sink[..kept] == pattern(len, envelope.data())[..kept]
            && sink[kept..].iter().all(|&byte| byte == 0)
    );
    Some(envelope.data())
}

#[test]
fn a_receive_that_is_dropped_once_its_sender_has_claimed_it_gives_its_message_back_simulated() {
    run_seeds(&job().seeds(24), |mut r| {
        r.barrier();
        if r.rank == 0 {
            r.expect(r.from(2), 0, 0);
            let id = r.ep.post(Op::send(r.other, 1, pattern(ROOM, 1))).unwrap();
            (0..5).for_each(|_| r.nap());
            r.stage.raise("sent");
            r.ep.wait(id).unwrap().result().unwrap();
            return;
        }
        let (sink, counter) =
            (r.ep.alloc(ROOM).unwrap(), r.ep.alloc_counter(matchwire::CountUnit::Operations));
        let mut receive = r.ep.prepare(Op::recv(r.from(1), sink).report_to(counter)).unwrap();
        r.ep.start(&mut receive).unwrap();
        r.ep.send(r.other, 2, &NOTHING).unwrap();
        r.stage.await_flag("sent");
        drop(receive);
        r.expect(r.from(1), ROOM, 1);
    });
}
