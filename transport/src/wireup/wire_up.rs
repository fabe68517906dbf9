//! An endpoint's wire-up, as the core and the program's thread see it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use super::{
    Admission, Connections, Control, EventFd, Ports, Route, Scope, Selection,
    accepting::Accepting,
    callers::Callers,
    calls::Calls,
    candidates::Planner,
    context::Context,
    control::Command,
    control_thread::{ControlThread, Stage},
    exit::AtExit,
    listeners::Listeners,
    spawn,
};
use crate::{Access, Board, Connector, ConnectorEvent, EndpointId, Error, Network, Result};

/// Where an endpoint listens, and how it calls.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The name of its node, among those that this machine plays.
    pub node: String,
    /// Whether it uses Unix sockets within that.
    pub takes_unix: bool,
    /// From where it takes calls over TCP.
    pub scope: Scope,
    /// The addresses of a port that the program has asked for, of which the first that can be had is taken.
    pub service: Vec<SocketAddr>,
    /// The addresses that it may listen at and call from.
    pub selection: Selection,
    /// The ports that it may listen at.
    pub ports: Ports,
    /// The longest that a peer's machine may be silent.
    pub keepalive: Duration,
    /// The longest that `exit` waits for peers outside the job.
    pub linger: Duration,
    /// What it presents, and whom it admits.
    pub access: Access,
}

/// Opens a provider that a peer has and this endpoint lacks.
pub trait Opener: Send + Sync {
    /// Why it cannot be opened, if that is known without trying.
    fn obstacle(&self, name: &str) -> Option<String>;

    /// Opens it, if it can at the address `near`, and attaches its agent. The call may block.
    fn open(&self, control: &Control, name: &str, near: Option<IpAddr>)
    -> Result<Box<dyn Network>>;
}

/// Is told the provider of each new link, and why the better ones were passed over.
pub type OnOpen = Box<dyn Fn(&str, &str) + Send>;

/// Why no endpoint was found at a host and port.
#[derive(Debug)]
pub enum LookUpError {
    /// Nothing answered, which may pass.
    Unreachable(String),
    /// The secrets, versions or protocols differ.
    Rejected(String),
}

type Waker = Arc<OnceLock<Box<dyn Fn() + Send + Sync>>>;

/// The thread's end of the queue of events for the core.
pub(super) struct Reporter {
    events: mpsc::Sender<ConnectorEvent>,
    waker: Waker,
}

impl Reporter {
    pub(super) fn report(&self, event: ConnectorEvent) {
        let _ = self.events.send(event);
        if let Some(wake) = self.waker.get() {
            wake();
        }
    }
}

/// What the thread takes with it when it starts.
struct Unstarted {
    commands: mpsc::Receiver<Command>,
    bell: Arc<EventFd>,
    reporter: Reporter,
}

/// An endpoint's listeners and control thread. Dropping it ends them.
pub struct WireUp {
    control: Control,
    unstarted: Option<Unstarted>,
    running: Option<(JoinHandle<()>, AtExit)>,
    route: Route,
    service: Option<SocketAddr>,
    events: mpsc::Receiver<ConnectorEvent>,
    waker: Waker,
    board: Board,
}

impl WireUp {
    /// One that providers can attach to, and that has yet to start.
    pub fn new(admission: Admission) -> Result<Self> {
        let bell = Arc::new(EventFd::new()?);
        let (control, commands) = Control::new(admission, bell.clone());
        let (sender, events) = mpsc::channel();
        let waker = Waker::default();
        let unstarted = Unstarted {
            commands,
            bell,
            reporter: Reporter { events: sender, waker: waker.clone() },
        };
        Ok(Self {
            control,
            unstarted: Some(unstarted),
            running: None,
            route: Route::default(),
            service: None,
            events,
            waker,
            board: Board::default(),
        })
    }

    /// What providers are opened with.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Listens, and starts the thread.
    pub fn start(
        mut self,
        options: Options,
        opener: Arc<dyn Opener>,
        on_open: OnOpen,
    ) -> Result<Self> {
        let Some(Unstarted { commands, bell, reporter }) = self.unstarted.take() else {
            return Ok(self);
        };
        let Listeners { all, route, service } = Listeners::open(&options)?;
        let conns =
            Connections::new().map_err(|cause| Error::system("create an epoll set", cause))?;
        let admission = self.control.admission().clone();
        let thread = ControlThread {
            cx: Context {
                keepalives: super::keepalive::Keepalives::new(options.keepalive),
                proven: Default::default(),
                admission,
                access: options.access.clone(),
                board: self.board.clone(),
                board_reads: Default::default(),
                conns,
                agents: Vec::new(),
                keepalive: options.keepalive,
                on_open,
                shortage: None,
            },
            accepting: Accepting::new(all, route.unix),
            callers: Callers::default(),
            calls: Calls::new(Planner::new(&options), opener, self.control.clone()),
            commands,
            bell,
            reporter,
            stage: Stage::Serving,
        };
        let thread = spawn("control", move || thread.run())
            .map_err(|cause| Error::system("start the control thread", cause))?;
        let control = self.control.clone();
        let at_exit =
            AtExit::new(options.linger, Box::new(move |exit| control.order(Command::Exit(exit))));
        self.running = Some((thread, at_exit));
        self.route = route;
        self.service = service;
        Ok(self)
    }
}

impl Connector for WireUp {
    fn route(&self) -> Vec<u8> {
        self.route.to_bytes()
    }

    fn set_waker(&mut self, wake: Box<dyn Fn() + Send + Sync>) {
        self.waker.get_or_init(|| wake);
    }

    fn connect(&mut self, peer: EndpointId, route: &[u8]) -> Result<(), String> {
        let route = Route::from_bytes(route).ok_or("its address is damaged")?;
        self.control.order(Command::Connect(peer, route));
        Ok(())
    }

    fn poll(&mut self) -> Option<ConnectorEvent> {
        self.events.try_recv().ok()
    }

    fn listening(&self) -> Option<SocketAddr> {
        self.service
    }

    fn stop_listening(&mut self) {
        if self.service.take().is_some() {
            let (sender, is_free) = mpsc::channel();
            self.control.order(Command::CloseService(sender));
            let _ = is_free.recv();
        }
    }

    fn refuse_outsiders(&mut self) {
        let (sender, is_in_force) = mpsc::channel();
        self.control.order(Command::RefuseOutsiders(sender));
        let _ = is_in_force.recv();
    }

    fn board(&self) -> Board {
        self.board.clone()
    }

    fn read_board(&mut self, peer: EndpointId, key: u64) {
        self.control.order(Command::ReadBoard(peer, key));
    }
}

impl Drop for WireUp {
    /// A thread that still has memory to free, once a peer has stopped, is left to end by itself.
    fn drop(&mut self) {
        let Some((thread, at_exit)) = self.running.take() else { return };
        drop(at_exit);
        let (sender, is_ending) = mpsc::channel();
        self.control.order(Command::Leave(sender));
        if is_ending.recv() != Ok(false) {
            let _ = thread.join();
        }
    }
}
