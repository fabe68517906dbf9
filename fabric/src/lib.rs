//! The libfabric provider of `matchwire`, over reliable datagram endpoints.
//!
//! Such an endpoint (`FI_EP_RDM`) has no connections, keeps no order, and may say nothing when a
//! peer dies. The connection manager, `cm`, makes up for the first and the last with the wire-up's
//! control connection, and `flow` for the order.

mod agent;
mod attributes;
mod choice;
mod cm;
mod data_path;
mod endpoint;
mod flow;
mod link;
mod memory;
mod packet;
mod pin;
mod pool;
mod ports;
mod ranking;
mod segment_mrs;
mod shared;
#[doc(hidden)]
pub mod sys;

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, OnceLock, atomic::Ordering},
    time::{Duration, Instant},
};

use agent::FabricAgent;
use cm::ConnectionManager;
use data_path::DataPath;
use flow::Header;
use link::Transfer;
use matchwire_transport::{
    Arena, Bytes, Capabilities, Event, LinkId, LocalAtomics, LocalBuffer, LocalRanks, MIN_FRAME,
    MemoryRegions, MrAccess, Network, Payload, Pin, PinCosts, PinRight, PinUse, Provider,
    ProviderInfo, Rdma, RdmaOp, RemoteAddr, Result, Room, Sleep, Unfenced, WrId, line_rate,
    wireup::{Control, Ports, Selection},
};
use pin::FabricPin;
use ports::open_within;
use shared::{Order, Shared};
use sys::signals;

/// The provider's settings. Their defaults and meanings are in `matchwire`'s table.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub provider: Option<String>,
    /// Whether `provider` comes from the settings, and not only from a listener's address.
    pub is_provider_asked_for: bool,
    /// Whether only the providers that have a device count.
    pub wants_device: bool,
    /// Whether libfabric's `verbs` is left out, since matchwire's own drives the same devices.
    pub skips_verbs: bool,
    /// Empty if any will do.
    pub devices: Vec<String>,
    pub local_ranks: LocalRanks,
    pub selection: Selection,
    pub ports: Ports,
    /// The address to prefer.
    pub near: Option<IpAddr>,
    pub keepalive: Duration,
    /// Whether every peer is known to be on this machine.
    pub is_local: bool,
    /// Whether this provider registers the MRs of keys, which only one of an endpoint's does.
    pub registers_mrs: bool,
}

/// One endpoint's libfabric provider.
pub struct Fabric {
    shared: Arc<Shared>,
    name: &'static str,
    limits: Capabilities,
    /// How many pins it has made.
    pins: u64,
    costs: OnceLock<Option<PinCosts>>,
}

impl Fabric {
    /// Opens an endpoint, and has the control thread make its links.
    pub fn open(control: &Control, options: &Options) -> Result<Self> {
        let choice = choice::choose(options)?;
        let name = choice.name();
        let provider = choice.provider.clone();
        let failed =
            |why: &dyn std::fmt::Display| sys::unavailable(format_args!("with {provider}, {why}"));
        let advice = if provider == choice::VERBS {
            "; if the device's CQs are short, as soft-RoCE's are, set FI_UNIVERSE_SIZE=16"
        } else {
            ""
        };
        let endpoint = signals::keeping_chosen(|| open_within(choice, &options.ports))
            .map_err(|error| failed(&format_args!("{error}{advice}")))?;
        let own = endpoint.attrs.limits;
        let has_mrs = endpoint.attrs.limits.has_mrs && options.registers_mrs;
        let frame = own.max_frame.checked_sub(Header::BYTES).filter(|&frame| frame >= MIN_FRAME);
        let limits = Capabilities {
            max_frame: frame.ok_or_else(|| failed(&"messages are too short"))?,
            has_mrs,
            ..own
        };
        let (mailbox, orders) = control.mailbox();
        let shared = Arc::new(Shared::new(DataPath::new(endpoint, mailbox.clone())?, mailbox)?);
        let cm = ConnectionManager::new(control.admission().id.job, limits, options.keepalive);
        control.attach(FabricAgent::new(name, cm, shared.clone(), orders));
        Ok(Self { shared, name, limits, pins: 0, costs: OnceLock::new() })
    }

    /// What pinning costs, if the provider can pin. It is measured when that is first asked.
    fn costs(&self) -> Option<PinCosts> {
        let pin = |bytes| FabricPin::new(&self.shared, bytes, PinRight::RemoteWrite).is_some();
        *self.costs.get_or_init(|| PinCosts::measure(pin))
    }
}

