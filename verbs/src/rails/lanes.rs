//! A link's own lanes: which QP a transfer takes, and what becomes of those on a lane that fails.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use matchwire_transport::{Room, log};

use super::{LaneEvent, LaneOrder, Rails, Reach, Shares, Work, lane::Lane};
use crate::sys;

/// How long the peer's control thread has to answer for a lane.
const DIALLING: Duration = Duration::from_secs(3);
/// How long a rail is left alone once it has failed. That doubles with each failure in a row, six times at most.
const REST: Duration = Duration::from_secs(2);
/// After this, no packet of a QP that has been destroyed is still in the network. It is a lane's ACK timeout,
/// which a packet's life must stay within.
const PACKET_LIFE: Duration = Duration::from_millis(150);
/// The most transfers under way on a rail, of those that could have taken another.
const WINDOW: usize = 8;
/// The most `MultiRailMr`s of a peer's whose rkeys are remembered.
const KNOWN_REGIONS: usize = 4096;

enum State {
    /// It is dialled when it is next wanted, but not before this.
    Down(Instant),
    Dialling(Instant),
    Probing(Box<Lane>),
    Up(Box<Lane>),
}

struct Slot {
    state: State,
    failures: u32,
}

/// Where a transfer goes.
#[derive(Clone, Copy)]
pub(crate) enum Route {
    Main,
    /// With the rkey there.
    Lane(usize, u32),
    /// Nowhere for now.
    Wait,
    /// It is fragile, and has no lane.
    Fail,
}

/// What the data path must do about a transfer.
pub(crate) enum Outcome {
    Completed(Work),
    Failed(Work),
}

pub(crate) struct Lanes {
    slots: Vec<Slot>,
    /// By a `MultiRailMr`'s serial number: the peer's rails, each with its rkey. It is empty until the answer has come.
    keys: HashMap<u32, Vec<(u8, u32)>>,
    shares: Shares,
    main_speed: u64,
    /// The numbers of the WRs that follow long transfers on the main QP.
    pub(crate) on_main: VecDeque<u64>,
    /// The transfers of lanes that have failed, each with the time from which it can be dealt with.
    broken: VecDeque<(Instant, Work)>,
    /// The transfers of failed lanes that are to be posted again, on the main QP.
    pub(crate) retries: VecDeque<Work>,
    /// Whether the link's next WR must wait until the lanes are idle.
    pub(crate) must_drain: bool,
    /// No transfer takes a lane by choice until the main QP has completed this many WRs.
    pub(crate) main_until: u64,
    /// For the control thread.
    pub(crate) orders: Vec<LaneOrder>,
}

impl Lanes {
    pub(crate) fn new(rails: &Rails, main_until: u64) -> Self {
        let now = Instant::now();
        Self {
            slots: (0..rails.count())
                .map(|_| Slot { state: State::Down(now), failures: 0 })
                .collect(),
            keys: HashMap::new(),
            shares: Shares::default(),
            main_speed: rails.speed(0),
            on_main: VecDeque::new(),
            broken: VecDeque::new(),
            retries: VecDeque::new(),
            must_drain: false,
            main_until,
            orders: Vec::new(),
        }
    }

    fn up(&self, number: usize) -> Option<&Lane> {
        if let State::Up(lane) = &self.slots.get(number)?.state { Some(lane) } else { None }
    }

    /// Whether any transfer has yet to end.
    pub(crate) fn is_busy(&self) -> bool {
        let mut lanes = (0..self.slots.len()).filter_map(|number| self.up(number));
        !self.broken.is_empty()
            || !self.retries.is_empty()
            || lanes.any(|lane| !lane.posted.is_empty())
    }

    /// Whether they must be polled.
    pub(crate) fn is_active(&self) -> bool {
        self.is_busy()
            || self
                .slots
                .iter()
                .any(|slot| matches!(slot.state, State::Dialling(_) | State::Probing(_)))
    }

