//! A client of PMI-1, the line protocol through which a launcher tells ranks about each other.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Read},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    str::FromStr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, FdFlags, fcntl_setfd, retry_on_intr},
    net::{SendFlags, SocketType, getpeername, send, sockopt::socket_type},
};

use super::{Launcher, Placement, failure, mapping, offer::Inherited, owner};
use crate::{Error, Result};

const MAX_LINE: u64 = 1 << 16;
/// Slurm reads a request in one piece of at most 1,024 bytes, although it allows a value as many.
/// This leaves room for the longest key and name of a store.
const MAX_VALUE: usize = 640;
/// The most values that one entry is split into.
const MAX_PIECES: usize = 256;
/// Ends a value that continues under the next key. It is not a hexadecimal digit.
const CONTINUED: char = '+';
/// How long a socket that may not be a launcher's has to answer the first request.
const GREETING: Duration = Duration::from_secs(5);
/// A launcher that takes longer than this to acknowledge the end of a rank is not waited for.
const FAREWELL: Duration = Duration::from_secs(5);
/// How long a launcher has to act on an abort, before the rank's exit gives it other news.
const LAST_WORDS: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// What `matchwire run` calls its store.
const BUILT_IN: &str = "matchwire";
/// The key under which `matchwire run` has a secret for the ranks of a job of several nodes.
pub const JOB_KEY: &str = "matchwire-job-key";

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    text.trim().parse().map_err(|_| failure(format_args!("the launcher set {name} to {text:?}")))
}

pub(super) struct Pmi {
    socket: UnixStream,
    /// Whether no more requests may be made. It is locked from a request until its answer, since the
    /// protocol allows one at a time.
    is_closed: Mutex<bool>,
    rank: u32,
    size: u32,
    store: String,
    value_limit: usize,
}

/// A line of `key=value` fields.
struct Reply(String);

impl Reply {
    fn field(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    fn is_refusal(&self) -> bool {
        self.field("rc").is_some_and(|rc| rc != "0")
    }

    fn require(&self, key: &str) -> Result<&str> {
        self.field(key).ok_or_else(|| failure(format_args!("the launcher's answer has no {key}")))
    }
}

/// Why a process whose `PMI_FD` does not name a launcher's socket cannot join.
pub(super) fn closed() -> Error {
    match variable::<u16>("PMI_FD") {
        Ok(number) => failure(format_args!(
            "PMI_FD is {number}, which is not a launcher's socket; a wrapper must keep that \
             descriptor open, as Python's subprocess does with close_fds=False, and sudo with -C"
        )),
        Err(error) => error,
    }
}

/// A connection of this program's own with `matchwire run`, unless that is in another network
/// namespace, or of another user.
fn dial(name: &str, rank: u32) -> io::Result<UnixStream> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    owner::peer(&socket).ok_or(io::ErrorKind::PermissionDenied)?;
    send(&socket, format!("cmd=attach rank={rank}\n").as_bytes(), SendFlags::NOSIGNAL)?;
    (&socket).read_exact(&mut [0; "cmd=attached\n".len()])?;
    Ok(socket)
}

/// A program that this rank starts must not be able to speak for it.
fn withhold(socket: Inherited) {
    let _ = fcntl_setfd(socket.file, FdFlags::CLOEXEC);
}

