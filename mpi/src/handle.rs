//! The numbers by which the program names objects.
//!
//! Bits 26 to 29 of a handle give the kind of object, so one of the wrong kind is refused. An object keeps its number for
//! as long as it lives, and the number is valid while the program has not freed it as often as it was given it.

use std::{cell::RefCell, marker::PhantomData, rc::Rc};

use crate::{
    abi::arguments::Place,
    engine::lock::Global,
    error::{Error, Result, ensure},
};

/// Set in the handle of every object that is not predefined.
const CREATED: u32 = 0b11 << 30;
pub const INDEX_MASK: u32 = (1 << 26) - 1;
/// The places that are kept for predefined objects.
const PREDEFINED: usize = 256;

/// The handle of the created object with this index, given any handle of its kind.
#[inline(always)]
pub fn compose(null: i32, index: usize) -> i32 {
    (CREATED | null.cast_unsigned() | index as u32 & INDEX_MASK).cast_signed()
}

/// The index in a handle, if that is a created one of the same kind as `null`.
#[inline(always)]
pub fn index_in(null: i32, handle: i32) -> Option<usize> {
    let index = (handle ^ compose(null, 0)).cast_unsigned();
    (index <= INDEX_MASK).then_some(index as usize)
}

#[inline(always)]
pub fn is_predefined(handle: i32) -> bool {
    handle.cast_unsigned() & CREATED != CREATED
}

struct Entry<T> {
    handle: i32,
    users: u32,
    object: Option<Rc<T>>,
}

pub struct Table<T> {
    entries: Global<RefCell<Vec<Entry<T>>>>,
    free: Global<RefCell<Vec<usize>>>,
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self {
            entries: Global::new(RefCell::new(Vec::new())),
            free: Global::new(RefCell::new(Vec::new())),
        }
    }

    fn grow(&self, len: usize) {
        let mut entries = self.entries.borrow_mut();
        let len = len.max(entries.len());
        entries.resize_with(len, || Entry { handle: 0, users: 0, object: None });
    }

    /// Every object that the program has a handle of.
    pub fn objects(&self) -> Vec<Rc<T>> {
        self.entries.borrow().iter().filter_map(|entry| entry.object.clone()).collect()
    }

    /// Makes every handle invalid.
    pub fn clear(&self) {
        let take = |entry: &mut Entry<T>| {
            entry.users = 0;
            entry.object.take()
        };
        let objects = Vec::from_iter(self.entries.borrow_mut().iter_mut().filter_map(take));
        drop(objects);
    }
}

/// An object's own number, which is free again when this is dropped.
pub struct Handle<T: Object>(i32, PhantomData<T>);

impl<T: Object> Handle<T> {
    pub fn new() -> Self {
        let table = T::table();
        let index = table
            .free
            .borrow_mut()
            .pop()
            .unwrap_or_else(|| table.entries.borrow().len().max(PREDEFINED));
        assert!(index <= INDEX_MASK as usize, "there are too many objects of one kind");
        table.grow(index + 1);
        Self(compose(T::KIND, index), PhantomData)
    }

    pub fn predefined(handle: i32) -> Self {
        T::table().grow(PREDEFINED);
        Self(handle, PhantomData)
    }

    #[inline(always)]
    pub fn get(&self) -> i32 {
        self.0
    }

    pub fn is_predefined(&self) -> bool {
        is_predefined(self.0)
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        if !self.is_predefined() {
            T::table().free.borrow_mut().push(T::place_of(self.0));
        }
    }
}

