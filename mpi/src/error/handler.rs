//! Error handlers, and which of them gets an error.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use super::{Error, Result, codes, ensure};
use crate::{
    abi::{
        arguments::{Address, Place},
        callbacks::{self, Convention, ErrorCallback, OwnedState},
        constants::*,
    },
    comm::Comm,
    engine::lock::{Global, unlocked},
    file::File,
    handle::{Handle, Object, object},
    job::{self, session::Session},
    window::Window,
};

/// The kinds of object that have a handler.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Subject {
    Comm,
    Window,
    File,
    Session,
}

/// What a call's arguments tell of the handler for its errors.
#[derive(Clone, Copy)]
pub enum Origin {
    Object(Subject, i32),
    Handler(i32),
    Unknown,
}

/// A handler, with the handle of the object that it is called for.
#[derive(Clone)]
pub struct Raiser {
    handler: Rc<Errhandler>,
    handle: i32,
}

pub struct Errhandler {
    handle: Handle<Self>,
    /// Absent for a predefined one.
    callback: Cell<Option<ErrorCallback>>,
    _state: Option<OwnedState>,
}

object!(
    Errhandler,
    "error handler",
    ERRHANDLER_NULL,
    ERR_ERRHANDLER,
    fn predefined(handle: i32) -> Result<Option<Self>> {
        let exists = (ERRORS_ARE_FATAL..=ERRORS_ABORT).contains(&handle);
        Ok(exists.then(|| Self {
            handle: Handle::predefined(handle),
            callback: None.into(),
            _state: None,
        }))
    }
);

/// An object's handler, unless it has the default.
#[derive(Default, Clone)]
pub struct HandlerSlot(RefCell<Option<Rc<Errhandler>>>);

/// The error handler of `MPI_FILE_NULL`, with which every file starts.
pub static FOR_FILES: Global<HandlerSlot> = Global::new(HandlerSlot(RefCell::new(None)));

impl HandlerSlot {
    pub fn with(handler: Rc<Errhandler>, subject: Subject) -> Result<Self> {
        let slot = Self::default();
        slot.set(handler, subject).map(|()| slot)
    }

    pub fn set(&self, handler: Rc<Errhandler>, subject: Subject) -> Result<()> {
        let made_for = handler.callback.get().map_or(subject, |callback| callback.subject);
        ensure!(
            made_for == subject,
            ERR_ERRHANDLER,
            "the error handler was made for a {made_for:?}, and not a {subject:?}"
        );
        drop(self.0.replace(Some(handler)));
        Ok(())
    }

    fn get(&self, subject: Subject) -> Rc<Errhandler> {
        let default = if subject == Subject::File { ERRORS_RETURN } else { ERRORS_ARE_FATAL };
        let handler = self.0.borrow().clone().or_else(|| Errhandler::from_handle(default).ok());
        handler.expect("the default is predefined")
    }

    pub fn raiser(&self, subject: Subject, handle: i32) -> Raiser {
        Raiser { handler: self.get(subject), handle }
    }

    /// For a communicator or a window.
    pub fn is_fatal(&self) -> bool {
        self.0.borrow().as_ref().is_none_or(|handler| handler.is_fatal())
    }
}

impl Errhandler {
    fn is_fatal(&self) -> bool {
        matches!(self.handle.get(), ERRORS_ARE_FATAL | ERRORS_ABORT)
    }
}

fn with_slot<T>(subject: Subject, handle: i32, act: impl FnOnce(&HandlerSlot) -> T) -> Result<T> {
    Ok(match subject {
        Subject::Comm => act(&Comm::from_handle(handle)?.errhandler),
        Subject::Window => act(&Window::from_handle(handle)?.errhandler),
        Subject::File if handle == File::NULL => act(&FOR_FILES),
        Subject::File => act(&File::from_handle(handle)?.errhandler),
        Subject::Session => act(&Session::from_handle(handle)?.errhandler),
    })
}

