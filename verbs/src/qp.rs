//! An RC queue pair (QP), and what a connection reserves for it in the CQ and the SRQ.

use std::{
    ptr::null_mut,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use matchwire_transport::{Error, ErrorKind, Fence, Result, random};

use crate::{
    device::Device,
    memory::Slab,
    offer::{MAX_24_BITS, QpParameters},
    path::Path,
    rails::Ends,
    retries::Retries,
    sys::{self, Owned, ibverbs, own},
};

/// With 7, a device would retry for ever.
const RNR_RETRIES: u8 = 6;
/// 0.64 ms. Credits should prevent RNR NAKs.
const RNR_TIMER: u8 = 12;
/// The most routers that a packet with a GRH may cross.
const HOP_LIMIT: u8 = 64;
/// The receives that a connection starts with on an SRQ.
pub(crate) const INITIAL_RX_DEPTH: usize = 8;
/// A send queue has this many WQEs beyond its depth: for the keepalive that marks the end of its
/// flush in the error state, and for a probe of the control thread's.
pub(crate) const SPARE_WQES: usize = 2;

/// Without an SRQ, a link that finds this many QPs before it gets few receives of its own.
const MANY_QPS: usize = 64;
const FEW_RECEIVES: usize = 16;

/// The most WRs that the data path has in flight on a link. Drivers round a send queue's length up to a power of
/// two, so the spare WQEs of a long one are taken out of its depth.
pub(crate) fn tx_depth(device: &Device) -> usize {
    let depth = device.options.depth;
    if depth >= 32 { depth - SPARE_WQES } else { depth }
}

fn address_vector(device: &Device, path: Path) -> sys::ibv_ah_attr {
    let (dlid, sgid_index, dgid) = match path {
        Path::InfiniBand { dlid, dgid, .. } => (dlid, 0, dgid),
        Path::Roce { sgid_index, dgid, .. } => (0, sgid_index, Some(dgid.raw)),
    };
    let grh = dgid.map(|raw| sys::ibv_global_route {
        dgid: sys::ibv_gid { raw },
        sgid_index,
        hop_limit: HOP_LIMIT,
        traffic_class: device.options.traffic_class,
        flow_label: 0,
    });
    sys::ibv_ah_attr {
        is_global: grh.is_some().into(),
        grh: grh.unwrap_or_default(),
        dlid,
        sl: device.options.service_level,
        port_num: device.port().number,
        ..Default::default()
    }
}

/// An `ibv_qp` of type RC.
pub(crate) struct QueuePair {
    raw: Owned<sys::ibv_qp>,
    pub(crate) number: u32,
    pub(crate) inline: usize,
    /// Passes when the QP has been destroyed, after which the device does nothing more for it.
    pub(crate) destruction: Fence,
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.raw.destroy() {
            self.destruction.pass();
        }
    }
}

