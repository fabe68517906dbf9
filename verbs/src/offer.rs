//! What the two agents tell each other in order to connect a QP.

use serde::{Deserialize, Serialize};

use crate::{
    path::{Path, PortAddress},
    port::Gid,
    sys,
};

/// QP numbers and packet sequence numbers (PSNs) have 24 bits.
pub(crate) const MAX_24_BITS: u32 = (1 << 24) - 1;
/// QPs 0 and 1 are for subnet management.
const FIRST_QP_NUM: u32 = 2;
/// With fewer receives, the rule for returning credits could deadlock.
pub(crate) const MIN_RX_DEPTH: u32 = 4;

/// One side's QP, and its limits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct QpParameters {
    pub(crate) qp_num: u32,
    /// The first PSN that it sends. Being random, it keeps out the packets of an earlier QP with that number.
    pub(crate) psn: u32,
    pub(crate) mtu: sys::ibv_mtu,
    pub(crate) max_rd_atomic: u8,
    /// The frames that it has receives for.
    pub(crate) rx_depth: u32,
    pub(crate) has_atomics: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) qp: QpParameters,
    pub(crate) address: PortAddress,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) qp: QpParameters,
    /// On RoCE, it has only the GID that was chosen.
    pub(crate) address: PortAddress,
    /// On RoCE, the offered GID that was chosen.
    pub(crate) callers_gid: Option<Gid>,
}

impl Answer {
    /// The answer for a QP that has been connected on `path`, from the port at `address`.
    pub(crate) fn new(qp: QpParameters, address: PortAddress, path: Path) -> Self {
        match path {
            Path::InfiniBand { .. } => Self { qp, address, callers_gid: None },
            Path::Roce { sgid, dgid, .. } => {
                Self { qp, address: PortAddress::Roce(vec![sgid]), callers_gid: Some(dgid) }
            }
        }
    }
}

impl QpParameters {
    /// Checks what a peer has sent.
    pub(crate) fn check(&self) -> Result<(), String> {
        let fields = [
            ("QP number", self.qp_num, FIRST_QP_NUM..=MAX_24_BITS),
            ("PSN", self.psn, 0..=MAX_24_BITS),
            ("MTU code", self.mtu, sys::IBV_MTU_256..=sys::IBV_MTU_4096),
            ("limit on RDMA reads", self.max_rd_atomic.into(), 1..=u32::MAX),
            ("number of receives", self.rx_depth, MIN_RX_DEPTH..=MAX_24_BITS),
        ];
        match fields.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, _)) => Err(format!("{value} is not a valid {name}")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_that_is_out_of_range_is_named() {
        let valid = QpParameters {
            qp_num: 17,
            psn: 0,
            mtu: 3,
            max_rd_atomic: 1,
            rx_depth: 4,
            has_atomics: true,
        };
        assert_eq!(valid.check(), Ok(()));
        for (invalid, name) in [
            (QpParameters { qp_num: 1, ..valid }, "QP number"),
            (QpParameters { qp_num: 1 << 24, ..valid }, "QP number"),
            (QpParameters { psn: 1 << 24, ..valid }, "PSN"),
            (QpParameters { mtu: 0, ..valid }, "MTU"),
            (QpParameters { mtu: 6, ..valid }, "MTU"),
            (QpParameters { max_rd_atomic: 0, ..valid }, "RDMA reads"),
            (QpParameters { rx_depth: 3, ..valid }, "receives"),
        ] {
            assert!(invalid.check().unwrap_err().contains(name), "{invalid:?}");
        }
    }
}
