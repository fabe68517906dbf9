//! Sets the kernel's keepalive on an endpoint's TCP connections, so that its probes a second have a bound.
//!
//! A probe tests a machine, and not a process. So one connection with each machine, its *sentinel*, is probed
//! often, and the others the more seldom the more there are. When one finds its machine silent, all are probed.

use std::{
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use rustix::{io::Result, net::sockopt};

/// The most probes a second that sentinels get, and the most that the other connections get.
const PROBES: usize = 16;
/// The most that the kernel takes for `TCP_KEEPCNT`, and for `TCP_KEEPIDLE`.
const MOST_PROBES: u64 = 127;
const LONGEST_IDLE: u64 = 32767;

/// Has the kernel probe an idle connection at most every `pause` seconds, and end it once its probes have gone
/// unanswered for nine tenths of `keepalive`. A process that is only stopped does not count, since its kernel answers.
///
/// The kernel sends no probe while data is unacknowledged. With `limits_data`, that wait ends as late.
pub(super) fn set(
    socket: BorrowedFd<'_>,
    keepalive: Duration,
    pause: u64,
    limits_data: bool,
) -> Result<()> {
    let shortest = (keepalive.as_secs() / 10).max(1);
    let probing = keepalive.as_secs().saturating_sub(shortest).max(1);
    let interval = probing.div_ceil(MOST_PROBES);
    let idle = pause.clamp(shortest, LONGEST_IDLE);
    let patience = keepalive + Duration::from_secs(idle - shortest);
    sockopt::set_tcp_user_timeout(
        socket,
        if limits_data { patience.as_millis() as u32 } else { 0 },
    )?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(socket, (probing / interval) as u32)
}

/// A connection's own address and its peer's.
type Ends = (Option<IpAddr>, Option<IpAddr>);

struct Member {
    socket: Arc<OwnedFd>,
    limits_data: bool,
    pause: u64,
    /// Until when it does without that limit, since its pause has been shortened.
    unsettled_until: Option<Instant>,
}

/// The seconds between the probes of one connection.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Pauses {
    sentinel: u64,
    other: u64,
}

struct State {
    /// The first of each is the sentinel.
    machines: HashMap<Ends, Vec<Member>>,
    count: usize,
    pauses: Pauses,
    keepalive: Duration,
    /// When a member that is unsettled is next looked for.
    next_settling: Option<Instant>,
}

/// The pause that keeps `count` connections within the bound. It changes seldom, since each change visits them all.
fn pause_for(count: usize, current: u64) -> u64 {
    let needed = count.div_ceil(PROBES).next_power_of_two() as u64;
    if needed > current || 4 * needed <= current || needed == 1 { needed } else { current }
}

impl State {
    /// Gives a member its pause, which `is_urgent` makes the shortest for a while. It fails only if that has ended.
    fn apply(&mut self, ends: Ends, place: usize, is_urgent: bool) {
        let Some(members) = self.machines.get_mut(&ends) else { return };
        let member = &mut members[place];
        let usual = if place == 0 { self.pauses.sentinel } else { self.pauses.other };
        let pause = if is_urgent { 1 } else { usual };
        // The kernel counts the limit from the last packet, so a shorter one could leave an idle member one probe.
        if pause < std::mem::replace(&mut member.pause, pause) {
            let until = Instant::now() + 2 * self.keepalive;
            member.unsettled_until = Some(until);
            self.next_settling.get_or_insert(until);
        }
        let limits_data = member.limits_data && member.unsettled_until.is_none();
        let _ = set(member.socket.as_fd(), self.keepalive, pause, limits_data);
    }

    fn places(&self) -> Vec<(Ends, usize)> {
        let of_machine = |(&ends, members): (&Ends, &Vec<Member>)| {
            (0..members.len()).map(move |place| (ends, place))
        };
        self.machines.iter().flat_map(of_machine).collect()
    }

    fn adapt(&mut self) {
        let pauses = Pauses {
            sentinel: pause_for(self.machines.len(), self.pauses.sentinel),
            other: pause_for(self.count, self.pauses.other),
        };
        if std::mem::replace(&mut self.pauses, pauses) != pauses {
            for (ends, place) in self.places() {
                self.apply(ends, place, false);
            }
        }
    }

    fn find(&mut self, ends: Ends, socket: RawFd) -> Option<(&mut Vec<Member>, usize)> {
        let members = self.machines.get_mut(&ends)?;
        let place = members.iter().position(|member| member.socket.as_raw_fd() == socket)?;
        Some((members, place))
    }
}

/// The TCP connections of one endpoint's links.
#[derive(Clone)]
pub(super) struct Keepalives(Arc<Mutex<State>>);

