//! The control thread's side of verbs, which takes each link from its offer to its removal.

mod entry;
mod exiting;
mod outlets;
mod probes;

use std::{
    os::fd::BorrowedFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use entry::{Connection, Entry, Stage, Status};
use exiting::Exiting;
use hashbrown::HashSet;
use matchwire_transport::{
    Capabilities, LinkId, NAP,
    wireup::{
        Agent, ConnectError, Connections, Departure, End, Exit, Meeting, Message, Opening,
        Readiness,
    },
};
use outlets::{Outlets, Packet};
use probes::Probes;
use slab::Slab;

use crate::{
    connecting::{Connected, Connecting},
    context::AsyncEvent,
    device::Device,
    inbox::{CmEvent, Reporter},
    parking::{Parking, ParkingOrder},
    qp::QpResources,
    rails::{Dialler, LaneEvent, LaneOrder, LanePacket, Rails},
};

/// The shortest pause between two requests that links give way.
const SWEEP: Duration = Duration::from_millis(2);
/// A peer waits for the answer to each packet about parking, so few steps can follow one that it has not read.
const MAX_CONGESTED_STEPS: u32 = 4096;
const DEVICE_FAILED: &str = "the RDMA device has failed";

/// What the data path tells the agent.
pub(crate) enum Order {
    /// It has removed a link, whose id may then be used again.
    Removed(LinkId),
    Lane(LinkId, LaneOrder),
    Parking(LinkId, ParkingOrder),
}

pub(crate) struct VerbsAgent {
    links: Slab<Entry>,
    probes: Probes,
    /// The links whose parking has something due.
    timed: HashSet<LinkId>,
    connecting: Connecting,
    exiting: Option<Exiting>,
    last_tick: Instant,
    last_sweep: Instant,
    has_device_failed: bool,
    job: u64,
    orders: mpsc::Receiver<Order>,
    reporter: Reporter,
    rails: Arc<Rails>,
    device: Arc<Device>,
}

impl VerbsAgent {
    pub(crate) fn new(
        device: Arc<Device>,
        rails: Arc<Rails>,
        job: u64,
        orders: mpsc::Receiver<Order>,
        reporter: Reporter,
    ) -> Self {
        Self {
            links: Slab::new(),
            probes: Probes::default(),
            timed: HashSet::new(),
            connecting: Connecting::new(device.clone()),
            exiting: None,
            last_tick: Instant::now(),
            last_sweep: Instant::now(),
            has_device_failed: false,
            job,
            orders,
            rails,
            reporter,
            device,
        }
    }

    fn open_link(&mut self, link: LinkId) -> Option<&mut Connection> {
        self.links.get_mut(link.0 as usize)?.open()
    }

    fn select(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<LinkId> {
        let wanted = self.links.iter().filter(|(_, entry)| is_wanted(entry));
        wanted.map(|(number, _)| LinkId(number as u32)).collect()
    }

    fn until_tick(&self) -> Duration {
        self.device.options.tick().saturating_sub(self.last_tick.elapsed())
    }

    /// How long until links are next asked to give way, if any should. That grows rare while no QP is asked for.
    fn until_sweep(&self) -> Option<Duration> {
        let is_crowded = self.device.reservations().capacity.excess(Instant::now()) > 0;
        let pause =
            SWEEP.max(self.connecting.last_demand.elapsed() / 4).min(self.device.options.tick());
        is_crowded.then(|| pause.saturating_sub(self.last_sweep.elapsed()))
    }

    fn check_device(&self) -> Result<(), ConnectError> {
        if self.has_device_failed { Err(DEVICE_FAILED.to_owned().into()) } else { Ok(()) }
    }

    fn add(&mut self, meeting: &Meeting, stage: Stage) -> LinkId {
        let entry = Entry { conn: meeting.conn, is_rank: meeting.peer.job == self.job, stage };
        LinkId(self.links.insert(entry) as u32)
    }

    /// Gives the data path a link's first QP, and returns the link's new stage.
    fn prepare(&self, link: LinkId, connected: Connected, is_caller: bool) -> Stage {
        let connection = Connection {
            parking: Parking::new(&connected.link, is_caller, self.device.options.keepalive),
            dialler: Dialler::default(),
            peer_has_atomics: connected.peer_has_atomics,
            has_control: true,
            congested_steps: 0,
        };
        self.reporter.report(CmEvent::Prepared(link, connected.link));
        Stage::Connected(Status::Prepared, connection.into())
    }

    /// Reports the loss of a link, if it is open.
    fn lose(&mut self, link: LinkId, reason: String) {
        if let Stage::Connected(status @ Status::Open, _) = &mut self.links[link.0 as usize].stage {
            *status = Status::Lost;
            self.timed.remove(&link);
            self.reporter.report(CmEvent::Lost(link, reason));
        }
    }

    fn remove(&mut self, conns: &mut Connections, link: LinkId) {
        let Some(entry) = self.links.try_remove(link.0 as usize) else { return };
        // The connection of an abandoned link may be serving another provider's by now.
        if matches!(entry.stage, Stage::Connected(Status::Open | Status::Lost, _)) {
            conns.hang_up(entry.conn);
            conns.disown(entry.conn);
        }
        self.timed.remove(&link);
        if let Some(exiting) = &mut self.exiting {
            exiting.forget(link);
        }
        let Some(resources) = entry.resources() else { return };
        self.device.completions.forget_probe(&resources.qp);
        let destruction = resources.qp.destruction.clone();
        drop(entry);
        if destruction.has_passed() {
            self.reporter.signals.ask_for_chores();
        }
    }

    /// Takes a step with the lanes of an open link that has a QP, and passes on what comes of it.
    fn step_lanes(
        &mut self,
        conns: &mut Connections,
        link: LinkId,
        step: impl FnOnce(&mut Dialler, &Rails, &QpResources) -> (Option<LanePacket>, Option<LaneEvent>),
    ) {
        let Some(entry) = self.links.get_mut(link.0 as usize) else { return };
        let conn = entry.conn;
        let Some(Connection { parking, dialler, .. }) = entry.open() else { return };
        let Some(resources) = parking.connected() else { return };
        let (packet, event) = step(dialler, &self.rails, resources);
        // Without it the link only does without a lane, and a peer that reads nothing must not use up memory.
        if let Some(packet) = packet.filter(|_| !conns.is_congested(conn)) {
            conns.send(conn, Message::new(&Packet::Lane(packet)));
        }
        if let Some(event) = event {
            self.reporter.report(CmEvent::Lane(link, event));
        }
    }

    /// Takes a step with an open link's parking, which is told whether the control connection works.
    fn step_parking(
        &mut self,
        conns: &mut Connections,
        link: LinkId,
        step: impl FnOnce(&mut Parking, &mut Outlets<'_>, bool) -> Result<(), String>,
    ) {
        let Self { links, reporter, connecting, .. } = self;
        let Some(entry) = links.get_mut(link.0 as usize) else { return };
        let mut outlets = Outlets { link, conn: entry.conn, conns, reporter, connecting };
        let Some(Connection { parking, dialler, has_control, congested_steps, .. }) = entry.open()
        else {
            return;
        };
        *congested_steps =
            if outlets.conns.is_congested(outlets.conn) { *congested_steps + 1 } else { 0 };
        if *congested_steps > MAX_CONGESTED_STEPS {
            return self.lose(link, "it keeps sending without reading the answers".to_owned());
        }
        let outcome = step(parking, &mut outlets, *has_control);
        if parking.connected().is_none() {
            *dialler = Dialler::default();
        }
        if parking.due().is_some() {
            self.timed.insert(link);
        } else {
            self.timed.remove(&link);
        }
        if let Err(reason) = outcome {
            self.lose(link, reason);
        }
    }

    fn take_async_events(&mut self) {
        let mut has_port_changed = false;
        while let Some(event) = self.device.context.next_async_event() {
            match event {
                AsyncEvent::Fatal => self.has_device_failed = true,
                AsyncEvent::PortChanged => has_port_changed = true,
                // A WR is flushed behind the frames that the QP has received, and so reports the loss after them.
                AsyncEvent::QpFailed(number) => {
                    for link in
                        self.select(|entry| entry.active_qp().is_some_and(|qp| qp.number == number))
                    {
                        self.reporter.report(CmEvent::Doubted(link));
                    }
                }
                AsyncEvent::Other => {}
            }
        }
        if has_port_changed {
            self.device.refresh_port();
            self.connecting.forget_troubles();
        }
        if self.has_device_failed {
            for link in self.select(|_| true) {
                self.lose(link, DEVICE_FAILED.to_owned());
            }
        }
    }
}

impl Agent for VerbsAgent {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), ConnectError> {
        self.check_device()?;
        let (qp, offer) = self.connecting.offer()?;
        Ok((self.add(meeting, Stage::Created(qp)), Message::new(&offer)))
    }

    fn answer(
        &mut self,
        meeting: &Meeting,
        offer: Message,
    ) -> Result<(LinkId, Message), ConnectError> {
        self.check_device()?;
        let (connected, answer) = self.connecting.answer(&offer.decode()?)?;
        let stage = self.prepare(LinkId(self.links.vacant_key() as u32), connected, false);
        Ok((self.add(meeting, stage), Message::new(&answer)))
    }

    fn complete(&mut self, link: LinkId, answer: Message) -> Result<Readiness, ConnectError> {
        let Stage::Created(qp) = &self.links[link.0 as usize].stage else {
            unreachable!("only an offer is answered")
        };
        let connected = self.connecting.complete(qp, &answer.decode()?)?;
        let resources = qp.resources.clone();
        let path = connected.path;
        self.links[link.0 as usize].stage = self.prepare(link, connected, true);
        self.device.completions.post_probe(&resources.qp).map_err(|error| error.to_string())?;
        self.probes.add(link, path);
        Ok(Readiness::Probing)
    }

    fn open(&mut self, _: &mut Connections, opening: Opening) {
        let link = opening.link;
        let Stage::Connected(status, connection) = &mut self.links[link.0 as usize].stage else {
            unreachable!("only a link that both sides have connected is opened")
        };
        *status = Status::Open;
        let own = self.device.capabilities();
        let shared =
            Capabilities { has_atomics: own.has_atomics && connection.peer_has_atomics, ..own };
        self.reporter.report(CmEvent::Opened(opening.connection(shared)));
        if self.has_device_failed {
            self.lose(link, DEVICE_FAILED.to_owned());
        }
    }

    fn abandon(&mut self, link: LinkId) {
        let Stage::Connected(status, connection) = &mut self.links[link.0 as usize].stage else {
            self.links.remove(link.0 as usize);
            return;
        };
        *status = Status::Abandoned;
        if let Some(resources) = connection.parking.connected() {
            // The peer may have opened its end, whose frames must not be acknowledged any longer.
            resources.qp.stop();
            self.device.completions.forget_probe(&resources.qp);
        }
        self.probes.forget(link);
        self.reporter.report(CmEvent::Abandoned(link));
    }

    fn receive(&mut self, conns: &mut Connections, link: LinkId, message: Message) {
        match message.decode() {
            Ok(Packet::Lane(packet)) => {
                self.step_lanes(conns, link, |dialler, rails, resources| {
                    dialler.receive(rails, &resources.ends, packet)
                })
            }
            Ok(Packet::Parking(packet)) => {
                self.step_parking(conns, link, |parking, to, _| parking.receive(to, packet))
            }
            Err(reason) => self.lose(link, reason),
        }
    }

    fn ended(&mut self, _: &mut Connections, link: LinkId, end: End) {
        let Some(connection) = self.open_link(link) else { return };
        connection.has_control = false;
        let has_qp = connection.parking.active().is_some();
        match end {
            End::Reset | End::Silent(_) if has_qp => self.reporter.report(CmEvent::Doubted(link)),
            End::HungUp | End::Reset => {
                self.lose(link, "it has closed, disconnected or ended".to_owned())
            }
            End::Silent(why) => self.lose(link, format!("its machine does not answer: {why}")),
            End::Broken(reason) => self.lose(link, reason),
        }
    }

    fn wait_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        // The descriptor of a device that has been removed is always ready.
        if !self.has_device_failed {
            watch(self.device.context.async_file());
        }
        let probing = self.probes.nap();
        let exiting = self.exiting.as_ref().map(|_| NAP);
        let ticking = (!self.links.is_empty()).then(|| self.until_tick());
        let due = self.timed.iter().filter_map(|link| match &self.links[link.0 as usize].stage {
            Stage::Connected(_, connection) => connection.parking.due(),
            Stage::Created(_) => None,
        });
        let parking = due.min().map(|due| due.saturating_duration_since(Instant::now()));
        [probing, exiting, ticking, parking, self.until_sweep()].into_iter().flatten().min()
    }

    fn work(&mut self, conns: &mut Connections, has_async_events: bool) {
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Removed(link) => self.remove(conns, link),
                Order::Lane(link, order) => {
                    self.step_lanes(conns, link, |dialler, rails, _| dialler.obey(rails, order))
                }
                Order::Parking(link, order) => {
                    self.step_parking(conns, link, |parking, to, has_control| {
                        parking.obey(to, order, has_control)
                    });
                }
            }
        }
        for link in Vec::from_iter(self.timed.iter().copied()) {
            self.step_parking(conns, link, |parking, to, _| parking.expire(to));
        }
        if has_async_events {
            self.take_async_events();
        }
        if !self.links.is_empty() && self.until_tick().is_zero() {
            self.last_tick = Instant::now();
            self.reporter.signals.tick();
        }
        if self.until_sweep().is_some_and(|time| time.is_zero()) {
            self.last_sweep = Instant::now();
            self.reporter.signals.sweep();
        }
        if !self.probes.is_empty() || self.exiting.is_some() {
            if self.device.completions.watch() {
                self.reporter.signals.raise();
            }
            self.probes.settle(&self.links, &self.device, &mut self.connecting, conns);
            self.exiting.take_if(|exiting| exiting.advance(&self.links, &self.device));
        }
    }

    fn exit(&mut self, exit: Exit) {
        self.exiting = Some(Exiting::start(exit, &self.links, &self.device));
    }

    fn leave(&mut self, conns: &mut Connections) {
        self.probes = Probes::default();
        self.exiting = None;
        for link in self.select(|_| true) {
            self.remove(conns, link);
        }
    }

    fn departure(&self) -> Departure {
        Departure::Gone
    }
}
