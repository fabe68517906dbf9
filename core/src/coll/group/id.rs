//! The ids of groups, and the two channels that each has.

use super::names::NAMES;
use crate::{Channel, Peer};

/// The bits of a channel above a group's name.
const OF_A_GROUP: u32 = NAMES << 1;
const OF_COLLECTIVES: u32 = NAMES;
/// The name of the group of the whole job, and its place in the table.
pub(super) const WORLD: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupId {
    /// The stamp of its endpoint's peer handles.
    stamp: u32,
    name: u32,
    place: u32,
}

impl GroupId {
    pub(super) fn of_job(me: Peer) -> Self {
        Self { stamp: me.stamp(), name: WORLD, place: WORLD }
    }

    /// The id of another group of the same endpoint.
    pub(super) fn sibling(self, name: u32, place: usize) -> Self {
        Self { name, place: place as u32, ..self }
    }

    #[inline(always)]
    pub(super) fn stamp(self) -> u32 {
        self.stamp
    }

    pub(crate) fn is_world(self) -> bool {
        self.name == WORLD
    }

    /// What every member calls the group: MPI's context id.
    #[inline(always)]
    pub(crate) fn name(self) -> u32 {
        self.name
    }

    /// Where this rank's table has it.
    #[inline(always)]
    pub(super) fn place(self) -> usize {
        self.place as usize
    }

    pub(crate) fn messages(self) -> Channel {
        if self.name == WORLD { Channel::default() } else { Usage::Messages.channel(self.name) }
    }

    #[inline]
    pub(crate) fn collectives(self) -> Channel {
        Usage::Collectives.channel(self.name)
    }
}

/// What one of a group's two channels is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    Messages,
    Collectives,
}

impl Usage {
    #[inline]
    pub(crate) fn channel(self, name: u32) -> Channel {
        match self {
            Self::Messages => Channel::from_bits(OF_A_GROUP | name),
            Self::Collectives => Channel::from_bits(OF_A_GROUP | OF_COLLECTIVES | name),
        }
    }

    /// The usage of a group's channel, and the name of that group.
    #[inline(always)]
    pub(crate) fn of(channel: Channel) -> Option<(Self, u32)> {
        let bits = channel.bits();
        let usage = if bits & OF_COLLECTIVES == 0 { Self::Messages } else { Self::Collectives };
        (bits & OF_A_GROUP != 0).then_some((usage, bits % NAMES))
    }
}