    /// Dials a lane if it is down and has had its rest.
    fn want(&mut self, number: usize) {
        if let Some(Slot { state, .. }) = self.slots.get_mut(number)
            && matches!(*state, State::Down(until) if until <= Instant::now())
        {
            *state = State::Dialling(Instant::now());
            self.orders.push(LaneOrder::Dial(number));
        }
    }

    /// The rkey with which a further lane reaches some memory, if it is up and that is known.
    fn rkey_on(&self, number: usize, rkey: u64) -> Option<u32> {
        let Reach::AllRails(serial) = Reach::of(rkey) else { return None };
        let their_rail = self.up(number)?.their_rail;
        self.keys
            .get(&serial)?
            .iter()
            .find(|(rail, _)| usize::from(*rail) == their_rail)
            .map(|&(_, rkey)| rkey)
    }

    /// Dials the further lanes, and asks for the rkeys with which they reach some memory.
    fn prepare(&mut self, rkey: u64) {
        (1..self.slots.len()).for_each(|number| self.want(number));
        if let Reach::AllRails(serial) = Reach::of(rkey)
            && (1..self.slots.len()).any(|number| self.up(number).is_some())
            && !self.keys.contains_key(&serial)
        {
            if self.keys.len() == KNOWN_REGIONS {
                self.keys.clear();
            }
            self.keys.insert(serial, Vec::new());
            self.orders.push(LaneOrder::AskKeys(serial));
        }
    }

    /// Chooses the rail for `len` bytes to or from the peer's memory. With `needs_room`, only among those that have
    /// room in their windows.
    pub(crate) fn choose_rail(&mut self, rkey: u64, len: usize, needs_room: bool) -> Option<usize> {
        self.prepare(rkey);
        if let Reach::Lane(number) = Reach::of(rkey) {
            return Some(if number < self.slots.len() { number } else { 0 });
        }
        let mut shares = std::mem::take(&mut self.shares);
        let further = (1..self.slots.len()).filter(|&number| self.rkey_on(number, rkey).is_some());
        let further = further.filter_map(|number| {
            self.up(number).map(|lane| (number, lane.speed, lane.posted.len()))
        });
        let rails = [(0, self.main_speed, self.on_main.len())].into_iter().chain(further);
        let rails = rails.filter(|&(_, _, under_way)| !needs_room || under_way < WINDOW);
        let rail = shares.choose(len, rails.map(|(number, speed, _)| (number, speed)));
        self.shares = shares;
        rail
    }

    /// Chooses the QP of a transfer. Its local memory `is_at` one rail if it is a pin. The main QP has completed
    /// `completed` WRs.
    pub(crate) fn route(&mut self, work: &Work, is_at: Option<usize>, completed: u64) -> Route {
        let rkey = work.remote.rkey;
        while self.on_main.pop_front_if(|number| *number < completed).is_some() {}
        self.prepare(rkey);
        let number = match (Reach::of(rkey), is_at) {
            (Reach::Lane(number), _) => number,
            _ if completed < self.main_until && !work.is_fragile => 0,
            (_, Some(rail)) => self.rkey_on(rail, rkey).map_or(0, |_| rail),
            (_, None) => match self.choose_rail(rkey, work.len(), true) {
                Some(rail) => rail,
                None => return Route::Wait,
            },
        };
        if number == 0 && !work.is_fragile {
            return Route::Main;
        }
        self.want(number);
        match self.slots.get(number).map(|slot| &slot.state) {
            Some(State::Up(lane)) if lane.has_room(work.mrs.is_none()) => {
                let further = if number == 0 { None } else { self.rkey_on(number, rkey) };
                Route::Lane(number, further.unwrap_or(rkey as u32))
            }
            Some(State::Up(_) | State::Dialling(_) | State::Probing(_)) => Route::Wait,
            Some(State::Down(_)) | None => Route::Fail,
        }
    }

