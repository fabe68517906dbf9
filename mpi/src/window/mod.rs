//! Windows. Each rank's part is a segment, which the others attach when they first use it.
//!
//! An access to memory that the library has allocated is direct over shared memory. Where accesses need their target's
//! progress, a window keeps the progress thread running.

pub mod access;
pub mod allocation;
pub mod atomics;
pub mod creation;
pub mod direct;
pub mod dynamic;
pub mod epochs;
pub mod exposure;
mod lock;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use allocation::Exposed;
use dynamic::Dynamic;
use epochs::{Access, Epochs};
use exposure::{Exposure, Words};
use matchwire::Remote;

use crate::{
    abi::{arguments::Text, constants::*},
    attribute::{Attributes, HasAttributes, Predefined},
    comm::Comm,
    engine::{helper::Helper, transfer::FailureReport},
    error::{Result, ensure, handler::HandlerSlot},
    group::Group,
    handle::{Handle, Object, object},
    info::Info,
};

/// The words that each rank has beside its part: two locks, and a count of the regions that it has detached.
const EPOCH_LOCK: usize = 0;
const ACCUMULATE_LOCK: usize = lock::WORDS;
const DETACHMENTS: usize = 2 * lock::WORDS;

pub struct Window {
    handle: Handle<Self>,
    /// A duplicate of its own, for fences and for the messages that start and end epochs.
    comm: Rc<Comm>,
    flavor: i32,
    base: isize,
    parts: Vec<Part>,
    /// This rank's memory, until the window is freed.
    own: RefCell<Option<Exposed>>,
    data: Exposure,
    words: Words,
    dynamic: Option<Dynamic>,
    epochs: Epochs,
    /// The first failure of an access that no call has reported.
    failure: FailureReport,
    /// Whether an access has been left open since the last flush.
    has_open_accesses: Cell<bool>,
    helper: Cell<Option<Rc<Helper>>>,
    pub errhandler: HandlerSlot,
    attributes: Attributes,
    /// The numbers that its predefined attributes point to.
    values: [Cell<i64>; 5],
    name: RefCell<String>,
    hints: RefCell<Info>,
}

struct Part {
    size: i64,
    unit: i64,
    /// The rank whose segment has it, which in a shared window is always the first, and where in that it starts.
    owner: usize,
    offset: usize,
    access: Cell<Access>,
    /// That segment, once it has been used.
    remote: Cell<Option<Remote>>,
}

object!(Window, "window", WIN_NULL, ERR_WIN);

impl HasAttributes for Window {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn predefined_attribute(&self, key: i32) -> Option<Predefined<'_>> {
        let own = &self.parts[self.comm.members().ok()?.rank];
        let value = match key {
            WIN_BASE => return Some(Predefined::Pointer(self.base)),
            WIN_SIZE => own.size,
            WIN_DISP_UNIT => own.unit,
            WIN_CREATE_FLAVOR => self.flavor.into(),
            WIN_MODEL => WIN_UNIFIED.into(),
            _ => return None,
        };
        let number = &self.values[(key - WIN_BASE) as usize / 2];
        number.set(value);
        Some(Predefined::Number(number))
    }
}

impl Window {
    #[inline(always)]
    fn part(&self, rank: i32) -> Result<&Part> {
        ensure!(
            (rank as usize) < self.parts.len(),
            ERR_RANK,
            "there is no rank {rank} among the window's {}",
            self.parts.len()
        );
        Ok(&self.parts[rank as usize])
    }
}

pub fn get_group(window: Rc<Window>) -> Result<Rc<Group>> {
    window.comm.members()?.local_group()
}

pub fn set_name(window: Rc<Window>, name: String) -> Result<()> {
    window.name.replace(name);
    Ok(())
}

pub fn get_name(handle: i32, room: Text) -> Result<i32> {
    let name = if handle == WIN_NULL {
        "MPI_WIN_NULL".to_owned()
    } else {
        Window::from_handle(handle)?.name.borrow().clone()
    };
    room.write(&name, MAX_OBJECT_NAME)
}

pub fn set_info(window: Rc<Window>, info: Info) -> Result<()> {
    window.hints.replace(window.hints.take().updated(&info));
    Ok(())
}

pub fn get_info(window: Rc<Window>) -> Result<Info> {
    Ok(window.hints.borrow().clone())
}
