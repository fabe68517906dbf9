//! The InfiniBand and RoCE provider of `matchwire`, over libibverbs.
//!
//! Each link is one RC queue pair (QP). All of an endpoint's QPs share a protection domain (PD), a
//! completion queue (CQ) and, if possible, a shared receive queue (SRQ). On the control thread, `agent`
//! swaps addresses and QP numbers with a peer, and connects the QP. On the application's, `data_path`
//! posts work requests (WRs) and polls the CQ.

mod agent;
mod batch;
mod choice;
mod completions;
mod context;
mod data_path;
mod device;
mod inbox;
mod link;
mod loopback;
mod memory;
mod offer;
mod path;
mod port;
mod qp;
#[doc(hidden)]
pub mod sys;

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use agent::VerbsAgent;
use batch::{LocalData, MAX_SGE, WrKind};
use data_path::DataPath;
use device::Device;
use hashbrown::HashMap;
use inbox::{Inbox, Signals};
use link::Link;
use loopback::Loopback;
use matchwire_transport::{
    Arena, Bytes, Capabilities, Event, LinkId, LocalAtomics, LocalBuffer, MemoryRegions, MrAccess,
    Network, Provider, ProviderInfo, Rdma, RdmaOp, Registrations, RemoteAddr, Result, Room, Sleep,
    Unfenced, WrId,
    wireup::{Control, EventFd, Selection},
};
use memory::{FRAME, MemoryRegion};

/// The provider's settings. Their defaults and meanings are in `matchwire`'s table.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub selection: Selection,
    /// The address to prefer.
    pub near: Option<IpAddr>,
    pub keepalive: Duration,
    pub traffic_class: u8,
    pub inline: usize,
    pub depth: usize,
    pub uses_srq: bool,
}

/// One endpoint's verbs provider.
pub struct Verbs {
    data_path: DataPath,
    loopback: Arc<Loopback>,
    /// The MRs of the arenas that transfers have used.
    arenas: Registrations<MemoryRegion>,
    /// The MRs of keys to segments, by rkey.
    segment_mrs: HashMap<u64, MemoryRegion>,
    inbox: Inbox,
    device: Arc<Device>,
}

// SAFETY: the only raw pointers are those of WRs that have yet to be posted.
unsafe impl Send for Verbs {}

impl Verbs {
    /// Opens a device, and attaches the provider to a control thread.
    pub fn open(control: &Control, options: Options) -> Result<Self> {
        let device = Arc::new(Device::open(options)?);
        let (agent, removals) = control.mailbox();
        let data_path = DataPath::new(device.clone(), agent)?;
        let signals = Arc::new(Signals {
            application: EventFd::new()?,
            has_cm_events: false.into(),
            has_ticked: false.into(),
        });
        let (outbox, cm_events) = mpsc::channel();
        let job = control.admission().id.job;
        control.attach(VerbsAgent::new(device.clone(), job, signals.clone(), removals, outbox));
        Ok(Self {
            data_path,
            loopback: Arc::new(Loopback::new(device.clone())),
            arenas: Registrations::default(),
            segment_mrs: HashMap::new(),
            inbox: Inbox { cm_events, signals },
            device,
        })
    }

    fn register(&mut self, arena: &Arc<Arena>) -> Option<&MemoryRegion> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_READ;
        self.arenas
            .get(arena, || MemoryRegion::new(self.device.pd.ptr(), arena.bytes(), access).ok())
    }
}

impl Provider for Verbs {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn describe(&self) -> ProviderInfo {
        let Device { context, srq, .. } = &*self.device;
        let attributes = &context.attributes;
        let port = self.device.port();
        let properties: [(_, &dyn std::fmt::Display); _] = [
            ("address", &port.address_text()),
            ("mtu", &(128u64 << port.mtu.min(32))),
            ("longest message", &port.max_msg_sz),
            ("longest registration", &attributes.max_mr_size),
            ("queue pairs", &attributes.max_qp),
            ("queue length", &attributes.max_qp_wr),
            ("completions", &attributes.max_cqe),
            ("gathered pieces", &attributes.max_sge),
            ("shared receive queue", &srq.is_some()),
            ("atomics", &self.device.has_atomics()),
        ];
        ProviderInfo::new(
            self.name(),
            &format!("{}:{}", port.device, port.number),
            port.line_rate,
            properties,
        )
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let fence =
            self.data_path.remove(link, &mut |data_path| self.inbox.add_new_links(data_path));
        Unfenced { reads: fence.clone(), writes: fence, has_unread_frames: true }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if self.inbox.signals.has_ticked.load(Ordering::Relaxed) {
            self.inbox.signals.has_ticked.store(false, Ordering::Relaxed);
            self.data_path.post_keepalives();
            self.data_path.recover_buffers();
        }
        self.arenas.sweep();
        self.data_path.next(|data_path| self.inbox.add_new_links(data_path))
    }

