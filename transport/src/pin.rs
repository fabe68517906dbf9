//! Ordinary memory that is registered for as long as a transfer needs it, and when that is worth its cost.

use std::{
    any::Any,
    hint::black_box,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use crate::{id::LinkId, memory::Bytes, rdma::RemoteAddr};

/// A provider's MR of ordinary memory. Once it has been dropped, on any thread, no device touches those bytes.
pub trait Pinned: Any + Send + Sync {
    /// How a peer names its first byte.
    fn remote(&self) -> RemoteAddr;
}

/// The only strong references are the core's.
pub type Pin = Arc<dyn Pinned>;

/// The one thing that may be done to pinned bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinRight {
    /// This side's RDMA writes take them.
    LocalRead,
    /// This side's RDMA reads fill them.
    LocalWrite,
    /// A peer's RDMA writes fill them.
    RemoteWrite,
}

/// What a pin is for.
#[derive(Clone, Copy, Debug)]
pub struct PinUse {
    /// What may be done to it.
    pub right: PinRight,
    /// The one link that uses it, unless it is kept for many transfers.
    pub link: Option<LinkId>,
    /// For a local right, the place that its first WR names.
    pub toward: Option<RemoteAddr>,
    /// Whether it may be dropped under WRs. Those then [fail](crate::Event::Failed), and the link lives on.
    pub is_revocable: bool,
}

/// What registering and copying cost on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinCosts {
    /// To register and deregister one page.
    pub per_pin: Duration,
    /// What each further MiB adds to that.
    pub pin_per_mib: Duration,
    /// To copy a MiB.
    pub copy_per_mib: Duration,
}

impl PinCosts {
    /// Below this, the round trips of a write outweigh its copy.
    const EARLIEST: usize = 64 << 10;
    /// From here on a copy no longer runs in the cache, as the timed one did, and evicts the program's data.
    const LATEST: usize = 4 << 20;

    /// Times `pin`, which registers some bytes and deregisters them. Returns nothing if it refuses.
    pub fn measure(mut pin: impl FnMut(Bytes) -> bool) -> Option<Self> {
        const SAMPLE: usize = 256 << 10;
        const TRIES: usize = 3;
        let mut memory = vec![1u8; 2 * SAMPLE];
        let mut fastest = |work: &mut dyn FnMut(&mut [u8]) -> bool| {
            let timed = |_| {
                let start = Instant::now();
                work(&mut memory).then(|| start.elapsed())
            };
            (0..TRIES).map(timed).min().flatten()
        };
        let mut pin_of = |len| fastest(&mut |memory| pin(Bytes { ptr: memory.as_mut_ptr(), len }));
        let per_pin = pin_of(1)?;
        let per_sample = pin_of(SAMPLE)?.saturating_sub(per_pin);
        let copy = fastest(&mut |memory| {
            black_box(memory).copy_within(..SAMPLE, SAMPLE);
            true
        })?;
        let samples = ((1 << 20) / SAMPLE) as u32;
        Some(Self { per_pin, pin_per_mib: per_sample * samples, copy_per_mib: copy * samples })
    }

    /// The shortest transfer that it pays to pin.
    fn switch_point(&self) -> usize {
        let saved_per_mib = self.copy_per_mib.saturating_sub(self.pin_per_mib);
        let bytes = (self.per_pin.as_nanos() << 20).checked_div(saved_per_mib.as_nanos());
        bytes.unwrap_or(u128::MAX).clamp(Self::EARLIEST as u128, Self::LATEST as u128) as usize
    }

    /// The shortest transfer that it pays to pin, or `usize::MAX` before Linux 5.12. There a fork can leave a device
    /// with the child's copy of a page.
    pub fn pins_from(&self) -> usize {
        static COPIES_ON_FORK: LazyLock<bool> = LazyLock::new(|| {
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            release.split(['.', '-']).map(|number| number.parse().unwrap_or(0)).ge([5u32, 12])
        });
        if *COPIES_ON_FORK { self.switch_point() } else { usize::MAX }
    }

    /// The rows that `info` shows for costs that may not have been measurable.
    pub fn describe(costs: Option<Self>) -> [(&'static str, String); 4] {
        let show = |text: fn(Self) -> String| costs.map_or_else(|| "unknown".to_owned(), text);
        [
            ("time to register", show(|costs| format!("{:.1?}", costs.per_pin))),
            ("and for each MiB", show(|costs| format!("{:.1?}", costs.pin_per_mib))),
            ("time to copy a MiB", show(|costs| format!("{:.1?}", costs.copy_per_mib))),
            (
                "registers ordinary memory from",
                show(|costs| match costs.pins_from() {
                    usize::MAX => "never".to_owned(),
                    bytes => format!("{bytes} bytes"),
                }),
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_switch_point_is_where_the_two_costs_meet_within_its_bounds() {
        let point = |[per_pin, pin_per_mib, copy_per_mib]: [u64; 3]| {
            let [per_pin, pin_per_mib, copy_per_mib] =
                [per_pin, pin_per_mib, copy_per_mib].map(Duration::from_micros);
            PinCosts { per_pin, pin_per_mib, copy_per_mib }.switch_point()
        };
        assert_eq!(point([20, 20, 100]), 256 << 10);
        assert_eq!(point([1, 0, 100]), PinCosts::EARLIEST);
        assert_eq!(point([20, 100, 100]), PinCosts::LATEST);
        assert_eq!(PinCosts::measure(|bytes| bytes.len == 1), None);
    }
}
