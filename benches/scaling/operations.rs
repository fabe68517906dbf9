//! Many operations that are open at once, in each way of running them but async.

use std::time::Duration;

use matchwire::{CountUnit, Endpoint, Level, Match, Op, OpId, Result, Sharing};

use crate::{Row, clients::Pair, open, shuffled, timed};

/// Above the eager limit, so that a send stays open until it is received.
const LONG: usize = 20 << 10;
/// How many operations one call of `wait_any` or `select` is given, since each call reads them all.
const CHOICES: usize = 16;

pub fn rows() -> Vec<Row> {
    vec![
        Row::growing("sends/open/received", 2_000, sends_received),
        Row::growing("sends/open/cancelled", 2_000, sends_cancelled),
        Row::growing("sends/open/peer-leaves", 2_000, sends_failed),
        Row::growing("sends/to-itself/received", 10_000, own_sends_received),
        Row::growing("sends/to-itself/cancelled", 10_000, own_sends_cancelled),
        Row::growing("timeouts/receives", 2_000, receives_timed_out),
        Row::growing("timeouts/sends", 500, sends_timed_out),
        Row::growing("timeouts/matched-sends/one-tag", 1_000, |n| sends_withdrawn(n, 1)),
        Row::growing("timeouts/matched-sends/a-tag-each", 1_000, |n| sends_withdrawn(n, n)),
        Row::growing("counters/one-each", 10_000, counters),
        Row::growing("triggered/on-one-counter", 10_000, |n| triggered(n, false)),
        Row::growing("triggered/cancelled", 10_000, |n| triggered(n, true)),
        Row::growing("triggered/chain", 10_000, chain),
        Row::growing("prepared/finished", 10_000, |n| prepared(n, true)),
        Row::growing("prepared/dropped", 10_000, |n| prepared(n, false)),
        Row::growing("scope/select", 10_000, selected),
        Row::growing("scope/small-scopes", 10_000, small_scopes),
        Row::growing("wait_any", 10_000, awaited_in_groups),
    ]
}

fn post_long_sends(pair: &mut Pair, count: u64) -> Result<Vec<OpId>> {
    let payload = pair.server.alloc(LONG)?.freeze();
    let mut ids = Vec::new();
    for tag in 0..count {
        ids.push(pair.server.post(Op::send(pair.to_client, tag, payload.clone()))?);
        pair.client.progress();
    }
    Ok(ids)
}

fn sends_received(count: u64) -> Result<Duration> {
    let mut pair = Pair::new()?;
    timed(|| {
        let sends = post_long_sends(&mut pair, count)?;
        for (tag, send) in shuffled((0..count).zip(sends)) {
            let receive = pair.client.post(Op::recv(Match::tag(tag), vec![0u8; LONG]))?;
            pair.server_wait(send)?.result()?;
            pair.client.wait(receive)?.result()?;
        }
        Ok(())
    })
}

fn sends_cancelled(count: u64) -> Result<Duration> {
    let mut pair = Pair::new()?;
    timed(|| {
        for send in shuffled(post_long_sends(&mut pair, count)?) {
            pair.server.cancel(send);
            assert!(pair.server_wait(send)?.result().is_err());
        }
        Ok(())
    })
}

fn sends_failed(count: u64) -> Result<Duration> {
    let mut pair = Pair::new()?;
    timed(|| {
        let sends = post_long_sends(&mut pair, count)?;
        drop(pair.client);
        for send in sends {
            assert!(pair.server.wait(send)?.result().is_err());
        }
        Ok(())
    })
}

fn post_own_sends(ep: &mut Endpoint, count: u64) -> Result<Vec<OpId>> {
    let me = ep.me();
    (0..count).map(|tag| Ok(ep.post(Op::send(me, tag, vec![0u8]).until(Level::Matched))?)).collect()
}

fn own_sends_received(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        for (tag, send) in shuffled((0..count).zip(post_own_sends(&mut ep, count)?)) {
            ep.recv(Match::tag(tag).from(ep.me()), &mut [0u8])?;
            ep.wait(send)?.result()?;
        }
        Ok(())
    })
}

fn own_sends_cancelled(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        for send in shuffled(post_own_sends(&mut ep, count)?) {
            ep.cancel(send);
            assert!(ep.wait(send)?.result().is_err());
        }
        Ok(())
    })
}

fn post_receives(ep: &mut Endpoint, count: u64) -> Result<Vec<OpId>> {
    (0..count).map(|tag| Ok(ep.post(Op::recv(Match::tag(tag), vec![0u8]))?)).collect()
}

/// Each timeout happens beside as many receives that stay posted.
fn receives_timed_out(count: u64) -> Result<Duration> {
    let Pair { mut server, client: _client, .. } = Pair::new()?;
    timed(|| {
        for id in post_receives(&mut server, count)? {
            assert!(server.wait_timeout(id, Duration::ZERO).is_err());
            assert!(server.recv_timeout(Match::tag(count), &mut [0u8], Duration::ZERO).is_err());
        }
        Ok(())
    })
}

/// The client makes no progress, so what each timeout leaves behind piles up.
fn sends_timed_out(count: u64) -> Result<Duration> {
    let Pair { mut server, client, to_client, .. } = Pair::new()?;
    let cost = timed(|| {
        for tag in 0..count {
            let send = Op::send(to_client, tag, &[0u8]).until(Level::Matched);
            assert!(server.run_timeout(send, Duration::ZERO).0.is_err());
        }
        Ok(())
    });
    drop(client);
    cost
}

