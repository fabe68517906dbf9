//! The system calls on a link's socket that touch a program's buffers, or ask the kernel about TCP.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use matchwire_transport::{Bytes, Payload, Room, wireup::Stream};
use rustix::{
    io::{Errno, Result},
    net::sockopt,
};

fn iovec(bytes: Bytes) -> libc::iovec {
    libc::iovec { iov_base: bytes.ptr.cast(), iov_len: bytes.len }
}

/// Makes the system call `sendmsg` or `recvmsg`. A peer may change a program's buffer, so no slice of one is made.
///
/// # Safety
///
/// The pieces must be readable for the first, and writable for the second.
unsafe fn transfer(
    call: libc::c_long,
    stream: &Stream,
    pieces: &mut [libc::iovec],
) -> Result<usize> {
    // SAFETY: a message with no name and no control data is all zeros. The caller vouches for the pieces.
    let count = unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        message.msg_iov = pieces.as_mut_ptr();
        message.msg_iovlen = pieces.len() as _;
        libc::syscall(call, stream.as_fd().as_raw_fd(), &raw mut message, libc::MSG_NOSIGNAL)
    };
    usize::try_from(count)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Writes as much of `first` and then `second` as the socket takes.
pub(crate) fn gather(stream: &Stream, first: &[u8], second: Payload<'_>) -> Result<usize> {
    // SAFETY: both are readable.
    unsafe {
        transfer(libc::SYS_sendmsg, stream, &mut [iovec(Bytes::of(first)), iovec(second.bytes())])
    }
}

/// Fills `first` and then `second` with what has arrived.
pub(crate) fn scatter(stream: &Stream, first: Room<'_>, second: &mut [u8]) -> Result<usize> {
    // SAFETY: both are writable.
    unsafe {
        transfer(
            libc::SYS_recvmsg,
            stream,
            &mut [iovec(first.bytes()), iovec(Room::from(second).bytes())],
        )
    }
}

/// The bytes that have been written, and that the peer's machine has not acknowledged (`SIOCOUTQ`).
pub(crate) fn unacknowledged(stream: &Stream) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: the request stores one `int`.
    unsafe { libc::ioctl(stream.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count as u64
}

/// Keeps retransmissions and the probes of a closed window, which otherwise grow two minutes apart, within `pause` of each other. Linux
/// has `TCP_RTO_MAX_MS` from 6.15.
pub(crate) fn limit_backoff(stream: &Stream, pause: Duration) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let millis = pause.as_millis().clamp(1000, 120_000) as libc::c_int;
    let len = size_of_val(&millis) as libc::socklen_t;
    // SAFETY: the option is one `int`.
    unsafe {
        libc::setsockopt(
            stream.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const millis).cast(),
            len,
        )
    };
}

/// A spell in which the peer's machine has acknowledged nothing.
pub(crate) struct Silence {
    pub(crate) length: Duration,
    /// How long ago data was last sent again, unless the window is closed.
    pub(crate) last_try: Duration,
}

/// That spell, if a retransmission or a probe awaits its answer.
///
/// `TCP_USER_TIMEOUT` would also end the connection with a peer that has only stopped reading, whose machine
/// goes on answering the probes of its closed window.
pub(crate) fn silence(stream: &Stream) -> Option<Silence> {
    // Linux ignores a probe that comes within half a second of the last that it answered
    // (`tcp_invalid_ratelimit`). The next comes after twice that pause, so a shorter spell shows nothing.
    const IGNORED_PROBE_MILLIS: u32 = 2000;
    let info = info(stream);
    let (length, last_try) = match info.tcpi_last_ack_recv {
        length if info.tcpi_retransmits > 0 => (length, info.tcpi_last_data_sent),
        _ if info.tcpi_probes == 0 => return None,
        ..IGNORED_PROBE_MILLIS => (0, 0),
        length => (length, 0),
    };
    Some(Silence {
        length: Duration::from_millis(length.into()),
        last_try: Duration::from_millis(last_try.into()),
    })
}

/// Takes a connection with a near peer off BBR. That paces its packets with timers so as to keep queues short on a long
/// path, and on a short one the timers cost a tenth or more of the speed. Any user may choose Reno.
pub(crate) fn spare_pacing(stream: &Stream) {
    const NEAR: Duration = Duration::from_micros(200);
    let is_paced = sockopt::tcp_congestion(stream).is_ok_and(|name| name.starts_with("bbr"));
    if is_paced && Duration::from_micros(info(stream).tcpi_min_rtt.into()) < NEAR {
        let _ = sockopt::set_tcp_congestion(stream, "reno");
    }
}

fn info(stream: &Stream) -> libc::tcp_info {
    // SAFETY: the structure is plain numbers, of which the call fills at most `len` bytes.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(
            stream.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}
