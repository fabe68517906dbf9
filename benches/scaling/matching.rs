//! Many receives, masks, unexpected messages and claims, on an endpoint that sends to itself.

use std::time::Duration;

use matchwire::{Endpoint, Match, Op, OpId, Result};

use crate::{BUSY, Order, Row, open, shuffled, timed};

/// Gives the receive numbered `n` its selector. Each takes the message with `tag(n)`, and no other.
type Selector = fn(u64) -> Match;

/// The low half is left to masks and to busy traffic.
fn tag(n: u64) -> u64 {
    (n + 1) << 32
}

fn exact(n: u64) -> Match {
    Match::tag(tag(n))
}

fn masked(n: u64) -> Match {
    Match::tag(tag(n)).ignore(n)
}

pub fn rows() -> Vec<Row> {
    let mut rows = vec![Row::growing("claims/received", 5_000, |n| claims(n, true))];
    rows.push(Row::growing("claims/dropped", 5_000, |n| claims(n, false)));
    for (kind, selector) in [("receives", exact as Selector), ("masks", masked)] {
        for (how, order) in Order::ALL {
            let name = format!("{kind}/posted/{how}");
            rows.push(Row::growing(&name, 10_000, move |n| posted(n, selector, order)));
            let name = format!("{kind}/unexpected/{how}");
            rows.push(Row::growing(&name, 10_000, move |n| unexpected(n, selector, order)));
        }
        let name = format!("{kind}/cancelled");
        rows.push(Row::growing(&name, 10_000, move |n| cancelled(n, selector)));
        for (how, tags) in [("one-tag", 1), ("changing-tag", BUSY)] {
            let name = format!("idle-{kind}/{how}");
            rows.push(Row::beside(&name, 30_000, move |n| beside_receives(n, selector, tags)));
        }
    }
    for (how, masks) in [("one-mask", 1), ("changing-mask", BUSY)] {
        let name = format!("idle-messages/{how}");
        rows.push(Row::beside(&name, 30_000, move |n| beside_messages(n, masks)));
    }
    rows
}

fn post_receives(ep: &mut Endpoint, count: u64, selector: Selector) -> Result<Vec<OpId>> {
    (0..count).map(|n| Ok(ep.post(Op::recv(selector(n), vec![0u8]))?)).collect()
}

fn send_messages(ep: &mut Endpoint, count: u64) -> Result<()> {
    (0..count).try_for_each(|n| ep.send(ep.me(), tag(n), &[0u8]))
}

fn posted(count: u64, selector: Selector, order: Order) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        post_receives(&mut ep, count, selector)?;
        // A message that matches nothing has the whole queue searched.
        ep.send(ep.me(), u64::MAX, &[0u8])?;
        for n in order.arrange(0..count) {
            ep.send(ep.me(), tag(n), &[0u8])?;
            ep.wait_next()?.result()?;
        }
        Ok(())
    })
}

fn unexpected(count: u64, selector: Selector, order: Order) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        send_messages(&mut ep, count)?;
        for n in order.arrange(0..count) {
            ep.recv(selector(n), &mut [0u8])?;
        }
        Ok(())
    })
}

fn cancelled(count: u64, selector: Selector) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        for id in shuffled(post_receives(&mut ep, count, selector)?) {
            ep.cancel(id);
            assert!(ep.wait(id)?.result().is_err());
        }
        Ok(())
    })
}

fn claims(count: u64, are_received: bool) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        send_messages(&mut ep, count)?;
        for claim in shuffled((0..count).map(|n| ep.claim(exact(n)))) {
            let claim = claim?;
            if are_received {
                ep.run(Op::recv_claimed(claim, &mut [0u8])).0?;
            }
        }
        ep.progress();
        Ok(())
    })
}

/// Times `BUSY` calls of `exchange`, after enough of them to have built any index.
fn busy(mut exchange: impl FnMut(u64) -> Result<()>) -> Result<Duration> {
    (0..100).try_for_each(&mut exchange)?;
    timed(|| (0..BUSY).try_for_each(exchange))
}

fn beside_receives(idle: u64, selector: Selector, tags: u64) -> Result<Duration> {
    let mut ep = open()?;
    post_receives(&mut ep, idle, selector)?;
    busy(|turn| {
        let id = ep.post(Op::recv(Match::tag(turn % tags), vec![0u8]))?;
        ep.send(ep.me(), turn % tags, &[0u8])?;
        ep.wait(id)?.result().map(drop)
    })
}

fn beside_messages(idle: u64, masks: u64) -> Result<Duration> {
    let mut ep = open()?;
    send_messages(&mut ep, idle)?;
    busy(|turn| {
        ep.send(ep.me(), turn, &[0u8])?;
        ep.recv(Match::tag(turn).ignore(turn % masks), &mut [0u8]).map(drop)
    })
}
