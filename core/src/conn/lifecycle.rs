//! A peer's life: connected on first use, and in the end lost.

#![forbid(unsafe_code)]

use std::{
    fmt::Display,
    net::SocketAddr,
    time::{Duration, Instant},
};

use matchwire_shm::ready_bit;
use matchwire_transport::{Connection, ConnectorEvent, EndpointId, Unfenced, log};

use super::{
    Connections, Link, NetworkId, RxCredits, TxCredits,
    link::{NetworkPath, Path, ShmPath},
};
use crate::{Address, Error, ErrorKind, Peer, Result, setup::AnyProvider};

/// For this long after a connection attempt has failed or been cut off, a connection with its peer is taken
/// to be that attempt, or one that crossed it. It is refused, so that the peer too hears of the failure.
const CROSSING: Duration = Duration::from_secs(30);

/// A connection that a provider has reported.
pub(crate) struct NewLink {
    pub(super) provider: usize,
    pub(super) connection: Box<Connection>,
}

/// What has come of a new connection.
pub(crate) enum Admitted {
    Joined(Peer),
    /// It was not wanted, and has been ended.
    Refused(Box<EndedLink>),
}

/// A path that has just been closed. [`Connections::finish_cut`] must follow.
pub(crate) struct EndedLink {
    pub(super) path: Path,
    /// The transfers that may go on.
    pub(crate) unfenced: Unfenced,
    /// Whether the peer is known to load from and store to this endpoint's memory no more.
    pub(crate) has_stopped: bool,
}

/// A peer that had a link, and has just been marked as lost.
pub(crate) struct Loss {
    pub(crate) peer: Peer,
    pub(crate) error: Error,
    /// Whether the program has known it as joined, and has not heard that it left.
    pub(crate) was_present: bool,
    pub(crate) rx_credits: RxCredits,
    pub(crate) ended: EndedLink,
}

impl Connections {
    /// This endpoint's address.
    pub(crate) fn address(&self) -> Address {
        Address::new(self.peers.id(), self.connector.route())
    }

    /// Where others can dial it.
    pub(crate) fn listening(&self) -> Option<SocketAddr> {
        self.connector.listening()
    }

    pub(crate) fn stop_listening(&mut self) {
        self.connector.stop_listening();
    }

    pub(crate) fn poll_connector(&mut self) -> Option<ConnectorEvent> {
        self.connector.poll()
    }

    /// Makes this rank's address known to its job, and returns once every rank has done so.
    pub(crate) fn join_job(&mut self) -> Result<()> {
        let address = self.address();
        self.directory.as_mut().map_or(Ok(()), |directory| directory.publish(&address))
    }

    /// Makes sure that a valid peer is being connected to, so that its loss would be noticed. Fails if it is
    /// lost.
    #[inline]
    pub(crate) fn watch(&mut self, peer: Peer) -> Result<()> {
        if self.link(peer).is_some() || peer == self.me() || peer == Peer::NULL {
            return Ok(());
        }
        self.connect_to_rank(peer)
    }

    #[cold]
    fn connect_to_rank(&mut self, peer: Peer) -> Result<()> {
        if self.peers.lost(peer).is_none() {
            match self.directory.as_mut().map(|directory| directory.lookup(peer.index())) {
                Some(Ok(address)) => self.connect(peer, &address),
                Some(Err(cause)) => self.give_up(peer, format_args!(": {cause}")),
                None => self.give_up(peer, ": its address is not known"),
            }
        }
        self.peers.lost(peer).map_or(Ok(()), Err)
    }

    /// The handle of an endpoint, which is new if that is an external peer that is unknown or lost. A new
    /// handle may take the entry of a peer that was lost long ago, which is added to `forgotten`.
    fn meet(&mut self, id: EndpointId, forgotten: &mut Option<Peer>) -> Peer {
        let stands =
            |&peer: &Peer| !self.peers.is_external(peer) || self.peers.lost(peer).is_none();
        if let Some(peer) = self.peers.find(id).filter(stands) {
            return peer;
        }
        let (peer, replaced) = self.peers.admit(id);
        if let Some(replaced) = replaced {
            self.past_traffic.forget(replaced);
            self.acquaintances.forget(replaced);
        }
        *forgotten = replaced;
        peer
    }

