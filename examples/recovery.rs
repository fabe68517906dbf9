//! Heat flows along a rod, on ranks that die.
//!
//! Every few steps each rank gives a checkpoint of its cells to the next two ranks. After a failure the survivors shrink
//! their group, share the last checkpoint out again, and go on from there. One rank kills itself between two
//! checkpoints, and a second while the others are recovering from that.
//!
//! ```sh
//! matchwire run -n 6 --keep-going target/release/examples/recovery
//! ```

use std::ops::Range;

use matchwire::{Endpoint, ErrorKind, Group, Match, Op, Peer, Reduce, Result};

const CELLS: usize = 600;
const STEPS: usize = 60;
const STEPS_PER_CHECKPOINT: usize = 10;
/// How many other ranks keep a copy of each rank's cells, and so how many may die between two checkpoints.
const COPIES: usize = 2;
const FATAL_STEP: usize = 25;

const LEFTWARDS: u64 = 1;
const RIGHTWARDS: u64 = 2;
const CHECKPOINT: u64 = 3;

/// Some adjacent cells.
#[derive(Clone)]
struct Block {
    first: usize,
    cells: Vec<f64>,
}

/// What this rank has of the state after some step: its own block, and those of the ranks before it.
struct Checkpoint {
    step: usize,
    blocks: Vec<Block>,
}

fn initial_rod() -> Block {
    Block { first: 0, cells: (0..CELLS).map(|cell| (cell * cell % 101) as f64).collect() }
}

fn cells_of(rank: usize, group: &Group) -> Range<usize> {
    rank * CELLS / group.size()..(rank + 1) * CELLS / group.size()
}

/// One step, given the temperatures beyond the two ends.
fn diffuse(cells: &[f64], left: f64, right: f64) -> Vec<f64> {
    let padded = [&[left], cells, &[right]].concat();
    padded.windows(3).map(|near| 0.25 * near[0] + 0.5 * near[1] + 0.25 * near[2]).collect()
}

/// Puts the whole rod together from the members' checkpoints.
fn restore(ep: &mut Endpoint, group: &Group, checkpoint: &Checkpoint) -> Result<Vec<f64>> {
    // No temperature is negative.
    let mut rod = vec![-1.0; CELLS];
    for block in &checkpoint.blocks {
        rod[block.first..][..block.cells.len()].copy_from_slice(&block.cells);
    }
    ep.allreduce(group, &mut rod, Reduce::Max)?;
    assert!(!rod.contains(&-1.0), "more ranks have died than a checkpoint has copies");
    Ok(rod)
}

fn step(ep: &mut Endpoint, group: &Group, cells: &[f64]) -> Result<Vec<f64>> {
    let neighbour = |rank: Option<usize>| {
        rank.filter(|&rank| rank < group.size()).map_or(Peer::NULL, |rank| group.peer(rank))
    };
    let left = neighbour(group.rank().checked_sub(1));
    let right = neighbour(Some(group.rank() + 1));
    let channel = group.channel();
    let mut before = [0.0];
    let mut after = [0.0];
    ep.send_recv(
        Op::send(right, RIGHTWARDS, &cells[cells.len() - 1..]).channel(channel),
        Op::recv(Match::tag(RIGHTWARDS).from(left).channel(channel), &mut before),
    )?;
    ep.send_recv(
        Op::send(left, LEFTWARDS, &cells[..1]).channel(channel),
        Op::recv(Match::tag(LEFTWARDS).from(right).channel(channel), &mut after),
    )?;
    Ok(diffuse(cells, before[0], after[0]))
}

/// Swaps blocks with the neighbours.
fn save(ep: &mut Endpoint, group: &Group, step: usize, own: Block) -> Result<Checkpoint> {
    let mut blocks = Vec::new();
    for distance in 1..group.size().min(COPIES + 1) {
        let keeper = group.peer((group.rank() + distance) % group.size());
        let ward = (group.rank() + group.size() - distance) % group.size();
        let place = cells_of(ward, group);
        let mut cells = vec![0.0; place.len()];
        ep.send_recv(
            Op::send(keeper, CHECKPOINT, &own.cells).channel(group.channel()),
            Op::recv(
                Match::tag(CHECKPOINT).from(group.peer(ward)).channel(group.channel()),
                &mut cells,
            ),
        )?;
        blocks.push(Block { first: place.start, cells });
    }
    blocks.push(own);
    Ok(Checkpoint { step, blocks })
}

/// Computes up to the next checkpoint. It starts from `own` if the group is the one that made the last.
fn advance(
    ep: &mut Endpoint,
    group: &Group,
    last: &Checkpoint,
    own: Option<&Block>,
    is_doomed: bool,
) -> Result<Checkpoint> {
    let place = cells_of(group.rank(), group);
    let mut cells = match own {
        Some(own) => own.cells.clone(),
        None => restore(ep, group, last)?[place.clone()].to_vec(),
    };
    for number in last.step..last.step + STEPS_PER_CHECKPOINT {
        if is_doomed && number == FATAL_STEP {
            std::process::abort();
        }
        cells = step(ep, group, &cells)?;
    }
    save(ep, group, last.step + STEPS_PER_CHECKPOINT, Block { first: place.start, cells })
}

/// Tells every member whether all have succeeded. One that has failed first ends the others' waits for it.
fn settle<T>(ep: &mut Endpoint, group: &Group, outcome: Result<T>) -> Result<Option<T>> {
    match &outcome {
        Ok(_) => {}
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::PeerLost | ErrorKind::GroupFailed | ErrorKind::GroupRevoked
            ) =>
        {
            ep.revoke_group(group)?;
        }
        Err(error) => return Err(error.clone()),
    }
    let agreement = ep.agree(group, outcome.is_ok().into())?;
    Ok(outcome.ok().filter(|_| agreement.value() == 1 && agreement.failed().is_empty()))
}

fn main() -> Result<()> {
    let (mut ep, world) = matchwire::init()?;
    let dies_first = world.size() > 1 && world.rank() == 1;
    let dies_in_recovery = world.size() > 2 && world.rank() == 0;
    let mut group = world.clone();
    let mut checkpoint = Checkpoint { step: 0, blocks: vec![initial_rod()] };
    let mut is_own_block_last = false;
    let rod = loop {
        if checkpoint.step == STEPS {
            let outcome = restore(&mut ep, &group, &checkpoint);
            if let Some(rod) = settle(&mut ep, &group, outcome)? {
                break rod;
            }
        } else {
            let own = checkpoint.blocks.last().filter(|_| is_own_block_last);
            let outcome = advance(&mut ep, &group, &checkpoint, own, dies_first);
            if let Some(next) = settle(&mut ep, &group, outcome)? {
                checkpoint = next;
                is_own_block_last = true;
                continue;
            }
        }
        let shrinking = ep.post(Op::shrink(&group))?;
        if dies_in_recovery {
            // It is the root of the agreement that it has just joined.
            ep.progress();
            std::process::abort();
        }
        let mut done = ep.wait(shrinking)?;
        done.result()?;
        group = done.take_group().expect("a shrink makes a group");
        is_own_block_last = false;
        if group.rank() == 0 {
            println!("{} ranks go on from step {}", group.size(), checkpoint.step);
        }
    };

    let serial = (0..STEPS).fold(initial_rod().cells, |cells, _| diffuse(&cells, 0.0, 0.0));
    assert!(rod == serial, "the result differs from the serial one");
    if group.rank() == 0 {
        println!(
            "{STEPS} steps on {} of {} ranks are equal to the serial result",
            group.size(),
            world.size()
        );
    }
    Ok(())
}