pub trait Object: Sized + 'static {
    const NULL: i32;
    /// The bits of its kind, which most null handles are.
    const KIND: i32 = Self::NULL;
    /// The class of the error for a bad handle.
    const CLASS: i32;
    const NOUN: &str;

    fn table() -> &'static Table<Self>;

    fn handle(&self) -> &Handle<Self>;

    /// Where a handle's entry is, if it is valid.
    #[inline(always)]
    fn place_of(handle: i32) -> usize {
        (handle.cast_unsigned() & INDEX_MASK) as usize
    }

    /// Makes the predefined object with a handle, when it is first used.
    fn predefined(_handle: i32) -> Result<Option<Self>> {
        Ok(None)
    }

    #[inline(always)]
    fn from_handle(handle: i32) -> Result<Rc<Self>> {
        Self::peek(handle, Rc::clone)
    }

    /// Gives nothing for a bad handle, or for a predefined object that has not been used yet.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn find<R>(handle: i32, look: impl FnOnce(&Rc<Self>) -> Option<R>) -> Option<R> {
        // SAFETY: the callers' `look` makes and frees no object, calls none of the program's functions and keeps the
        // lock, so nothing changes the table meanwhile. No code that has borrowed it looks a handle up.
        let entries = unsafe { &*Self::table().entries.as_ptr() };
        look(
            entries
                .get(Self::place_of(handle))
                .filter(|entry| entry.handle == handle)?
                .object
                .as_ref()?,
        )
    }

    /// Looks at an object and writes nothing, so that threads which ask at once for a rank or a size do no harm even
    /// when there is no lock.
    #[inline(always)]
    fn peek<R>(handle: i32, look: impl Fn(&Rc<Self>) -> R) -> Result<R> {
        match Self::find(handle, |object| Some(look(object))) {
            Some(seen) => Ok(seen),
            None => first_use(handle).map(|object| look(&object)),
        }
    }

    /// Gives the program a handle of it.
    fn into_handle(self: Rc<Self>) -> i32 {
        let handle = self.handle().get();
        let entry = &mut Self::table().entries.borrow_mut()[Self::place_of(handle)];
        entry.handle = handle;
        entry.users = if is_predefined(handle) { u32::MAX } else { entry.users.saturating_add(1) };
        entry.object.get_or_insert(self);
        handle
    }

    /// Whether the program has been given its handle only once.
    fn has_one_user(&self) -> bool {
        Self::table().entries.borrow()[Self::place_of(self.handle().get())].users == 1
    }

    /// Takes one handle of it back. That of a predefined object stays valid.
    fn take_back(&self) {
        let mut entries = Self::table().entries.borrow_mut();
        let entry = &mut entries[Self::place_of(self.handle().get())];
        if !self.handle().is_predefined() {
            entry.users = entry.users.saturating_sub(1);
        }
        if entry.users == 0 {
            // The caller has another reference.
            entry.object = None;
        }
    }

    /// Takes back the handle in the program's variable, which becomes the null handle.
    fn free(&self, place: Place) {
        self.take_back();
        place.set(Self::NULL);
    }

    /// The object that a call is to free, unless it is predefined.
    fn to_free(place: Place) -> Result<Rc<Self>> {
        let object = Self::from_handle(place.handle())?;
        ensure!(
            !object.handle().is_predefined(),
            Self::CLASS,
            "a predefined {} cannot be freed",
            Self::NOUN
        );
        Ok(object)
    }

    /// Has its handle be valid during `work`, though the program may have freed it.
    fn lend_handle<R>(self: &Rc<Self>, work: impl FnOnce(i32) -> R) -> R {
        let result = work(self.clone().into_handle());
        self.take_back();
        result
    }
}

#[cold]
fn first_use<T: Object>(handle: i32) -> Result<Rc<T>> {
    let object =
        Rc::new(T::predefined(handle)?.ok_or_else(|| invalid(T::CLASS, T::NOUN, T::NULL, handle))?);
    object.clone().into_handle();
    Ok(object)
}

#[cold]
pub fn invalid(class: i32, noun: &str, null: i32, handle: i32) -> Error {
    if handle == null {
        Error::new(class, format_args!("the {noun} is the null handle"))
    } else {
        Error::new(
            class,
            format_args!("{handle:#x} is the handle of no {noun}, or of one that has been freed"),
        )
    }
}

/// Implements [`Object`] for a type that has a field `handle`.
macro_rules! object {
    ($type:ty, $noun:literal, $null:expr, $class:expr $(, $($more:tt)*)?) => {
        impl $crate::handle::Object for $type {
            const NULL: i32 = $null;
            const CLASS: i32 = $class;
            const NOUN: &str = $noun;

            #[inline(always)]
            fn table() -> &'static $crate::handle::Table<Self> {
                static TABLE: $crate::handle::Table<$type> = $crate::handle::Table::new();
                &TABLE
            }

            #[inline(always)]
            fn handle(&self) -> &$crate::handle::Handle<Self> {
                &self.handle
            }

            $($($more)*)?
        }
    };
}

pub(crate) use object;
