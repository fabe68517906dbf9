//! Sends 8-byte messages between two endpoints in one thread, for an instruction counter to watch.
//!
//! Each receive starts after its message has arrived, so no instruction is spent on waiting. Run it
//! under callgrind with two numbers of round trips, and divide the difference by the messages.

use std::time::Duration;

use matchwire::{Builder, Endpoint, Match, Peer, Result};

fn pass(from: &mut Endpoint, peer: Peer, to: &mut Endpoint) -> Result<()> {
    from.send(peer, 1, &[7u64])?;
    std::thread::sleep(Duration::from_millis(1));
    to.recv(Match::tag(1), &mut [0u64]).map(drop)
}

fn main() -> Result<()> {
    let round_trips = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100);
    let open = || Builder::new().secret("exchange").set("wait", "spin").open();
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    // The connection is made in the background, and waiting for it here would be counted.
    std::thread::sleep(Duration::from_secs(3));
    for _ in 0..round_trips {
        pass(&mut a, to_b, &mut b)?;
        pass(&mut b, to_a, &mut a)?;
    }
    println!("{round_trips} round trips; one side's totals: {:?}", a.statistics());
    Ok(())
}