fn raiser_of(origin: Origin) -> Raiser {
    let of = |subject, handle| with_slot(subject, handle, |slot| slot.raiser(subject, handle)).ok();
    let named = match origin {
        Origin::Object(Subject::File, handle) => {
            of(Subject::File, handle).or_else(|| of(Subject::File, File::NULL))
        }
        Origin::Object(subject, handle) => of(subject, handle),
        Origin::Handler(handler) => Errhandler::from_handle(handler).ok().map(|handler| {
            let is_for_sessions =
                handler.callback.get().is_some_and(|callback| callback.subject == Subject::Session);
            Raiser { handler, handle: if is_for_sessions { SESSION_NULL } else { COMM_NULL } }
        }),
        Origin::Unknown => None,
    };
    // MPI 4 gives the rest to MPI_COMM_SELF. Older programs expect MPI_COMM_WORLD, and leave the other's handler unset.
    let has_own =
        with_slot(Subject::Comm, COMM_SELF, |slot| slot.0.borrow().is_some()).unwrap_or(false);
    let default = || of(Subject::Comm, if has_own { COMM_SELF } else { COMM_WORLD });
    named
        .or_else(default)
        .unwrap_or_else(|| HandlerSlot::default().raiser(Subject::Comm, COMM_NULL))
}

impl Raiser {
    /// Ends the job if the handler is fatal. Otherwise returns the program's function, if there is one, and its argument.
    fn handle(&self, code: i32, text: impl FnOnce() -> String) -> Option<(ErrorCallback, i32)> {
        if self.handler.is_fatal() {
            job::fail(&text(), codes::error_class(code).unwrap_or(ERR_OTHER));
        }
        self.handler.callback.get().map(|callback| (callback, self.handle))
    }
}

/// Returns the code for an error in a call, and the program's handler if that is to be called.
pub fn raise(call: &str, origin: Origin, mut error: Error) -> (i32, Option<(ErrorCallback, i32)>) {
    let raiser = error.0.raiser.take().unwrap_or_else(|| raiser_of(origin));
    let code = error.code(call);
    let summary = codes::describe(error.class()).unwrap_or("an error of the program's own");
    (code, raiser.handle(code, || format!("{call}: {} ({summary})", error.0.text)))
}

pub fn call(subject: Subject, handle: i32, code: i32) -> Result<()> {
    let raiser = with_slot(subject, handle, |slot| slot.raiser(subject, handle))?;
    let text = || {
        format!(
            "the program raised the error code {code}: {}",
            codes::text_of(code).unwrap_or_default()
        )
    };
    if let Some((callback, handle)) = raiser.handle(code, text) {
        unlocked(|| callback.call(handle, code));
    }
    Ok(())
}

fn new(subject: Subject, function: Address, state: Option<OwnedState>) -> Result<Rc<Errhandler>> {
    let convention =
        state.as_ref().map_or(Convention::C, |owned| Convention::WithState(owned.state));
    let callback = ErrorCallback { function: callbacks::check(function)?, convention, subject };
    Ok(Rc::new(Errhandler {
        handle: Handle::new(),
        callback: Some(callback).into(),
        _state: state,
    }))
}

pub fn create(subject: Subject, function: Address) -> Result<Rc<Errhandler>> {
    new(subject, function, None)
}

pub fn create_with_state(
    subject: Subject,
    function: Address,
    destructor: Address,
    state: Address,
) -> Result<Rc<Errhandler>> {
    new(subject, function, Some(OwnedState { state, destructor }))
}

pub fn set_cxx(handler: Rc<Errhandler>, caller: Address) -> Result<()> {
    let convention = Convention::Cxx(callbacks::check(caller)?);
    handler
        .callback
        .update(|callback| callback.map(|callback| ErrorCallback { convention, ..callback }));
    Ok(())
}

pub fn free(place: Place) -> Result<()> {
    Errhandler::from_handle(place.handle()).map(|handler| handler.free(place))
}

pub fn set(subject: Subject, handle: i32, handler: Rc<Errhandler>) -> Result<()> {
    with_slot(subject, handle, |slot| slot.set(handler, subject))?
}

pub fn get(subject: Subject, handle: i32) -> Result<Rc<Errhandler>> {
    with_slot(subject, handle, |slot| slot.get(subject))
}
