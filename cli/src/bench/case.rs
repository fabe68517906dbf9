//! The tests, and the sizes that each can have.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{memory::Memory, one_sided, units::Unit};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Test {
    /// Half of a round trip
    Latency,
    /// Messages a second, with a window of them in flight
    Rate,
    /// Bytes a second, with a window of messages in flight
    Bandwidth,
    /// The share of a transfer that is hidden behind its receiver's computing
    Overlap,
    /// Latency behind ARG receives that never match
    Posted,
    /// Latency behind ARG receives from any source that never match
    PostedAny,
    /// Latency behind ARG messages that have not been received
    Unexpected,
    /// A put, until it is visible at its target
    Put,
    /// Half of a round trip of puts, with each rank watching its own segment
    PutLatency,
    /// A get
    Get,
    /// Bytes a second, with a window of puts in flight
    PutBandwidth,
    /// Bytes a second, with a window of gets in flight
    GetBandwidth,
    /// A fetch-and-add on a word of 4 or 8 bytes
    FetchAdd,
    /// A sum of doubles into every other run of 8 at the target
    AccStrided,
    /// A barrier of all the ranks
    Barrier,
    /// A sum of doubles over all the ranks, from one buffer into another
    Allreduce,
    /// An exchange of ARG bytes between every two ranks
    Alltoall,
}

impl Test {
    pub(super) fn is_one_sided(self) -> bool {
        matches!(
            self,
            Self::Put
                | Self::PutLatency
                | Self::Get
                | Self::FetchAdd
                | Self::AccStrided
                | Self::PutBandwidth
                | Self::GetBandwidth
        )
    }

    pub(super) fn is_collective(self) -> bool {
        matches!(self, Self::Barrier | Self::Allreduce | Self::Alltoall)
    }

    /// Whether it sends from a buffer, which can be rewritten.
    pub(super) fn has_source(self) -> bool {
        !matches!(self, Self::Get | Self::GetBandwidth | Self::FetchAdd | Self::Barrier)
    }

    /// Whether several operations are in flight, and the result is a throughput.
    pub(super) fn streams(self) -> bool {
        matches!(self.unit(), Unit::Rate | Unit::Bandwidth)
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Rate => Unit::Rate,
            Self::Overlap => Unit::Share,
            Self::Bandwidth | Self::PutBandwidth | Self::GetBandwidth => Unit::Bandwidth,
            _ => Unit::Time,
        }
    }

    /// The sizes or depths that it has unless it is given some.
    pub(super) fn sweep(self) -> Vec<usize> {
        let powers = |range: std::ops::RangeInclusive<u32>| range.map(|n| 1 << n).collect();
        match self {
            _ if self.takes_depth() => (0..6).map(|n| 10usize.pow(n)).collect(),
            Self::FetchAdd => vec![4, 8],
            Self::Barrier => vec![0],
            Self::Overlap => vec![1 << 20],
            Self::Alltoall => powers(0..=18),
            Self::PutLatency | Self::Allreduce => powers(3..=22),
            Self::AccStrided => powers(6..=22),
            _ => powers(0..=22),
        }
    }

    pub(super) fn takes_depth(self) -> bool {
        matches!(self, Self::Posted | Self::PostedAny | Self::Unexpected)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) test: Test,
    pub(super) arg: usize,
    pub(super) memory: Memory,
}

impl Case {
    /// Refuses a size that the test cannot have.
    pub(super) fn check(self) -> Result<()> {
        let arg = self.arg;
        let run = 8 * one_sided::BLOCK;
        match self.test {
            Test::FetchAdd => ensure!(arg == 4 || arg == 8, "fetch-add works on 4 or 8 bytes"),
            Test::PutLatency => ensure!(
                arg >= 8 && arg.is_multiple_of(8),
                "put-latency works on a multiple of 8 bytes"
            ),
            Test::AccStrided => {
                ensure!(arg.is_multiple_of(run), "acc-strided works on a multiple of {run} bytes")
            }
            Test::Barrier => ensure!(arg == 0, "a barrier has no size"),
            Test::Allreduce => {
                ensure!(arg.is_multiple_of(8), "allreduce works on a multiple of 8 bytes")
            }
            _ => {}
        }
        Ok(())
    }
}

/// What is measured when no test is named.
pub(super) fn summary(memory: Option<Memory>) -> Vec<Case> {
    use {Memory::*, Test::*};
    let mut cases = Vec::new();
    for (test, args) in [
        (Latency, &[8, 256, 4 << 10, 64 << 10, 1 << 20][..]),
        (Rate, &[8]),
        (Bandwidth, &[4 << 10, 64 << 10, 1 << 20]),
        (Posted, &[10_000]),
        (PostedAny, &[10_000]),
        (Unexpected, &[10_000]),
        (Put, &[8, 1 << 20]),
        (Get, &[8]),
        (FetchAdd, &[8]),
        (AccStrided, &[64 << 10]),
        (Barrier, &[0]),
        (Allreduce, &[8, 1 << 20]),
        (Alltoall, &[4 << 10]),
    ] {
        cases.extend(args.iter().map(|&arg| Case { test, arg, memory: memory.unwrap_or(Heap) }));
        if memory.is_none() && matches!(test, Latency | Bandwidth) {
            cases.push(Case { test, arg: 1 << 20, memory: Registered });
        }
    }
    cases
}