    /// The handle of the endpoint at `address`, which is connected to unless it has been. `forgotten` gets
    /// the lost peer whose entry that takes.
    pub(crate) fn reach(&mut self, address: &Address, forgotten: &mut Option<Peer>) -> Peer {
        let peer = self.meet(address.id, forgotten);
        self.failed_attempts.remove(&address.id);
        if peer != self.me() && self.link(peer).is_none() && self.peers.lost(peer).is_none() {
            self.connect(peer, address);
        }
        peer
    }

    /// Starts to connect to a peer that has no link.
    fn connect(&mut self, peer: Peer, address: &Address) {
        let started = match address.route() {
            _ if self.is_closed => Err("this endpoint has closed".to_owned()),
            Some(route) => self.connector.connect(address.id, route),
            None => Err("its address was made by another release".to_owned()),
        };
        match started {
            Ok(()) => _ = self.peers.open_link(peer),
            Err(why) => self.give_up(peer, format_args!(": {why}")),
        }
    }

    /// Marks a peer as lost that has no link, and so no requests.
    fn give_up(&mut self, peer: Peer, why: impl Display) {
        self.mark_lost(peer, format_args!("cannot be reached{why}"));
    }

    /// The external peer that a new connection replaces. One connects again only once it has given up its
    /// last connection.
    pub(crate) fn replaced_by(&self, new: &NewLink) -> Option<Peer> {
        let peer = self.peers.find(new.connection.peer)?;
        (self.peers.is_external(peer) && self.is_connected(peer)).then_some(peer)
    }

    /// Gives a new connection to its peer, or ends it. `forgotten` is as for [`reach`](Self::reach).
    pub(crate) fn admit(
        &mut self,
        NewLink { provider, connection }: NewLink,
        now: Instant,
        forgotten: &mut Option<Peer>,
    ) -> Admitted {
        let path = self.open_path(provider, &connection);
        let failed_until = self.failed_attempts.remove(&connection.peer);
        let is_wanted = failed_until.is_none_or(|until| now > until) && !self.is_closed;
        let peer = is_wanted.then(|| self.meet(connection.peer, forgotten)).filter(|&peer| {
            peer != self.me() && !self.is_connected(peer) && self.peers.lost(peer).is_none()
        });
        let Some(peer) = peer else {
            if let Some(peer) = self.peers.find(connection.peer) {
                self.acquaintances.refuse(peer, &connection);
            }
            return Admitted::Refused(self.close_path(path, false).into());
        };
        self.acquaintances.add(peer, &connection);
        self.providers.set_route(provider, connection.link, peer);
        if matches!(path, Path::Shm(_)) {
            self.polled.push(peer);
        }
        let link = self.peers.open_link(peer);
        link.path = path;
        link.eager_below = self.eager_limit.saturating_add(1);
        link.rx_credits = RxCredits::new(connection.granted);
        link.tx_credits = TxCredits::new(connection.credit);
        link.update_immediate_limit();
        let provider = self.providers.all[provider].as_provider().name();
        log!(debug, at = self.me().index(), provider, "{} is connected", self.name(peer));
        Admitted::Joined(peer)
    }

    fn open_path(&mut self, provider: usize, connection: &Connection) -> Path {
        let id = connection.link;
        match &mut self.providers.all[provider] {
            AnyProvider::Shm(shm) => {
                let channel = shm.take_channel(id).expect("a new link has its channel");
                Path::Shm(ShmPath { channel, id, is_polled: true })
            }
            AnyProvider::Network(_) => {
                let capabilities = connection.capabilities;
                Path::Network(NetworkPath { network: NetworkId(provider), id, capabilities })
            }
        }
    }

    /// The peer whose connection attempt has failed, unless it has connected meanwhile.
    pub(crate) fn still_connecting(&self, id: EndpointId) -> Option<Peer> {
        self.peers.find(id).filter(|&peer| self.link(peer).is_some_and(|link| !link.is_connected()))
    }