impl Provider for Fabric {
    fn name(&self) -> &'static str {
        self.name
    }

    fn describe(&self) -> ProviderInfo {
        let costs = self.costs().map(|costs| PinCosts::describe(Some(costs)));
        let endpoint = &self.shared.lock().data_path.endpoint;
        // SAFETY: it only returns a number.
        let version = unsafe { sys::library().fi_version() };
        let domain = &endpoint.choice.domain;
        let properties: [(_, &dyn std::fmt::Display); _] = [
            ("libfabric", &format!("{}.{}", version >> 16, version & 0xffff)),
            ("layers", &endpoint.choice.provider),
            ("address", &endpoint.choice.ip.map_or("none in IP".to_owned(), |ip| ip.to_string())),
            ("longest frame", &self.limits.max_frame),
            ("longest transfer", &self.limits.max_transfer),
            ("inject size", &endpoint.attrs.inject),
            ("one-sided", &endpoint.attrs.limits.has_mrs),
            ("atomics", &self.limits.has_atomics),
            ("can sleep", &endpoint.wait_file.is_some()),
        ];
        ProviderInfo::new(
            self.name,
            domain,
            line_rate(domain.trim_end_matches("-rdm"), 1),
            properties,
        )
        .with(costs.into_iter().flatten())
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        let data_path = &self.shared.lock().data_path;
        vec![(
            "registrations",
            data_path.arenas.registered + data_path.sinks.registered + self.pins,
        )]
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let unfenced = self.shared.enter().data_path.close(link);
        self.shared.agent.order(Order::Close(link));
        unfenced
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if !self.shared.is_used.load(Ordering::Acquire) {
            return None;
        }
        let data_path = &mut self.shared.enter().data_path;
        data_path.arenas.sweep();
        data_path.sinks.sweep();
        self.shared.is_looked_after.store(data_path.ending.is_empty(), Ordering::Relaxed);
        let event = data_path.next();
        // SAFETY: the control thread leaves a buffer that is lent alone. Only `poll` and `disconnect`
        // take it back, and the event borrows `self` so that neither can be called.
        unsafe { std::mem::transmute::<Option<Event<'_>>, Option<Event<'_>>>(event) }
    }

    fn arm(&mut self) {
        self.shared.event_fd.clear();
        self.shared.is_armed.store(true, Ordering::Relaxed);
    }

    fn waker(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        let shared = Arc::downgrade(&self.shared);
        Some(Box::new(move || {
            if let Some(shared) = shared.upgrade() {
                shared.event_fd.raise();
            }
        }))
    }

    fn sleep_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Sleep {
        watch(self.shared.event_fd.as_fd());
        if !self.shared.is_used.load(Ordering::Acquire) {
            return Sleep::Soundly;
        }
        let data_path = &mut self.shared.lock().data_path;
        if let Some(file) = data_path.endpoint.wait_file {
            // SAFETY: the CQ keeps it open for as long as the provider lasts.
            watch(unsafe { BorrowedFd::borrow_raw(file) });
        }
        let is_congested = std::mem::take(&mut data_path.is_congested) || data_path.is_stalled();
        let sleep = if !data_path.ready.is_empty() {
            Sleep::No
        } else if data_path.endpoint.wait_file.is_none() {
            Sleep::Lightly
        } else if !data_path.endpoint.may_block() {
            Sleep::No
        } else if is_congested {
            Sleep::Lightly
        } else {
            Sleep::Soundly
        };
        self.shared.is_napping.store(sleep == Sleep::Lightly, Ordering::Relaxed);
        sleep
    }
}

impl Network for Fabric {
    fn capabilities(&self) -> Capabilities {
        self.limits
    }

