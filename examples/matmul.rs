//! `C += ALPHA * A * B` in the style of Global Arrays: any rank reads and updates any tile.
//!
//! `matchwire run -n 4 target/release/examples/matmul [TILES]`
//!
//! The matrices are `TILES` tiles square. A task multiplies one pair of tiles, and the ranks draw
//! tasks from a shared counter, so a faster rank does more of them.

#![forbid(unsafe_code)]

use std::error::Error;

use matchwire::{Atomics, Endpoint, Group, Layout, Op, Reduce, Remote, Sharing, Target, Window};

const TILE: usize = 16;
const ALPHA: f64 = 0.5;

// Small integers keep every sum exact, in whatever order the tiles are added.
fn a(i: usize, j: usize) -> f64 {
    ((3 * i + 5 * j) % 17) as f64 - 8.0
}

fn b(i: usize, j: usize) -> f64 {
    ((7 * i + 2 * j) % 13) as f64 - 6.0
}

fn c(i: usize, j: usize) -> f64 {
    (i + 2 * j) as f64
}

/// The rows that this rank holds. They are dealt out in bands one tile high.
fn own_rows(world: &Group, side: usize) -> impl Iterator<Item = usize> {
    (0..side).filter(|row| row / TILE % world.size() == world.rank())
}

/// A square matrix that is stored by rows, across all the ranks.
struct Matrix {
    side: usize,
    window: Window,
    parts: Vec<Remote>,
    /// A tile within a band: `TILE` runs of `TILE` elements, a whole row apart.
    tile: Layout,
}

impl Matrix {
    /// A collective.
    fn new(
        ep: &mut Endpoint,
        world: &Group,
        side: usize,
        element: fn(usize, usize) -> f64,
    ) -> matchwire::Result<Self> {
        let row = |i| (0..side).map(move |j| element(i, j));
        let own: Vec<f64> = own_rows(world, side).flat_map(row).collect();
        let window = ep.alloc_window(world, size_of_val(&own[..]), Sharing::new())?;
        window.segment().write(0, &own)?;
        // Nobody may read a part before its owner has filled it.
        ep.fence(&window)?;
        let parts = (0..world.size()).map(|rank| ep.remote(&window, rank));
        let parts = parts.collect::<Result<_, _>>()?;
        Ok(Self { side, window, parts, tile: Layout::strided::<f64>(0, TILE, &[(TILE, side)])? })
    }

    fn tile(&self, i: usize, j: usize) -> Target {
        let (owner, band) = (i % self.parts.len(), i / self.parts.len());
        // A layout counts in elements, but an offset in bytes.
        let offset = (band * self.side + j) * TILE * size_of::<f64>();
        self.parts[owner].at(offset).layout(&self.tile)
    }
}

fn multiply(left: &[f64], right: &[f64]) -> [f64; TILE * TILE] {
    std::array::from_fn(|at| {
        (0..TILE).map(|k| left[at / TILE * TILE + k] * right[k * TILE + at % TILE]).sum()
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let tiles: usize = std::env::args().nth(1).map_or(Ok(8), |text| text.parse())?;
    let (mut ep, world) = matchwire::init()?;
    let (side, tasks) = (tiles * TILE, tiles.pow(3));
    let left = Matrix::new(&mut ep, &world, side, a)?;
    let right = Matrix::new(&mut ep, &world, side, b)?;
    let sum = Matrix::new(&mut ep, &world, side, c)?;

    // The counter has a window of its own, so that it needs no lock and a network card can serve it.
    let counters = ep.alloc_window(&world, 8, Sharing::new().atomics(Atomics::AddAndCompare))?;
    let counter = ep.remote(&counters, 0)?;

    let (mut x, mut y) = ([0.0; TILE * TILE], [0.0; TILE * TILE]);
    loop {
        let task = ep.fetch_add(counter.at(0), 1u64)? as usize;
        if task >= tasks {
            break;
        }
        let (i, j, k) = (task / tiles / tiles, task / tiles % tiles, task % tiles);
        // The two gets run together, and each packs a strided tile into a plain array.
        ep.scope(|s| {
            s.post(Op::get(left.tile(i, k), &mut x))?;
            s.post(Op::get(right.tile(k, j), &mut y))?;
            Ok(())
        })?;
        // Other ranks may be adding to the same tile: each element's update is atomic.
        ep.accumulate(sum.tile(i, j), &multiply(&x, &y), Reduce::ScaledSum(ALPHA))?;
    }
    ep.fence(&sum.window)?;

    let (mut row, mut wrong) = (vec![0.0f64; side], [0u64]);
    for (place, i) in own_rows(&world, side).enumerate() {
        sum.window.segment().read(place * side * size_of::<f64>(), &mut row)?;
        let expected = |j| c(i, j) + ALPHA * (0..side).map(|k| a(i, k) * b(k, j)).sum::<f64>();
        wrong[0] += (0..side).filter(|&j| row[j] != expected(j)).count() as u64;
    }
    ep.allreduce(&world, &mut wrong, Reduce::Sum)?;
    for window in [left.window, right.window, sum.window, counters] {
        ep.free_window(window)?;
    }
    if wrong != [0] {
        return Err(format!("{} elements are wrong", wrong[0]).into());
    }
    if world.rank() == 0 {
        println!("{side}x{side} elements are right, after {tasks} tasks");
    }
    Ok(())
}
