//! Finds the peers that have gone silent, with a bounded number of keepalives at each tick.
//!
//! An idle QP would not notice that its peer's machine, or the path to it, has gone. The ranks of a machine share its
//! fate, so a keepalive to one stands for all, until it goes unanswered.

use hashbrown::HashMap;
use matchwire_transport::LinkId;

use super::DataPath;

/// The most keepalives at one tick.
const KEEPALIVES: usize = 16;
/// How many ticks a link has to answer, once another with its destination has been lost to silence.
const LAST_TICKS: u32 = 3;
/// A destination that has had no news for this many ticks is forgotten, which puts it first in line.
const MEMORY: u64 = 4096;

#[derive(Clone, Copy)]
struct Idle {
    link: LinkId,
    destination: u64,
    probed_at: u64,
}

/// Chooses the idle links that get this tick's keepalives. Its memory is kept from tick to tick.
#[derive(Default)]
pub(super) struct Rota {
    tick: u64,
    /// For each destination, the last tick at which it answered or had a WR to answer.
    covered: HashMap<u64, u64>,
    unvisited: Vec<LinkId>,
    idle: Vec<Idle>,
    chosen: Vec<LinkId>,
}

impl Rota {
    fn begin(&mut self) {
        self.tick += 1;
        self.covered.retain(|_, tick| self.tick - *tick < MEMORY);
        self.idle.clear();
    }

    /// First one link of each destination, those without news for longest first. Then the links whose turn it is.
    fn choose(&mut self) {
        let Self { tick, covered, idle, chosen, .. } = self;
        idle.sort_unstable_by_key(|idle| (covered.get(&idle.destination).copied(), idle.probed_at));
        idle.retain(|idle| {
            let is_chosen =
                chosen.len() < KEEPALIVES && covered.insert(idle.destination, *tick) != Some(*tick);
            chosen.extend(is_chosen.then_some(idle.link));
            !is_chosen
        });
        idle.sort_unstable_by_key(|idle| idle.probed_at);
        let room = KEEPALIVES - chosen.len();
        chosen.extend(idle.iter().take(room).map(|idle| idle.link));
    }
}

impl DataPath {
    /// How many ticks make up `keepalive`.
    fn patience(&self) -> u32 {
        let options = &self.device.options;
        options.keepalive.div_duration_f64(options.tick()).round() as u32
    }

    /// Counts the ticks for which WRs have gone unanswered, and posts keepalives on some idle links.
    pub(crate) fn tick(&mut self, add_new_links: &mut impl FnMut(&mut Self)) {
        let patience = self.patience();
        // An answer may be waiting behind other CQEs.
        let links = self.qp_index.links().filter_map(|id| self.links[id.0 as usize].as_ref());
        if links.map(|link| link.silent_ticks + 1).max() >= Some(patience) {
            self.take_all_completions(add_new_links);
        }
        self.rota.begin();
        self.rota.unvisited.extend(self.qp_index.links());
        while let Some(id) = self.rota.unvisited.pop() {
            let Some(link) = &mut self.links[id.0 as usize] else { continue };
            link.is_awaited = false;
            let has_answered = std::mem::take(&mut link.has_answered);
            let is_waiting = link.completed < link.signalled && link.failure.is_none();
            link.silent_ticks = if is_waiting && !has_answered { link.silent_ticks + 1 } else { 0 };
            let destination = link.destination;
            if has_answered || is_waiting {
                self.rota.covered.insert(destination, self.rota.tick);
            } else if link.has_room() {
                self.rota.idle.push(Idle { link: id, destination, probed_at: link.probed_at });
            }
            if link.silent_ticks >= patience {
                let keepalive = self.device.options.keepalive;
                self.fail(
                    id,
                    format!(
                        "its connection failed: nothing has been acknowledged for {keepalive:?}"
                    ),
                );
                self.suspect_neighbours(id);
            }
        }
        self.rota.choose();
        while let Some(id) = self.rota.chosen.pop() {
            self.post_keepalive(id);
            if let Some(link) = &mut self.links[id.0 as usize] {
                link.probed_at = self.rota.tick;
            }
        }
    }

    /// Posts a keepalive on each idle link whose destination is that of one which has been lost to silence.
    #[cold]
    pub(super) fn suspect_neighbours(&mut self, lost: LinkId) {
        let Some(destination) = self.link(lost).map(|link| link.destination) else { return };
        let silent_ticks = self.patience() - LAST_TICKS;
        for id in Vec::from_iter(self.qp_index.links()) {
            let is_neighbour = |link: &&mut crate::link::Link| {
                link.destination == destination
                    && link.has_room()
                    && link.completed >= link.signalled
            };
            if let Some(link) = self.link(id).filter(is_neighbour) {
                link.silent_ticks = silent_ticks;
                self.post_keepalive(id);
            }
        }
    }

    /// Posts a keepalive on a link whose peer may have ended unheard. No other link stands for it from now on.
    pub(crate) fn doubt(&mut self, id: LinkId) {
        if let Some(link) = self.link(id) {
            link.is_doubted = true;
            link.destination = link.resources.qp.number.into();
        }
        self.post_keepalive(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The links that are probed at each of some ticks, given the destination of each.
    fn schedule(destinations: &[u64], ticks: usize) -> Vec<Vec<usize>> {
        let mut rota = Rota::default();
        let mut probed_at = vec![0; destinations.len()];
        let tick = |_| {
            rota.begin();
            for (link, (&destination, &probed_at)) in
                destinations.iter().zip(&probed_at).enumerate()
            {
                rota.idle.push(Idle { link: LinkId(link as u32), destination, probed_at });
            }
            rota.choose();
            let chosen = Vec::from_iter(rota.chosen.drain(..).map(|link| link.0 as usize));
            chosen.iter().for_each(|&link| probed_at[link] = rota.tick);
            chosen
        };
        (0..ticks).map(tick).collect()
    }

    #[test]
    fn keepalives_are_bounded_and_reach_each_machine_soon_and_each_link_in_the_end() {
        // Seventeen machines with 128 links each, and one with a single link.
        let destinations = Vec::from_iter((0..17 * 128 + 1).map(|link| link / 128));
        let ticks = schedule(&destinations, 2 * 128);
        assert!(ticks.iter().all(|links| links.len() == KEEPALIVES));
        for pair in ticks.windows(2) {
            let reached = hashbrown::HashSet::<_>::from_iter(
                pair.concat().into_iter().map(|link| destinations[link]),
            );
            assert_eq!(reached.len(), 18);
        }
        assert_eq!(hashbrown::HashSet::<_>::from_iter(ticks.concat()).len(), destinations.len());
    }
}
