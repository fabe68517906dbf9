//! The credit by which senders are held to the receiver's budget for unexpected messages.
//!
//! A sender spends credit on each eager message, whether or not that turns out to be expected. An RTS takes
//! *header credit*, which is a count.

#![forbid(unsafe_code)]

use std::sync::Arc;

use matchwire_transport::{Budget, InitialCredit};

/// What a message costs beyond its bytes: its place in the queue and in the tables.
const HEADER_CHARGE: u64 = 256;
/// The credit that a busy peer is kept supplied with.
const FULL_CREDIT: u64 = 1 << 20;

/// The credit that a message of `len` bytes takes. The quarter covers the rounding of its storage.
#[inline(always)]
pub(crate) fn charge(len: usize) -> u64 {
    HEADER_CHARGE + len as u64 + len as u64 / 4
}

/// The RTSs that may be sent on a new link, which both ends work out from its first credit.
fn initial_headers(credit: u64) -> u64 {
    (credit / 1024).clamp(8, 256)
}

/// The endpoint's own access to the budget, which spares each message a locked instruction.
pub(crate) struct BudgetCache {
    budget: Arc<Budget>,
    /// What has been freed, and has yet to be added to the budget.
    returned: u64,
    /// Refills that have fallen short since idle peers were last asked for their credit.
    shortfalls: usize,
}

impl BudgetCache {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, returned: 0, shortfalls: 0 }
    }

    pub(crate) fn give_back(&mut self, bytes: u64) {
        self.returned += bytes;
        if self.returned > FULL_CREDIT {
            self.settle();
        }
    }

    /// Whether it is time to look through so many peers for idle ones.
    pub(crate) fn should_recall(&mut self, peers: usize) -> bool {
        let is_due = self.shortfalls > 16 + peers / 8;
        if is_due {
            self.shortfalls = 0;
        }
        is_due
    }

    fn settle(&mut self) {
        self.budget.give_back(std::mem::take(&mut self.returned));
    }

    /// Takes the charge of a message from the endpoint to itself, and returns whether it could.
    pub(crate) fn take_own(&mut self, charge: u64) -> bool {
        self.settle();
        self.budget.take(charge, 0, None) != 0
    }

    fn take(&mut self, need: u64, want: u64, holding: u64) -> u64 {
        self.settle();
        self.budget.take(need, want, Some(holding))
    }
}

/// The receiver's account of one peer's credit.
#[derive(Default)]
pub(crate) struct RxCredits {
    /// What the peer holds or has in flight.
    outstanding: u64,
    /// More is sent when `outstanding` falls below this.
    low: u64,
    /// `low`, or `u64::MAX` while the fast path is blocked.
    fast_floor: u64,
    /// The charges of the peer's messages that are kept.
    unexpected_charge: u64,
    /// What is set aside for the peer. The part beyond `outstanding` went on expected messages.
    reserved: u64,
    /// The RTSs that the peer may send or has in flight.
    pub(crate) headers: u64,
    /// Whether it has been topped up since idle peers were last looked for.
    is_active: bool,
    is_recalled: bool,
}

impl RxCredits {
    pub(super) fn new(initial: InitialCredit) -> Self {
        let bytes = initial.claim();
        Self {
            outstanding: bytes,
            low: bytes / 2,
            fast_floor: bytes / 2,
            unexpected_charge: 0,
            reserved: bytes,
            headers: initial_headers(bytes),
            is_active: true,
            is_recalled: false,
        }
    }

    pub(crate) fn is_low(&self) -> bool {
        self.outstanding < self.low
    }

    /// How much arrivals can spend before more credit must be sent.
    #[inline(always)]
    pub(crate) fn slack(&self) -> u64 {
        self.outstanding.saturating_sub(self.fast_floor)
    }

    /// Accounts for arrivals that have used up all but this much of the slack.
    #[inline(always)]
    pub(crate) fn set_slack(&mut self, slack: u64) {
        self.outstanding = self.fast_floor + slack;
    }

    /// While this is on there is no slack, so each of the peer's messages takes the general path.
    pub(crate) fn block_fast_path(&mut self, is_on: bool) {
        self.fast_floor = if is_on { u64::MAX } else { self.low };
    }

    pub(crate) fn is_fast_path_blocked(&self) -> bool {
        self.fast_floor == u64::MAX
    }

    fn set_low(&mut self, low: u64) {
        self.low = low;
        self.block_fast_path(self.is_fast_path_blocked());
    }

