//! What the control thread does for verbs: it connects and probes QPs, times their keepalives, takes the device's
//! asynchronous events, and holds up `exit` until what was sent has arrived.

use std::{
    os::fd::BorrowedFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use matchwire_transport::{
    Error, LinkId, NAP, nap_after,
    wireup::{
        Agent, ConnId, Connections, Departure, End, Exit, Meeting, Message, Opening, Readiness,
    },
};
use slab::Slab;

use crate::{
    context::AsyncEvent,
    device::Device,
    inbox::{CmEvent, Signals},
    link::Link,
    offer::{Answer, Offer, QpParameters},
    path::{Path, PortAddress},
    qp::QpResources,
    rails::{Dialler, LaneEvent, LaneOrder, Rails},
    sys,
};

/// How often idle links get a keepalive, unless the `keepalive` setting is short.
const TICK: Duration = Duration::from_secs(1);
/// How long a new QP's probe may take. Its retries take a second, but a device may stretch that fourfold.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
/// For how long a path is not tried again, once the kernel has failed to resolve it. Each such try holds up the
/// control thread for a second, and the ranks of a node have one GID.
const UNRESOLVED_PAUSE: Duration = Duration::from_secs(3);
/// A failure to connect a QP that took longer than this was a wait for the peer's MAC address.
const SLOW_FAILURE: Duration = Duration::from_millis(500);
const DEVICE_FAILED: &str = "the RDMA device has failed";

/// What the data path tells the agent.
pub(crate) enum Order {
    /// It has removed a link, whose id may then be used again.
    Removed(LinkId),
    Lane(LinkId, LaneOrder),
}

struct Entry {
    conn: ConnId,
    /// Whether the peer is a rank of this endpoint's job.
    is_rank: bool,
    resources: Arc<QpResources>,
    /// What the peer has been told.
    parameters: QpParameters,
    stage: Stage,
    dialler: Dialler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The QP is not connected, and the data path does not know of it.
    Created,
    /// It is connected, and the data path has it.
    Prepared,
    Open,
    /// It was never opened, and the data path has yet to remove it.
    Abandoned,
    /// It was open, and the core has yet to disconnect it.
    Lost,
}

/// The probe of a link that has not been opened.
struct Probe {
    link: LinkId,
    path: Path,
    since: Instant,
}

/// A call of `exit`, and the links whose probes it waits for.
struct Exiting {
    exit: Exit,
    awaited: Vec<LinkId>,
}

/// Why the kernel could not connect a QP on a path, and when.
struct Unresolved {
    reason: String,
    when: Instant,
}

pub(crate) struct VerbsAgent {
    links: Slab<Entry>,
    /// Oldest first.
    probes: Vec<Probe>,
    /// By the path's destination.
    unresolved: HashMap<String, Unresolved>,
    exiting: Option<Exiting>,
    last_tick: Instant,
    has_device_failed: bool,
    job: u64,
    orders: mpsc::Receiver<Order>,
    cm_events: mpsc::Sender<CmEvent>,
    signals: Arc<Signals>,
    rails: Arc<Rails>,
    device: Arc<Device>,
}

fn text(error: Error) -> String {
    error.to_string()
}

impl VerbsAgent {
    pub(crate) fn new(
        device: Arc<Device>,
        rails: Arc<Rails>,
        job: u64,
        signals: Arc<Signals>,
        orders: mpsc::Receiver<Order>,
        cm_events: mpsc::Sender<CmEvent>,
    ) -> Self {
        Self {
            links: Slab::new(),
            probes: Vec::new(),
            unresolved: HashMap::new(),
            exiting: None,
            last_tick: Instant::now(),
            has_device_failed: false,
            job,
            orders,
            rails,
            cm_events,
            signals,
            device,
        }
    }

    fn report(&self, event: CmEvent) {
        let _ = self.cm_events.send(event);
        self.signals.raise();
    }

    fn entry(&mut self, link: LinkId) -> &mut Entry {
        &mut self.links[link.0 as usize]
    }

    fn open_links(&self) -> Vec<LinkId> {
        let open = self.links.iter().filter(|(_, entry)| entry.stage == Stage::Open);
        open.map(|(number, _)| LinkId(number as u32)).collect()
    }

    /// An idle link gets a keepalive within two ticks, which leaves half of the time for the QP's retries.
    fn until_tick(&self) -> Duration {
        TICK.min(self.device.options.keepalive / 4).saturating_sub(self.last_tick.elapsed())
    }

    fn create(&mut self, meeting: &Meeting) -> Result<LinkId, String> {
        if self.has_device_failed {
            return Err(DEVICE_FAILED.to_owned());
        }
        let resources = QpResources::new(&self.device).map_err(text)?;
        let entry = Entry {
            conn: meeting.conn,
            is_rank: meeting.peer.job == self.job,
            parameters: resources.parameters().map_err(text)?,
            resources,
            stage: Stage::Created,
            dialler: Dialler::default(),
        };
        Ok(LinkId(self.links.insert(entry) as u32))
    }

    /// Connects a link's QP, and gives it to the data path, which must know it before a frame can arrive.
    fn prepare(&mut self, link: LinkId, path: Path, theirs: &QpParameters) -> Result<(), String> {
        let destination = path.destination();
        self.unresolved.retain(|_, failure| failure.when.elapsed() < UNRESOLVED_PAUSE);
        if let Some(failure) = self.unresolved.get(&destination) {
            return Err(failure.reason.clone());
        }
        let Entry { resources, parameters, stage, .. } = &mut self.links[link.0 as usize];
        let start = Instant::now();
        if let Err(error) = resources.connect(path, parameters, theirs) {
            let reason = format!("{} has no path to {destination}: {error}", self.device.port());
            if start.elapsed() > SLOW_FAILURE {
                let failure = Unresolved { reason: reason.clone(), when: Instant::now() };
                self.unresolved.insert(destination, failure);
            }
            return Err(reason);
        }
        *stage = Stage::Prepared;
        let prepared =
            Link::new(resources.clone(), theirs.rx_depth as usize, self.device.options.depth);
        self.report(CmEvent::Prepared(link, Box::new(prepared)));
        Ok(())
    }

    /// Reports the loss of a link, if it is open.
    fn lose(&mut self, link: LinkId, reason: String) {
        let entry = self.entry(link);
        if entry.stage == Stage::Open {
            entry.stage = Stage::Lost;
            self.report(CmEvent::Lost(link, reason));
        }
    }

    fn remove(&mut self, conns: &mut Connections, link: LinkId) {
        let Some(entry) = self.links.try_remove(link.0 as usize) else { return };
        // The connection of an abandoned link may be serving another provider's by now.
        if matches!(entry.stage, Stage::Open | Stage::Lost) {
            conns.hang_up(entry.conn);
            conns.disown(entry.conn);
        }
        if let Some(exiting) = &mut self.exiting {
            exiting.awaited.retain(|&awaited| awaited != link);
        }
        self.device.completions.forget_probe(&entry.resources.qp);
        let destruction = entry.resources.qp.destruction.clone();
        drop(entry);
        if destruction.has_passed() {
            self.signals.tick();
        }
    }

    /// Passes on what has come of a step with a link's lanes.
    fn follow(
        &mut self,
        conns: &mut Connections,
        link: LinkId,
        (message, event): (Option<Message>, Option<LaneEvent>),
    ) {
        let conn = self.entry(link).conn;
        // Without it the link only does without a lane, and a peer that reads nothing must not use up memory.
        if let Some(message) = message.filter(|_| !conns.is_congested(conn)) {
            conns.send(conn, message);
        }
        if let Some(event) = event {
            self.report(CmEvent::Lane(link, event));
        }
    }

    fn take_async_events(&mut self) {
        let mut has_port_changed = false;
        while let Some(event) = self.device.context.next_async_event() {
            match event {
                AsyncEvent::Fatal => self.has_device_failed = true,
                AsyncEvent::PortChanged => has_port_changed = true,
                AsyncEvent::Other => {}
            }
        }
        if has_port_changed {
            self.device.refresh_port();
            self.unresolved.clear();
        }
        if self.has_device_failed {
            for link in self.open_links() {
                self.lose(link, DEVICE_FAILED.to_owned());
            }
        }
    }

    fn settle_probes(&mut self, conns: &mut Connections) {
        let Self { probes, links, device, .. } = self;
        probes.retain(|probe| {
            let Entry { conn, resources, .. } = &links[probe.link.0 as usize];
            let failure = match device.completions.probe_status(&resources.qp) {
                Some(sys::IBV_WC_SUCCESS) => None,
                Some(status) => Some(sys::status_text(status)),
                None if probe.since.elapsed() < PROBE_TIMEOUT => return true,
                None => Some(format!("no acknowledgement in {PROBE_TIMEOUT:?}")),
            };
            device.completions.forget_probe(&resources.qp);
            let outcome = failure.map_or(Ok(()), |failure| {
                let destination = probe.path.destination();
                Err(format!(
                    "an RDMA write from {} to {destination} failed: {failure}",
                    device.port()
                ))
            });
            conns.settle(*conn, outcome);
            false
        });
    }

    fn advance_exit(&mut self) {
        let Some(Exiting { exit, awaited }) = &mut self.exiting else { return };
        exit.keep_waiting();
        awaited.retain(|link| {
            let Entry { stage, is_rank, resources, .. } = &self.links[link.0 as usize];
            *stage == Stage::Open
                && exit.waits_for(*is_rank)
                && self.device.completions.probe_status(&resources.qp).is_none()
        });
        self.exiting.take_if(|exiting| exiting.awaited.is_empty());
    }
}

impl Agent for VerbsAgent {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), String> {
        let address = PortAddress::of(&self.device.port())?;
        let link = self.create(meeting)?;
        Ok((link, Message::new(&Offer { qp: self.entry(link).parameters, address })))
    }

    fn answer(&mut self, meeting: &Meeting, offer: Message) -> Result<(LinkId, Message), String> {
        let offer: Offer = offer.decode()?;
        offer.qp.check()?;
        let port = self.device.port();
        let whole_address = PortAddress::of(&port)?;
        let path = Path::find(&port, &offer.address, None)?;
        let link = self.create(meeting)?;
        if let Err(reason) = self.prepare(link, path, &offer.qp) {
            self.abandon(link);
            return Err(reason);
        }
        let answer = Answer::new(self.entry(link).parameters, whole_address, path);
        Ok((link, Message::new(&answer)))
    }

    fn complete(&mut self, link: LinkId, answer: Message) -> Result<Readiness, String> {
        let answer: Answer = answer.decode()?;
        answer.qp.check()?;
        let path = Path::find(&self.device.port(), &answer.address, answer.callers_gid)?;
        self.prepare(link, path, &answer.qp)?;
        let qp = &self.links[link.0 as usize].resources.qp;
        self.device.completions.post_probe(qp).map_err(text)?;
        self.probes.push(Probe { link, path, since: Instant::now() });
        Ok(Readiness::Probing)
    }

    fn open(&mut self, _: &mut Connections, opening: Opening) {
        let link = opening.link;
        self.entry(link).stage = Stage::Open;
        self.report(CmEvent::Opened(opening.connection(self.device.capabilities())));
        if self.has_device_failed {
            self.lose(link, DEVICE_FAILED.to_owned());
        }
    }

    fn abandon(&mut self, link: LinkId) {
        let entry = &mut self.links[link.0 as usize];
        if entry.stage == Stage::Created {
            self.links.remove(link.0 as usize);
            return;
        }
        // The peer may have opened its end, whose frames must not be acknowledged any longer.
        entry.resources.qp.stop();
        entry.stage = Stage::Abandoned;
        self.device.completions.forget_probe(&entry.resources.qp);
        self.probes.retain(|probe| probe.link != link);
        self.report(CmEvent::Abandoned(link));
    }

    fn receive(&mut self, conns: &mut Connections, link: LinkId, message: Message) {
        if let Some(Entry { stage: Stage::Open, dialler, resources, .. }) =
            self.links.get_mut(link.0 as usize)
        {
            let step = dialler.receive(&self.rails, &resources.ends, &message);
            self.follow(conns, link, step);
        }
    }

    fn ended(&mut self, _: &mut Connections, link: LinkId, end: End) {
        match end {
            End::HungUp => self.lose(link, "it has closed, disconnected or ended".to_owned()),
            End::Broken(reason) => self.lose(link, reason),
            End::Reset | End::Silent(_) => self.report(CmEvent::Doubted(link)),
        }
    }

    fn wait_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        // The descriptor of a device that has been removed is always ready.
        if !self.has_device_failed {
            watch(self.device.context.async_file());
        }
        // The completion channel is the application's, so probes are polled for.
        let probing = self.probes.last().map(|newest| nap_after(newest.since.elapsed()));
        let exiting = self.exiting.as_ref().map(|_| NAP);
        let ticking = (!self.links.is_empty()).then(|| self.until_tick());
        [probing, exiting, ticking].into_iter().flatten().min()
    }

    fn work(&mut self, conns: &mut Connections, has_async_events: bool) {
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Removed(link) => self.remove(conns, link),
                Order::Lane(link, order) => {
                    if let Some(entry) = self.links.get_mut(link.0 as usize) {
                        let step = entry.dialler.obey(&self.rails, order);
                        self.follow(conns, link, step);
                    }
                }
            }
        }
        if has_async_events {
            self.take_async_events();
        }
        // Whatever else an event was, a keepalive shows which links it has broken.
        if !self.links.is_empty() && (has_async_events || self.until_tick().is_zero()) {
            self.last_tick = Instant::now();
            self.signals.tick();
        }
        if !self.probes.is_empty() || self.exiting.is_some() {
            if self.device.completions.watch() {
                self.signals.raise();
            }
            self.settle_probes(conns);
            self.advance_exit();
        }
    }

    /// Probes every QP. Only the application knows which have sends under way, and another of its threads may be
    /// using them.
    fn exit(&mut self, exit: Exit) {
        let mut awaited = self.open_links();
        awaited.retain(|link| {
            self.device.completions.post_probe(&self.links[link.0 as usize].resources.qp).is_ok()
        });
        self.exiting = Some(Exiting { exit, awaited });
    }

    fn leave(&mut self, conns: &mut Connections) {
        self.probes.clear();
        self.exiting = None;
        for number in Vec::from_iter(self.links.iter().map(|(number, _)| number)) {
            self.remove(conns, LinkId(number as u32));
        }
    }

    fn departure(&self) -> Departure {
        Departure::Gone
    }
}
