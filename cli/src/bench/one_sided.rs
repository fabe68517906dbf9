//! The one-sided tests: the leader works on the other rank's segment.

use anyhow::{Result, ensure};
use matchwire::{
    Atomics, Flush, Key, Layout, Level, Match, Op, Reduce, Remote, Rights, Segment, Sharing,
};

use super::{
    Case, Test,
    memory::{self, Piece},
    pair::Pair,
    timing::Timing,
};
use crate::payload;

const KEY_TAG: u64 = 4;
/// The doubles in each run of the strided accumulate, and between its runs.
pub(super) const BLOCK: usize = 8;

/// Makes a segment, and sends its key to the other rank.
fn offer(pair: &mut Pair<'_>, len: usize, atomics: Atomics) -> Result<Segment> {
    let segment = pair.ep.alloc_segment(len, Sharing::new().atomics(atomics))?;
    let key = pair.ep.grant(&segment, .., Rights::ALL)?;
    pair.ep.send(pair.other, KEY_TAG, key.to_bytes())?;
    Ok(segment)
}

fn accept(pair: &mut Pair<'_>) -> Result<Remote> {
    let key = Key::from_bytes(&pair.ep.recv_vec(Match::tag(KEY_TAG).from(pair.other))?.0)?;
    Ok(pair.ep.attach(&key)?)
}

/// Each rank answers a put once it sees the put's last word. A device may place the other bytes
/// later, so that word is all that is checked.
fn put_and_watch<const REWRITE: bool>(
    pair: &mut Pair<'_>,
    piece: &mut impl Piece,
) -> Result<Timing> {
    let segment = offer(pair, piece.len(), Atomics::None)?;
    let last = piece.len() - 8;
    let remote = accept(pair)?;
    let mut step = 0u64;
    let timing = pair.time(|pair| {
        step += 1;
        piece[last..].copy_from_slice(&step.to_ne_bytes());
        for puts in [pair.leads, !pair.leads] {
            if puts {
                if REWRITE {
                    memory::rewrite(&mut piece[..last], step);
                }
                pair.ep.run(Op::put(remote.at(0), piece.source()).until(Level::Reusable)).0?;
            }
            while !puts && segment.load::<u64>(last)? != step {
                pair.ep.watch(pair.other)?;
            }
        }
        Ok(())
    })?;
    pair.ep.detach(remote)?;
    Ok(timing)
}

/// `pieces` are the buffers of a rank that starts operations, one for each in flight.
pub(super) fn run(pair: &mut Pair<'_>, case: Case, pieces: &mut [impl Piece]) -> Result<Timing> {
    let Some(piece) = pieces.first_mut() else {
        // The segment declares what the test does with it, as a program would.
        let atomics = if case.test == Test::FetchAdd && case.arg == 8 {
            Atomics::AddAndCompare
        } else {
            Atomics::All
        };
        let _segment = offer(pair, 2 * case.arg, atomics)?;
        // It makes progress while it waits for the end of each batch.
        return pair.time(|_| Ok(()));
    };
    if case.test == Test::PutLatency {
        return match pair.rewrite {
            true => put_and_watch::<true>(pair, piece),
            false => put_and_watch::<false>(pair, piece),
        };
    }
    let remote = accept(pair)?;
    let timing = match case.test {
        Test::PutBandwidth | Test::GetBandwidth => {
            stream(pair, remote, pieces, case.test == Test::PutBandwidth)
        }
        Test::Put | Test::Get if pair.verify => there_and_back(pair, remote, piece),
        Test::Put if pair.rewrite => rewrite_and_put(pair, remote, piece),
        Test::Put => pair.time(|pair| Ok(pair.ep.put(remote.at(0), piece.source())?)),
        Test::Get => pair.time(|pair| Ok(pair.ep.get(remote.at(0), piece.sink())?)),
        Test::FetchAdd if case.arg == 4 => {
            fetch_add(pair, |pair| pair.ep.fetch_add(remote.at(0), 1u32))
        }
        Test::FetchAdd => fetch_add(pair, |pair| Ok(pair.ep.fetch_add(remote.at(0), 1u64)? as u32)),
        _ => accumulate(pair, remote, piece),
    }?;
    pair.ep.detach(remote)?;
    Ok(timing)
}

