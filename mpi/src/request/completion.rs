//! Waiting for requests, and testing them.

use std::task::{Context, Poll};

use super::{
    Activity, COMPLETED, Request,
    status::{Outcome, Status},
    table::{conclude_directly, with},
};
use crate::{
    abi::{
        arguments::{Numbers, Place},
        constants::*,
        statuses::Statuses,
    },
    engine::{
        lock,
        waiting::{self, Stall},
    },
    error::{Error, Result},
    job,
};

/// What becomes of a request that is found to be complete.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// The request is freed, or made inactive if it is persistent.
    Freed,
    Kept,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Inactive,
    Pending,
    Succeeded,
    /// The request has failed, or is a receive from any source that is still pending and has an error to report
    /// meanwhile.
    Failed,
}

impl State {
    fn has_news(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl Request {
    #[inline(always)]
    fn poll(&mut self, cx: &Context<'_>) -> State {
        let outcome = match &mut self.activity {
            Activity::Inactive => return State::Inactive,
            Activity::Done(outcome) => {
                return if outcome.error.is_some() { State::Failed } else { State::Succeeded };
            }
            Activity::Generalized(request) => {
                return if request.completed.poll(cx).is_ready() {
                    State::Succeeded
                } else {
                    State::Pending
                };
            }
            Activity::Task(task) => task.poll(cx),
            Activity::Message(message) => match message.test(cx) {
                Poll::Pending if message.check_sources().is_err() => return State::Failed,
                polled => polled.map(|outcome| Outcome {
                    error: outcome.error.map(|error| message.partner.comm.claim(error)),
                    ..outcome
                }),
            },
        };
        let Poll::Ready(outcome) = outcome else { return State::Pending };
        let state = if outcome.error.is_some() { State::Failed } else { State::Succeeded };
        self.activity = Activity::Done(outcome);
        state
    }
}

#[inline(always)]
fn look(handle: i32, cx: &Context<'_>) -> Result<State> {
    match handle {
        REQUEST_NULL => Ok(State::Inactive),
        COMPLETED => Ok(State::Succeeded),
        _ => with(handle, |request| request.poll(cx)),
    }
}

/// The outcome of a request as [`look`] has last found it. One that is pending has the error that says so.
#[inline(always)]
fn conclude(handle: i32, place: Option<Place>) -> Result<Outcome> {
    if handle == REQUEST_NULL || handle == COMPLETED {
        if let Some(place) = place {
            place.set(REQUEST_NULL);
        }
        return Ok(Status::EMPTY.into());
    }
    let ordinary = with(handle, |request| match &mut request.activity {
        Activity::Done(outcome) if place.is_some() => {
            let outcome = Outcome { status: outcome.status, error: outcome.error.take() };
            request.activity = Activity::Inactive;
            Some((outcome, request.persistent.is_some()))
        }
        _ => None,
    })?;
    let (Some((outcome, is_persistent)), Some(place)) = (ordinary, place) else {
        return conclude_otherwise(handle, place);
    };
    if !is_persistent {
        super::remove(handle)?;
        place.set(REQUEST_NULL);
    }
    Ok(outcome)
}

#[inline(never)]
fn conclude_otherwise(handle: i32, place: Option<Place>) -> Result<Outcome> {
    if let Some(generalized) =
        super::generalized::find(handle).ok().filter(|it| it.completed.is_open())
    {
        let outcome = generalized.query();
        let freed = place.map_or(Ok(()), |place| generalized.free(place));
        return Ok(Outcome { error: freed.err().or(outcome.error), ..outcome });
    }
    let pending =
        || Error::new(ERR_PENDING, "the request has not completed").with_code(ERR_PENDING);
    with(handle, |request| match &mut request.activity {
        Activity::Inactive => Status::EMPTY.into(),
        Activity::Done(outcome) => outcome.clone(),
        Activity::Message(message) => {
            let interruption = message
                .check_sources()
                .err()
                .map(|error| error.with_class(ERR_PROC_FAILED_PENDING));
            Err(interruption.map_or_else(pending, |error| message.partner.comm.claim(error))).into()
        }
        Activity::Task(_) | Activity::Generalized(_) => Err(pending()).into(),
    })
}

fn conclude_as(fate: Fate, place: Place) -> Result<Outcome> {
    conclude(place.handle(), (fate == Fate::Freed).then_some(place))
}

/// Why a request could never complete. Another thread could still cancel it, if there can be one.
fn reason_to_give_up(handle: i32) -> Option<Error> {
    let reason = |request: &mut Request| {
        if let Activity::Message(message) = &request.activity {
            message.partner.reason_to_give_up()
        } else {
            None
        }
    };
    with(handle, reason).ok().flatten().filter(|_| !job::is_threaded())
}

fn give_up_if_hopeless(handle: i32) {
    if let Some(reason) = reason_to_give_up(handle) {
        let _ = with(handle, |request| {
            if let Activity::Message(message) = &mut request.activity {
                message.give_up(reason);
            }
        });
    }
}

/// Waits until all have completed, or one has failed.
#[inline(always)]
fn await_all(mut places: impl Iterator<Item = Place> + Clone) -> Result<()> {
    let mut current = places.next();
    let mut stall = Stall::new();
    waiting::wait_for(|cx| {
        while let Some(place) = current {
            match look(place.handle(), cx)? {
                State::Inactive | State::Succeeded => current = places.next(),
                State::Failed => break,
                State::Pending if !stall.is_due() => return Poll::Pending,
                State::Pending => {
                    give_up_if_hopeless(place.handle());
                    // It may be waiting for what a later one has failed to do.
                    if !places.clone().any(|later| !matches!(look(later.handle(), cx), Ok(state) if state != State::Failed)) {
                        return Poll::Pending;
                    }
                    break;
                }
            }
        }
        Poll::Ready(Ok(()))
    })
}

/// Concludes some requests, each with the number of its status. The statuses get error codes only if any has failed.
#[inline(always)]
fn conclude_each(
    places: impl Iterator<Item = (usize, Place)>,
    fate: Fate,
    statuses: Statuses,
) -> Result<()> {
    let mut first_error = None;
    for (index, place) in places {
        if first_error.is_some() {
            look(place.handle(), &waiting::idle_context())?;
        }
        let Outcome { status, error } = conclude_as(fate, place)?;
        statuses.nth(index).set(status);
        if error.is_some() || first_error.is_some() {
            note_error(statuses, index, error, &mut first_error);
        }
    }
    first_error.map_or(Ok(()), |error| Err(error.with_code(ERR_IN_STATUS)))
}

#[cold]
fn note_error(statuses: Statuses, index: usize, error: Option<Error>, first: &mut Option<Error>) {
    if first.is_none() {
        (0..index).for_each(|earlier| statuses.nth(earlier).set_field(F_ERROR, SUCCESS));
    }
    statuses
        .nth(index)
        .set_field(F_ERROR, error.as_ref().map_or(SUCCESS, |error| error.code("a request")));
    if first.as_ref().is_none_or(|first| first.class() == ERR_PENDING) {
        *first = error.or(first.take());
    }
}

/// Only the status of a request that is null or inactive is given an error field.
fn store(place: Place, status: Statuses) -> Result<()> {
    if place.handle() == REQUEST_NULL {
        status.set_field(F_ERROR, SUCCESS);
    }
    conclude(place.handle(), Some(place))?.store(status)
}

pub fn wait(place: Place, status: Statuses) -> Result<()> {
    status.check()?;
    await_all([place].into_iter())?;
    store(place, status)
}

/// Makes progress once.
pub fn has_ended(handle: i32) -> Result<bool> {
    waiting::poll();
    Ok(look(handle, &waiting::idle_context())? != State::Pending)
}

pub fn test(place: Place, status: Statuses) -> Result<bool> {
    status.check()?;
    Ok(has_ended(place.handle())? && store(place, status).map(|()| true)?)
}

pub fn get_status(handle: i32, status: Statuses) -> Result<bool> {
    status.check()?;
    Ok(has_ended(handle)? && conclude(handle, None)?.store(status).map(|()| true)?)
}

pub fn is_complete(handle: i32) -> i32 {
    lock::acquire();
    let has_ended = has_ended(handle).unwrap_or(false);
    lock::release();
    has_ended.into()
}

pub fn waitall(count: i32, requests: Numbers, statuses: Statuses) -> Result<()> {
    let done = conclude_directly(requests.places(count)?, statuses, true);
    if done == count as usize { Ok(()) } else { wait_from(done, count, requests, statuses) }
}

#[inline(never)]
fn wait_from(first: usize, count: i32, requests: Numbers, statuses: Statuses) -> Result<()> {
    let places = requests.places(count)?;
    await_all(places.clone().skip(first))?;
    conclude_each(places.enumerate().skip(first), Fate::Freed, statuses)
}

pub fn testall(
    fate: Fate,
    count: i32,
    requests: Numbers,
    flag: Place,
    statuses: Statuses,
) -> Result<()> {
    let places = requests.places(count)?;
    waiting::poll();
    let mut are_all_done = true;
    let mut has_failure = false;
    for place in places.clone() {
        let state = look(place.handle(), &waiting::idle_context())?;
        are_all_done &= state != State::Pending;
        has_failure |= state == State::Failed;
    }
    flag.set(are_all_done);
    if are_all_done || has_failure {
        conclude_each(places.enumerate(), fate, statuses)
    } else {
        Ok(())
    }
}

/// Some requests that have news, with their positions.
type News = Vec<(usize, Place)>;

/// Up to `most` of those, or nothing if no request is active.
fn find(count: i32, requests: Numbers, most: usize, cx: &Context<'_>) -> Result<Option<News>> {
    let mut news = None;
    for (index, place) in requests.places(count)?.enumerate() {
        let state = look(place.handle(), cx)?;
        if state != State::Inactive {
            let found: &mut News = news.get_or_insert_default();
            found.extend(state.has_news().then_some((index, place)));
            if found.len() == most {
                break;
            }
        }
    }
    Ok(news)
}

fn await_some(count: i32, requests: Numbers, most: usize) -> Result<Option<News>> {
    let mut stall = Stall::new();
    waiting::wait_for(|cx| {
        let news = find(count, requests, most, cx)?;
        if news.as_ref().is_none_or(|news| !news.is_empty()) {
            return Poll::Ready(Ok(news));
        }
        if stall.is_due() {
            let pending = requests
                .places(count)?
                .map(Place::handle)
                .filter(|&handle| matches!(look(handle, cx), Ok(State::Pending)));
            if pending.clone().all(|handle| reason_to_give_up(handle).is_some()) {
                pending.take(1).for_each(give_up_if_hopeless);
            }
        }
        Poll::Pending
    })
}

fn store_one(fate: Fate, news: Option<News>, index: Place, status: Statuses) -> Result<()> {
    let first = news.as_ref().map(|news| news.first());
    index.set(first.flatten().map_or(UNDEFINED, |(index, _)| *index as i32));
    match first {
        None => status.set_field(F_ERROR, SUCCESS),
        Some(None) => return Ok(()),
        Some(Some((_, place))) => return conclude_as(fate, *place)?.store(status),
    }
    status.set(Status::EMPTY);
    Ok(())
}

pub fn waitany(count: i32, requests: Numbers, index: Place, status: Statuses) -> Result<()> {
    status.check()?;
    store_one(Fate::Freed, await_some(count, requests, 1)?, index, status)
}

pub fn testany(
    fate: Fate,
    count: i32,
    requests: Numbers,
    index: Place,
    flag: Place,
    status: Statuses,
) -> Result<()> {
    status.check()?;
    waiting::poll();
    let news = find(count, requests, 1, &waiting::idle_context())?;
    flag.set(news.as_ref().is_none_or(|news| !news.is_empty()));
    store_one(fate, news, index, status)
}

fn store_some(
    fate: Fate,
    news: Option<News>,
    found: Place,
    indices: Numbers,
    statuses: Statuses,
) -> Result<()> {
    found.set(news.as_ref().map_or(UNDEFINED, |news| news.len() as i32));
    let news = news.unwrap_or_default();
    indices.write(&Vec::from_iter(news.iter().map(|(index, _)| *index as i32)))?;
    conclude_each(news.into_iter().map(|(_, place)| place).enumerate(), fate, statuses)
}

pub fn waitsome(
    count: i32,
    requests: Numbers,
    found: Place,
    indices: Numbers,
    statuses: Statuses,
) -> Result<()> {
    store_some(Fate::Freed, await_some(count, requests, usize::MAX)?, found, indices, statuses)
}

pub fn testsome(
    fate: Fate,
    count: i32,
    requests: Numbers,
    found: Place,
    indices: Numbers,
    statuses: Statuses,
) -> Result<()> {
    waiting::poll();
    store_some(
        fate,
        find(count, requests, usize::MAX, &waiting::idle_context())?,
        found,
        indices,
        statuses,
    )
}
