//! Finds the link of a CQE by its QP number.

use hashbrown::HashMap;
use matchwire_transport::LinkId;

/// Matches no CQE, since a QP number has 24 bits.
const NO_QP: Lookup = Lookup { qp_num: u32::MAX, link: LinkId(0) };

struct Lookup {
    qp_num: u32,
    link: LinkId,
}

pub(super) struct QpIndex {
    links: HashMap<u32, LinkId>,
    /// The last lookup, which spares a run of CQEs from one QP the hash.
    latest: Lookup,
}

impl QpIndex {
    pub(super) fn new() -> Self {
        Self { links: HashMap::new(), latest: NO_QP }
    }

    pub(super) fn insert(&mut self, qp_num: u32, link: LinkId) {
        self.links.insert(qp_num, link);
    }

    pub(super) fn remove(&mut self, qp_num: u32) {
        self.links.remove(&qp_num);
        self.latest = NO_QP;
    }

    /// The links that have a QP, in no order.
    pub(super) fn links(&self) -> impl Iterator<Item = LinkId> {
        self.links.values().copied()
    }

    #[inline(always)]
    pub(super) fn find(&mut self, qp_num: u32) -> Option<LinkId> {
        if self.latest.qp_num != qp_num {
            self.latest = self.links.get(&qp_num).map_or(NO_QP, |&link| Lookup { qp_num, link });
        }
        (self.latest.qp_num == qp_num).then_some(self.latest.link)
    }
}
