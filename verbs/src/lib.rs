//! The InfiniBand and RoCE provider of `matchwire`, over libibverbs.
//!
//! Each link is one RC queue pair (QP). All of an endpoint's QPs share a protection domain (PD), a
//! completion queue (CQ) and, if possible, a shared receive queue (SRQ). On the control thread, `agent`
//! swaps addresses and QP numbers with a peer, and connects the QP. On the application's, `data_path`
//! posts work requests (WRs) and polls the CQ. `rails` adds further QPs, for long transfers, and
//! `parking` takes those of idle links away when the device runs short.

mod agent;
mod batch;
mod capacity;
mod choice;
mod completions;
mod connecting;
mod context;
mod data_path;
mod device;
mod inbox;
mod link;
mod loopback;
mod memory;
mod offer;
mod parking;
mod path;
mod port;
mod qp;
mod rails;
mod rdma;
mod retries;
#[doc(hidden)]
pub mod sys;

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, OnceLock, atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use agent::VerbsAgent;
use batch::{LocalData, WrKind};
use data_path::DataPath;
use device::Device;
use hashbrown::HashMap;
use inbox::{Inbox, Reporter, Signals};
use loopback::Loopback;
use matchwire_transport::{
    Bytes, Capabilities, Event, LinkId, LocalRanks, Network, Payload, PinCosts, Provider,
    ProviderInfo, Rdma, Registrations, Result, Room, Sleep, Unfenced, send_in_room,
    wireup::{Control, EventFd, Selection},
};
use memory::{FRAME, MemoryRegion};
use rails::{MultiRailMr, Rails};

/// The provider's settings. Their defaults and meanings are in `matchwire`'s table.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    /// Empty if any will do.
    pub devices: Vec<String>,
    /// The size of the job.
    pub ranks: u32,
    pub local_ranks: LocalRanks,
    pub port: Option<u8>,
    pub selection: Selection,
    /// The address to prefer.
    pub near: Option<IpAddr>,
    pub keepalive: Duration,
    pub traffic_class: u8,
    pub inline: usize,
    pub depth: usize,
    pub uses_srq: bool,
    pub service_level: u8,
    pub partition_key: Option<u16>,
    pub gid_index: Option<u8>,
    pub relaxes_ordering: bool,
}

impl Options {
    /// How often the links are looked at for silence.
    fn tick(&self) -> Duration {
        Duration::from_secs(1).min(self.keepalive / 8)
    }
}

/// One endpoint's verbs provider.
pub struct Verbs {
    data_path: DataPath,
    loopback: Arc<Loopback>,
    /// The MRs of the arenas that transfers have used.
    arenas: Registrations<MultiRailMr>,
    /// The MRs through which peers write to arenas.
    sinks: Registrations<MultiRailMr>,
    /// How many pins it has made.
    pins: u64,
    costs: OnceLock<Option<PinCosts>>,
    /// The MRs of keys to segments, by rkey.
    segment_mrs: HashMap<u64, MultiRailMr>,
    rails: Arc<Rails>,
    inbox: Inbox,
    device: Arc<Device>,
}

// SAFETY: the only raw pointers are those of WRs that have yet to be posted.
unsafe impl Send for Verbs {}

impl Verbs {
    /// Opens a device, and attaches the provider to a control thread.
    pub fn open(control: &Control, options: Options) -> Result<Self> {
        let (device, further) = Device::open(options)?;
        let device = Arc::new(device);
        let rails = Arc::new(Rails::new(device.clone(), further));
        let (agent, orders) = control.mailbox();
        let data_path = DataPath::new(device.clone(), rails.clone(), agent)?;
        let signals = Arc::new(Signals {
            application: EventFd::new()?,
            has_cm_events: false.into(),
            has_chores: false.into(),
            has_ticked: false.into(),
            must_sweep: false.into(),
        });
        let (outbox, cm_events) = mpsc::channel();
        let job = control.admission().id.job;
        let reporter = Reporter { cm_events: outbox, signals: signals.clone() };
        control.attach(VerbsAgent::new(device.clone(), rails.clone(), job, orders, reporter));
        Ok(Self {
            data_path,
            loopback: Arc::new(Loopback::new(device.clone())),
            arenas: Registrations::default(),
            sinks: Registrations::default(),
            pins: 0,
            costs: OnceLock::new(),
            segment_mrs: HashMap::new(),
            rails,
            inbox: Inbox { cm_events, signals },
            device,
        })
    }

