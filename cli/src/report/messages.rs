//! Sends messages in each way that makes the library choose another protocol, and checks their bytes.

use anyhow::{Result, ensure};
use matchwire::{Endpoint, Match, Op, Peer};

const DATA: u64 = 30;
const READY: u64 = 31;
/// An inline send, a frame, several frames, a rendezvous in frames, one RDMA transfer, and many with an odd end.
const LENGTHS: [usize; 6] = [8, 5000, 16_000, 40_000, 100_001, (4 << 20) + 3];

/// Bytes that differ by their place, and from those of other messages.
fn contents(len: usize, number: u64) -> Vec<u8> {
    let byte =
        |place: u64| ((place + (number << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(byte).collect()
}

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
        let bytes = contents(len, number);
        if leads == (bits & 8 == 0) {
            send(ep, other, way, &bytes)?;
        } else {
            ensure!(receive(ep, other, way)? == bytes, "a message arrived damaged: {way:?}");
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

fn receive(ep: &mut Endpoint, other: Peer, way: Way) -> Result<Vec<u8>> {
    let from = Match::tag(DATA).from(other);
    let ready = Op::send(other, READY, &[0u8; 0]);
    let mut ordinary = vec![0u8; way.len];
    let mut registered = ep.alloc(way.len)?;
    if !way.is_receive_first {
        ep.probe(from)?;
    }
    ep.scope(|scope| {
        if way.is_sink_registered {
            scope.post(Op::recv(from, &mut registered))?;
        } else {
            scope.post(Op::recv(from, &mut ordinary[..]))?;
        }
        if way.is_receive_first {
            scope.post(ready)?;
        }
        Ok(())
    })?;
    Ok(if way.is_sink_registered { registered.to_vec() } else { ordinary })
}
