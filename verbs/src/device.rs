//! What all of an endpoint's QPs share on their device: the port, the PD, the CQ and the SRQ.

use std::{
    os::fd::BorrowedFd,
    ptr::null_mut,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use matchwire_transport::{
    Bytes, Capabilities, Error, ErrorKind, Mapping, RemoteAddr, Result, SharedFile, log,
    wireup::interfaces,
};

use crate::{
    Options,
    capacity::{Capacity, SLAB},
    choice::Criteria,
    completions::Completions,
    context::Context,
    memory::{Buffer, FRAME, MemoryRegion, Slab},
    port::Port,
    qp::SPARE_WQES,
    rails::are_joined,
    sys::{self, Owned, check, fast, ibverbs, own},
};

/// The longest RDMA read or write. A few in flight fill any link. A longer one is a longer burst,
/// which overflows the buffers on a lossy path, and holds up the frames behind it.
const LONGEST_TRANSFER: usize = 256 << 10;

/// What connections have reserved, so that neither the CQ nor the SRQ can overflow.
pub(crate) struct Reservations {
    slabs: Vec<Slab>,
    pub(crate) capacity: Capacity,
}

pub(crate) struct Device {
    pub(crate) srq: Option<Owned<sys::ibv_srq>>,
    reservations: Mutex<Reservations>,
    pub(crate) completions: Completions,
    comp_channel: Owned<sys::ibv_comp_channel>,
    seal: OnceLock<Option<(MemoryRegion, Mapping)>>,
    implicit: OnceLock<Option<MemoryRegion>>,
    pub(crate) pd: Owned<sys::ibv_pd>,
    pub(crate) context: Context,
    /// With only the GIDs that the settings allow.
    port: Mutex<Arc<Port>>,
    max_transfer: usize,
    /// The flag for relaxed ordering, or 0 if that is not wanted or not understood.
    pub(crate) relaxed: u32,
    /// With `depth` cut to the device's limit.
    pub(crate) options: Options,
}

/// Finds the best port that the settings allow, and leaves only its device open. The others are the further rails.
fn choose(options: &Options) -> Result<(Context, Port, Vec<Port>)> {
    let opened = Context::open_all(None)?;
    if opened.is_empty() {
        return Err(sys::unavailable("there is no RDMA device"));
    }
    let interfaces = interfaces()?;
    let mut contexts = Vec::new();
    let mut ports = Vec::new();
    let mut obstacles = Vec::new();
    for context in opened {
        match context {
            Ok(context) => contexts.push(context),
            Err(error) => obstacles.push(error.to_string()),
        }
    }
    for context in &contexts {
        for number in 1..=context.attributes.phys_port_cnt {
            match context.query_port(number, &interfaces) {
                Ok(port) => ports.push(port),
                Err(error) => obstacles.push(error.to_string()),
            }
        }
    }
    let (port, further) = Criteria { options, interfaces: &interfaces }
        .choose(&ports, |a, b| are_joined(a, b, options))
        .map_err(|more| {
            let reasons = [more, obstacles].concat().join(", ");
            sys::unavailable(format_args!("no port can be used: {reasons}"))
        })?;
    let context = contexts.into_iter().find(|context| context.name == port.device);
    Ok((context.expect("the port is of one of them"), port, further))
}

impl Device {
    /// Also returns the ports of the further rails.
    pub(crate) fn open(options: Options) -> Result<(Self, Vec<Port>)> {
        let (opened, port, further) = choose(&options)?;
        Ok((Self::on(opened, port, options)?, further))
    }

    /// Opens a port that has been described, for QPs that have CQs of their own.
    pub(crate) fn open_for_lanes(port: &Port, options: &Options) -> Result<Self> {
        let opened = Context::open_all(Some(&port.device))?.pop();
        let opened = opened.ok_or_else(|| sys::unavailable(format_args!("{port} has gone")))??;
        Self::on(opened, port.clone(), Options { uses_srq: false, ranks: 1, ..options.clone() })
    }

    fn on(opened: Context, port: Port, mut options: Options) -> Result<Self> {
        let context = opened.ptr();
        let attributes = opened.attributes;
        options.depth = options.depth.min(attributes.max_qp_wr as usize - SPARE_WQES);
        let mut capacity = Capacity::new(&attributes, &options);
        // SAFETY: the context is open, and each object outlives those made from it.
        let device = unsafe {
            let pd = own!(
                ibverbs().ibv_alloc_pd(context),
                ibv_dealloc_pd,
                "allocate a protection domain"
            )?;
            let comp_channel = ibverbs().ibv_create_comp_channel(context);
            let comp_channel =
                own!(comp_channel, ibv_destroy_comp_channel, "create a completion channel")?;
            let create = |entries: i32| {
                let cq = ibverbs().ibv_create_cq(
                    context,
                    attributes.max_cqe.min(entries),
                    null_mut(),
                    comp_channel.ptr(),
                    0,
                );
                own!(cq, ibv_destroy_cq, "create a completion queue")
            };
            // The CQ grows with the connections, on a device that can resize one.
            let small = create(127)?;
            let can_grow = ibverbs().ibv_resize_cq(small.ptr(), attributes.max_cqe.min(255)) == 0;
            let cq = if can_grow { small } else { create(capacity.fix_cq(&options) as i32)? };
            let mut wanted = sys::ibv_srq_init_attr {
                srq_context: null_mut(),
                attr: sys::ibv_srq_attr {
                    max_wr: capacity.most_buffers as u32,
                    max_sge: 1,
                    srq_limit: 0,
                },
            };
            let srq = (capacity.most_buffers > 0).then(|| {
                own!(
                    ibverbs().ibv_create_srq(pd.ptr(), &mut wanted),
                    ibv_destroy_srq,
                    "create a shared receive queue"
                )
            });
            // Without one, each QP has receives of its own.
            let srq = srq.and_then(|srq| srq.inspect_err(|error| log!(info, "{error}")).ok());
            if srq.is_none() {
                capacity.most_buffers = 0;
            }
            let reservations = Mutex::new(Reservations { slabs: Vec::new(), capacity });
            // An old library passes the flag on to a kernel that refuses it.
            let mut word = [0u8; 8];
            let flag = sys::IBV_ACCESS_RELAXED_ORDERING;
            let access = sys::IBV_ACCESS_LOCAL_WRITE | flag;
            let bytes = Bytes { ptr: word.as_mut_ptr(), len: word.len() };
            let is_relaxed =
                options.relaxes_ordering && MemoryRegion::new(pd.ptr(), bytes, access).is_ok();
            Self {
                relaxed: if is_relaxed { flag } else { 0 },
                srq,
                reservations,
                completions: Completions::new(cq),
                comp_channel,
                seal: OnceLock::new(),
                implicit: OnceLock::new(),
                pd,
                context: opened,
                max_transfer: LONGEST_TRANSFER.min(port.max_msg_sz as usize),
                port: Mutex::new(Arc::new(port)),
                options,
            }
        };
        rustix::io::ioctl_fionbio(device.comp_channel_file(), true)
            .map_err(|cause| Error::system("open the device", cause))?;
        Ok(device)
    }

    /// A byte that peers may read, behind their writes on a lane.
    pub(crate) fn seal(&self) -> Option<RemoteAddr> {
        let register = || {
            let mapping = SharedFile::create("matchwire-seal", 1).ok()?.mapping;
            Some((
                MemoryRegion::new(self.pd.ptr(), mapping.bytes(), sys::IBV_ACCESS_REMOTE_READ)
                    .ok()?,
                mapping,
            ))
        };
        self.seal.get_or_init(register).as_ref().map(|(mr, _)| mr.remote_addr())
    }

    /// The lkey with which the device reads any of the process's memory, if it has implicit on-demand paging. As
    /// ibv_reg_mr(3) says, that is asked for with a null address and the greatest length.
    pub(crate) fn implicit_lkey(&self) -> Option<u32> {
        let all = Bytes { ptr: null_mut(), len: usize::MAX };
        let register = || MemoryRegion::new(self.pd.ptr(), all, sys::IBV_ACCESS_ON_DEMAND).ok();
        self.implicit.get_or_init(register).as_ref().map(MemoryRegion::lkey)
    }

    /// The port, as it was last seen.
    pub(crate) fn port(&self) -> Arc<Port> {
        self.port.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Queries the port again, for the QPs that have yet to be connected.
    pub(crate) fn refresh_port(&self) {
        let interfaces = interfaces().unwrap_or_default();
        if let Ok(port) = self.context.query_port(self.port().number, &interfaces) {
            let port = Criteria { options: &self.options, interfaces: &interfaces }.narrow(port);
            *self.port.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(port);
        }
    }

    pub(crate) fn comp_channel_file(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.comp_channel.ptr()).fd) }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_frame: FRAME,
            max_transfer: self.max_transfer,
            max_gather: self.max_sge(),
            has_mrs: true,
            has_sinks: true,
            has_revocable_pins: true,
            has_atomics: self.has_atomics(),
            reads_outlast_link: false,
            has_bulk: false,
        }
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.context.attributes.atomic_cap != sys::IBV_ATOMIC_NONE
    }

    /// The most RDMA reads and atomics in flight on a QP, each way.
    pub(crate) fn max_rd_atomic(&self) -> u8 {
        self.context
            .attributes
            .max_qp_rd_atom
            .min(self.context.attributes.max_qp_init_rd_atom)
            .min(16) as u8
    }

    /// The most SGEs in one WR, of whatever opcode.
    pub(crate) fn max_sge(&self) -> usize {
        let for_reads = Some(self.context.attributes.max_sge_rd).filter(|&most| most > 0);
        self.context
            .attributes
            .max_sge
            .min(for_reads.unwrap_or(1))
            .clamp(1, crate::batch::MAX_SGE as i32) as usize
    }

    pub(crate) fn reservations(&self) -> MutexGuard<'_, Reservations> {
        self.reservations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reserves `count` entries of the CQ, which is resized if need be.
    pub(crate) fn reserve_cqes(&self, capacity: &mut Capacity, count: usize) -> Result<()> {
        let most = capacity.most_cqes;
        let needed = capacity.cqes + count;
        if needed > most {
            let text = format_args!(
                "the device's completion queue holds {most} entries; lower MATCHWIRE_VERBS_DEPTH for more peers"
            );
            return Err(Error::new(ErrorKind::Limit, text));
        }
        let cq = self.completions.cq();
        // SAFETY: the CQ is alive, and only the holder of `capacity` resizes it.
        unsafe {
            // A resize stalls the thread that polls, so each makes room for many links.
            if needed > (*cq).cqe as usize {
                let entries = ((2 * needed).next_power_of_two() - 1).min(most);
                check(ibverbs().ibv_resize_cq(cq, entries as i32), "enlarge the completion queue")?;
            }
        }
        capacity.cqes = needed;
        Ok(())
    }

    /// Sees that the SRQ has `count` buffers for which no peer has credit.
    pub(crate) fn fill_srq(&self, reservations: &mut Reservations, count: usize) -> Result<()> {
        let Reservations { slabs, capacity } = reservations;
        while slabs.len() * SLAB < capacity.buffers_needed() + count {
            if (slabs.len() + 1) * SLAB > capacity.most_buffers {
                return Err(Error::new(
                    ErrorKind::Limit,
                    "the shared receive queue is too short for another peer",
                ));
            }
            let slab = Slab::new(self, SLAB)?;
            let mut buffers = slab.buffers();
            slabs.push(slab);
            // SAFETY: the slab lasts as long as the queue.
            buffers.try_for_each(|buffer| unsafe { self.post_receive(null_mut(), buffer) })?;
        }
        Ok(())
    }

    /// Posts to the SRQ if there is one, and otherwise to `qp`.
    ///
    /// # Safety
    ///
    /// The buffer must be unused, and outlast the queue.
    #[inline]
    pub(crate) unsafe fn post_receive(&self, qp: *mut sys::ibv_qp, buffer: Buffer) -> Result<()> {
        // SAFETY: the caller vouches for the buffer, and the request is copied.
        let status = unsafe {
            let mut sge = buffer.sge(FRAME);
            let mut bad_wr = null_mut();
            let mut wr = sys::ibv_recv_wr {
                wr_id: buffer.0,
                next: null_mut(),
                sg_list: &mut sge,
                num_sge: 1,
            };
            match &self.srq {
                Some(srq) => fast!(post_srq_recv(srq.ptr(), &mut wr, &mut bad_wr)),
                None => fast!(post_recv(qp, &mut wr, &mut bad_wr)),
            }
        };
        check(status, "post a receive")
    }

    /// Arms the CQ, so that its next CQE makes the completion channel readable.
    pub(crate) fn arm(&self) {
        let mut cq = null_mut();
        let mut context = null_mut();
        // SAFETY: the objects are alive. A request yields one event, so the loop ends.
        unsafe {
            while ibverbs().ibv_get_cq_event(self.comp_channel.ptr(), &mut cq, &mut context) == 0 {
                ibverbs().ibv_ack_cq_events(cq, 1);
            }
            fast!(req_notify_cq(self.completions.cq(), 0));
        }
    }
}