    fn is_confirmed(&mut self, id: LinkId, since: Instant) -> bool {
        let data_path = &mut self.shared.enter().data_path;
        let Some(link) = data_path.link(id).filter(|link| link.is_open()) else { return false };
        let is_confirmed = link.check_answered.is_some_and(|asked| asked >= since);
        if !is_confirmed && link.check_asked.is_none() {
            link.check_asked = Some(Instant::now());
            self.shared.agent.order(Order::Check(id));
        }
        is_confirmed
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<Room<'_>> {
        assert!(len <= self.limits.max_frame);
        let ptr = self.shared.enter().data_path.reserve(link, len)?;
        // SAFETY: the buffer holds any frame, and only `commit` gives it up.
        Some(unsafe { Room::from_raw(Bytes { ptr, len }) })
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        assert!(len <= self.limits.max_frame);
        self.shared.enter().data_path.commit(link, len);
    }

    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> bool {
        let len = size_of_val(header) + payload.len();
        assert!(len <= self.limits.max_frame);
        let data_path = &mut self.shared.enter().data_path;
        let Some(ptr) = data_path.reserve(link, len) else { return false };
        // SAFETY: the buffer holds any frame.
        unsafe { Room::from_raw(Bytes { ptr, len }) }.put_words(header).copy_from(payload);
        data_path.commit(link, len);
        true
    }

    fn is_flushed(&mut self) -> bool {
        self.shared.enter().data_path.is_flushed()
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

// SAFETY: a transfer is reported only after its completion, and `disconnect` returns fences for those that
// may go on.
unsafe impl Rdma for Fabric {
    fn register_arena(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        self.shared.enter().data_path.register(arena).map(|mr| mr.remote_addr)
    }

    fn register_sink(&mut self, arena: &Arc<Arena>) -> Option<RemoteAddr> {
        let DataPath { sinks, endpoint, .. } = &mut self.shared.enter().data_path;
        sinks
            .get(arena, || {
                memory::MemoryRegion::of(
                    endpoint,
                    arena.mapping(),
                    sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE,
                )
                .ok()
            })
            .map(|mr| mr.remote_addr)
    }

    fn pins_from(&mut self) -> Option<usize> {
        self.costs().map(|costs| costs.pins_from())
    }

    unsafe fn pin(&mut self, bytes: Bytes, usage: PinUse) -> Option<Pin> {
        if usage.right == PinRight::RemoteWrite {
            let data_path = &mut self.shared.enter().data_path;
            let fences = data_path.pin_fences.get_or_insert_default();
            fences.retain(|fence| !fence.has_passed());
            fences.is_empty().then_some(())?;
        }
        let pin = FabricPin::new(&self.shared, bytes, usage.right)?;
        self.pins += 1;
        Some(Arc::new(pin))
    }

    unsafe fn post(
        &mut self,
        link: LinkId,
        op: RdmaOp,
        remote: RemoteAddr,
        local: LocalBuffer<'_>,
        token: Option<WrId>,
    ) -> bool {
        // SAFETY: the caller vouches for the iovecs.
        unsafe { self.shared.enter().data_path.transfer(link, op, remote, local, token) }.is_some()
    }

    fn order_next(&mut self, link: LinkId) {
        if let Some(link) = self.shared.enter().data_path.link(link) {
            link.fenced_frames = Some(link.flow.sent);
        }
    }

    fn frames_follow_writes(&mut self, link: LinkId) -> bool {
        let data_path = &mut self.shared.enter().data_path;
        data_path.link(link).is_some_and(|link| {
            // A peer may close as soon as it has the frame, which would fail a later confirmation.
            let must_wait =
                |transfer: &Transfer| transfer.op == RdmaOp::Write || transfer.awaits_seal_read();
            !link.transfers.iter().any(must_wait)
        })
    }

    fn regions(&mut self) -> Option<&mut dyn MemoryRegions> {
        self.limits.has_mrs.then_some(self)
    }

    fn local_atomics(&mut self) -> Option<Arc<dyn LocalAtomics>> {
        self.limits.has_atomics.then(|| self.shared.clone() as _)
    }
}

impl MemoryRegions for Fabric {
    unsafe fn register_mr(
        &mut self,
        bytes: Bytes,
        rights: MrAccess,
        is_of_arena: bool,
    ) -> Result<RemoteAddr> {
        let flag = |right, flags| if rights.contains(right) { flags } else { 0 };
        let access = flag(MrAccess::READ, sys::FI_REMOTE_READ)
            | flag(MrAccess::WRITE, sys::FI_REMOTE_WRITE)
            | flag(MrAccess::ATOMIC, sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE);
        let data_path = &mut self.shared.enter().data_path;
        data_path.arenas.sweep();
        data_path.segment_mrs.open(&data_path.endpoint, bytes, access, is_of_arena)
    }

    fn deregister_mr(&mut self, remote: RemoteAddr) -> bool {
        self.shared.enter().data_path.segment_mrs.close(remote)
    }
}