    /// Marks a peer as lost, and ends its link. `fate` follows the peer's name in the error. `has_stopped`
    /// tells that the peer will write to no more of this endpoint's memory. Returns nothing if the peer had
    /// no link, and so no requests.
    #[cold]
    pub(crate) fn lose(
        &mut self,
        peer: Peer,
        fate: impl Display,
        has_stopped: bool,
        now: Instant,
    ) -> Option<Loss> {
        let (mut link, error) = self.mark_lost(peer, fate)?;
        let was_present = link.is_connected() && !link.is_shut_down();
        if link.is_connected() {
            self.past_traffic.departed.insert(peer, std::mem::take(&mut link.traffic));
        } else if self.peers.is_external(peer) {
            self.remember_failed_attempt(peer, now);
        }
        if matches!(link.path, Path::Shm(ShmPath { is_polled: true, .. })) {
            self.polled.retain(|&other| other != peer);
        }
        if let Some((provider, id)) = self.providers.of_path(&link.path) {
            self.providers.set_route(provider, id, Peer::NULL);
        }
        let ended = self.close_path(std::mem::take(&mut link.path), has_stopped);
        link.end_all_loans(ended.unfenced.reads.as_ref());
        Some(Loss { peer, error, was_present, rx_credits: link.rx_credits, ended })
    }

    fn mark_lost(&mut self, peer: Peer, fate: impl Display) -> Option<(Link, Error)> {
        if self.peers.lost(peer).is_some() {
            return None;
        }
        let name = self.name(peer);
        let error = if self.acquaintances.lose(peer) {
            Error::evicted(&name)
        } else {
            Error::new(ErrorKind::PeerLost, format_args!("{name} {fate}"))
        };
        let error = error.with_peer(peer);
        log!(info, at = self.me().index(), "{error}");
        self.tell_launcher_of_loss(peer);
        Some((*self.peers.lose(peer, error.clone())?, error))
    }

    /// Tells the launcher of a rank that has gone, so that it does not blame this one for failing in turn.
    pub(super) fn tell_launcher_of_loss(&mut self, peer: Peer) {
        if let Some(directory) = self.directory.as_mut().filter(|_| !self.peers.is_external(peer)) {
            directory.note_lost(peer.index());
        }
    }

    fn remember_failed_attempt(&mut self, peer: Peer, now: Instant) {
        if self.failed_attempts.len() == self.failed_attempts.capacity() {
            self.failed_attempts.retain(|_, until| *until > now);
        }
        if let Some(id) = self.peers.id_of(peer) {
            self.failed_attempts.insert(id, now + CROSSING);
        }
    }

    fn close_path(&mut self, path: Path, has_stopped: bool) -> EndedLink {
        if let Path::Shm(ShmPath { channel, id, .. }) = &path {
            // The peer may hold a segment's lock, which nobody must take from it while it may be running.
            if let Some(epochs) = self.providers.local.epochs().filter(|_| !channel.is_peer_gone())
            {
                epochs.begin_cut(ready_bit(*id));
            }
            channel.close();
            self.providers.local.pool().sweep();
        }
        let unfenced = match self.providers.of_path(&path) {
            Some((provider, id)) => self.providers.all[provider].as_provider_mut().disconnect(id),
            None => Unfenced::default(),
        };
        EndedLink { path, unfenced, has_stopped }
    }

    /// Lets others judge the locks that the peer of an ended link holds. `is_running` tells that it may be
    /// in the middle of an access.
    pub(crate) fn finish_cut(&mut self, ended: EndedLink, is_running: bool) {
        if let (Path::Shm(path), Some(epochs)) = (&ended.path, self.providers.local.epochs()) {
            epochs.end_cut(ready_bit(path.id), is_running);
        }
    }

    /// Tells the launcher that this rank is leaving, before any peer can act on that.
    pub(crate) fn begin_closing(&mut self) {
        if let Some(directory) = &mut self.directory {
            directory.note_closing();
        }
    }

    /// Leaves the job, and takes no more connections. The launcher must know that this rank has finished
    /// before any peer can act on its departure, so the links are ended after this.
    pub(crate) fn close(&mut self) {
        self.directory = None;
        self.is_closed = true;
    }
}
