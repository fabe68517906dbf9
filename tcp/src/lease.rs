//! Who watches the sockets: the program while it uses them, and otherwise the control thread.
//!
//! Each use renews the program's lease, by putting off a timer. So the control thread sleeps through busy traffic,
//! and takes over soon after the program has gone away to compute, or its TCP peers have gone quiet.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use matchwire_transport::{Error, Result, wireup::EventFd, with_descriptor};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// The lease of a program that has lately had frames held, which bounds how long they are.
const SHORT_LEASE: Duration = Duration::from_micros(500);
/// The lease of a program that has not lately had frames held. In a virtual machine, renewing a lease takes as long as
/// sending a message.
const LEASE: Duration = Duration::from_millis(2);

/// What either thread uses without the lock.
pub(crate) struct Signals {
    /// Whether the program should poll. While it need not, that costs it no system call.
    is_wanted: AtomicBool,
    /// Wakes the program.
    pub(crate) event_fd: EventFd,
    timer: OwnedFd,
}

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = with_descriptor(|| timerfd_create(TimerfdClockId::Monotonic, flags));
        let timer = timer.map_err(|cause| Error::system("create a timer", cause))?;
        Ok(Self { is_wanted: false.into(), event_fd: EventFd::new()?, timer })
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::Acquire)
    }

    pub(crate) fn set_wanted(&self, is_wanted: bool) {
        self.is_wanted.store(is_wanted, Ordering::Release);
    }

    pub(crate) fn wake_program(&self) {
        self.set_wanted(true);
        self.event_fd.raise();
    }

    /// It is readable when the lease may have run out.
    pub(crate) fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    /// A time of zero stops the timer.
    fn set_timer(&self, time: Duration) {
        let it_value = Timespec::try_from(time).unwrap_or_default();
        let _ = timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: Timespec::default(), it_value },
        );
    }
}

#[derive(Default)]
pub(crate) struct SocketLease {
    /// Absent while the control thread watches.
    ends: Option<Instant>,
    length: Duration,
    /// How many polls there had been when it was last renewed.
    polls: u64,
    /// Whether a frame has been held since then.
    has_held: bool,
}

impl SocketLease {
    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        self.ends.is_some()
    }

    /// Notes a use by the program, which may be that it `holds` a frame. Returns whether that has renewed the lease.
    /// A program that only sends is not reading, so its lease runs out.
    #[inline]
    pub(crate) fn renew(
        &mut self,
        signals: &Signals,
        now: Instant,
        polls: u64,
        holds: bool,
    ) -> bool {
        self.has_held |= holds;
        let is_due =
            self.ends.is_none_or(|ends| ends < now + self.length / 2 && polls != self.polls);
        if is_due || holds && self.length > SHORT_LEASE {
            let length = if self.has_held { SHORT_LEASE } else { LEASE };
            *self = Self { ends: Some(now + length), length, polls, has_held: holds };
            signals.set_timer(length);
            signals.set_wanted(true);
        }
        is_due
    }

    /// Ends the lease if it has run out, and returns whether it has.
    pub(crate) fn expire(&mut self, signals: &Signals, now: Instant) -> bool {
        let has_expired = self.ends.take_if(|ends| *ends <= now).is_some();
        if has_expired {
            signals.set_timer(Duration::ZERO);
        }
        has_expired
    }
}