    /// What pinning costs, which is measured when that is first asked.
    fn costs(&self) -> Option<PinCosts> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;
        let pin = |bytes| MemoryRegion::new(self.device.pd.ptr(), bytes, access).is_ok();
        *self.costs.get_or_init(|| PinCosts::measure(pin))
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
        let most_qps = self.device.reservations().capacity.most_qps;
        let properties: [(_, &dyn std::fmt::Display); _] = [
            ("address", &port.address_text()),
            ("mtu", &(128u64 << port.mtu.min(32))),
            ("longest message", &port.max_msg_sz),
            ("longest registration", &attributes.max_mr_size),
            ("queue pairs", &attributes.max_qp),
            ("queue pairs of a rank", &most_qps),
            ("queue length", &attributes.max_qp_wr),
            ("completions", &attributes.max_cqe),
            ("gathered pieces", &attributes.max_sge),
            ("shared receive queue", &srq.is_some()),
            ("atomics", &self.device.has_atomics()),
            ("on-demand paging", &self.device.implicit_lkey().is_some()),
            ("relaxed ordering", &(self.device.relaxed != 0)),
            ("further rails", &self.rails.describe()),
        ];
        ProviderInfo::new(
            self.name(),
            &format!("{}:{}", port.device, port.number),
            port.line_rate,
            properties,
        )
        .with(PinCosts::describe(self.costs()))
    }

    fn disconnect(&mut self, link: LinkId) -> Unfenced {
        let fence =
            self.data_path.remove(link, &mut |data_path| self.inbox.add_new_links(data_path));
        Unfenced {
            reads: fence.clone(),
            writes: fence.clone(),
            sinks: fence,
            has_unread_frames: true,
        }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if self.inbox.signals.has_chores.load(Ordering::Relaxed) {
            self.inbox.do_chores(&mut self.data_path);
        }
        self.data_path.next(
            |data_path| self.inbox.add_new_links(data_path),
            || {
                self.arenas.sweep();
                self.sinks.sweep();
            },
        )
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
        if self.data_path.has_active_lanes() || self.data_path.is_parking() {
            Sleep::Lightly
        } else {
            Sleep::Soundly
        }
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        let batch::WrCounts { wrs, signalled } = self.data_path.wr_counts();
        vec![
            ("work_requests", wrs),
            ("signalled_completions", signalled),
            ("registrations", self.arenas.registered + self.sinks.registered + self.pins),
            ("bytes_on_further_rails", self.data_path.lane_counts.striped),
            ("transfers_on_failed_lanes", self.data_path.lane_counts.broken),
            ("parked_connections", self.data_path.parking.count),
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
        self.data_path.wanted_link(link).filter(|link| link.has_credit())?;
        let ptr = self.data_path.next_buffer(link)?.ptr();
        // SAFETY: the buffer holds any frame, and stays free until `commit`.
        Some(unsafe { Room::from_raw(Bytes { ptr, len }) })
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        assert!(len <= FRAME);
        self.data_path.submit(link, WrKind::Frame, LocalData::Bounced(len), None);
    }

    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> bool {
        self.data_path.send_inline(link, header, payload)
            || send_in_room(self, link, header, payload)
    }

    fn expect_frames(&mut self, link: LinkId, count: usize) {
        let Some(link) = self.data_path.wanted_link(link) else { return };
        while link.resources.rx_depth() < qp::INITIAL_RX_DEPTH + count
            && let more @ 1.. = link.resources.grow_rx_depth()
        {
            link.owed += more;
        }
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
