//! What a launcher would do, done by the ranks among themselves.
//!
//! A barrier goes through rank 0, and gives every rank all the values that were put before it. So no
//! later lookup depends on rank 0, and nor does an abort, which is sent straight to each rank.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
};

use matchwire_transport::wireup::spawn;
use serde::{Deserialize, Serialize};

use super::{Launcher, Placement, ending::exit_at_once, failure, say};
use crate::{
    Error, Result,
    bootstrap::{Mesh, MeshEvent, await_readable},
};

#[derive(Serialize, Deserialize)]
struct Entry {
    rank: u32,
    key: String,
    value: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// A rank has entered the barrier, with what it has put.
    Enter(Vec<Entry>),
    /// All have.
    Release(Vec<Entry>),
    /// This rank has ended, so no barrier ever will.
    Ended(u32),
    Abort {
        rank: u32,
        code: u8,
    },
}

impl Message {
    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a message is plain data")
    }
}

struct State {
    mesh: Mesh,
    rank: u32,
    size: u32,
    store: HashMap<(u32, String), Vec<u8>>,
    /// What this rank has put since its last barrier.
    unsent: Vec<Entry>,
    /// On rank 0, what each of the ranks in the barrier has brought.
    entered: Vec<Vec<Entry>>,
    /// How many barriers have ended.
    passed: u64,
    /// The first rank that is known to have ended.
    ended: Option<u32>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub(super) struct Peers {
    shared: Arc<Shared>,
    placement: Placement,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Peers {
    /// Starts the thread that hears the other ranks while the program computes. It lasts as long as the process.
    pub(super) fn start(mesh: Mesh, rank: u32, size: u32, placement: Placement) -> Result<Self> {
        let bell = mesh.as_fd().try_clone_to_owned();
        let bell = bell.map_err(|cause| Error::system("copy a descriptor", cause))?;
        let state = State {
            mesh,
            rank,
            size,
            store: HashMap::new(),
            unsent: Vec::new(),
            entered: Vec::new(),
            passed: 0,
            ended: None,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
        let served = shared.clone();
        let serve = move || {
            loop {
                served.lock().hear();
                served.changed.notify_all();
                await_readable(&[bell.as_fd()], None);
            }
        };
        spawn("job", serve).map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Self { shared, placement })
    }
}

impl State {
    fn hear(&mut self) {
        while let Some(event) = self.mesh.poll() {
            match event {
                MeshEvent::Message { from, bytes } => match postcard::from_bytes(&bytes) {
                    Ok(Message::Enter(entries)) => self.enter(entries),
                    Ok(Message::Release(entries)) => self.release(entries),
                    Ok(Message::Ended(rank)) => self.note_end(rank),
                    Ok(Message::Abort { rank, code }) => {
                        say(format_args!(
                            "rank {} ends, since rank {rank} ended the job with status {code}",
                            self.rank
                        ));
                        // A rank in a barrier would otherwise hear of rank 0's end first, and blame that.
                        if self.rank == 0 {
                            self.abort(rank, code);
                        }
                        exit_at_once(code)
                    }
                    Err(_) => self.note_end(from),
                },
                // Rank 0 tells of the others, after its last release.
                MeshEvent::Lost { member, .. } if self.rank != 0 && member != 0 => {}
                MeshEvent::Lost { member, .. } => self.note_end(member),
            }
        }
    }

    fn enter(&mut self, entries: Vec<Entry>) {
        self.entered.push(entries);
        if self.entered.len() == self.size as usize && self.ended.is_none() {
            let release = Message::Release(self.entered.drain(..).flatten().collect());
            self.mesh.broadcast(&release.to_bytes());
            if let Message::Release(entries) = release {
                self.release(entries);
            }
        }
    }

    fn release(&mut self, entries: Vec<Entry>) {
        self.store.extend(entries.into_iter().map(|entry| ((entry.rank, entry.key), entry.value)));
        self.passed += 1;
    }

    fn abort(&mut self, rank: u32, code: u8) {
        self.mesh.broadcast(&Message::Abort { rank, code }.to_bytes());
        self.mesh.close();
    }

    fn note_end(&mut self, rank: u32) {
        if self.ended.is_none() {
            self.ended = Some(rank);
            if self.rank == 0 {
                self.mesh.broadcast(&Message::Ended(rank).to_bytes());
            }
        }
    }
}

impl Launcher for Peers {
    fn rank_and_size(&self) -> (u32, u32) {
        let state = self.shared.lock();
        (state.rank, state.size)
    }

    fn placement(&self) -> Result<Placement> {
        Ok(self.placement)
    }

    fn key(&self) -> Result<Option<[u8; 32]>> {
        Ok(Some(self.shared.lock().mesh.key()))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let mut state = self.shared.lock();
        let entry = Entry { rank: state.rank, key: key.to_owned(), value: bytes.to_vec() };
        state.unsent.push(entry);
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let value = self.shared.lock().store.get(&(rank, key.to_owned())).cloned();
        value.ok_or_else(|| failure(format_args!("rank {rank} has given no {key}")))
    }

    fn barrier(&self) -> Result<()> {
        let mut state = self.shared.lock();
        let before = state.passed;
        let entries = std::mem::take(&mut state.unsent);
        if state.rank == 0 {
            state.enter(entries);
        } else {
            state.mesh.send(0, &Message::Enter(entries).to_bytes());
        }
        // Rank 0 may exit at once, so its release must have left.
        let is_waiting = |state: &mut State| {
            if state.passed == before { state.ended.is_none() } else { !state.mesh.is_flushed() }
        };
        let state = self
            .shared
            .changed
            .wait_while(state, is_waiting)
            .unwrap_or_else(PoisonError::into_inner);
        match state.ended.filter(|_| state.passed == before) {
            Some(rank) => {
                Err(failure(format_args!("rank {rank} has ended, or its machine is silent")))
            }
            None => Ok(()),
        }
    }

    fn is_serial(&self) -> bool {
        false
    }

    fn abort(&self, code: u8) {
        let mut state = self.shared.lock();
        let rank = state.rank;
        state.abort(rank, code);
    }

    fn finalize(&self) {}
}
