//! Requests: the operations that a nonblocking call has started, and those that can be started again.

pub mod completion;
pub mod generalized;
pub mod status;
pub mod table;

use std::rc::Rc;

use generalized::Generalized;
use status::{Outcome, Status};
use table::{remove, with};

use crate::{
    abi::{
        arguments::{Numbers, Place},
        constants::*,
    },
    comm::Comm,
    engine::tasks::{self, Joined, Latch},
    error::{Error, Result, ensure},
    p2p::{Role, message::Message, partitioned::Partitions, unattended::UNATTENDED},
};

/// The handle of every send that was done at once.
pub const COMPLETED: i32 = 0x6c00_0001;

pub struct Request {
    activity: Activity,
    persistent: Option<Rc<Persistent>>,
    /// What tells its task to cancel, if that can.
    cancel: Option<Rc<Latch>>,
}

pub enum Activity {
    Inactive,
    Done(Outcome),
    Message(Message),
    Task(Joined<Outcome>),
    Generalized(Rc<Generalized>),
}

struct Persistent {
    comm: Rc<Comm>,
    start: Box<dyn Fn() -> Result<Activity>>,
    partitions: Option<Rc<Partitions>>,
}

impl Activity {
    pub const DONE: Self = Self::Done(Outcome { status: Status::EMPTY, error: None });

    /// One whose error goes to the handler of `comm`.
    pub fn task(comm: Rc<Comm>, work: impl Future<Output: Into<Outcome>> + 'static) -> Self {
        Self::Task(tasks::spawn(async move {
            let outcome = work.await.into();
            Outcome { error: outcome.error.map(|error| comm.claim(error)), ..outcome }
        }))
    }
}

impl From<Activity> for Request {
    #[inline(always)]
    fn from(activity: Activity) -> Self {
        Self { activity, persistent: None, cancel: None }
    }
}

impl Request {
    pub fn of_task(comm: Rc<Comm>, work: impl Future<Output = Result<()>> + 'static) -> Self {
        Activity::task(comm, work).into()
    }

    pub fn persistent(comm: Rc<Comm>, start: impl Fn() -> Result<Activity> + 'static) -> Self {
        Self {
            activity: Activity::Inactive,
            cancel: None,
            persistent: Some(Rc::new(Persistent {
                comm,
                start: Box::new(start),
                partitions: None,
            })),
        }
    }

    pub fn cancelled_by(self, cancel: Rc<Latch>) -> Self {
        Self { cancel: Some(cancel), ..self }
    }

    pub fn with_partitions(mut self, partitions: Rc<Partitions>) -> Self {
        self.persistent
            .as_mut()
            .and_then(Rc::get_mut)
            .expect("it is new, and persistent")
            .partitions = Some(partitions);
        self
    }

    pub fn into_handle(self) -> i32 {
        table::insert(self)
    }
}

pub fn partitions_of(handle: i32) -> Result<Option<(Rc<Partitions>, Rc<Comm>)>> {
    with(handle, |request| {
        request.persistent.as_ref().and_then(|it| Some((it.partitions.clone()?, it.comm.clone())))
    })
}

pub fn start(place: Place) -> Result<()> {
    let handle = place.handle();
    let (persistent, is_inactive) = with(handle, |request| {
        (request.persistent.clone(), matches!(request.activity, Activity::Inactive))
    })?;
    let persistent =
        persistent.ok_or_else(|| Error::new(ERR_REQUEST, "the request is not a persistent one"))?;
    let started = if is_inactive {
        (persistent.start)()
    } else {
        Err(Error::new(ERR_REQUEST, "the request is still active"))
    };
    let activity = started.map_err(|error| persistent.comm.claim(error))?;
    with(handle, |request| request.activity = activity)
}

pub fn startall(count: i32, requests: Numbers) -> Result<()> {
    requests.places(count)?.try_for_each(start)
}

pub fn cancel(place: Place) -> Result<()> {
    if place.handle() == COMPLETED {
        return Ok(());
    }
    let generalized = with(place.handle(), |request| {
        ensure!(
            !matches!(request.activity, Activity::Inactive),
            ERR_REQUEST,
            "the request has not been started"
        );
        if let Some(cancel) = &request.cancel {
            cancel.open();
        }
        match &mut request.activity {
            Activity::Message(message) => message.cancel().map(|()| None),
            Activity::Generalized(generalized) => Ok(Some(generalized.clone())),
            // The standard lets any operation complete instead.
            Activity::Inactive | Activity::Done(_) | Activity::Task(_) => Ok(None),
        }
    })??;
    generalized.map_or(Ok(()), |generalized| generalized.cancel())
}

pub fn free(place: Place) -> Result<()> {
    if place.handle() == COMPLETED {
        place.set(REQUEST_NULL);
        return Ok(());
    }
    if let Ok(generalized) = generalized::find(place.handle()) {
        return generalized.free(place);
    }
    let request = remove(place.handle())?;
    place.set(REQUEST_NULL);
    if let Activity::Message(message) = request.activity
        && message.role == Role::Send
    {
        tasks::spawn(UNATTENDED.attend(message));
    }
    Ok(())
}