    /// Posts a transfer on the lane that it has been routed to. `fill` gives the bytes of one that has no MRs.
    pub(crate) fn post(
        &mut self,
        (number, rkey): (usize, u32),
        mut work: Work,
        fill: Option<&mut dyn FnMut(Room<'_>)>,
    ) {
        let State::Up(lane) = &mut self.slots[number].state else {
            unreachable!("only a lane that is up is chosen")
        };
        if let Some(fill) = fill {
            work.sges[0] = lane.copy_in(work.len(), fill);
        }
        if lane.post(Some((work, rkey))).is_err() {
            self.fail(number, sys::IBV_WC_GENERAL_ERR);
        }
    }

    pub(crate) fn take_event(&mut self, event: LaneEvent) {
        match event {
            LaneEvent::Keys(serial, keys) => {
                self.keys.entry(serial).and_modify(|known| *known = keys);
            }
            LaneEvent::Dialled(number, lane)
                if matches!(self.slots[number].state, State::Dialling(_)) =>
            {
                match lane.and_then(|mut lane| lane.post(None).is_ok().then_some(lane)) {
                    Some(lane) => self.slots[number].state = State::Probing(lane),
                    None => self.fail(number, sys::IBV_WC_GENERAL_ERR),
                }
            }
            LaneEvent::Dialled(..) => {}
        }
    }

    /// Destroys a lane, after which its transfers touch none of this side's memory.
    #[cold]
    fn fail(&mut self, number: usize, status: sys::ibv_wc_status) {
        let now = Instant::now();
        let Slot { state, failures } = &mut self.slots[number];
        // These come of memory that one side has taken back, and say nothing of the rail.
        let was_revoked = matches!(state, State::Up(_))
            && matches!(status, sys::IBV_WC_REM_ACCESS_ERR | sys::IBV_WC_LOC_PROT_ERR);
        let rest = if was_revoked { Duration::ZERO } else { REST * (1 << (*failures).min(6)) };
        *failures += u32::from(!was_revoked);
        if let State::Up(lane) = std::mem::replace(state, State::Down(now + rest)) {
            log!(info, rail = number, "a lane has failed: {}", sys::status_text(status));
            self.broken
                .extend(lane.posted.into_iter().flatten().map(|work| (now + PACKET_LIFE, work)));
        }
        self.orders.push(LaneOrder::Report(number, false));
    }

    /// Takes the lanes' completions, and passes on the transfers that have ended.
    pub(crate) fn poll(&mut self, mut ended: impl FnMut(Outcome)) {
        for number in 0..self.slots.len() {
            if matches!(self.slots[number].state, State::Dialling(since) if since.elapsed() > DIALLING)
            {
                self.fail(number, sys::IBV_WC_GENERAL_ERR);
            }
            while let State::Probing(lane) | State::Up(lane) = &mut self.slots[number].state
                && !lane.posted.is_empty()
                && let Some(status) = lane.poll()
            {
                if status != sys::IBV_WC_SUCCESS {
                    self.fail(number, status);
                } else if let Some(work) = lane.posted.pop_front().flatten() {
                    ended(Outcome::Completed(work));
                } else {
                    self.open(number);
                }
            }
            // No CQE need come: soft-RoCE may stall for good when a write loses its MR halfway.
            if self.up(number).is_some_and(Lane::has_revoked_work) {
                self.fail(number, sys::IBV_WC_LOC_PROT_ERR);
            }
        }
        while let Some((_, work)) = self.broken.pop_front_if(|(due, _)| *due <= Instant::now()) {
            if work.is_fragile {
                ended(Outcome::Failed(work))
            } else {
                self.retries.push_back(work)
            }
        }
    }

    /// Starts to use a lane whose probe has completed.
    fn open(&mut self, number: usize) {
        let slot = &mut self.slots[number];
        if let State::Probing(lane) =
            std::mem::replace(&mut slot.state, State::Down(Instant::now()))
        {
            *slot = Slot { state: State::Up(lane), failures: 0 };
            self.orders.push(LaneOrder::Report(number, true));
            // The answers so far do not cover this rail.
            self.keys.clear();
        }
    }
}