/// All of a window's operations are on the same bytes of the target, and so carry the same payload.
fn stream(
    pair: &mut Pair<'_>,
    remote: Remote,
    pieces: &mut [impl Piece],
    puts: bool,
) -> Result<Timing> {
    let mut message = 0;
    pair.time(|pair| {
        if pair.verify {
            message += 1;
            pieces.iter_mut().for_each(|piece| payload::fill(piece, message));
            if !puts {
                pair.ep.put(remote.at(0), pieces[0].source())?;
                pieces.iter_mut().for_each(|piece| piece.fill(0));
            }
        } else if pair.rewrite && puts {
            message += 1;
            pieces.iter_mut().for_each(|piece| memory::rewrite(piece, message));
        }
        let window = pieces.iter_mut();
        pair.ep.scope(|scope| {
            for piece in window {
                match puts {
                    true => {
                        _ = scope.post(
                            Op::put(remote.at(0), Piece::source(&*piece)).until(Level::Reusable),
                        )?
                    }
                    false => _ = scope.post(Op::get(remote.at(0), piece.sink()))?,
                }
            }
            scope.flush(Flush::Peer(remote.owner()))
        })?;
        if pair.verify && puts {
            pair.ep.get(remote.at(0), pieces[0].sink())?;
        }
        pieces
            .iter()
            .take_while(|_| pair.verify)
            .try_for_each(|piece| payload::check(piece, message))
    })
}

fn rewrite_and_put(pair: &mut Pair<'_>, remote: Remote, piece: &mut impl Piece) -> Result<Timing> {
    let mut step = 0;
    pair.time(|pair| {
        step += 1;
        memory::rewrite(piece, step);
        Ok(pair.ep.put(remote.at(0), piece.source())?)
    })
}

fn there_and_back(pair: &mut Pair<'_>, remote: Remote, piece: &mut impl Piece) -> Result<Timing> {
    let mut message = 0;
    pair.time(|pair| {
        message += 1;
        payload::fill(piece, message);
        pair.ep.put(remote.at(0), piece.source())?;
        piece.fill(0);
        pair.ep.get(remote.at(0), piece.sink())?;
        payload::check(piece, message)
    })
}

fn fetch_add(
    pair: &mut Pair<'_>,
    mut add: impl FnMut(&mut Pair<'_>) -> matchwire::Result<u32>,
) -> Result<Timing> {
    let mut expected = 0u32;
    pair.time(|pair| {
        let found = add(pair)?;
        ensure!(
            found == expected,
            "a fetch-add returned {found}, and should have returned {expected}"
        );
        expected = expected.wrapping_add(1);
        Ok(())
    })
}

/// Adjacent doubles, summed into every other run of `BLOCK` at the target.
fn accumulate(pair: &mut Pair<'_>, remote: Remote, piece: &mut impl Piece) -> Result<Timing> {
    let layout = Layout::strided::<f64>(0, BLOCK, &[(piece.len() / 8 / BLOCK, 2 * BLOCK)])?;
    let doubles = if pair.verify { piece.len() / 4 } else { 0 };
    let mut model = vec![0.0; doubles];
    let mut found = vec![0.0f64; doubles];
    let mut step = 0;
    pair.time(|pair| {
        if pair.rewrite {
            step += 1;
            memory::rewrite(piece, step as u64);
        } else if pair.verify {
            step += 1;
            for (n, place) in piece.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let value = ((step + n) % 1000) as f64;
                *place = value.to_ne_bytes();
                model[n + n / BLOCK * BLOCK] += value;
            }
        }
        let values = bytemuck::cast_slice::<_, f64>(&piece[..]);
        pair.ep.accumulate(remote.at(0).layout(&layout), values, Reduce::Sum)?;
        if pair.verify {
            pair.ep.get(remote.at(0), &mut found)?;
            ensure!(found == model, "the target is wrong after accumulate {step}");
        }
        Ok(())
    })
}
