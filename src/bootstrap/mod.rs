//! How processes that know only a host, a port and a secret find each other: the launchers of a
//! job's nodes, or ranks that have no PMI.
//!
//! Each *member* opens an ordinary endpoint over `tcp`, so the wire-up's handshake is the only one.
//! Member 0, the *root*, listens at the place. The others dial it, and once all have, it tells them
//! each other's addresses. From then on they are a [`Mesh`], in which the root is not needed.

mod caller;
mod links;
mod local;
mod mesh;
mod place;
mod root;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use matchwire_transport::wireup::Secret;
use serde::{Deserialize, Serialize};

use links::Links;
pub(crate) use links::await_readable;
use local::LocalSocket;
pub use mesh::{Mesh, MeshEvent};
pub(crate) use place::{Place, without};

use crate::{
    Builder, Error, ErrorKind, Result,
    launcher::{failure, say},
    settings::Values,
    wire_up::Reach,
};

/// How often a member that waits looks at the clock, and asks whether it should stop.
const TICK: Duration = Duration::from_millis(25);
/// How long a member waits before it says for what.
const SUSPICIOUS: Duration = Duration::from_secs(10);
/// How long the end of an earlier job at the same place, or the answer of a root, may take.
const MOMENT: Duration = Duration::from_secs(2);

/// What a member tells the others about itself.
#[derive(Clone, Serialize, Deserialize)]
struct Member {
    host: String,
    address: Vec<u8>,
    note: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Roster {
    /// Makes the job's key differ from that of any other job with the same secret.
    nonce: [u8; 16],
    members: Vec<Member>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// A caller asks to join.
    Join {
        rank: u32,
        size: u32,
        member: Member,
    },
    /// The root has accepted that, and waits for others.
    Admitted,
    /// The root's job has started without this caller.
    Late,
    /// The root is at another of the place's ports.
    NotRoot,
    /// A caller has waited for this long, and will wait no longer.
    GiveUp(Duration),
    /// Why there will be no job.
    Failed(String),
    Start(Roster),
    Data {
        from: u32,
        bytes: Vec<u8>,
    },
}

/// What the members of a meeting are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Party {
    Nodes,
    Ranks,
}

impl Party {
    fn noun(self) -> &'static str {
        match self {
            Self::Nodes => "node",
            Self::Ranks => "rank",
        }
    }

    /// What tells a member its number.
    fn rank_source(self) -> &'static str {
        match self {
            Self::Nodes => "--node-rank",
            Self::Ranks => "RANK",
        }
    }

    /// What tells a member how many there are.
    fn size_source(self) -> &'static str {
        match self {
            Self::Nodes => "--nodes",
            Self::Ranks => "WORLD_SIZE",
        }
    }

    /// What chooses the root's port.
    fn port_source(self) -> &'static str {
        match self {
            Self::Nodes => "--rendezvous",
            Self::Ranks => "MATCHWIRE_JOIN_PORT",
        }
    }
}

/// One member's part in the start of a job.
pub struct Meeting {
    party: Party,
    place: Place,
    rank: u32,
    size: u32,
    /// Derived from the user's, so that none of the program's endpoints can connect to these.
    secret: Secret,
    /// The program's settings, of which only those about the network apply here.
    values: Values,
    since: Instant,
    note: Vec<u8>,
    local: Option<LocalSocket>,
}

impl Meeting {
    /// `purpose` sets this meeting apart from others that have the same secret.
    pub(crate) fn new(
        party: Party,
        place: Place,
        rank: u32,
        size: u32,
        secret: &Secret,
        purpose: &[u8],
        values: Values,
    ) -> Self {
        let secret = Secret::new(secret.prove(purpose).as_bytes());
        let since = Instant::now();
        Self { party, place, rank, size, secret, values, since, note: Vec::new(), local: None }
    }

    /// The meeting of a job's launchers, for that of node `rank`, with the environment's settings. The others can read
    /// `note`.
    pub fn of_nodes(place: &str, rank: u32, size: u32, note: Vec<u8>) -> Result<Self> {
        let place = Place::parse(place)?;
        let values = Builder::new().values()?;
        let secret = values.secret.clone().ok_or_else(|| {
            let text = "a job of several nodes needs a secret; set MATCHWIRE_SECRET to the same \
                        long and random text on each";
            Error::new(ErrorKind::InvalidSetting, text)
        })?;
        let purpose = b"the launchers of a job";
        Ok(Self { note, ..Self::new(Party::Nodes, place, rank, size, &secret, purpose, values) })
    }

    /// Waits until every member has come, for at most `join_timeout`, or until `is_cancelled`.
    pub fn gather(self, is_cancelled: &mut dyn FnMut() -> bool) -> Result<Mesh> {
        if self.rank == 0 {
            root::gather(self, is_cancelled)
        } else {
            caller::join(self, is_cancelled)
        }
    }

    /// Opens this member's endpoint. Only the root has a `service`.
    fn open(&self, service: Vec<SocketAddr>) -> Result<Links> {
        let chosen = [("provider", "tcp"), ("wait", "sleep"), ("linger", "2s")];
        let chosen = chosen.map(|(name, text)| (name.to_owned(), text.to_owned()));
        let mut own = Values::resolve(std::iter::empty(), &chosen, drop)?;
        let network = &self.values.network;
        let is_local = self.place.is_loopback();
        own.secret = Some(self.secret.clone());
        own.network.keepalive = network.keepalive;
        // A member on the root's machine could otherwise take the root's port first.
        own.network.tcp_ports = without(&network.tcp_ports, self.place.ports()[0]);
        own.network.selection = self.place.sources(&network.selection);
        // The root needs no port but the one at which it is dialled.
        let reach = if is_local || !service.is_empty() { Reach::Machine } else { Reach::Network };
        Links::new(crate::builder::open_alone(own, reach, service)?.0)
    }

    fn introduce(&self, links: &Links) -> Member {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Member { host, address: links.address().to_bytes(), note: self.note.clone() }
    }

    fn request(&self, links: &Links) -> Message {
        Message::Join { rank: self.rank, size: self.size, member: self.introduce(links) }
    }

    fn is_overdue(&self) -> bool {
        self.since.elapsed() >= self.values.join_timeout
    }

    /// Says once, after a while, what this member is waiting for.
    fn explain_wait(&self, has_said: &mut bool, awaited: impl FnOnce() -> String) {
        if self.since.elapsed() >= SUSPICIOUS && !std::mem::replace(has_said, true) {
            say(format_args!("{} {} is waiting for {}", self.party.noun(), self.rank, awaited()));
        }
    }

    fn repeated(&self, rank: u32) -> String {
        let noun = self.party.noun();
        format!(
            "{noun} {rank} is repeated: two were started with {} {rank}",
            self.party.rank_source()
        )
    }
}

/// How a timeout is worded.
pub(crate) fn within(time: Duration) -> String {
    format!("within {} (MATCHWIRE_JOIN_TIMEOUT)", humantime::format_duration(time))
}

fn cancelled() -> Error {
    failure("the wait for the job to start was interrupted")
}
