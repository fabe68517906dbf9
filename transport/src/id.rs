//! The names of endpoints and of connections.

/// One incarnation of an endpoint. When two connect to each other at once, the lower one wins.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct EndpointId {
    /// Random, and shared by the ranks of a job.
    pub job: u64,
    /// The rank within that job.
    pub rank: u32,
}

/// A provider's name for a connection: a small number, which it may use again after `disconnect`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

/// An endpoint's place among the ranks of its job that are on its machine, with which it shares devices and cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRanks {
    /// Its number among them.
    pub index: u32,
    /// How many there are, itself included.
    pub count: u32,
}

impl Default for LocalRanks {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl LocalRanks {
    /// The place of `rank`, given for each rank in turn whether it is on this machine.
    pub fn among(rank: usize, are_local: impl Iterator<Item = bool> + Clone) -> Self {
        let count = |ranks| are_local.clone().take(ranks).filter(|&is_local| is_local).count();
        Self { index: count(rank) as u32, count: count(usize::MAX).max(1) as u32 }
    }

    /// Which of `choices` devices it takes. Each round starts one further on, so that every device is also used if
    /// only every second rank is near them.
    pub fn turn(self, choices: usize) -> usize {
        let index = self.index as usize;
        (index + index / choices.max(1)) % choices.max(1)
    }
}
