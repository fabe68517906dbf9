//! Passes a greeting round a ring of ranks.
//!
//! `cargo build --release --bins --examples`, then
//! `target/release/matchwire run -n 4 target/release/examples/ring`.

use matchwire::Match;

fn main() -> matchwire::Result<()> {
    let (mut ep, world) = matchwire::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = (world.peer((rank + 1) % size), world.peer((rank + size - 1) % size));

    ep.send(next, 7, format!("hello from rank {rank}").as_str())?;
    let (greeting, _) = ep.recv_vec::<u8>(Match::tag(7).from(previous))?;
    println!("rank {rank} got {:?}", String::from_utf8_lossy(&greeting));
    Ok(())
}