impl QueuePair {
    /// No call tells a device's inline limit, so smaller ones are tried until one is accepted.
    pub(crate) fn new(
        device: &Device,
        cq: *mut sys::ibv_cq,
        srq: *mut sys::ibv_srq,
        depth: usize,
    ) -> Result<Self> {
        let mut inline = device.options.inline;
        loop {
            let cap = sys::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: if srq.is_null() { depth as u32 } else { 0 },
                max_send_sge: device.max_sge() as u32,
                max_recv_sge: srq.is_null().into(),
                max_inline_data: inline as u32,
            };
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                srq,
                cap,
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the queues and the PD outlast it.
            let raw = unsafe { ibverbs().ibv_create_qp(device.pd.ptr(), &mut wanted) };
            // The cause is read before anything else can change it.
            match raw.is_null().then(|| std::io::Error::last_os_error().kind()) {
                Some(std::io::ErrorKind::OutOfMemory) => {
                    let text = "cannot create a queue pair: the device has none to spare, or locked memory has run out; \
                        see `rdma resource` and `ulimit -l`";
                    return Err(Error::new(ErrorKind::Limit, text));
                }
                Some(_) if inline > 0 => {
                    inline /= 2;
                    continue;
                }
                Some(_) | None => {}
            }
            let raw = own!(raw, ibv_destroy_qp, "create a queue pair")?;
            // SAFETY: it has just been created.
            let number = unsafe { (*raw.ptr()).qp_num };
            return Ok(Self { number, raw, inline, destruction: Fence::default() });
        }
    }

    #[inline]
    pub(crate) fn ptr(&self) -> *mut sys::ibv_qp {
        self.raw.ptr()
    }

    /// What the other end must know of this QP, with a new PSN.
    pub(crate) fn parameters(&self, device: &Device, rx_depth: usize) -> Result<QpParameters> {
        Ok(QpParameters {
            qp_num: self.number,
            psn: u32::from_ne_bytes(random()?) & MAX_24_BITS,
            mtu: device.port().mtu,
            max_rd_atomic: device.max_rd_atomic(),
            rx_depth: rx_depth as u32,
            has_atomics: device.has_atomics(),
        })
    }

    /// Takes a new QP through INIT and RTR to RTS, within the limits of both ends. On RoCE the kernel may wait up
    /// to a second here for the MAC address of the next hop.
    pub(crate) fn connect(
        &self,
        device: &Device,
        path: Path,
        ours: &QpParameters,
        theirs: &QpParameters,
        retries: Retries,
    ) -> Result<()> {
        use sys::*;
        let atomics = if device.has_atomics() { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let max_rd_atomic = ours.max_rd_atomic.min(theirs.max_rd_atomic);
        let ah_attr = address_vector(device, path);
        let attributes = ibv_qp_attr {
            port_num: ah_attr.port_num,
            pkey_index: match path {
                Path::InfiniBand { pkey_index, .. } => pkey_index,
                Path::Roce { .. } => 0,
            },
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            ah_attr,
            path_mtu: ours.mtu.min(theirs.mtu),
            dest_qp_num: theirs.qp_num,
            rq_psn: theirs.psn,
            max_dest_rd_atomic: max_rd_atomic,
            min_rnr_timer: RNR_TIMER,
            sq_psn: ours.psn,
            timeout: retries.timeout,
            retry_cnt: retries.count,
            rnr_retry: RNR_RETRIES,
            max_rd_atomic,
            ..Default::default()
        };
        let to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let to_rtr = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        let to_rts = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        for (qp_state, mask) in
            [(IBV_QPS_INIT, to_init), (IBV_QPS_RTR, to_rtr), (IBV_QPS_RTS, to_rts)]
        {
            let mut attributes = ibv_qp_attr { qp_state, ..attributes };
            let mask = (IBV_QP_STATE | mask) as i32;
            // SAFETY: the QP is alive.
            let status = unsafe { ibverbs().ibv_modify_qp(self.ptr(), &mut attributes, mask) };
            check(status, "connect a queue pair")?;
        }
        Ok(())
    }

    /// Moves the QP to the error state, which flushes its outstanding WRs. Returns false if the
    /// device refuses.
    pub(crate) fn stop(&self) -> bool {
        let mut attributes = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        // SAFETY: the QP is alive.
        unsafe {
            ibverbs().ibv_modify_qp(self.ptr(), &mut attributes, sys::IBV_QP_STATE as i32) == 0
        }
    }
}

/// Counts a QP against the endpoint's share of its device's, until this is dropped.
pub(crate) struct CountedQp(Arc<Device>);

impl CountedQp {
    pub(crate) fn new(device: &Arc<Device>) -> Self {
        device.reservations().capacity.qps += 1;
        Self(device.clone())
    }
}

impl Drop for CountedQp {
    fn drop(&mut self) {
        self.0.reservations().capacity.qps -= 1;
    }
}

