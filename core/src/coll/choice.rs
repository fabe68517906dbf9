//! The algorithm that a collective uses unless a setting or tuning says otherwise.

use crate::algorithm::{Algorithm, Case, Kind};

impl Case {
    /// The first of a few favourites that applies. `Direct` gains nothing unless the ranks have shm.
    #[inline]
    pub(super) fn default_algorithm(&self, has_shm: bool) -> Algorithm {
        use Algorithm::*;
        const SHORT: usize = 16 << 10;
        // Among more ranks, no algorithm is taken that connects each to all.
        const MANY: usize = 256;
        let is_short = self.bytes <= SHORT;
        let block = self.bytes / self.ranks;
        // Ranks of one node may be sharing cores, and then each round of messages costs a turn on one.
        let is_close = self.nodes == 1 && 2 < self.ranks && self.ranks <= 16;
        let favourites: &[Algorithm] = match self.kind {
            Kind::Barrier | Kind::Allreduce | Kind::Broadcast | Kind::Reduce
                if is_close && self.bytes <= 2048 =>
            {
                &[Flat]
            }
            Kind::Barrier | Kind::Allreduce if self.nodes == 1 && self.ranks > 2 && is_short => {
                &[Binomial]
            }
            Kind::Barrier => &[TwoLevel],
            Kind::Broadcast | Kind::Allreduce if is_short => &[TwoLevel],
            Kind::Broadcast if self.ranks > 2 && block > SHORT => {
                &[Direct, TwoLevel, ScatterAllgather]
            }
            Kind::Broadcast if self.ranks > 2 => &[Direct, TwoLevel],
            Kind::Allreduce if self.ranks <= 32 => &[Direct, TwoLevel, ReduceScatterAllgather],
            Kind::Allreduce => &[TwoLevel, ReduceScatterAllgather],
            Kind::Reduce | Kind::ReduceScatter if self.ranks > MANY && self.bytes > 16 * SHORT => {
                &[Halving]
            }
            Kind::Reduce if block > SHORT && self.ranks > 2 => &[Pairwise],
            Kind::ReduceScatter if block > 1024 || self.ranks <= 4 => &[Pairwise],
            Kind::Gather | Kind::Scatter if is_close || block > SHORT => &[Flat],
            Kind::Allgather if is_close && block <= SHORT => &[Flat],
            Kind::Allgather if block > SHORT => &[Ring],
            Kind::Alltoall if block <= 256 && self.ranks > 16 => &[Bruck, Flat],
            Kind::Alltoall if self.ranks <= 32 => &[Flat],
            // A longer block takes more time to send twice than a connection takes to make.
            Kind::Alltoall if self.ranks > MANY && block < 1 << 20 => &[Radix],
            Kind::Broadcast
            | Kind::Reduce
            | Kind::ReduceScatter
            | Kind::Scan
            | Kind::Gather
            | Kind::Scatter
            | Kind::Allgather
            | Kind::Alltoall => &[],
        };
        favourites
            .iter()
            .copied()
            .find(|algorithm| algorithm.applies(self) && (has_shm || *algorithm != Direct))
            .unwrap_or(self.kind.algorithms()[0])
    }
}
