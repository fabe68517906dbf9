//! Jacobi's method on a square grid that is cut into one block for each rank.
//!
//! `matchwire run -n 4 target/release/examples/jacobi [SIZE [STEPS]]`
//!
//! Each step exchanges the blocks' edges while it relaxes their interiors, and ends with an allreduce
//! of the residual. `benches/jacobi.c` is the same program in MPI.

#![forbid(unsafe_code)]

use std::{cell::Cell, error::Error, mem::swap, ops::Range, time::Instant};

use matchwire::{Cells, Layout, Match, Op, Peer, Reduce};

/// Some rows and columns of the grid, inside a frame one point wide. That holds either the fixed
/// boundary or a halo, which is a copy of a neighbour's edge.
struct Block {
    height: usize,
    width: usize,
    old: Vec<f64>,
    new: Vec<f64>,
}

impl Block {
    fn new(rows: &Range<usize>, columns: &Range<usize>) -> Self {
        let row = |i| (columns.start..columns.end + 2).map(move |j| (31 * i + 17 * j) % 101);
        let old: Vec<_> = (rows.start..rows.end + 2).flat_map(row).map(|x| x as f64).collect();
        let (height, width) = (rows.len(), columns.len());
        Self { height, width, new: old.clone(), old }
    }

    fn at(&self, row: usize, column: usize) -> usize {
        row * (self.width + 2) + column
    }
}

fn larger(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

/// Sets each point of a rectangle to the mean of its four neighbours, and returns the largest change.
#[inline(never)]
fn relax(
    old: &[Cell<f64>],
    new: &mut [f64],
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
) -> f64 {
    // A single maximum would keep the loop from being vectorised.
    const LANES: usize = 4;
    let (mut largest, count) = ([0.0; LANES], columns.len() / LANES);
    for row in rows.clone().filter(|_| count > 0) {
        let start = row * stride + columns.start;
        let line = |start: usize| &old[start..].as_chunks::<LANES>().0[..count];
        let (up, down) = (line(start - stride), line(start + stride));
        let (left, middle, right) = (line(start - 1), line(start), line(start + 1));
        let new = &mut new[start..].as_chunks_mut::<LANES>().0[..count];
        for n in 0..count {
            for lane in 0..LANES {
                let at = |line: &[[Cell<f64>; LANES]]| line[n][lane].get();
                new[n][lane] = 0.25 * ((at(up) + at(down)) + (at(left) + at(right)));
                largest[lane] = larger((new[n][lane] - at(middle)).abs(), largest[lane]);
            }
        }
    }
    let mut largest = largest.into_iter().fold(0.0, larger);
    for column in columns.start + count * LANES..columns.end {
        for point in rows.clone().map(|row| row * stride + column) {
            let around = &old[point - stride..][..=2 * stride];
            let at = |place: usize| around[place].get();
            new[point] = 0.25 * ((at(0) + at(2 * stride)) + (at(stride - 1) + at(stride + 1)));
            largest = larger((new[point] - at(stride)).abs(), largest);
        }
    }
    largest
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |n, default| std::env::args().nth(n).map_or(Ok(default), |text| text.parse());
    let (size, steps): (usize, usize) = (argument(1, 256)?, argument(2, 100)?);
    let (mut ep, world) = matchwire::init()?;

    // The ranks form a grid too, as square as possible and no taller than it is wide.
    let (rank, ranks) = (world.rank(), world.size());
    let tall = (1..=ranks.isqrt()).rfind(|&n| ranks.is_multiple_of(n)).unwrap_or(1);
    let wide = ranks / tall;
    if size < wide || steps == 0 {
        return Err(format!("it needs a size of at least {wide}, and at least one step").into());
    }
    let (y, x) = (rank / wide, rank % wide);
    let share = |part, parts| size * part / parts..size * (part + 1) / parts;
    let (rows, columns) = (share(y, tall), share(x, wide));
    let mut block = Block::new(&rows, &columns);
    let (h, w) = (block.height, block.width);

    // Each side has a neighbour, an edge to send and a halo to fill. Beyond the boundary is
    // `Peer::NULL`, with which operations do nothing.
    let row = |i| Layout::contiguous::<f64>(block.at(i, 1)..block.at(i, w + 1));
    let column = |j| Layout::strided::<f64>(block.at(1, j), 1, &[(h, w + 2)]);
    let sides = [
        (if y > 0 { world.peer(rank - wide) } else { Peer::NULL }, row(1)?, row(0)?),
        (if y + 1 < tall { world.peer(rank + wide) } else { Peer::NULL }, row(h)?, row(h + 1)?),
        (if x > 0 { world.peer(rank - 1) } else { Peer::NULL }, column(1)?, column(0)?),
        (if x + 1 < wide { world.peer(rank + 1) } else { Peer::NULL }, column(w)?, column(w + 1)?),
    ];

    ep.barrier(&world)?;
    let (start, mut residual) = (Instant::now(), [0.0]);
    for _ in 0..steps {
        // `Cells` lets eight operations and this program use the one vector at once.
        let (old, new) = (Cells::new(&mut block.old), &mut block.new[..]);
        let interior = ep.scope(|s| {
            for (peer, _, halo) in &sides {
                s.post(Op::recv(Match::tag(0).from(*peer), halo.over_ref(old)))?;
            }
            for (peer, edge, _) in &sides {
                s.post(Op::send(*peer, 0, edge.over_ref(old)))?;
            }
            Ok(relax(&old, new, w + 2, 2..h, 2..w))
        })?;
        // The scope has waited for the halos, which the edges need.
        let edges = [
            relax(&old, new, w + 2, 1..2, 1..w + 1),
            relax(&old, new, w + 2, h..h + 1, 1..w + 1),
            relax(&old, new, w + 2, 2..h, 1..2),
            relax(&old, new, w + 2, 2..h, w..w + 1),
        ];
        swap(&mut block.old, &mut block.new);
        residual = [edges.into_iter().fold(interior, larger)];
        ep.allreduce(&world, &mut residual, Reduce::Max)?;
    }
    let micros = start.elapsed().as_secs_f64() * 1e6 / steps as f64;

    // Each rank solves the whole grid alone, and compares its own block.
    let (mut whole, mut expected) = (Block::new(&(0..size), &(0..size)), 0.0);
    for _ in 0..steps {
        let old = Cells::new(&mut whole.old);
        expected = relax(&old, &mut whole.new, size + 2, 1..size + 1, 1..size + 1);
        swap(&mut whole.old, &mut whole.new);
    }
    let differs = |(i, j)| {
        let serial = whole.old[whole.at(rows.start + i, columns.start + j)];
        block.old[block.at(i, j)].to_bits() != serial.to_bits()
    };
    let points = (1..=h).flat_map(|i| (1..=w).map(move |j| (i, j)));
    let mut wrong = [points.filter(|&at| differs(at)).count() as u64];
    ep.allreduce(&world, &mut wrong, Reduce::Sum)?;
    let ([wrong], [residual]) = (wrong, residual);
    if wrong > 0 || residual != expected {
        return Err(format!("{wrong} wrong points; residual {residual} for {expected}").into());
    }
    if rank == 0 {
        print!("{size}x{size} points, {tall}x{wide} ranks, {steps} steps: ");
        println!("residual {residual:.9}, {micros:.3} us per step");
    }
    Ok(())
}