/// A connection's part of the CQ and the SRQ, which is given back when this is dropped.
struct Reservation {
    device: Arc<Device>,
    cqes: usize,
    /// The receives that its peer may fill at first, and by now.
    granted: usize,
    rx_depth: AtomicUsize,
}

impl Reservation {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let reservations = &mut *device.reservations();
        let depth = device.options.depth;
        let has_srq = device.srq.is_some();
        let granted = match () {
            _ if has_srq => depth.min(INITIAL_RX_DEPTH),
            _ if reservations.capacity.qps < MANY_QPS => depth,
            _ => depth.min(FEW_RECEIVES),
        };
        if has_srq {
            device.fill_srq(reservations, granted)?;
        }
        let cqes = tx_depth(device) + SPARE_WQES + granted;
        device.reserve_cqes(&mut reservations.capacity, cqes)?;
        reservations.capacity.granted += if has_srq { granted } else { 0 };
        Ok(Self { device: device.clone(), cqes, granted, rx_depth: granted.into() })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let capacity = &mut self.device.reservations().capacity;
        let lent = *self.rx_depth.get_mut() - self.granted;
        capacity.cqes -= self.cqes + lent;
        capacity.lent -= lent;
        capacity.granted -= if self.device.srq.is_some() { self.granted } else { 0 };
    }
}

/// A connection's QP, with its receive buffers and its reservation. The QP is dropped first.
pub(crate) struct QpResources {
    pub(crate) qp: QueuePair,
    /// This side's ends of the peer's lanes.
    pub(crate) ends: Ends,
    /// The QP's own receive buffers, if there is no SRQ.
    receives: Option<Slab>,
    reservation: Reservation,
    _counted: CountedQp,
}

impl QpResources {
    /// Creates a QP in the RESET state.
    pub(crate) fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let reservation = Reservation::new(device)?;
        let receives =
            device.srq.is_none().then(|| Slab::new(device, reservation.granted)).transpose()?;
        let qp = QueuePair::new(
            device,
            device.completions.cq(),
            device.srq.as_ref().map_or(null_mut(), Owned::ptr),
            tx_depth(device) + SPARE_WQES,
        )?;
        let _counted = CountedQp::new(device);
        Ok(Arc::new(Self { qp, ends: Ends::default(), receives, reservation, _counted }))
    }

    pub(crate) fn parameters(&self) -> Result<QpParameters> {
        self.qp.parameters(&self.reservation.device, self.rx_depth())
    }

    /// Connects the QP, and posts its own receives if it has any. The peer must not send before this returns.
    pub(crate) fn connect(
        &self,
        path: Path,
        ours: &QpParameters,
        theirs: &QpParameters,
    ) -> Result<()> {
        let device = &self.reservation.device;
        self.qp.connect(device, path, ours, theirs, Retries::lasting(device.options.keepalive))?;
        self.receives
            .iter()
            .flat_map(Slab::buffers)
            // SAFETY: the slab is dropped after the QP.
            .try_for_each(|buffer| unsafe { device.post_receive(self.qp.ptr(), buffer) })
    }

    #[inline]
    pub(crate) fn rx_depth(&self) -> usize {
        self.reservation.rx_depth.load(Ordering::Relaxed)
    }

    /// Doubles a busy peer's receives if the SRQ has buffers for that, and returns how many it
    /// added.
    pub(crate) fn grow_rx_depth(&self) -> usize {
        let device = &self.reservation.device;
        let more = self.rx_depth().min(device.options.depth - self.rx_depth());
        if more == 0 || device.srq.is_none() {
            return 0;
        }
        let reservations = &mut *device.reservations();
        let is_lent = reservations.capacity.can_lend(more)
            && device.fill_srq(reservations, more).is_ok()
            && device.reserve_cqes(&mut reservations.capacity, more).is_ok();
        if !is_lent {
            return 0;
        }
        reservations.capacity.lent += more;
        self.reservation.rx_depth.fetch_add(more, Ordering::Relaxed);
        more
    }
}
