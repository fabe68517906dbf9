//! The program's pointers to numbers, arrays and strings.

use std::{
    ffi::{CStr, OsStr},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use super::constants::{ERR_ARG, ERR_COUNT, ERR_VALUE_TOO_LARGE, IN_PLACE};
use crate::error::{Error, Result, ensure};

#[cold]
fn null(name: &str) -> Error {
    Error::new(ERR_ARG, format_args!("the argument {name} is a null pointer"))
}

#[inline(always)]
pub fn check_output<T>(pointer: *mut T, name: &str) -> Result<()> {
    if pointer.is_null() { Err(null(name)) } else { Ok(()) }
}

/// # Safety
///
/// The pointer must be null or writable.
pub unsafe fn clear_output<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { pointer.write_unaligned(value) }
    }
}

/// # Safety
///
/// The pointer must be null or a C string.
unsafe fn bytes<'a>(pointer: *mut u8, name: &str) -> Result<&'a [u8]> {
    check_output(pointer, name)?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { CStr::from_ptr(pointer.cast()) }.to_bytes())
}

/// # Safety
///
/// The pointer must be null or a C string.
pub unsafe fn string(pointer: *mut u8, name: &str) -> Result<String> {
    // SAFETY: the caller vouches for it.
    Ok(String::from_utf8_lossy(unsafe { bytes(pointer, name) }?).into_owned())
}

/// # Safety
///
/// The pointer must be null or a C string.
pub unsafe fn path(pointer: *mut u8, name: &str) -> Result<PathBuf> {
    // SAFETY: the caller vouches for it.
    Ok(OsStr::from_bytes(unsafe { bytes(pointer, name) }?).into())
}

/// A pointer to the program's memory, or to one of its functions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Address(*mut u8);

impl Address {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// # Safety
    ///
    /// See [the module](super).
    #[inline(always)]
    pub unsafe fn new(pointer: *mut u8) -> Self {
        Self(pointer)
    }

    #[inline(always)]
    pub fn pointer(self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    pub fn bits(self) -> isize {
        self.0.expose_provenance().cast_signed()
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.bits() == IN_PLACE
    }

    /// `MPI_IN_PLACE` is -1 and null is 0, so one comparison tests for both.
    #[inline(always)]
    pub fn is_null_or_in_place(self) -> bool {
        self.0.addr().wrapping_add(1) <= 1
    }

    /// For a parameter that points to a `T`, and may be null.
    pub fn place<T>(self) -> Option<Place> {
        // SAFETY: it is the program's pointer.
        unsafe { Place::new(self.0.cast::<T>(), "") }.ok()
    }
}

/// An `int`, a handle or a 64-bit number that a call reads and writes.
#[derive(Clone, Copy)]
pub struct Place {
    pointer: *mut u8,
    is_wide: bool,
}

impl Place {
    /// # Safety
    ///
    /// See [the module](super).
    #[inline(always)]
    pub unsafe fn new<T>(pointer: *mut T, name: &str) -> Result<Self> {
        check_output(pointer, name)?;
        Ok(Self { pointer: pointer.cast(), is_wide: size_of::<T>() == 8 })
    }

    #[inline(always)]
    pub fn get(self) -> i64 {
        // SAFETY: it points to a number of that width.
        unsafe {
            if self.is_wide {
                self.pointer.cast::<i64>().read_unaligned()
            } else {
                self.pointer.cast::<i32>().read_unaligned().into()
            }
        }
    }

    #[inline(always)]
    pub fn handle(self) -> i32 {
        self.get() as i32
    }

    #[inline(always)]
    pub fn set(self, value: impl Into<i64>) {
        // SAFETY: it points to a number of that width.
        unsafe {
            if self.is_wide {
                self.pointer.cast::<i64>().write_unaligned(value.into());
            } else {
                self.pointer.cast::<i32>().write_unaligned(value.into() as i32);
            }
        }
    }
}

/// An array of such numbers, whose length the call's other arguments give.
#[derive(Clone, Copy)]
pub struct Numbers {
    first: Place,
    name: &'static str,
}

impl Numbers {
    /// # Safety
    ///
    /// See [the module](super).
    #[inline(always)]
    pub unsafe fn new<T>(pointer: *mut T, name: &'static str) -> Self {
        Self { first: Place { pointer: pointer.cast(), is_wide: size_of::<T>() == 8 }, name }
    }

    pub fn is_unweighted(self) -> bool {
        self.first.pointer.cast() == super::fortran::unweighted()
    }

    /// The first `len` of them.
    #[inline(always)]
    pub fn places(
        self,
        len: impl Into<i64>,
    ) -> Result<impl ExactSizeIterator<Item = Place> + Clone> {
        let len = len.into();
        ensure!(len >= 0, ERR_COUNT, "{} cannot have {len} elements", self.name);
        if len > 0 {
            check_output(self.first.pointer, self.name)?;
        }
        let width = if self.first.is_wide { 8 } else { 4 };
        Ok((0..len as usize).map(move |index| Place {
            pointer: self.first.pointer.wrapping_add(index * width),
            ..self.first
        }))
    }

    pub fn read(self, len: impl Into<i64>) -> Result<Vec<i64>> {
        Ok(self.places(len)?.map(Place::get).collect())
    }

    /// For an array of `int`s or handles.
    pub fn read_ints(self, len: impl Into<i64>) -> Result<Vec<i32>> {
        Ok(self.places(len)?.map(Place::handle).collect())
    }

    pub fn write<T: Copy + Into<i64>>(self, values: &[T]) -> Result<()> {
        for (place, &value) in self.places(values.len() as i64)?.zip(values) {
            let value = value.into();
            ensure!(
                place.is_wide || i32::try_from(value).is_ok(),
                ERR_VALUE_TOO_LARGE,
                "{} cannot hold {value}",
                self.name
            );
            place.set(value);
        }
        Ok(())
    }

    /// Writes as many of `values` as there is room for.
    pub fn write_up_to(self, room: i32, values: &[i32]) -> Result<()> {
        ensure!(room >= 0, ERR_ARG, "{} cannot have room for {room} elements", self.name);
        self.write(&values[..values.len().min(room as usize)])
    }
}

/// Room for a string.
#[derive(Clone, Copy)]
pub struct Text(*mut u8);

impl Text {
    /// # Safety
    ///
    /// See [the module](super).
    pub unsafe fn new(pointer: *mut u8) -> Self {
        Self(pointer)
    }

    /// Writes as much as fits in `room` bytes with a terminator, and returns how much that is.
    pub fn write(self, text: &str, room: i32) -> Result<i32> {
        check_output(self.0, "for the string")?;
        let Some(most) = usize::try_from(room).ok().and_then(|room| room.checked_sub(1)) else {
            return Ok(0);
        };
        let len = text.len().min(most);
        // SAFETY: there is that much room.
        unsafe {
            self.0.copy_from(text.as_ptr(), len);
            self.0.add(len).write(0);
        }
        Ok(len as i32)
    }

    /// For the calls whose `room` comes back as the bytes that the whole string needs.
    pub fn write_measured(self, text: &str, room: Place) -> Result<()> {
        ensure!(room.get() >= 0, ERR_ARG, "a string cannot have room for {} bytes", room.get());
        if room.get() > 0 {
            self.write(text, room.handle())?;
        }
        room.set(text.len() as i64 + 1);
        Ok(())
    }
}
