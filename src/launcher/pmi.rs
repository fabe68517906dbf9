//! A client of PMI-1, the line protocol through which a launcher tells ranks about each other.

use std::{
    fmt,
    io::{BufRead, BufReader, Read},
    os::{
        fd::{BorrowedFd, RawFd},
        unix::net::UnixStream,
    },
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use matchwire_core::setup::{Directory, MAX_RANKS};
use rustix::{
    io::{FdFlags, fcntl_setfd, retry_on_intr},
    net::{SendFlags, send, sockopt::socket_type},
};

use crate::{Address, Error, ErrorKind, Result};

const MAX_LINE: u64 = 1 << 16;
/// The most values that one entry is split into.
const MAX_PIECES: usize = 256;
/// Ends a value that continues under the next key. It is not a hexadecimal digit.
const CONTINUED: char = '+';
/// A launcher that takes longer than this to acknowledge the end of a rank is not waited for.
const FAREWELL: Duration = Duration::from_secs(5);

static JOINED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_offered() -> bool {
    std::env::var_os("PMI_FD").is_some()
}

fn failure(text: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Launcher, text)
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    text.trim().parse().map_err(|_| failure(format_args!("the launcher set {name} to {text:?}")))
}

pub(crate) struct Pmi {
    socket: BufReader<UnixStream>,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    store: String,
    value_limit: usize,
}

/// A line of `key=value` fields.
struct Reply(String);

impl Reply {
    fn field(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    fn require(&self, key: &str) -> Result<&str> {
        self.field(key).ok_or_else(|| failure(format_args!("the launcher's answer has no {key}")))
    }
}

/// This process's own copy of the launcher's socket.
#[allow(unsafe_code)]
fn inherit(number: RawFd) -> Result<UnixStream> {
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
    /// Greets the launcher, if there is one.
    pub(crate) fn join() -> Result<Option<Self>> {
        if !is_offered() {
            return Ok(None);
        }
        let (number, rank, size) =
            (variable::<u16>("PMI_FD")?, variable("PMI_RANK")?, variable("PMI_SIZE")?);
        if rank >= size || size > MAX_RANKS {
            return Err(failure(format_args!(
                "the launcher made this rank {rank} of {size}, and a job has 1 to {MAX_RANKS} ranks"
            )));
        }
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(failure(
                "this process has joined its job already; `Builder::open` makes more endpoints",
            ));
        }
        let socket = BufReader::new(inherit(number.into())?);
        let mut pmi = Self { socket, rank, size, store: String::new(), value_limit: 0 };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let limit = pmi.ask("get_maxes", "maxes")?.require("vallen_max")?.parse();
        pmi.value_limit = limit.unwrap_or(0).max(64);
        pmi.store = pmi.ask("get_my_kvsname", "my_kvsname")?.require("kvsname")?.to_owned();
        Ok(Some(pmi))
    }

    fn ask(&mut self, request: &str, expected: &str) -> Result<Reply> {
        let command = request.split(' ').next().unwrap_or_default();
        let broken = |cause: &dyn fmt::Display| {
            failure(format_args!("the launcher did not answer PMI's {command}: {cause}"))
        };
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            let sent = retry_on_intr(|| send(self.socket.get_ref(), rest, SendFlags::NOSIGNAL));
            rest = &rest[sent.map_err(|cause| broken(&cause))?..];
        }
        let mut reply = Reply(String::new());
        let read = (&mut self.socket).take(MAX_LINE).read_line(&mut reply.0);
        if read.map_err(|cause| broken(&cause))? == 0 {
            return Err(broken(&"it has ended"));
        }
        if reply.field("cmd") != Some(expected) || reply.field("rc").is_some_and(|rc| rc != "0") {
            let why = reply.field("msg").unwrap_or("no reason given").replace('_', " ");
            return Err(failure(format_args!("the launcher refused PMI's {command}: {why}")));
        }
        Ok(reply)
    }

    fn put(&mut self, key: &str, bytes: &[u8]) -> Result<()> {
        // The limit counts a terminating zero, and there must be room for the mark.
        let mut pieces = bytes.chunks((self.value_limit - 2) / 2).enumerate().peekable();
        while let Some((n, piece)) = pieces.next() {
            let mut value = hex::encode(piece);
            value.extend(pieces.peek().map(|_| CONTINUED));
            let request =
                format!("put kvsname={} key=matchwire-{key}-{n} value={value}", self.store);
            self.ask(&request, "put_result")?;
        }
        Ok(())
    }

    fn get(&mut self, key: &str) -> Result<Vec<u8>> {
        let mut digits = String::new();
        for n in 0..MAX_PIECES {
            let request = format!("get kvsname={} key=matchwire-{key}-{n}", self.store);
            digits += self.ask(&request, "get_result")?.require("value")?;
            if !digits.ends_with(CONTINUED) {
                break;
            }
            digits.pop();
        }
        hex::decode(digits).map_err(|_| failure(format_args!("the launcher damaged the {key}")))
    }

    fn barrier(&mut self) -> Result<()> {
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    /// Whether the launcher's map has a node besides the first, or it has no map. Each block of the
    /// map is `(first node, nodes, ranks on each)`.
    pub(crate) fn spans_nodes(&mut self) -> bool {
        let reply =
            self.ask(&format!("get kvsname={} key=PMI_process_mapping", self.store), "get_result");
        let map = reply.as_ref().ok().and_then(|reply| reply.field("value")).unwrap_or_default();
        let blocks: Vec<_> = map.split('(').skip(2).collect();
        blocks.is_empty() || blocks.iter().any(|block| !block.starts_with("0,1,"))
    }

    /// What rank 0 proposed.
    pub(crate) fn agree_on<const N: usize>(&mut self, proposal: [u8; N]) -> Result<[u8; N]> {
        if self.rank == 0 {
            self.put("seed", &proposal)?;
        }
        self.barrier()?;
        self.get("seed")?.try_into().map_err(|_| failure("the launcher damaged the seed"))
    }
}

impl Directory for Pmi {
    fn publish(&mut self, address: &Address) -> Result<()> {
        self.put(&format!("address-{}", self.rank), &address.to_bytes())?;
        self.barrier()
    }

    fn lookup(&mut self, rank: u32) -> Result<Address> {
        Address::from_bytes(&self.get(&format!("address-{rank}"))?)
    }
}

impl Drop for Pmi {
    fn drop(&mut self) {
        let _ = self.socket.get_ref().set_read_timeout(Some(FAREWELL));
        let _ = self.ask("finalize", "finalize_ack");
    }
}
