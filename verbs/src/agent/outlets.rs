//! Where the effects of a step with an open link go: to the peer's agent, and to the data path.

use matchwire_transport::{
    LinkId,
    wireup::{ConnId, Connections, Message},
};
use serde::{Deserialize, Serialize};

use crate::{
    connecting::Connecting,
    inbox::{CmEvent, Reporter},
    parking::{Effects, ParkingEvent, ParkingPacket},
    rails::LanePacket,
};

/// What the agents of an open link tell each other.
#[derive(Serialize, Deserialize)]
pub(super) enum Packet {
    Lane(LanePacket),
    Parking(ParkingPacket),
}

/// The effects of a step with one link's parking.
pub(super) struct Outlets<'a> {
    pub(super) link: LinkId,
    pub(super) conn: ConnId,
    pub(super) conns: &'a mut Connections,
    pub(super) reporter: &'a Reporter,
    pub(super) connecting: &'a mut Connecting,
}

impl Effects for Outlets<'_> {
    fn send(&mut self, packet: ParkingPacket) {
        self.conns.send(self.conn, Message::new(&Packet::Parking(packet)));
    }

    fn report(&mut self, event: ParkingEvent) {
        self.reporter.report(CmEvent::Parking(self.link, event));
    }

    fn connecting(&mut self) -> &mut Connecting {
        self.connecting
    }
}
