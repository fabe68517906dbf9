//! What the launchers of a job tell each other. On one node there is nobody to tell.
//!
//! Each tells all the others what its ranks do, so each has the whole store and can judge the whole
//! job, and none is needed by the rest. Only the last word is one launcher's: that of the lowest node
//! which is left, so that all give the same status.

use std::os::fd::{AsFd, BorrowedFd};

use matchwire::internal::{Mesh, MeshEvent};
use serde::{Deserialize, Serialize};

use super::{
    connections::Event,
    nodes::Layout,
    pmi::Change,
    verdict::{Cause, Failure},
};

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Pmi(Change),
    Rank(usize, Event),
    Exited(usize),
    Failed(usize, Cause),
    Signal(i32),
    /// A launcher has gone before its ranks had ended, for this reason.
    Lost {
        node: usize,
        why: String,
    },
    /// The sender's ranks have all ended.
    Done,
    /// The failure that the job is blamed on, if any.
    Outcome(Option<Failure>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Running,
    Done,
    Gone,
}

pub(super) struct Cluster {
    pub(super) layout: Layout,
    /// Absent on one node, and once this launcher has left.
    mesh: Option<Mesh>,
    hosts: Vec<String>,
    standings: Vec<Standing>,
    unsent: Vec<News>,
}

impl Cluster {
    pub(super) fn new(layout: Layout, mut mesh: Option<Mesh>) -> Self {
        let mut hosts = Vec::new();
        if let Some(mesh) = &mut mesh {
            for node in 0..layout.nodes() as u32 {
                mesh.connect(node);
                hosts.push(mesh.host(node).to_owned());
            }
        }
        Self {
            standings: vec![Standing::Running; layout.nodes()],
            layout,
            mesh,
            hosts,
            unsent: Vec::new(),
        }
    }

    /// Readable when there may be news.
    pub(super) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.mesh.as_ref().map(AsFd::as_fd)
    }

    /// A node's number and host, if the job has several.
    pub(super) fn name(&self, node: usize) -> Option<String> {
        self.hosts.get(node).map(|host| format!("node {node} ({host})"))
    }

    /// Queues news for every other launcher.
    pub(super) fn tell(&mut self, news: News) {
        if self.mesh.is_some() {
            self.unsent.push(news);
        }
    }

    pub(super) fn flush(&mut self) {
        if let Some(mesh) = self.mesh.as_mut().filter(|_| !self.unsent.is_empty()) {
            mesh.broadcast(&postcard::to_allocvec(&self.unsent).expect("news is plain data"));
            self.unsent.clear();
        }
    }

    /// The news that has come, each with the node that it is from.
    pub(super) fn hear(&mut self) -> Vec<(usize, News)> {
        let mut heard = Vec::new();
        while let Some(event) = self.mesh.as_mut().and_then(Mesh::poll) {
            let (from, batch) = match event {
                MeshEvent::Message { from, bytes } => {
                    let why = "it runs another release of matchwire".to_owned();
                    (from, postcard::from_bytes(&bytes).map_err(|_| why))
                }
                MeshEvent::Lost { member, why } => (member, Err(why)),
            };
            let from = from as usize;
            let batch = batch.unwrap_or_else(|why| vec![News::Lost { node: from, why }]);
            for news in batch {
                if self.note(from, &news) {
                    heard.push((from, news));
                }
            }
        }
        heard
    }

    /// Follows the nodes' standings, and returns whether the news still matters.
    fn note(&mut self, from: usize, news: &News) -> bool {
        if let News::Done = news {
            self.standings[from] = Standing::Done;
        }
        let &News::Lost { node, ref why } = news else { return true };
        let was_running =
            self.standings.get(node) == Some(&Standing::Running) && node != self.layout.here;
        if was_running || node == from {
            self.standings[node] = Standing::Gone;
            if let Some(mesh) = &mut self.mesh {
                mesh.cut_off(node as u32);
            }
        }
        // A node that only some can reach must be lost for all, or they would wait for different things.
        if was_running && node == from {
            self.tell(News::Lost { node, why: why.clone() });
        }
        was_running
    }

    pub(super) fn announce_done(&mut self) {
        self.standings[self.layout.here] = Standing::Done;
        self.tell(News::Done);
    }

    /// Whether every rank has ended, and this launcher is the one to give the outcome.
    pub(super) fn has_last_word(&self) -> bool {
        let first = self.standings.iter().position(|&standing| standing != Standing::Gone);
        first == Some(self.layout.here) && !self.standings.contains(&Standing::Running)
    }

    pub(super) fn leave(&mut self) {
        self.flush();
        self.mesh = None;
    }
}
