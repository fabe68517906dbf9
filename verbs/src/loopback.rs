//! A QP connected to itself, through which the device does atomics on this process's own
//! memory. Only those are atomic with the ones that it does for peers.

use std::{
    ptr::null_mut,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use matchwire_transport::{Error, ErrorKind, LocalAtomics, RdmaOp, RemoteAddr, Result};

use crate::{
    batch,
    device::Device,
    memory::{Buffer, Slab},
    path::{Path, PortAddress},
    qp::QueuePair,
    retries::Retries,
    sys::{self, Owned, check, fast, ibverbs, own},
};

/// Longer than the device takes to give up by itself.
const PATIENCE: Duration = Duration::from_secs(10);

/// The endpoint's local atomics, which either thread may use.
pub(crate) struct Loopback {
    /// Made when it is first needed, and again after it has failed.
    qp: Mutex<Option<LoopbackQp>>,
    device: Arc<Device>,
}

impl Loopback {
    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { qp: Mutex::default(), device }
    }

    /// Makes the QP, unless there is one.
    pub(crate) fn prepare(&self) -> Result<()> {
        self.connected().map(drop)
    }

    #[inline]
    fn connected(&self) -> Result<MutexGuard<'_, Option<LoopbackQp>>> {
        let mut slot = self.qp.lock().unwrap_or_else(PoisonError::into_inner);
        if slot.is_none() {
            *slot = Some(LoopbackQp::new(&self.device)?);
        }
        Ok(slot)
    }
}

impl LocalAtomics for Loopback {
    fn update(&self, op: RdmaOp, word: RemoteAddr) -> Result<u64> {
        let mut slot = self.connected()?;
        let outcome = slot.as_mut().expect("it has been made").update(op, word);
        if outcome.is_err() {
            *slot = None;
        }
        outcome
    }
}

struct LoopbackQp {
    qp: QueuePair,
    cq: Owned<sys::ibv_cq>,
    result: Buffer,
    _slab: Slab,
}

impl LoopbackQp {
    #[cold]
    fn new(device: &Device) -> Result<Self> {
        let port = device.port();
        let path = PortAddress::of(&port).and_then(|own| Path::find(&port, &own, None));
        let path = path.map_err(|why| {
            Error::new(ErrorKind::System, format_args!("cannot connect {port} to itself: {why}"))
        })?;
        let slab = Slab::new(device, 1)?;
        // SAFETY: the context is open.
        let cq =
            unsafe { ibverbs().ibv_create_cq(device.context.ptr(), 4, null_mut(), null_mut(), 0) };
        let cq = own!(cq, ibv_destroy_cq, "create a completion queue")?;
        let qp = QueuePair::new(device, cq.ptr(), null_mut(), 1)?;
        let parameters = qp.parameters(device, 0)?;
        qp.connect(device, path, &parameters, &parameters, Retries::brief(device))?;
        let result = slab.buffers().next().expect("the slab has a buffer");
        Ok(Self { qp, cq, result, _slab: slab })
    }

    /// Does an atomic, and returns the old value.
    fn update(&mut self, op: RdmaOp, word: RemoteAddr) -> Result<u64> {
        let mut wr = sys::ibv_send_wr::default();
        let mut wc = sys::ibv_wc::default();
        let start = Instant::now();
        batch::fill_wr(&mut wr, op, word);
        // SAFETY: the slab outlasts the queue, and the result is read once the device has written it.
        unsafe {
            let mut sge = self.result.sge(8);
            let mut bad_wr = null_mut();
            wr.sg_list = &mut sge;
            wr.num_sge = 1;
            wr.send_flags = sys::IBV_SEND_SIGNALED;
            check(fast!(post_send(self.qp.ptr(), &mut wr, &mut bad_wr)), "post an atomic")?;
            let mut polls = std::iter::repeat_with(|| fast!(poll_cq(self.cq.ptr(), 1, &mut wc)));
            if polls.find(|&count| count != 0 || start.elapsed() > PATIENCE) == Some(1)
                && wc.status == sys::IBV_WC_SUCCESS
            {
                return Ok(self.result.ptr().cast::<u64>().read_volatile());
            }
        }
        self.qp.stop();
        Err(Error::new(
            ErrorKind::System,
            "the device failed an atomic on this endpoint's own memory",
        ))
    }
}
