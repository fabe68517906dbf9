//! How other threads reach the control thread.

use std::{
    net::SocketAddr,
    sync::{Arc, mpsc},
    thread::JoinHandle,
};

use super::{Admission, Agent, EventFd, Exit, LookUpError, Route};
use crate::{EndpointId, Network};

/// Starts a thread of the library's own.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(format!("matchwire-{name}")).spawn(move || {
        // Signals are for the program's own threads.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        body();
    })
}

pub(super) type Found = Result<(EndpointId, Route), LookUpError>;

pub(super) enum Command {
    Attach(Box<dyn Agent>),
    Connect(EndpointId, Route),
    LookUp(Vec<SocketAddr>, mpsc::Sender<Found>),
    /// What has come of opening the provider with this name, which a peer has.
    Opened(String, Result<Box<dyn Network>, String>),
    /// The sender is dropped once the port is free.
    CloseService(mpsc::Sender<()>),
    /// The sender is dropped once that is in force.
    RefuseOutsiders(mpsc::Sender<()>),
    ReadBoard(EndpointId, u64),
    Exit(Exit),
    /// The sender is told whether the thread is about to end, once closing need wait no longer.
    Leave(mpsc::Sender<bool>),
}

/// An endpoint's control thread, as its providers see it. The thread may have yet to start.
#[derive(Clone)]
pub struct Control {
    admission: Admission,
    commands: Mailbox<Command>,
}

impl Control {
    pub(super) fn new(admission: Admission, bell: Arc<EventFd>) -> (Self, mpsc::Receiver<Command>) {
        let (sender, receiver) = mpsc::channel();
        (Self { admission, commands: Mailbox { sender, bell } }, receiver)
    }

    /// Who the endpoint is.
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Has the thread run an agent. Those that are attached first are preferred.
    pub fn attach(&self, agent: impl Agent + 'static) {
        self.order(Command::Attach(Box::new(agent)));
    }

    /// A queue of orders for an agent. An order is obeyed before any later request to connect.
    pub fn mailbox<C>(&self) -> (Mailbox<C>, mpsc::Receiver<C>) {
        let (sender, receiver) = mpsc::channel();
        (Mailbox { sender, bell: self.commands.bell.clone() }, receiver)
    }

    pub(super) fn order(&self, command: Command) {
        self.commands.order(command);
    }

    /// Asks the endpoint that listens at one of these addresses who it is, and waits for the answer.
    pub fn look_up(&self, addresses: Vec<SocketAddr>) -> Result<(EndpointId, Route), LookUpError> {
        let (sender, receiver) = mpsc::channel();
        self.order(Command::LookUp(addresses, sender));
        let closed = |_| LookUpError::Unreachable("this endpoint has closed".to_owned());
        receiver.recv().map_err(closed)?
    }
}

/// Where orders for the control thread are left.
pub struct Mailbox<C> {
    sender: mpsc::Sender<C>,
    bell: Arc<EventFd>,
}

impl<C> Clone for Mailbox<C> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), bell: self.bell.clone() }
    }
}

impl<C> Mailbox<C> {
    /// Queues an order, which is dropped if the thread has ended.
    pub fn order(&self, order: C) {
        let _ = self.sender.send(order);
        self.wake();
    }

    /// Ends the thread's sleep, or prevents its next.
    pub fn wake(&self) {
        self.bell.raise();
    }
}