    fn arm(&mut self) {
        self.inbox.signals.application.clear();
        self.device.arm();
    }

    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        let signals = Arc::downgrade(&self.inbox.signals);
        Some(Box::new(move || {
            if let Some(signals) = signals.upgrade() {
                signals.raise();
            }
        }))
    }

    fn sleep_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        watch(self.device.comp_channel_file());
        watch(self.inbox.signals.application.as_fd());
        Sleep::Soundly
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        let batch::WrCounts { wrs, signalled } = self.data_path.wr_counts();
        vec![
            ("work_requests", wrs),
            ("signalled_completions", signalled),
            ("registrations", self.arenas.registered),
        ]
    }
}

impl Network for Verbs {
    fn capabilities(&self) -> Capabilities {
        self.device.capabilities()
    }

    fn is_confirmed(&mut self, link: LinkId, since: Instant) -> bool {
        self.data_path.is_confirmed(link, since)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>> {
        assert!(len <= FRAME);
        // The last credit is kept for the send that returns credits.
        self.data_path.link(link).filter(|link| link.recv_credits > 1)?;
        let ptr = self.data_path.next_buffer(link)?.ptr();
        // SAFETY: the buffer holds any frame, and stays free until `commit`.
        Some(unsafe { Room::from_raw(Bytes { ptr, len }) })
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        assert!(len <= FRAME);
        self.data_path.submit(link, WrKind::Frame, LocalData::Bounced(len), None);
    }

    fn batch(&mut self, on: bool) {
        self.data_path.is_batching = on;
        self.data_path.post();
    }

    fn is_flushed(&mut self) -> bool {
        self.data_path.is_flushed()
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

// SAFETY: a WR is reported only after its completion, and `disconnect` destroys the link's QP or returns
// a fence.
unsafe impl Rdma for Verbs {
    fn frames_follow_writes(&mut self, _: LinkId) -> bool {
        true
    }

    fn order_next(&mut self, link: LinkId) {
        if let Some(link) = self.data_path.link(link) {
            link.fences_next = true;
        }
    }

    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.register(arena).map(MemoryRegion::remote_addr)
    }

    unsafe fn post(
        &mut self,
        link: LinkId,
        op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        wr_id: Option<WrId>,
    ) -> bool {
        let Some(buffer) = self.data_path.next_buffer(link) else { return false };
        if wr_id.is_some() && !self.data_path.link(link).is_some_and(Link::passes_fence) {
            return false;
        }
        let mut list = [sys::ibv_sge::default(); MAX_SGE];
        let data = match local {
            LocalBuffer::Registered(arena, blocks) => {
                let Some(lkey) = self.register(arena).map(MemoryRegion::lkey) else {
                    return false;
                };
                for (entry, block) in list.iter_mut().zip(blocks) {
                    let addr = block.ptr.expose_provenance() as u64;
                    *entry = sys::ibv_sge { addr, length: block.len as u32, lkey };
                }
                LocalData::Sges(&list[..blocks.len()])
            }
            LocalBuffer::Bounce(len, fill) if op.is_write() => {
                // SAFETY: the caller vouches that the length is within a buffer's.
                fill(unsafe { Room::from_raw(Bytes { ptr: buffer.ptr(), len }) });
                LocalData::Bounced(len)
            }
            LocalBuffer::Bounce(len, _) => LocalData::Fetched(len),
        };
        self.data_path.submit(link, WrKind::Transfer(op, remote), data, wr_id);
        true
    }

    fn regions(&mut self) -> Option<&mut dyn MemoryRegions> {
        Some(self)
    }

    fn local_atomics(&mut self) -> Option<Arc<dyn LocalAtomics>> {
        self.device.has_atomics().then(|| self.loopback.clone() as _)
    }
}

impl MemoryRegions for Verbs {
    /// Registers an MR with `ibv_reg_mr`.
    unsafe fn register_mr(
        &mut self,
        bytes: Bytes,
        rights: MrAccess,
        _: bool,
    ) -> Result<RemoteAddr> {
        let flag = |right, flags| if rights.contains(right) { flags } else { 0 };
        let access = flag(MrAccess::READ, sys::IBV_ACCESS_REMOTE_READ)
            | flag(MrAccess::WRITE, sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE)
            | flag(MrAccess::ATOMIC, sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE);
        if rights.contains(MrAccess::ATOMIC) {
            self.loopback.prepare()?;
        }
        self.arenas.sweep();
        let mr = MemoryRegion::new(self.device.pd.ptr(), bytes, access)?;
        let remote_addr = mr.remote_addr();
        self.segment_mrs.insert(remote_addr.rkey, mr);
        Ok(remote_addr)
    }

    fn deregister_mr(&mut self, remote: RemoteAddr) -> bool {
        let is_deregistered =
            self.segment_mrs.get_mut(&remote.rkey).is_none_or(MemoryRegion::deregister);
        if is_deregistered {
            self.segment_mrs.remove(&remote.rkey);
        }
        is_deregistered
    }
}