/// Each send has matched a receive when it is taken back, which frees that receive for the next.
fn sends_withdrawn(count: u64, tags: u64) -> Result<Duration> {
    let Pair { mut server, mut client, to_client, .. } = Pair::new()?;
    let payload = server.alloc_segment(LONG, Sharing::new())?;
    let (server, mut driver) = server.into_driven()?;
    let mut exchange = |client: &mut Endpoint| {
        driver.drive();
        client.progress();
    };
    timed(|| {
        let mut sends = Vec::new();
        for tag in (0..count).map(|number| number % tags) {
            let send = Op::send(to_client, tag, payload.range(..)?);
            sends.push(server.run_timeout(send, Duration::from_secs(3600)));
            exchange(&mut client);
        }
        let mut receives = Vec::new();
        for tag in (0..count).map(|number| number % tags) {
            receives.push(client.post(Op::recv(Match::tag(tag), vec![0u8]))?);
        }
        drop(sends);
        for receive in receives {
            client.cancel(receive);
            while client.try_wait(receive)?.is_none() {
                exchange(&mut client);
            }
        }
        Ok(())
    })
}

fn counters(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        let mut counters = Vec::new();
        for tag in 0..count {
            let counter = ep.alloc_counter(CountUnit::Operations);
            ep.post_to(counter, Op::recv(Match::tag(tag), vec![0u8]))?;
            counters.push((tag, counter));
        }
        for (tag, counter) in shuffled(counters) {
            ep.send(ep.me(), tag, &[0u8])?;
            ep.wait_count(counter, 1)?;
            ep.free_counter(counter)?;
        }
        Ok(())
    })
}

fn triggered(count: u64, are_cancelled: bool) -> Result<Duration> {
    let mut ep = open()?;
    let gate = ep.alloc_counter(CountUnit::Operations);
    let me = ep.me();
    timed(|| {
        let mut sends = Vec::new();
        for threshold in shuffled(1..=count) {
            sends.push(ep.post(Op::send(me, 0, vec![0u8]).after(gate, threshold))?);
        }
        for send in sends {
            if are_cancelled {
                ep.cancel(send);
            } else {
                ep.run(Op::increment(gate, 1)).0?;
            }
            assert_eq!(ep.wait_next()?.result().is_err(), are_cancelled);
        }
        Ok(())
    })
}

fn chain(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        let first = ep.alloc_counter(CountUnit::Operations);
        let mut last = first;
        for _ in 0..count {
            let next = ep.alloc_counter(CountUnit::Operations);
            ep.post(Op::increment(next, 1).after(last, 1))?;
            last = next;
        }
        ep.run(Op::increment(first, 1)).0?;
        ep.wait_count(last, 1)
    })
}

fn prepared(count: u64, are_finished: bool) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        let mut receives = Vec::new();
        for tag in 0..count {
            let mut receive = ep.prepare(Op::recv(Match::tag(tag), vec![0u8]))?;
            ep.start(&mut receive)?;
            receives.push((tag, receive));
        }
        for (tag, mut receive) in shuffled(receives) {
            if are_finished {
                ep.send(ep.me(), tag, &[0u8])?;
                ep.finish(&mut receive)?;
            }
            drop(receive);
            ep.progress();
        }
        Ok(())
    })
}

fn selected(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    let me = ep.me();
    timed(|| {
        ep.scope(|scope| {
            let mut tickets = Vec::new();
            for tag in 0..count {
                tickets.push((tag, scope.post(Op::recv(Match::tag(tag), vec![0u8]))?));
            }
            let mut tickets = shuffled(tickets);
            while let Some(&(tag, _)) = tickets.last() {
                let send = scope.post(Op::send(me, tag, &[0u8]))?;
                scope.wait(send).0?;
                let last = &tickets[tickets.len().saturating_sub(CHOICES)..];
                let ids: Vec<OpId> = last.iter().map(|(_, ticket)| ticket.id()).collect();
                assert_eq!(scope.select(&ids)?, ids.len() - 1);
                let (_, ticket) = tickets.pop().expect("it has a last");
                scope.wait(ticket).0?;
            }
            Ok(())
        })
    })
}

/// Each scope opens and ends beside as many receives that stay posted.
fn small_scopes(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    let me = ep.me();
    timed(|| {
        for _ in post_receives(&mut ep, count)? {
            ep.scope(|scope| {
                _ = scope.post(Op::recv(Match::tag(count), vec![0u8]))?;
                scope.post(Op::send(me, count, &[0u8])).map(drop)
            })?;
        }
        Ok(())
    })
}

fn awaited_in_groups(count: u64) -> Result<Duration> {
    let mut ep = open()?;
    timed(|| {
        let receives = shuffled(post_receives(&mut ep, count)?);
        (0..count).try_for_each(|tag| ep.send(ep.me(), tag, &[0u8]))?;
        for group in receives.chunks(CHOICES) {
            let mut left = group.to_vec();
            while !left.is_empty() {
                let done = ep.wait_any(&left)?.id();
                left.retain(|&id| id != done);
            }
        }
        Ok(())
    })
}
