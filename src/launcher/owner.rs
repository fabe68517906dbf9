//! Decides which of a rank's processes may join the job, since they all inherit its variables.
//!
//! A rank belongs to the outermost matchwire program in it, and a script may run one such program
//! after another. Whatever that program starts is a helper, which it marks through the environment
//! before `main`. While it is in the job it also holds a claim, which keeps out every other process.

#![allow(unsafe_code)]

use std::{
    env::var,
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    sync::LazyLock,
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    process::{Pid, geteuid, test_kill_process},
};

use super::{
    failure,
    offer::{Inherited, Offer},
    variables,
};
use crate::Result;

/// The id of the process that owns a rank, and then the ids of the ranks that it was offered.
pub const OWNER_VARIABLE: &str = "PMI_MATCHWIRE_OWNER";

/// The state of the process when this program was loaded.
struct Start {
    /// The inode of `PMI_FD`'s socket. Any socket that has the number later is the program's own.
    socket: Option<u64>,
    /// Present in a helper.
    owner: Option<Owner>,
    /// Whether a rank started this program's launcher, or passed on a socket that looks like one's.
    is_nested: bool,
}

struct Owner {
    pid: u32,
    rank_ids: Vec<String>,
}

static START: LazyLock<Start> = LazyLock::new(|| {
    let socket = Inherited::find();
    let owner = var(OWNER_VARIABLE).ok().and_then(|text| {
        let mut words = text.split(' ').map(str::to_owned);
        Some(Owner { pid: words.next()?.parse().ok()?, rank_ids: words.collect() })
    });
    // A program that replaces itself keeps its process, and its rank.
    let owner = owner.filter(|owner| owner.pid != std::process::id());
    let is_nested = owner.is_some();
    let owner = owner.filter(|owner| match Offer::all(socket).first() {
        Some(Offer::Pmi(socket)) if peer(socket.file).is_some_and(|pid| pid == owner.pid) => true,
        Some(offer) => owner.rank_ids.contains(&offer.rank_id()),
        None => true,
    });
    Start { socket: socket.map(|socket| socket.inode), owner, is_nested }
});

// SAFETY: the section holds the functions that the loader calls, and this one takes no argument.
#[unsafe(link_section = ".init_array")]
#[used]
#[cfg(not(miri))]
static AT_LOAD: extern "C" fn() = mark_helpers;

#[cfg_attr(miri, allow(dead_code))]
extern "C" fn mark_helpers() {
    let rank_ids: Vec<_> = offers().iter().map(Offer::rank_id).collect();
    if START.owner.is_none() && !rank_ids.is_empty() {
        let mark = format!("{} {}", std::process::id(), rank_ids.join(" "));
        matchwire_transport::set_variable_if_alone(OWNER_VARIABLE, &mark);
    }
}

pub(super) fn offers() -> Vec<Offer> {
    let inode = START.socket;
    Offer::all(Inherited::find().filter(|socket| Some(socket.inode) == inode))
}

pub(super) fn is_nested() -> bool {
    START.is_nested
}

/// Whether a program that is in a job started this one. It is an error if that program has not
/// joined, since it may then be a wrapper, and this one must not run as a job of one on every rank.
pub(super) fn is_helper() -> Result<bool> {
    let Some(Owner { pid, rank_ids }) = &START.owner else { return Ok(false) };
    let has_variables =
        ["PMI_FD", "PMIX_RANK"].iter().any(|name| var(name).is_ok()) || variables::are_set();
    if !has_variables || rank_ids.iter().any(|id| holder(id).is_some()) {
        return Ok(true);
    }
    Err(failure(format_args!(
        "this program was started by another matchwire program, pid {pid}, which owns the rank and \
         is not in its job; start a helper without PMI_FD, PMIX_RANK and RANK, to make it a job of one, \
         or unset {OWNER_VARIABLE} to hand the rank over"
    )))
}

/// An abstract socket that is named after a rank. The kernel frees the name however its holder ends.
pub(super) struct Claim {
    _socket: Option<UnixListener>,
}

impl Claim {
    /// Fails only if another process of this user is in the job as the same rank.
    pub(super) fn take(offer: &Offer) -> Result<Self> {
        let id = offer.rank_id();
        let address = SocketAddr::from_abstract_name(claim_name(&id));
        let socket = address.and_then(|address| UnixListener::bind_addr(&address)).ok();
        match socket.is_none().then(|| holder(&id)).flatten() {
            Some(holder) => Err(failure(format_args!(
                "{holder} is in the job as this rank already, and a rank's programs must run one \
                 after another; `Builder::open` gives an endpoint outside the job"
            ))),
            None => Ok(Self { _socket: socket }),
        }
    }
}

fn claim_name(rank_id: &str) -> String {
    format!("matchwire-rank-{rank_id}")
}

/// Names the process that has claimed a rank. One that has ended does not count, although a child
/// that it forked may still have the socket.
fn holder(rank_id: &str) -> Option<String> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    let address = SocketAddrUnix::new_abstract_name(claim_name(rank_id).as_bytes()).ok()?;
    match connect(&socket, &address) {
        // The holder never accepts, so enough helpers fill its backlog.
        Err(Errno::AGAIN) => return Some("another process".to_owned()),
        outcome => outcome.ok()?,
    }
    let pid = peer(&socket)?;
    let has_ended = Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid).is_err());
    (!has_ended).then(|| format!("pid {pid}"))
}

/// The process that made a Unix socket's other end, if it is of this user. Its id is 0 if it is
/// outside this process's namespace.
pub(super) fn peer(socket: impl AsFd) -> Option<u32> {
    let credentials = getsockopt(&socket, PeerCredentials).ok()?;
    (credentials.uid() == geteuid().as_raw()).then_some(credentials.pid() as u32)
}
