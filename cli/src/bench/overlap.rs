//! How much of a transfer is hidden behind its receiver's computing.

use std::time::{Duration, Instant};

use anyhow::Result;
use matchwire::{Match, Op};

use super::{
    memory::Piece,
    pair::{ACK_TAG, DATA_TAG, NOTHING, Pair},
    timing::{Party, Timing},
};

/// The receiver computes for this many times as long as the transfer takes alone, so that there is time to hide it.
const AMPLE: f64 = 4.0;

/// The leader posts its receive, says so, computes, and waits. The other sends when it is told.
fn step(pair: &mut Pair<'_>, piece: &mut impl Piece, computing: Duration) -> Result<()> {
    let other = pair.other;
    if !pair.leads {
        pair.ep.recv(Match::tag(ACK_TAG).from(other), &mut [0u8; 0])?;
        return pair.send(piece);
    }
    pair.ep.scope(|scope| {
        scope.post(Op::recv(Match::tag(DATA_TAG).from(other), piece.sink()))?;
        scope.post(Op::send(other, ACK_TAG, &NOTHING))?;
        let start = Instant::now();
        while start.elapsed() < computing {}
        Ok(())
    })?;
    pair.check(piece)
}

pub(super) fn run(pair: &mut Pair<'_>, piece: &mut impl Piece) -> Result<Timing> {
    let alone = pair.time(|pair| step(pair, piece, Duration::ZERO))?;
    let computing = pair.agree(AMPLE * alone.seconds_per_step)?;
    let both = pair.time(|pair| step(pair, piece, Duration::from_secs_f64(computing)))?;
    let exposed = (both.seconds_per_step - computing) / alone.seconds_per_step;
    Ok(Timing { hidden: (1.0 - exposed).clamp(0.0, 1.0), steps: alone.steps + both.steps, ..both })
}
