//! Creates and connects the QPs of links, on the control thread, and judges which failures may pass.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use matchwire_transport::wireup::ConnectError;

use crate::{
    device::Device,
    link::Link,
    offer::{Answer, Offer, QpParameters},
    path::{Path, PortAddress},
    qp::QpResources,
};

/// The bounds of the pause before a path is tried again, once the kernel has failed to resolve it. Each such try holds
/// up the control thread for a second, and the ranks of a node have one GID.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(3)];
/// A failure to connect a QP that took longer than this was a wait for the peer's MAC address.
const SLOW_FAILURE: Duration = Duration::from_millis(500);
/// How long a path's failures are remembered after the last.
const MEMORY: Duration = Duration::from_secs(60);

/// The failures of a path since it last worked.
struct Trouble {
    since: Instant,
    last: Instant,
    /// Until when the last is repeated without a try, and its reason.
    paused_until: Instant,
    reason: String,
    /// Whether the last was of a probe, so that a QP which connects does not show that it is over.
    is_of_probe: bool,
}

/// A QP that has been created, with what its peer is told of it.
pub(crate) struct NewQp {
    pub(crate) resources: Arc<QpResources>,
    parameters: QpParameters,
}

/// A QP that has been connected.
pub(crate) struct Connected {
    /// For the data path, which must know it before a frame can arrive.
    pub(crate) link: Box<Link>,
    pub(crate) path: Path,
    pub(crate) peer_has_atomics: bool,
}

pub(crate) struct Connecting {
    /// By the path's destination.
    troubles: HashMap<String, Trouble>,
    /// When a QP was last asked for.
    pub(crate) last_demand: Instant,
    device: Arc<Device>,
}

impl Connecting {
    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { troubles: HashMap::new(), last_demand: Instant::now(), device }
    }

    pub(crate) fn forget_troubles(&mut self) {
        self.troubles.clear();
    }

    /// What a new QP lacks, other links hold, and they are asked to give way.
    fn create(&mut self) -> Result<NewQp, ConnectError> {
        self.last_demand = Instant::now();
        let resources = QpResources::new(&self.device).map_err(|error| {
            let capacity = &mut self.device.reservations().capacity;
            capacity.note_shortage(Instant::now());
            ConnectError {
                awaits_room: capacity.qps > 0,
                ..ConnectError::passing(error.to_string())
            }
        })?;
        Ok(NewQp {
            parameters: resources.parameters().map_err(|error| error.to_string())?,
            resources,
        })
    }

    /// A port that has gone down since it was opened may come back.
    fn address(&self) -> Result<PortAddress, ConnectError> {
        PortAddress::of(&self.device.port()).map_err(ConnectError::passing)
    }

    pub(crate) fn offer(&mut self) -> Result<(NewQp, Offer), ConnectError> {
        let address = self.address()?;
        let qp = self.create()?;
        let offer = Offer { qp: qp.parameters, address };
        Ok((qp, offer))
    }

    pub(crate) fn answer(&mut self, offer: &Offer) -> Result<(Connected, Answer), ConnectError> {
        offer.qp.check()?;
        let address = self.address()?;
        let path = Path::find(&self.device.port(), &offer.address, None)?;
        let qp = self.create()?;
        let connected = self.connect(&qp, path, &offer.qp)?;
        Ok((connected, Answer::new(qp.parameters, address, path)))
    }

    pub(crate) fn complete(
        &mut self,
        qp: &NewQp,
        answer: &Answer,
    ) -> Result<Connected, ConnectError> {
        answer.qp.check()?;
        let path = Path::find(&self.device.port(), &answer.address, answer.callers_gid)?;
        self.connect(qp, path, &answer.qp)
    }

    fn connect(
        &mut self,
        qp: &NewQp,
        path: Path,
        theirs: &QpParameters,
    ) -> Result<Connected, ConnectError> {
        let destination = path.destination();
        let start = Instant::now();
        if let Some(trouble) =
            self.troubles.get(&destination).filter(|trouble| start < trouble.paused_until)
        {
            return Err(self.judge(trouble));
        }
        if let Err(error) = qp.resources.connect(path, &qp.parameters, theirs) {
            let reason = format!("{} has no path to {destination}: {error}", self.device.port());
            return Err(self.note_failure(path, reason, Some(start.elapsed())));
        }
        self.troubles
            .entry(destination.clone())
            .and_replace_entry_with(|_, trouble| trouble.is_of_probe.then_some(trouble));
        let link =
            Link::new(qp.resources.clone(), theirs.rx_depth as usize, &self.device, &destination);
        Ok(Connected { link: link.into(), path, peer_has_atomics: theirs.has_atomics })
    }

    /// Notes that a path has failed: in a probe, or else in `connecting` a QP, which took so long. If that was slow,
    /// the path is left alone for a while.
    pub(crate) fn note_failure(
        &mut self,
        path: Path,
        reason: String,
        connecting: Option<Duration>,
    ) -> ConnectError {
        let now = Instant::now();
        let destination = path.destination();
        self.troubles.retain(|_, trouble| now < trouble.last + MEMORY);
        let since = self.troubles.get(&destination).map_or(now, |trouble| trouble.since);
        let pause = if connecting > Some(SLOW_FAILURE) {
            ((now - since) / 4).clamp(PAUSES[0], PAUSES[1])
        } else {
            Duration::ZERO
        };
        let trouble = Trouble {
            since,
            last: now,
            paused_until: now + pause,
            reason,
            is_of_probe: connecting.is_none(),
        };
        let connect_error = self.judge(&trouble);
        self.troubles.insert(destination, trouble);
        connect_error
    }

    /// Notes that a packet has gone over a path and been acknowledged.
    pub(crate) fn note_success(&mut self, path: Path) {
        self.troubles.remove(&path.destination());
    }

    /// A path that has failed for `keepalive` is not waited for again, for each further rank behind it.
    fn judge(&self, trouble: &Trouble) -> ConnectError {
        let may_pass = trouble.since.elapsed() < self.device.options.keepalive;
        ConnectError { may_pass, ..trouble.reason.clone().into() }
    }
}
