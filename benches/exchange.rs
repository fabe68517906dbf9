//! Does 8-byte operations between two endpoints in one thread, for an instruction counter to watch.
//!
//! usage: exchange [send|put|get|fetch-add] [COUNT]
//!
//! A receive starts after its message has arrived, so no instruction is spent on waiting for it. Run
//! it under callgrind with two counts, and divide the difference in instructions by that in counts.

use std::time::Duration;

use matchwire::{Atomics, Builder, Endpoint, Match, Peer, Result, Rights, Sharing};

fn pass(from: &mut Endpoint, peer: Peer, to: &mut Endpoint) -> Result<()> {
    from.send(peer, 1, &[7u64])?;
    std::thread::sleep(Duration::from_millis(1));
    to.recv(Match::tag(1), &mut [0u64]).map(drop)
}

fn main() -> Result<()> {
    let count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100);
    let kind = std::env::args().nth(1).unwrap_or_default();
    let open = || Builder::new().secret("exchange").set("wait", "spin").open();
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    // The connection is made in the background, and waiting for it here would be counted.
    std::thread::sleep(Duration::from_secs(3));
    let segment = b.alloc_segment(8, Sharing::new().atomics(Atomics::AddAndCompare))?;
    let remote = a.attach(&b.grant(&segment, .., Rights::ALL)?)?;
    for n in 0..count {
        match kind.as_str() {
            "put" => a.put(remote.at(0), &[7u64])?,
            "get" => a.get(remote.at(0), &mut [0u64])?,
            "fetch-add" => _ = a.fetch_add(remote.at(0), 1u64)?,
            _ if n % 2 == 0 => pass(&mut a, to_b, &mut b)?,
            _ => pass(&mut b, to_a, &mut a)?,
        }
    }
    println!("{count} operations; one side's totals:\n{}", a.statistics());
    Ok(())
}
