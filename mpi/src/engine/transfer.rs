//! One operation on the endpoint, as a future.

use std::{
    cell::RefCell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use matchwire::{
    Completion, Envelope, Issued, Op, OpId, Silent, action::Single, buffer::OwnedBuffer,
};
use slab::Slab;

use super::{endpoint, lock::Global};
use crate::{
    error::{Error, Result},
    memory::Memory,
};

/// The token of an operation is its place here.
static SLOTS: Global<RefCell<Slab<Slot>>> = Global::new(RefCell::new(Slab::new()));

/// Where the first failure among some transfers is left.
pub type FailureReport = Rc<RefCell<Option<Error>>>;

struct Slot {
    state: State,
    /// The library's own memory that the operation uses.
    scratch: Option<Box<Memory>>,
}

enum State {
    Open {
        id: OpId,
        waker: Option<Waker>,
        makes_something: bool,
    },
    Abandoned(Option<FailureReport>),
    Ended(matchwire::Result<Envelope>),
    /// It has made a group or an agreement.
    Made(Box<Completion>),
}

#[must_use]
pub enum Transfer {
    Ended(matchwire::Result<Envelope>),
    Open(Ticket),
}

/// Dropping it leaves the operation running.
pub struct Ticket(usize);

impl Transfer {
    /// Starts an operation. `will_wait` tells that the caller has nothing else to do until it has ended.
    #[inline(always)]
    pub fn start<A: Single, B: OwnedBuffer>(op: Op<A, B>, will_wait: bool) -> Result<Self> {
        let op = op.token(SLOTS.borrow().vacant_key() as u64);
        let mut endpoint = endpoint()?;
        Ok(match if will_wait { endpoint.issue_awaited(op) } else { endpoint.issue(op) } {
            Ok(Issued::Done(envelope, _)) => Self::Ended(Ok(envelope)),
            Ok(Issued::Posted(id)) => Self::Open(Ticket::new(id, false)),
            Err(refused) => Self::Ended(Err(refused.into())),
        })
    }

    /// Takes over an operation that a direct path has started.
    pub fn adopt(op: Silent) -> Result<Self> {
        let id = endpoint()?.announce(op, SLOTS.borrow().vacant_key() as u64);
        let transfer = Self::Open(Ticket::new(id, false));
        collect();
        Ok(transfer)
    }

    /// Keeps `memory` until the operation has ended, if it is the library's own.
    #[inline(always)]
    pub fn keeping(self, memory: &Memory) -> Self {
        if let Self::Open(ticket) = &self
            && memory.is_scratch()
        {
            SLOTS.borrow_mut()[ticket.0].scratch = Some(Box::new(memory.clone()));
        }
        self
    }

    /// Its outcome, which it gives again whenever it is asked.
    #[inline]
    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<&matchwire::Result<Envelope>> {
        if let Self::Open(ticket) = self {
            match ticket.poll(cx) {
                Poll::Ready(State::Ended(result)) => {
                    std::mem::forget(std::mem::replace(self, Self::Ended(result)))
                }
                _ => return Poll::Pending,
            }
        }
        let Self::Ended(result) = self else { unreachable!("it has just ended") };
        Poll::Ready(result)
    }

    pub fn cancel(&self) -> Result<()> {
        if let Self::Open(ticket) = self { ticket.cancel() } else { Ok(()) }
    }

    /// Leaves it running, with a place to report its failure.
    #[inline(always)]
    pub fn report_to(self, report: &FailureReport) -> Result<()> {
        match self {
            Self::Ended(result) => result.map(drop).map_err(Error::from),
            Self::Open(ticket) => {
                ticket.abandon(Some(report));
                std::mem::forget(ticket);
                Ok(())
            }
        }
    }
}

impl Future for Transfer {
    type Output = Result<Envelope>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Self::poll(self.get_mut(), cx).map(|result| Ok(result.clone()?))
    }
}

/// An operation that makes a group or an agreement, which its completion has.
pub struct Making(Option<Ticket>);

pub fn making<A: Single, B: OwnedBuffer>(op: Op<A, B>) -> Result<Making> {
    let token = SLOTS.borrow().vacant_key() as u64;
    let id = endpoint()?.post(op.token(token)).map_err(matchwire::Error::from)?;
    Ok(Making(Some(Ticket::new(id, true))))
}

impl Making {
    pub fn cancel(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), Ticket::cancel)
    }
}

impl Future for Making {
    type Output = Result<Completion>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(Poll::Ready(State::Made(completion))) =
            self.0.as_ref().map(|ticket| ticket.poll(cx))
        else {
            return Poll::Pending;
        };
        std::mem::forget(self.0.take());
        Poll::Ready(completion.result().map(|_| *completion).map_err(Error::from))
    }
}

impl Ticket {
    #[inline]
    fn new(id: OpId, makes_something: bool) -> Self {
        let state = State::Open { id, waker: None, makes_something };
        Self(SLOTS.borrow_mut().insert(Slot { state, scratch: None }))
    }

    /// Once this has given the last state, the slot is free and the ticket must be forgotten.
    #[inline]
    fn poll(&self, cx: &Context<'_>) -> Poll<State> {
        let mut slots = SLOTS.borrow_mut();
        if let State::Open { waker, .. } = &mut slots[self.0].state {
            *waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(slots.remove(self.0).state)
    }

    fn cancel(&self) -> Result<()> {
        if let State::Open { id, .. } = SLOTS.borrow()[self.0].state {
            endpoint()?.cancel(id);
        }
        Ok(())
    }

    fn abandon(&self, report: Option<&FailureReport>) {
        let mut slots = SLOTS.borrow_mut();
        match &mut slots[self.0].state {
            state @ State::Open { .. } => *state = State::Abandoned(report.cloned()),
            _ => drop(slots.remove(self.0)),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.abandon(None);
    }
}

/// Hands the endpoint's completions to their transfers, and returns whether there were any.
#[inline]
pub fn collect() -> bool {
    let Ok(mut endpoint) = endpoint() else { return false };
    let mut slots = SLOTS.borrow_mut();
    let mut any = false;
    while let Some(completion) = endpoint.next_completion() {
        any = true;
        let key = completion.token() as usize;
        match &mut slots[key].state {
            State::Open { waker, makes_something, .. } => {
                let waker = waker.take();
                slots[key].state = if *makes_something {
                    State::Made(Box::new(completion))
                } else {
                    State::Ended(completion.result())
                };
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
            State::Abandoned(report) => {
                if let (Some(report), Err(error)) = (report, completion.result()) {
                    report.borrow_mut().get_or_insert(error.into());
                }
                slots.remove(key);
            }
            State::Ended(_) | State::Made(_) => unreachable!("an operation ends once"),
        }
    }
    any
}

/// How many have not been collected.
pub fn count() -> usize {
    SLOTS.borrow().len()
}

/// Frees those that nobody waits for, once the endpoint has closed.
pub fn clear() {
    SLOTS.borrow_mut().retain(|_, slot| !matches!(slot.state, State::Abandoned(_)));
}
