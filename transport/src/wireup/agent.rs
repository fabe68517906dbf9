//! The part of a provider that the control thread runs.

use std::{
    net::IpAddr,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{ConnId, Connections, Exit};
use crate::{Capabilities, Connection, EndpointId, Eviction, Identity, InitialCredit, LinkId};

/// What one agent says to its like at the other end of a control connection.
#[derive(Default)]
pub struct Message {
    pub(super) body: Vec<u8>,
    /// Descriptors, which only a Unix socket carries.
    pub files: Vec<OwnedFd>,
}

impl Message {
    /// A message with no descriptors.
    pub fn new(body: &impl Serialize) -> Self {
        let body = postcard::to_allocvec(body).expect("a message is plain data");
        Self { body, files: Vec::new() }
    }

    /// What was given to [`new`](Self::new), unless the peer has sent something else.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, String> {
        postcard::from_bytes(&self.body).map_err(|_| "a packet was malformed".to_owned())
    }
}

/// A control connection whose other end has proved the secret, and which has no link yet.
#[derive(Clone, Copy, Debug)]
pub struct Meeting {
    /// The connection.
    pub conn: ConnId,
    /// Who is at the other end.
    pub peer: EndpointId,
    /// This machine's address on the way to the peer, or nothing over a Unix socket.
    pub near: Option<IpAddr>,
    /// Whether the connection is a Unix socket with a process of this user.
    pub is_same_user: bool,
}

/// Whether a link is known to work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// It is.
    Ready,
    /// Something has been sent over it, and [`Connections::settle`] will tell what came of that.
    Probing,
}

/// Why a link cannot be made, in words that read well at either end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectError {
    /// The cause, as text for an error message.
    pub reason: String,
    /// Whether the cause may be gone in a moment, so that the same provider is worth offering again.
    pub may_pass: bool,
    /// Whether the cause is sure to pass, once a program that is computing lets its idle links give way.
    pub awaits_room: bool,
}

impl ConnectError {
    /// An error whose cause may pass.
    pub fn passing(reason: String) -> Self {
        Self { reason, may_pass: true, awaits_room: false }
    }
}

impl From<String> for ConnectError {
    fn from(reason: String) -> Self {
        Self { reason, may_pass: false, awaits_room: false }
    }
}

/// A link that both sides have agreed on.
pub struct Opening {
    /// The agent's name for it.
    pub link: LinkId,
    /// Who is at the other end.
    pub peer: EndpointId,
    pub(super) granted: InitialCredit,
    pub(super) credit: u64,
    pub(super) identity: Identity,
    pub(super) eviction: Eviction,
}

impl Opening {
    /// What the core is to be told in [`Event::Connected`](crate::Event::Connected).
    pub fn connection(self, capabilities: Capabilities) -> Box<Connection> {
        let Self { link, peer, granted, credit, identity, eviction } = self;
        Box::new(Connection { peer, link, capabilities, granted, credit, identity, eviction })
    }
}

/// Why a control connection has ended.
#[derive(Clone, Debug)]
pub enum End {
    /// The peer has closed it, or its process has ended.
    HungUp,
    /// The peer's machine has reset it: the process has ended with packets unread, or had given the connection up.
    Reset,
    /// The network between the two has failed, as this says. The peer may be well, and so may another network.
    Silent(String),
    /// The peer has broken the protocol, as this says.
    Broken(String),
}

/// How far an agent has got since it was told to [leave](Agent::leave), in the order of the stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Departure {
    /// Closing the endpoint must wait for it, which it must bound.
    Awaited,
    /// It has work that the program need not wait for.
    Lingering,
    /// It can be dropped.
    Gone,
}

/// A provider's part in the wire-up. No method waits for a peer.
///
/// The caller's agent makes an [`offer`](Self::offer), the other one gives its [`answer`](Self::answer), and the
/// caller's [`complete`](Self::complete)s the link. Each side that has named a link then gets either
/// [`open`](Self::open) or [`abandon`](Self::abandon). The caller opens first, so its frames may arrive before the
/// other side has opened.
pub trait Agent: Send {
    /// The name of its provider.
    fn name(&self) -> &'static str;

    /// Whether it can make a link over a Unix socket, or else over TCP.
    fn suits(&self, _is_unix: bool) -> bool {
        true
    }

    /// Starts a link, and returns its name and what the other side needs.
    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), ConnectError>;

    /// Makes the other end of a link that has been offered.
    fn answer(
        &mut self,
        meeting: &Meeting,
        offer: Message,
    ) -> Result<(LinkId, Message), ConnectError>;

    /// Finishes the caller's end. If this fails, or its probe does, `abandon` follows.
    fn complete(&mut self, link: LinkId, answer: Message) -> Result<Readiness, ConnectError>;

    /// Reports a link to the core. Its connection is the agent's from now on, which must in the end
    /// [`disown`](Connections::disown) it and see that it is hung up.
    fn open(&mut self, conns: &mut Connections, opening: Opening);

    /// Undoes a link that will not be opened.
    fn abandon(&mut self, link: LinkId);

    /// Takes what the peer's agent has [sent](Connections::send) about a link that is open, or being probed.
    fn receive(&mut self, _conns: &mut Connections, _link: LinkId, _message: Message) {}

    /// Hears that an open link's connection is [congested](Connections::is_congested) no more.
    fn has_room(&mut self, _conns: &mut Connections, _link: LinkId) {}

    /// Hears that an open link's connection has ended, and has been released.
    fn ended(&mut self, conns: &mut Connections, link: LinkId, end: End);

    /// Names the descriptors that are to wake the thread when they are readable, and returns the longest that it
    /// may sleep.
    fn wait_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration>;

    /// Obeys its [`Mailbox`](super::Mailbox), and does what is due. It is called whenever the thread has woken, for
    /// whatever reason. `is_ready` tells that one of its own descriptors was readable.
    fn work(&mut self, conns: &mut Connections, is_ready: bool);

    /// Hears that the process is exiting. It keeps `exit` until what was sent has been delivered.
    fn exit(&mut self, _exit: Exit) {}

    /// Hears that the endpoint has closed. No more links are made, and the core reads no more events.
    fn leave(&mut self, conns: &mut Connections);

    /// How far it has got with that.
    fn departure(&self) -> Departure;
}
