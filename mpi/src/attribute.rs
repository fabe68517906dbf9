//! The attributes that a program caches on communicators, datatypes and windows.

use std::{
    cell::{Cell, RefCell},
    ops::Deref,
    rc::Rc,
};

use crate::{
    abi::{
        arguments::{Address, Place},
        callbacks::AttributeCallbacks,
        constants::*,
    },
    error::{Result, ensure},
    handle::{Handle, Object, object},
};

/// The form of a value that C has set. MPICH's Fortran library gives other numbers, for its kinds of integer.
const POINTER: i32 = 0;

pub struct Key {
    handle: Handle<Self>,
    /// The noun of the objects that it is for.
    owner: &'static str,
    callbacks: Cell<AttributeCallbacks>,
    is_freed: Cell<bool>,
}

object!(Key, "attribute key", KEYVAL_INVALID, ERR_KEYVAL);

/// An attribute's hold on its key. A key that the program has freed stays valid while it has any attribute.
struct Held(Rc<Key>);

impl Held {
    fn new(key: Rc<Key>) -> Rc<Self> {
        key.clone().into_handle();
        Rc::new(Self(key))
    }
}

impl Deref for Held {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.take_back();
    }
}

#[derive(Clone)]
struct Attribute {
    key: Rc<Held>,
    /// C reads an integer of Fortran's through a pointer to this.
    value: Rc<isize>,
    form: i32,
}

/// In the order in which they were set.
#[derive(Default)]
pub struct Attributes(RefCell<Vec<Attribute>>);

/// The value of a predefined attribute.
pub enum Predefined<'a> {
    Absent,
    Pointer(isize),
    /// C gets a pointer to it, which also serves as one to an `int`.
    Number(&'a Cell<i64>),
}

pub trait HasAttributes: Object {
    fn attributes(&self) -> &Attributes;

    /// Nothing, unless the key is one of those that its kind has.
    fn predefined_attribute(&self, _key: i32) -> Option<Predefined<'_>> {
        None
    }
}

impl Attributes {
    fn find(&self, key: &Rc<Key>) -> Option<Attribute> {
        self.0.borrow().iter().find(|attribute| Rc::ptr_eq(&attribute.key.0, key)).cloned()
    }

    /// Keeps the attribute if its callback fails.
    fn delete(&self, handle: i32, attribute: &Attribute) -> Result<()> {
        let Attribute { key, value, form } = attribute;
        key.callbacks.get().delete(handle, key.handle.get(), **value, *form)?;
        self.0.borrow_mut().retain(|other| !Rc::ptr_eq(&other.value, value));
        Ok(())
    }
}

/// Deletes them from the last that was set.
pub fn delete_all(object: &impl HasAttributes) -> Result<()> {
    let last = || object.attributes().0.borrow().last().cloned();
    while let Some(attribute) = last() {
        object.attributes().delete(object.handle().get(), &attribute)?;
    }
    Ok(())
}

/// Gives a duplicate what the keys' callbacks make of the attributes of its original.
pub fn copy_all<T: HasAttributes>(original: &T, duplicate: &Rc<T>) -> Result<()> {
    let attributes = original.attributes().0.borrow().clone();
    for Attribute { key, value, form } in attributes {
        match key.callbacks.get().copy(original.handle().get(), key.handle.get(), *value, form) {
            Ok(None) => {}
            Ok(Some(value)) => duplicate.attributes().0.borrow_mut().push(Attribute {
                key,
                value: value.into(),
                form,
            }),
            Err(error) => {
                return duplicate.lend_handle(|_| delete_all(&**duplicate)).and(Err(error));
            }
        }
    }
    Ok(())
}

fn key_for<T: Object>(handle: i32) -> Result<Rc<Key>> {
    let key = Key::from_handle(handle)?;
    ensure!(
        key.owner == T::NOUN,
        ERR_KEYVAL,
        "the key was made for a {}, and not a {}",
        key.owner,
        T::NOUN
    );
    Ok(key)
}

pub fn create_key<T: Object>(copy: Address, delete: Address, state: Address) -> Result<Rc<Key>> {
    let callbacks = AttributeCallbacks { copy, delete, state, proxies: None };
    Ok(Rc::new(Key {
        handle: Handle::new(),
        owner: T::NOUN,
        callbacks: callbacks.into(),
        is_freed: false.into(),
    }))
}

pub fn set_proxies(key: i32, copy: Address, delete: Address) -> Result<()> {
    let proxies = Some((copy, delete));
    Key::from_handle(key)?
        .callbacks
        .update(|callbacks| AttributeCallbacks { proxies, ..callbacks });
    Ok(())
}

pub fn free_key<T: Object>(place: Place) -> Result<()> {
    let key = key_for::<T>(place.handle())?;
    if !key.is_freed.replace(true) {
        key.take_back();
    }
    place.set(KEYVAL_INVALID);
    Ok(())
}

pub fn set<T: HasAttributes>(object: Rc<T>, key: i32, value: Address) -> Result<()> {
    set_as(object, key, value, POINTER)
}

pub fn set_as<T: HasAttributes>(object: Rc<T>, key: i32, value: Address, form: i32) -> Result<()> {
    let held = Held::new(key_for::<T>(key)?);
    delete(object.clone(), key)?;
    object.attributes().0.borrow_mut().push(Attribute {
        key: held,
        value: value.bits().into(),
        form,
    });
    Ok(())
}

pub fn get<T: HasAttributes>(object: Rc<T>, key: i32) -> Result<(Option<isize>, bool)> {
    get_as(object, key, POINTER)
}

pub fn get_as<T: HasAttributes>(
    object: Rc<T>,
    key: i32,
    form: i32,
) -> Result<(Option<isize>, bool)> {
    // Fortran's predefined keys are C's plus one.
    let value = match object.predefined_attribute(key.wrapping_sub(1) | 1) {
        Some(Predefined::Absent) => None,
        Some(Predefined::Pointer(value)) => Some(value),
        Some(Predefined::Number(number)) if form == POINTER => {
            Some(number.as_ptr().expose_provenance().cast_signed())
        }
        Some(Predefined::Number(number)) => Some(number.get() as isize),
        None => object.attributes().find(&key_for::<T>(key)?).map(|attribute| {
            let is_by_reference = form == POINTER && attribute.form != POINTER;
            if is_by_reference {
                Rc::as_ptr(&attribute.value).expose_provenance().cast_signed()
            } else {
                *attribute.value
            }
        }),
    };
    Ok((value, value.is_some()))
}

pub fn delete<T: HasAttributes>(object: Rc<T>, key: i32) -> Result<()> {
    let attribute = object.attributes().find(&key_for::<T>(key)?);
    attribute
        .map_or(Ok(()), |attribute| object.attributes().delete(object.handle().get(), &attribute))
}

pub fn copy_as_is(
    _object: i32,
    _key: i32,
    _state: Address,
    value: Address,
) -> Result<(isize, bool)> {
    Ok((value.bits(), true))
}
