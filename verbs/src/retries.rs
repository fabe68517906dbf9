//! How long a QP goes on sending a packet that is not acknowledged.

use std::time::Duration;

use crate::device::Device;

/// The unit of a QP's `timeout`, which is multiplied by 2 to that power.
const UNIT_NANOS: u64 = 4096;

/// A QP's `timeout` and `retry_cnt`.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    pub(crate) timeout: u8,
    pub(crate) count: u8,
}

impl Retries {
    /// The retries of a link, whose last try comes after at least three quarters of `keepalive`. By default that is 7
    /// more tries 1.07 s apart. A device may stretch them, and soft-RoCE never gives up, so the data path keeps the
    /// time too.
    pub(crate) fn lasting(keepalive: Duration) -> Self {
        const COUNT: u8 = 7;
        let units = (keepalive * 3 / 4 / COUNT.into()).as_nanos().div_ceil(UNIT_NANOS.into());
        Self { timeout: units.next_power_of_two().ilog2().clamp(1, 31) as u8, count: COUNT }
    }

    /// The retries of a QP whose failure costs no peer: 6 more tries, at most 134 ms apart.
    pub(crate) fn brief(device: &Device) -> Self {
        Self { timeout: Self::lasting(device.options.keepalive).timeout.min(15), count: 6 }
    }

    /// The wait for one acknowledgement.
    pub(crate) fn pause(self) -> Duration {
        Duration::from_nanos(UNIT_NANOS << self.timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_links_tries_span_most_of_keepalive() {
        assert_eq!(Retries::lasting(Duration::from_secs(10)).timeout, 18);
        for keepalive in [1, 2, 10, 30, 3600].map(Duration::from_secs) {
            let retries = Retries::lasting(keepalive);
            let last = retries.pause() * retries.count.into();
            assert!(keepalive * 3 / 4 <= last && retries.pause() < keepalive / 4);
        }
    }
}