impl Pmi {
    /// Joins `matchwire run`, which listens at `name`.
    pub(super) fn attach(name: &str, inherited: Option<Inherited>) -> Result<Self> {
        match (dial(name, variable("PMI_RANK")?), inherited) {
            (Ok(socket), _) => {
                if let Some(inherited) = inherited {
                    withhold(inherited);
                }
                Self::join(socket, None)
            }
            (Err(_), Some(inherited)) => Self::inherit(inherited),
            (Err(cause), None) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                Err(Error::system("connect to the launcher", cause))
            }
            (Err(_), None) => Err(closed()),
        }
    }

    /// Joins over the socket that all the programs of this rank inherit.
    pub(super) fn inherit(inherited: Inherited) -> Result<Self> {
        let copy = inherited.file.try_clone_to_owned();
        let socket = copy.map_err(|cause| Error::system("copy the launcher's socket", cause))?;
        let socket = UnixStream::from(socket);
        if socket_type(&socket) != Ok(SocketType::STREAM) || getpeername(&socket).is_err() {
            return Err(closed());
        }
        if poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
        {
            return Err(failure(
                "the launcher has closed this rank's PMI connection, as `mpiexec` and \
                 `srun --mpi=pmi2` do when the rank's first program ends; start each program with \
                 a launcher of its own, or use `matchwire run` or `mpirun`",
            ));
        }
        // Launchers use `socketpair`. Any other socket may only have been given the same number.
        let is_pair = socket.peer_addr().is_ok_and(|address| address.is_unnamed())
            && socket.local_addr().is_ok_and(|address| address.is_unnamed());
        let pmi = Self::join(socket, (!is_pair || owner::is_nested()).then_some(GREETING))?;
        withhold(inherited);
        Ok(pmi)
    }

    /// A socket that gives no first answer within `patience` is taken not to be a launcher's.
    pub(super) fn join(socket: UnixStream, patience: Option<Duration>) -> Result<Self> {
        let mut pmi = Self {
            socket,
            is_closed: Mutex::new(false),
            rank: variable("PMI_RANK")?,
            size: variable("PMI_SIZE")?,
            store: String::new(),
            value_limit: 0,
        };
        let _ = pmi.socket.set_read_timeout(patience);
        let greeting = pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init");
        let _ = pmi.socket.set_read_timeout(None);
        greeting.map_err(|error| if patience.is_some() { closed() } else { error })?;
        let limit = pmi.ask("get_maxes", "maxes")?.require("vallen_max")?.parse();
        pmi.value_limit = limit.unwrap_or(0).clamp(64, MAX_VALUE);
        pmi.store = pmi.ask("get_my_kvsname", "my_kvsname")?.require("kvsname")?.to_owned();
        Ok(pmi)
    }

    fn tell(&self, request: &str) -> rustix::io::Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            rest = &rest[retry_on_intr(|| send(&self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    fn converse(&self, request: &str) -> Result<Reply> {
        let broken = |cause: &dyn fmt::Display| {
            failure(format_args!("the launcher did not answer PMI's {}: {cause}", command(request)))
        };
        let mut is_closed = self.is_closed.lock().unwrap_or_else(PoisonError::into_inner);
        // A later request would be taken for that of the rank's next program.
        if *is_closed {
            return Err(broken(&"this process has stopped listening to it"));
        }
        *is_closed = request == "finalize";
        self.tell(request).map_err(|cause| broken(&cause))?;
        // Nothing follows an answer, so the buffer swallows nothing.
        let mut reader = BufReader::new((&self.socket).take(MAX_LINE));
        let mut line = String::new();
        match reader.read_line(&mut line) {
            Ok(0) => Err(broken(&"it has ended")),
            Ok(_) => Ok(Reply(line)),
            Err(cause) => Err(broken(&cause)),
        }
    }

    fn ask(&self, request: &str, expected: &str) -> Result<Reply> {
        let reply = self.converse(request)?;
        let command = command(request);
        if reply.field("cmd") != Some(expected) || reply.is_refusal() {
            let why = reply.field("msg").unwrap_or("no reason given").replace('_', " ");
            return Err(failure(format_args!("the launcher refused PMI's {command}: {why}")));
        }
        Ok(reply)
    }
}

fn command(request: &str) -> &str {
    request.split(' ').next().unwrap_or_default()
}

fn with_loss(command: &str, lost: Option<u32>) -> String {
    lost.map_or(command.to_owned(), |rank| format!("{command} lost={rank}"))
}

impl Launcher for Pmi {
    fn rank_and_size(&self) -> (u32, u32) {
        (self.rank, self.size)
    }

    fn placement(&self) -> Result<Placement> {
        let reply =
            self.converse(&format!("get kvsname={} key=PMI_process_mapping", self.store))?;
        let map = reply.field("value").filter(|_| !reply.is_refusal());
        mapping::placement(map.unwrap_or_default(), self.rank, self.size)
    }

    fn key(&self) -> Result<Option<[u8; 32]>> {
        if !self.is_built_in() {
            return Ok(None);
        }
        let reply = self.ask(&format!("get kvsname={} key={JOB_KEY}", self.store), "get_result")?;
        let key = hex::FromHex::from_hex(reply.require("value")?);
        key.map(Some).map_err(|_| failure("the launcher damaged the job's key"))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let Self { store, rank, .. } = self;
        // The limit counts a terminating zero, and there must be room for the mark.
        let mut pieces = bytes.chunks((self.value_limit - 2) / 2).enumerate().peekable();
        while let Some((n, piece)) = pieces.next() {
            let mut value = hex::encode(piece);
            value.extend(pieces.peek().map(|_| CONTINUED));
            let request =
                format!("put kvsname={store} key=matchwire-{key}-{rank}-{n} value={value}");
            self.ask(&request, "put_result")?;
        }
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let mut digits = String::new();
        for n in 0..MAX_PIECES {
            let request = format!("get kvsname={} key=matchwire-{key}-{rank}-{n}", self.store);
            digits += self.ask(&request, "get_result")?.require("value")?;
            if !digits.ends_with(CONTINUED) {
                break;
            }
            digits.pop();
        }
        hex::decode(digits).map_err(|_| failure(format_args!("the launcher damaged the {key}")))
    }

    fn barrier(&self) -> Result<()> {
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    fn is_serial(&self) -> bool {
        true
    }

    fn is_built_in(&self) -> bool {
        self.store == BUILT_IN
    }

    fn note_closed(&self, first_lost: Option<u32>) {
        if self.is_built_in() {
            let _ = self.socket.set_read_timeout(Some(FAREWELL));
            // After a timeout its answer would be taken for that of the next request.
            if self.ask(&with_loss("closed", first_lost), "closed_ack").is_err() {
                *self.is_closed.lock().unwrap_or_else(PoisonError::into_inner) = true;
            }
            let _ = self.socket.set_read_timeout(None);
        }
    }

    fn note_failing(&self, first_lost: Option<u32>) {
        if self.is_built_in() {
            let _ = self.tell(&with_loss("failing", first_lost));
        }
    }

    fn abort(&self, code: u8) {
        // It has no answer, so it need not wait for a thread that is in a barrier.
        if self.tell(&format!("abort exitcode={code}")).is_ok() {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&LAST_WORDS));
        }
    }

    fn finalize(&self) {
        let _ = self.socket.set_read_timeout(Some(FAREWELL));
        let _ = self.ask("finalize", "finalize_ack");
    }
}
