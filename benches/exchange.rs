//! Does 8-byte operations between two endpoints in one thread, for an instruction counter to watch.
//!
//! usage: exchange [send|window|put|get|fetch-add] [COUNT]
//!
//! Nothing is waited for before it has arrived, so no instruction is spent on waiting. Run it under
//! callgrind with `--toggle-collect=exchange::counted`, and divide by the number that it prints.

use std::{hint::black_box, thread::sleep, time::Duration};

use matchwire::{Atomics, Builder, Endpoint, Match, Op, Peer, Result, Rights, Sharing};

const WINDOW: usize = 64;
/// Enough for an emulated network to deliver a message.
const PAUSE: Duration = Duration::from_millis(1);
const MOST_PAUSES: u32 = 30_000;

struct Side {
    ep: Endpoint,
    other: Peer,
    /// Whether a message has arrived when its send returns.
    is_instant: bool,
}

fn connect() -> Result<[Side; 2]> {
    let open = || Builder::new().secret("exchange").set("wait", "spin").open();
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    for _ in 0..MOST_PAUSES {
        a.watch(to_b)?;
        b.watch(to_a)?;
        if let Some(provider) = a.provider(to_b).and(b.provider(to_a)) {
            let is_instant = provider == "shm";
            return Ok([(a, to_b), (b, to_a)].map(|(ep, other)| Side { ep, other, is_instant }));
        }
        sleep(PAUSE);
    }
    panic!("the endpoints did not connect");
}

fn let_arrive(is_instant: bool) {
    if !is_instant {
        sleep(PAUSE);
    }
}

fn pass(from: &mut Side, to: &mut Side, out: &[u8], into: &mut [u8]) -> Result<()> {
    from.ep.send(from.other, 1, out)?;
    let_arrive(from.is_instant);
    to.ep.recv(Match::tag(1).from(to.other), into).map(drop)
}

/// As in `matchwire bench rate`: posted receives, posted sends, and one acknowledgement.
fn window(from: &mut Side, to: &mut Side, out: &[u8], into: &mut [Vec<u8>]) -> Result<()> {
    to.ep.scope(|receives| {
        for sink in into {
            receives.post(Op::recv(Match::tag(2).from(to.other), &mut sink[..]))?;
        }
        from.ep.scope(|sends| {
            for _ in 0..WINDOW {
                sends.post(Op::send(from.other, 2, out))?;
            }
            Ok(())
        })?;
        let_arrive(from.is_instant);
        Ok(())
    })?;
    pass(to, from, &[], &mut [])
}

#[inline(never)]
fn repeat(steps: usize, step: &mut impl FnMut() -> Result<()>) -> Result<()> {
    (0..steps).try_for_each(|_| step())
}

/// It keeps a frame of its own, by which callgrind knows what to count.
#[inline(never)]
fn counted(steps: usize, step: &mut impl FnMut() -> Result<()>) -> Result<()> {
    black_box(repeat(steps, step))
}

/// A step has `each` operations. As many steps come first, so that tables have grown.
fn measure(count: usize, each: usize, mut step: impl FnMut() -> Result<()>) -> Result<usize> {
    let steps = count.div_ceil(each);
    repeat(steps, &mut step)?;
    counted(steps, &mut step).map(|()| steps * each)
}

fn main() -> Result<()> {
    let count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100);
    let kind = std::env::args().nth(1).unwrap_or_default();
    let [mut a, mut b] = connect()?;
    let segment = b.ep.alloc_segment(8, Sharing::new().atomics(Atomics::AddAndCompare))?;
    let remote = a.ep.attach(&b.ep.grant(&segment, .., Rights::ALL)?)?;
    // The compiler does not know the lengths, as in most programs.
    let (out, mut into) = black_box((vec![7u8; 8], vec![vec![0u8; 8]; WINDOW]));
    let done = match kind.as_str() {
        "window" => measure(count, WINDOW, || window(&mut a, &mut b, &out, &mut into)),
        "put" => measure(count, 1, || a.ep.put(remote.at(0), &out[..])),
        "get" => measure(count, 1, || a.ep.get(remote.at(0), &mut into[0][..])),
        "fetch-add" => measure(count, 1, || a.ep.fetch_add(remote.at(0), 1u64).map(drop)),
        _ => measure(count, 2, || {
            pass(&mut a, &mut b, &out, &mut into[0])?;
            pass(&mut b, &mut a, &out, &mut into[0])
        }),
    }?;
    println!("{done} operations after as many to warm up; one side's totals:");
    println!("{}", a.ep.statistics());
    Ok(())
}
