//! How the ranks of one machine learn their root's port and a random secret: from an abstract Unix
//! socket, at which the kernel vouches for each side's user.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Instant,
};

use matchwire_transport::{random, wireup::Secret};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    net::{
        AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, send,
        socket_with,
    },
    process::geteuid,
};

use super::{MOMENT, Meeting, Party, Place, SUSPICIOUS, TICK, await_readable, within};
use crate::{
    Error, Result,
    launcher::{failure, say},
    settings::Values,
};

/// The most callers that are answered before the root does anything else.
const BATCH: usize = 64;

type Salt = [u8; 32];

pub(super) struct LocalSocket {
    listener: UnixListener,
    salt: Salt,
    /// With a secret of the user's, the handshake decides who may join.
    admits_anyone: bool,
}

fn is_same_user(socket: &UnixStream) -> bool {
    getsockopt(socket, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

impl Meeting {
    /// The meeting of ranks that are all on this machine. `job` tells them from those of any other job here.
    pub(crate) fn on_this_machine(job: &str, rank: u32, size: u32, values: Values) -> Result<Self> {
        let since = Instant::now();
        let admits_anyone = values.secret.is_some();
        let user = if admits_anyone { "any".to_owned() } else { geteuid().as_raw().to_string() };
        let address = SocketAddr::from_abstract_name(format!("matchwire-join-{user}-{job}"));
        let address = address.map_err(|cause| Error::system("name a socket", cause))?;
        let local = (rank == 0).then(|| LocalSocket::open(&address, admits_anyone)).transpose()?;
        let (port, salt) = match &local {
            Some(local) => (values.join_port.unwrap_or(0), local.salt),
            None => await_root(&address, rank, &values)?,
        };
        let secret = values.secret.clone().unwrap_or_else(|| Secret::new(&salt));
        let meeting =
            Self::new(Party::Ranks, Place::loopback(port), rank, size, &secret, &salt, values);
        Ok(Self { local, since, ..meeting })
    }
}

fn await_root(address: &SocketAddr, rank: u32, values: &Values) -> Result<(u16, Salt)> {
    let since = Instant::now();
    let mut has_said = false;
    loop {
        if let Ok(found) = ask_root(address, values) {
            return Ok(found);
        }
        if since.elapsed() >= values.join_timeout {
            return Err(failure(format_args!(
                "rank 0 did not join on this machine {}; it must be started with the same \
                 MASTER_ADDR, MASTER_PORT and MATCHWIRE_SECRET, or without a secret by the same user",
                within(values.join_timeout)
            )));
        }
        if since.elapsed() >= SUSPICIOUS && !std::mem::replace(&mut has_said, true) {
            say(format_args!("rank {rank} is waiting for rank 0 on this machine"));
        }
        std::thread::sleep(TICK);
    }
}

fn ask_root(address: &SocketAddr, values: &Values) -> io::Result<(u16, Salt)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // A blocking call would wait without a bound for a listener whose queue is full.
    connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(address.as_abstract_name().unwrap_or_default())?,
    )?;
    let mut socket = UnixStream::from(socket);
    if values.secret.is_none() && !is_same_user(&socket) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    await_readable(&[socket.as_fd()], Some(MOMENT));
    let mut port = [0; 2];
    let mut salt = Salt::default();
    socket.read_exact(&mut port)?;
    socket.read_exact(&mut salt)?;
    Ok((u16::from_le_bytes(port), salt))
}

impl LocalSocket {
    fn open(address: &SocketAddr, admits_anyone: bool) -> Result<Self> {
        let listener = UnixListener::bind_addr(address).map_err(|cause| {
            failure(format_args!(
                "cannot listen for the other ranks: {cause}; another job on this machine may have \
                 the same MASTER_PORT"
            ))
        })?;
        listener.set_nonblocking(true).map_err(|cause| Error::system("set up a socket", cause))?;
        Ok(Self { listener, salt: random()?, admits_anyone })
    }

    /// Answers those who are waiting.
    pub(super) fn serve(&self, port: u16) {
        for socket in self.listener.incoming().take(BATCH).map_while(io::Result::ok) {
            if self.admits_anyone || is_same_user(&socket) {
                let answer = [&port.to_le_bytes()[..], &self.salt].concat();
                let _ = send(&socket, &answer, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            }
        }
    }
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
