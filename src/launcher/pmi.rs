//! A client of PMI-1, the line protocol through which a launcher tells ranks about each other.

use std::{
    fmt,
    io::{BufRead, BufReader, Read},
    os::{
        fd::{BorrowedFd, RawFd},
        unix::net::UnixStream,
    },
    str::FromStr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{FdFlags, fcntl_setfd, retry_on_intr},
    net::{SendFlags, send, sockopt::socket_type},
};

use super::{Launcher, Placement, failure, mapping};
use crate::{Error, Result};

const MAX_LINE: u64 = 1 << 16;
/// Slurm reads a request in one piece of at most 1,024 bytes, although it allows a value as many.
/// This leaves room for the longest key and name of a store.
const MAX_VALUE: usize = 640;
/// The most values that one entry is split into.
const MAX_PIECES: usize = 256;
/// Ends a value that continues under the next key. It is not a hexadecimal digit.
const CONTINUED: char = '+';
/// A launcher that takes longer than this to acknowledge the end of a rank is not waited for.
const FAREWELL: Duration = Duration::from_secs(5);
/// How long a launcher has to act on an abort, before the rank's exit gives it other news.
const LAST_WORDS: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// What `matchwire run` calls its store.
const BUILT_IN: &str = "matchwire";

pub(super) fn is_offered() -> bool {
    std::env::var_os("PMI_FD").is_some()
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    text.trim().parse().map_err(|_| failure(format_args!("the launcher set {name} to {text:?}")))
}

pub(super) struct Pmi {
    socket: UnixStream,
    /// Held from a request until its answer, since the protocol allows one at a time.
    exchange: Mutex<()>,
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

/// This process's own copy of the launcher's socket.
#[allow(unsafe_code)]
pub(super) fn inherit() -> Result<UnixStream> {
    let number = RawFd::from(variable::<u16>("PMI_FD")?);
    let stale = |cause| {
        failure(format_args!(
            "PMI_FD is {number}, which is not a launcher's socket ({cause}); \
             unset it in a program that a rank starts"
        ))
    };
    // SAFETY: the launcher left this descriptor open for this purpose. It is not closed here, and if
    // it is not open then each call fails.
    let inherited = unsafe { BorrowedFd::borrow_raw(number) };
    socket_type(inherited).map_err(stale)?;
    // A program that this rank starts must not be able to speak for it.
    fcntl_setfd(inherited, FdFlags::CLOEXEC).map_err(stale)?;
    let copy = inherited.try_clone_to_owned();
    Ok(copy.map_err(|cause| Error::system("copy the launcher's socket", cause))?.into())
}

impl Pmi {
    pub(super) fn join(socket: UnixStream) -> Result<Self> {
        let (rank, size) = (variable("PMI_RANK")?, variable("PMI_SIZE")?);
        let (exchange, store) = Default::default();
        let mut pmi = Self { socket, exchange, rank, size, store, value_limit: 0 };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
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
        let _turn = self.exchange.lock().unwrap_or_else(PoisonError::into_inner);
        self.tell(request).map_err(|cause| broken(&cause))?;
        // Nothing follows an answer, so the buffer swallows nothing.
        let (mut reader, mut line) = (BufReader::new((&self.socket).take(MAX_LINE)), String::new());
        match reader.read_line(&mut line) {
            Ok(0) => Err(broken(&"it has ended")),
            Ok(_) => Ok(Reply(line)),
            Err(cause) => Err(broken(&cause)),
        }
    }

    fn ask(&self, request: &str, expected: &str) -> Result<Reply> {
        let (reply, command) = (self.converse(request)?, command(request));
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

    fn note_closed(&self) {
        if self.is_built_in() {
            let _ = self.socket.set_read_timeout(Some(FAREWELL));
            // After a timeout its answer would be taken for that of the next request.
            if self.ask("closed", "closed_ack").is_err() {
                let _ = self.socket.shutdown(std::net::Shutdown::Read);
            }
            let _ = self.socket.set_read_timeout(None);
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