    /// Accounts for an arrival, and returns false if the peer had no credit for it.
    #[inline(always)]
    pub(crate) fn spend(&mut self, charge: u64) -> bool {
        let left = self.outstanding.checked_sub(charge);
        self.outstanding = left.unwrap_or(self.outstanding);
        left.is_some()
    }

    /// Passes the charge of an arrival on to the message, which returns it to the budget itself.
    pub(crate) fn charge_unexpected(&mut self, charge: u64) {
        self.reserved -= charge;
        self.unexpected_charge += charge;
    }

    /// Notes that one of those messages has been freed.
    pub(crate) fn release_unexpected(&mut self, charge: u64) {
        self.unexpected_charge -= charge;
    }

    /// The charges of those that have not.
    pub(crate) fn unexpected_charge(&self) -> u64 {
        self.unexpected_charge
    }

    /// Tops the credit up, to at least `need` if the budget allows. Returns the new credit.
    pub(crate) fn refill(&mut self, budget: &mut BudgetCache, need: u64) -> u64 {
        if self.reserved < FULL_CREDIT.max(need) {
            let short = |of: u64| of.saturating_sub(self.reserved);
            self.reserved += budget.take(
                short(need),
                short(FULL_CREDIT),
                self.reserved + self.unexpected_charge,
            );
        }
        budget.shortfalls += usize::from(self.reserved < InitialCredit::MAX);
        self.set_low(self.reserved / 2);
        self.is_active = true;
        self.reserved - std::mem::replace(&mut self.outstanding, self.reserved)
    }

    /// Frees what an idle peer has spent, and returns whether to ask it for the rest.
    pub(crate) fn recall_if_idle(&mut self, budget: &mut BudgetCache) -> bool {
        if std::mem::take(&mut self.is_active) {
            return false;
        }
        budget.give_back(self.reserved - self.outstanding);
        self.reserved = self.outstanding;
        self.outstanding > 0 && !std::mem::replace(&mut self.is_recalled, true)
    }

    /// Takes back credit that the peer has given up, and returns false if it never had that much.
    pub(crate) fn take_back(&mut self, budget: &mut BudgetCache, bytes: u64) -> bool {
        let had_it = self.spend(bytes);
        if had_it {
            self.reserved -= bytes;
            self.is_recalled = false;
            self.set_low(0);
            budget.give_back(bytes);
        }
        had_it
    }

    /// What is set aside for the peer.
    pub(crate) fn reserved(&self) -> u64 {
        self.reserved
    }
}

/// The sender's account of its credit with one peer.
#[derive(Default)]
pub(crate) struct TxCredits {
    available: u64,
    ask_state: Asking,
    /// How many queued sends the last `AskCredit` stands for. Later ones ask again, since the budget may
    /// have been freed by then.
    sends_in_ask: usize,
    /// The RTSs that it may send.
    pub(crate) headers: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Asking {
    #[default]
    None,
    Pending,
    Refused,
}

/// What a send that lacks credit does.
pub(crate) enum NoCreditAction {
    Ask,
    Wait,
    /// It goes by rendezvous, which takes only header credit.
    SendRts,
}

impl TxCredits {
    pub(super) fn new(credit: u64) -> Self {
        Self { available: credit, headers: initial_headers(credit), ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn covers(&self, len: usize) -> bool {
        self.available >= charge(len)
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, len: usize) {
        self.available -= charge(len);
    }

    pub(crate) fn add(&mut self, bytes: u64) {
        self.available = self.available.saturating_add(bytes);
    }

    pub(crate) fn give_up(&mut self) -> u64 {
        std::mem::take(&mut self.available)
    }

    /// What the first of `queued` sends is to do, which lacks credit.
    pub(crate) fn action_without_credit(&mut self, queued: usize) -> NoCreditAction {
        match self.ask_state {
            Asking::Pending => NoCreditAction::Wait,
            Asking::Refused if self.sends_in_ask > 0 => NoCreditAction::SendRts,
            Asking::None | Asking::Refused => {
                self.ask_state = Asking::Pending;
                self.sends_in_ask = queued;
                NoCreditAction::Ask
            }
        }
    }

    pub(crate) fn answered(&mut self, refused: bool) {
        self.ask_state = if refused { Asking::Refused } else { Asking::None };
    }

    /// Notes that a send has left the queue.
    pub(crate) fn dequeued(&mut self) {
        self.sends_in_ask = self.sends_in_ask.saturating_sub(1);
    }
}
