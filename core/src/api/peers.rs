//! Meeting peers, hearing of them, and cutting them off.

use std::{net::SocketAddr, time::Duration};

use matchwire_transport::Identity;

use super::Endpoint;
use crate::{Address, Deadline, Error, Peer, PeerEvent, Result};

impl Endpoint {
    /// The handle by which this endpoint sends to itself.
    pub fn me(&self) -> Peer {
        self.worker.conn().me()
    }

    /// What another endpoint needs, besides the same secret, to [`connect`](Self::connect) here.
    pub fn address(&self) -> Address {
        self.worker.conn().address()
    }

    /// Where it takes the calls of [`dial`](Self::dial), if it was opened to.
    pub fn listening(&self) -> Option<SocketAddr> {
        self.worker.conn().listening()
    }

    /// Closes its port, and refuses every later call from outside the job. The peers that are connected stay. Once the
    /// last has gone, a receive from any source fails with [`PeerLost`](crate::ErrorKind::PeerLost), which ends a server's loop.
    ///
    /// ```
    /// # use matchwire::*;
    /// let mut server = Builder::new().secret("s").listen("127.0.0.1:0").open()?;
    /// server.stop_listening();
    /// while let Ok((_request, _envelope)) = server.recv_vec::<u8>(Match::any()) {}
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "drain")]
    pub fn stop_listening(&mut self) {
        self.worker().stop_listening();
    }

    /// Who a peer is, once it has connected. That is kept after its loss for as long as the reason is.
    pub fn identity(&self, peer: Peer) -> Option<Identity> {
        self.view().conn().identity(peer).cloned()
    }

    /// The handle of the endpoint at `address`, which need not be of this job. The connection is
    /// made in the background; if that fails, so do the operations that name the peer.
    ///
    /// An endpoint outside the job that has been lost is connected to again, as a new peer.
    pub fn connect(&mut self, address: &Address) -> Peer {
        self.worker().reach(address)
    }

    /// The oldest unread change in who is connected, if there is one now.
    ///
    /// Changes are kept from the first call of this or [`wait_peer_event`](Self::wait_peer_event) on.
    /// They start with a [`Joined`](PeerEvent::Joined) for each peer that is connected by then.
    pub fn poll_peer_event(&mut self) -> Option<PeerEvent> {
        self.wait_peer_event_timeout(Duration::ZERO).ok()
    }

    /// Waits until [`poll_peer_event`](Self::poll_peer_event) would return one.
    pub fn wait_peer_event(&mut self) -> Result<PeerEvent> {
        self.wait_peer_event_timeout(Deadline::NEVER)
    }

    /// Like [`wait_peer_event`](Self::wait_peer_event), with a deadline.
    pub fn wait_peer_event_timeout(&mut self, deadline: impl Into<Deadline>) -> Result<PeerEvent> {
        self.worker().wait_for_peer_event(deadline.into())
    }

    /// Fails if `peer` is known to be lost. From this call on its loss is noticed, as that of a
    /// peer which an operation has named is.
    pub fn watch(&mut self, peer: Peer) -> Result<()> {
        self.worker().watch(peer)
    }

    /// Cuts `peer` off, and fails the operations that name it. What has arrived from it can still be
    /// received. The peer's errors tell it that it [was evicted](Error::is_eviction). An endpoint outside the job can
    /// then connect again, as a new peer.
    ///
    /// A [`Buf`](crate::Buf) that the peer is in the middle of writing to is withheld: its receive says so, and
    /// gives back an empty one. The memory is freed once the peer has stopped.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        self.view().conn().peers().check(peer)?;
        if peer == self.me() {
            return Err(Error::invalid("an endpoint cannot disconnect from itself"));
        }
        if peer != Peer::NULL {
            self.worker().disconnect(peer);
        }
        Ok(())
    }

    /// Frees the messages that a lost peer has left unreceived, on every channel, and returns how many there
    /// were. Those that have been claimed stay. It is refused for a peer that is not lost.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let builder = Builder::new().secret("s");
    /// # let (mut server, mut client) = (builder.clone().open()?, builder.open()?);
    /// # server.poll_peer_event();
    /// # let peer = client.connect(&server.address());
    /// client.send(peer, 1, b"never wanted")?;
    /// drop(client);
    /// loop {
    ///     if let PeerEvent::Left(peer, _) = server.wait_peer_event()? {
    ///         assert_eq!(server.discard_messages(peer)?, 1);
    ///         break;
    ///     }
    /// }
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn discard_messages(&mut self, peer: Peer) -> Result<usize> {
        self.worker().discard_messages(peer)
    }

    /// The name of the provider that connects this endpoint with `peer`, while one does.
    pub fn provider(&self, peer: Peer) -> Option<&'static str> {
        self.view().conn().provider_of(peer)
    }
}
