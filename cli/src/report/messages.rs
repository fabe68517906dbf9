//! Sends messages in each way that makes the library choose another protocol, and checks their bytes.

use anyhow::{Result, ensure};
use matchwire::{Endpoint, Match, Op, Peer, buffer::BorrowedSink};

use crate::payload;

const DATA: u64 = 30;
const READY: u64 = 31;
/// An inline send, a frame, several frames, a rendezvous in frames, one RDMA transfer, and many with an odd end.
const LENGTHS: [usize; 6] = [8, 5000, 16_000, 40_000, 100_001, (4 << 20) + 3];

#[derive(Clone, Copy, Debug)]
struct Way {
    len: usize,
    is_source_registered: bool,
    is_sink_registered: bool,
    is_receive_first: bool,
}

/// Each side in turn sends every length, from and into both kinds of memory, before and after its receive.
pub(super) fn check(ep: &mut Endpoint, other: Peer, leads: bool) -> Result<()> {
    for (number, (len, bits)) in
        (0..).zip(LENGTHS.into_iter().flat_map(|len| (0..16).map(move |bits| (len, bits))))
    {
        let way = Way {
            len,
            is_source_registered: bits & 1 != 0,
            is_sink_registered: bits & 2 != 0,
            is_receive_first: bits & 4 != 0,
        };
        if leads == (bits & 8 == 0) {
            let mut bytes = vec![0; len];
            payload::fill(&mut bytes, number);
            send(ep, other, way, &bytes)?;
        } else {
            let bytes = receive(ep, other, way)?;
            let is_intact = bytes.len() == len && payload::check(&bytes, number).is_ok();
            ensure!(is_intact, "a message arrived damaged: {way:?}");
        }
    }
    Ok(())
}

fn send(ep: &mut Endpoint, other: Peer, way: Way, bytes: &[u8]) -> Result<()> {
    if way.is_receive_first {
        ep.recv(Match::tag(READY).from(other), &mut [0u8; 0])?;
    }
    if !way.is_source_registered {
        return Ok(ep.send(other, DATA, bytes)?);
    }
    let mut source = ep.alloc(bytes.len())?;
    source.copy_from_slice(bytes);
    Ok(ep.send(other, DATA, &source)?)
}

/// Returns as many bytes as arrived.
fn receive(ep: &mut Endpoint, other: Peer, way: Way) -> Result<Vec<u8>> {
    let mut ordinary = vec![0u8; way.len];
    let mut registered = ep.alloc(way.len)?;
    if way.is_sink_registered {
        let len = receive_into(ep, other, way, &mut registered)?;
        Ok(registered[..len].to_vec())
    } else {
        let len = receive_into(ep, other, way, &mut ordinary[..])?;
        ordinary.truncate(len);
        Ok(ordinary)
    }
}

/// Returns the message's length.
fn receive_into(
    ep: &mut Endpoint,
    other: Peer,
    way: Way,
    sink: impl BorrowedSink,
) -> Result<usize> {
    let from = Match::tag(DATA).from(other);
    if !way.is_receive_first {
        ep.probe(from)?;
    }
    let envelope = ep.scope(|scope| {
        let arrival = scope.post(Op::recv(from, sink))?;
        if way.is_receive_first {
            scope.post(Op::send(other, READY, &[0u8; 0]))?;
        }
        scope.wait(arrival).0
    })?;
    Ok(envelope.len())
}
