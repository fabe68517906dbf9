//! A value of the program's that owns some bytes, kept where nothing moves or touches it.

use std::{
    any::{Any, TypeId},
    fmt,
    mem::ManuallyDrop,
    ptr::NonNull,
};

use crate::foreign::Foreign;

/// Unlike a `Box`, it claims nothing of its contents when it is moved, so pointers into those stay valid.
pub(crate) struct Boxed {
    value: NonNull<dyn Send>,
    id: TypeId,
}

// SAFETY: it owns a value that is `Send`.
unsafe impl Send for Boxed {}
// SAFETY: a shared reference gives no access to the value.
unsafe impl Sync for Boxed {}
impl std::panic::UnwindSafe for Boxed {}
impl std::panic::RefUnwindSafe for Boxed {}

impl Boxed {
    /// Also returns where the value is, until this is dropped or taken apart.
    pub(crate) fn new<T: Any + Send>(value: Box<T>) -> (Self, *mut T) {
        let value = NonNull::from(Box::leak(value));
        (Self { value, id: TypeId::of::<T>() }, value.as_ptr())
    }

    pub(crate) fn is<T: Any>(&self) -> bool {
        self.id == TypeId::of::<T>()
    }

    pub(crate) fn downcast<T: Any>(self) -> Result<Box<T>, Self> {
        if !self.is::<T>() {
            return Err(self);
        }
        // SAFETY: it came from a box of a `T`, which nothing else will free.
        Ok(unsafe { Box::from_raw(ManuallyDrop::new(self).value.cast().as_ptr()) })
    }
}

impl Drop for Boxed {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(Foreign::new(unsafe { Box::from_raw(self.value.as_ptr()) }));
    }
}

impl fmt::Debug for Boxed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Boxed")
    }
}