impl Keepalives {
    pub(super) fn new(keepalive: Duration) -> Self {
        let pauses = Pauses { sentinel: 1, other: 1 };
        Self(Arc::new(Mutex::new(State {
            machines: HashMap::new(),
            count: 0,
            pauses,
            keepalive,
            next_settling: None,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives their usual settings to the members whose pauses were shortened a while ago.
    pub(super) fn settle(&self, now: Instant) {
        let state = &mut *self.lock();
        if state.next_settling.take_if(|due| *due <= now).is_none() {
            return;
        }
        for (ends, place) in state.places() {
            let until = &mut state.machines.get_mut(&ends).expect("it has been listed")[place]
                .unsettled_until;
            if until.take_if(|until| *until <= now).is_some() {
                state.apply(ends, place, false);
            } else if until.is_some() {
                state.next_settling = Some(now + state.keepalive);
            }
        }
    }

    pub(super) fn add(&self, socket: &Arc<OwnedFd>, ends: Ends) -> Membership {
        let mut state = self.lock();
        let members = state.machines.entry(ends).or_default();
        let place = members.len();
        members.push(Member {
            socket: socket.clone(),
            limits_data: true,
            pause: 1,
            unsettled_until: None,
        });
        state.count += 1;
        state.adapt();
        state.apply(ends, place, false);
        Membership { all: self.clone(), ends, socket: socket.as_raw_fd() }
    }
}

/// One connection's place among them, which it leaves when this is dropped.
pub(super) struct Membership {
    all: Keepalives,
    ends: Ends,
    socket: RawFd,
}

impl Membership {
    /// Lets data stay unacknowledged for any time.
    pub(super) fn lift_data_limit(&self) {
        let mut state = self.all.lock();
        if let Some((members, place)) = state.find(self.ends, self.socket) {
            members[place].limits_data = false;
            state.apply(self.ends, place, false);
        }
    }

    /// Has every connection with this one's machine probed now.
    pub(super) fn note_silence(&self) {
        let mut state = self.all.lock();
        for place in 0..state.machines[&self.ends].len() {
            state.apply(self.ends, place, true);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = self.all.lock();
        let Some((members, place)) = state.find(self.ends, self.socket) else { return };
        members.remove(place);
        if members.is_empty() {
            state.machines.remove(&self.ends);
        } else if place == 0 {
            state.apply(self.ends, 0, false);
        }
        state.count -= 1;
        state.adapt();
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketType, socket};

    use super::*;

    fn pause(socket: &OwnedFd) -> f64 {
        sockopt::tcp_keepidle(socket).unwrap().as_secs_f64()
    }

    /// Sockets that are never connected stand in for connections with `machines` machines.
    fn join(all: &Keepalives, count: u32, machines: u32) -> Vec<(Membership, Arc<OwnedFd>)> {
        let one = |number: u32| {
            let socket = Arc::new(socket(AddressFamily::INET, SocketType::STREAM, None).unwrap());
            (all.add(&socket, (None, Some((number % machines).to_be_bytes().into()))), socket)
        };
        (0..count).map(one).collect()
    }

    #[test]
    fn probes_a_second_do_not_grow_with_connections_or_machines() {
        for (count, machines) in [(8, 2), (60, 3), (600, 3), (600, 600)] {
            let sockets = join(&Keepalives::new(Duration::from_secs(10)), count, machines);
            let rate: f64 = sockets.iter().map(|(_, socket)| 1.0 / pause(socket)).sum();
            assert!(rate <= 2.0 * PROBES as f64, "{rate} for {count} with {machines}");
        }
    }

    #[test]
    fn each_machine_keeps_a_sentinel_whose_silence_has_the_others_probed() {
        let all = Keepalives::new(Duration::from_secs(10));
        let mut sockets = join(&all, 100, 2);
        let prompt = |sockets: &[(Membership, Arc<OwnedFd>)]| {
            sockets.iter().filter(|(_, socket)| pause(socket) == 1.0).count()
        };
        assert_eq!(prompt(&sockets), 2);
        sockets.drain(..4);
        assert_eq!(prompt(&sockets), 2);
        sockets[0].0.note_silence();
        assert_eq!(prompt(&sockets), 48 + 1);
        let limit = |socket: &OwnedFd| sockopt::tcp_user_timeout(socket).unwrap();
        assert_eq!(limit(&sockets[0].1), 0);
        all.settle(Instant::now() + Duration::from_secs(60));
        assert_eq!((prompt(&sockets), limit(&sockets[0].1)), (2, 10_000));
        sockets.truncate(10);
        assert_eq!(prompt(&sockets), 10);
    }
}
