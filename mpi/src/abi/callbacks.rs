//! The program's functions that the library calls. Each runs without the lock, so that it can call MPI or wait for a thread.

use std::mem::transmute_copy;

use super::{
    arguments::Address,
    constants::{ERR_ARG, F_ERROR, SUCCESS},
    statuses::{self, Fields},
};
use crate::{
    engine::lock::unlocked,
    error::{Error, Result, ensure, handler::Subject},
    request::status::Status,
};

/// # Safety
///
/// `F` must be the type of the function at the address.
unsafe fn function<F>(address: Address) -> F {
    assert!(!address.is_null() && size_of::<F>() == size_of::<Address>());
    // SAFETY: the caller vouches for the type.
    unsafe { transmute_copy(&address.pointer()) }
}

/// Calls the function at an address, given its parameters' types with the arguments.
macro_rules! call {
    ($address:expr => ($($argument:expr => $type:ty),*) $(-> $returns:ty)?) => {
        // SAFETY: the program gave it as a function of this type.
        unsafe { function::<unsafe extern "C-unwind" fn($($type),*) $(-> $returns)?>($address)($($argument),*) }
    };
}

fn outcome(code: i32, what: &str) -> Result<()> {
    if code == SUCCESS { Ok(()) } else { Err(Error::from_program(code, what)) }
}

pub fn check(function: Address) -> Result<Address> {
    ensure!(!function.is_null(), ERR_ARG, "the function is a null pointer");
    Ok(function)
}

/// The state of a callback, which is destroyed with it.
pub struct OwnedState {
    pub state: Address,
    pub destructor: Address,
}

impl Drop for OwnedState {
    fn drop(&mut self) {
        if !self.destructor.is_null() {
            call!(self.destructor => (self.state.pointer() => *mut u8));
        }
    }
}

/// How a function is called, which depends on the call or the language that gave it.
#[derive(Clone, Copy)]
pub enum Convention {
    C,
    /// As in C, with a count of 64 bits.
    Large,
    /// By value, with this state.
    WithState(Address),
    /// Through this function of MPICH's C++ library.
    Cxx(Address),
}

#[derive(Clone, Copy)]
pub struct ErrorCallback {
    pub function: Address,
    pub convention: Convention,
    pub subject: Subject,
}

impl ErrorCallback {
    /// Returns the code, which the function may have changed. The caller has given up the lock.
    pub fn call(self, handle: i32, mut code: i32) -> i32 {
        // A file's handle has 64 bits, and the others are its low half.
        let mut handle = i64::from(handle);
        match self.convention {
            Convention::C | Convention::Large => {
                // SAFETY: the program gave it as a function of this type.
                unsafe {
                    function::<unsafe extern "C-unwind" fn(*mut i64, *mut i32, ...)>(self.function)(
                        &mut handle,
                        &mut code,
                    )
                }
            }
            Convention::WithState(state) => {
                call!(self.function => (handle => i64, code => i32, state.pointer() => *mut u8))
            }
            Convention::Cxx(caller) => {
                let kind = match self.subject {
                    Subject::Comm | Subject::Session => 0,
                    Subject::File => 1,
                    Subject::Window => 2,
                };
                call!(caller => (kind => i32, &mut handle => *mut i64, &mut code => *mut i32, self.function.pointer() => *mut u8));
            }
        }
        code
    }
}

#[derive(Clone, Copy)]
pub struct ReductionCallback {
    pub function: Address,
    pub convention: Convention,
}

impl ReductionCallback {
    /// The most elements that one call can be given.
    pub fn most_elements(self) -> usize {
        match self.convention {
            Convention::Large => usize::MAX,
            Convention::C | Convention::WithState(_) | Convention::Cxx(_) => i32::MAX as usize,
        }
    }

    pub fn call(self, input: Address, inout: Address, count: usize, mut datatype: i32) {
        let input = input.pointer();
        let inout = inout.pointer();
        // An `int` is the low half of it.
        let mut count = count as i64;
        unlocked(|| match self.convention {
            Convention::C | Convention::Large => {
                call!(self.function => (input => *mut u8, inout => *mut u8, &mut count => *mut i64, &mut datatype => *mut i32));
            }
            Convention::WithState(state) => {
                call!(self.function => (input => *mut u8, inout => *mut u8, count => i64, datatype => i32, state.pointer() => *mut u8));
            }
            Convention::Cxx(caller) => {
                call!(caller => (input => *mut u8, inout => *mut u8, count as i32 => i32, datatype => i32, self.function.pointer() => *mut u8));
            }
        });
    }
}

#[derive(Clone, Copy)]
pub struct AttributeCallbacks {
    pub copy: Address,
    pub delete: Address,
    pub state: Address,
    /// The functions through which another language's are called, for copying and for deleting.
    pub proxies: Option<(Address, Address)>,
}

impl AttributeCallbacks {
    /// The value that a copy of the object is to have, if any.
    pub fn copy(self, handle: i32, key: i32, value: isize, form: i32) -> Result<Option<isize>> {
        if self.copy.is_null() {
            return Ok(None);
        }
        let state = self.state.pointer();
        let mut copy = 0;
        let mut flag = 0;
        let code = unlocked(|| match self.proxies {
            None => {
                call!(self.copy => (handle => i32, key => i32, state => *mut u8, value => isize, &mut copy => *mut isize, &mut flag => *mut i32) -> i32)
            }
            Some((proxy, _)) => call!(proxy => (
                self.copy.pointer() => *mut u8, handle => i32, key => i32, state => *mut u8,
                form => i32, value => isize, &mut copy => *mut isize, &mut flag => *mut i32
            ) -> i32),
        });
        outcome(code, "copy an attribute").map(|()| (flag != 0).then_some(copy))
    }

    pub fn delete(self, handle: i32, key: i32, value: isize, form: i32) -> Result<()> {
        if self.delete.is_null() {
            return Ok(());
        }
        let state = self.state.pointer();
        let code = unlocked(|| match self.proxies {
            None => {
                call!(self.delete => (handle => i32, key => i32, value => isize, state => *mut u8) -> i32)
            }
            Some((_, proxy)) => call!(proxy => (
                self.delete.pointer() => *mut u8, handle => i32, key => i32, form => i32, value => isize, state => *mut u8
            ) -> i32),
        });
        outcome(code, "delete an attribute")
    }
}

/// The callbacks of a generalized request. One that is null does nothing.
#[derive(Clone, Copy)]
pub struct RequestCallbacks {
    pub query: Address,
    pub free: Address,
    pub cancel: Address,
    pub state: Address,
    /// Fortran takes everything by reference, and the error code last.
    pub is_fortran: bool,
}

impl RequestCallbacks {
    fn run(function: Address, what: &str, call: impl FnOnce(&mut i32)) -> Result<()> {
        let mut code = SUCCESS;
        if !function.is_null() {
            unlocked(|| call(&mut code));
        }
        outcome(code, what)
    }

    pub fn query(self) -> (Status, Result<()>) {
        let state = self.state.pointer();
        let mut fields = Fields::default();
        fields[..F_ERROR as usize].copy_from_slice(&statuses::encode(Status::EMPTY));
        let result = Self::run(self.query, "query a request", |code| match self.is_fortran {
            true => {
                call!(self.query => (state => *mut u8, &mut fields => *mut Fields, code => *mut i32))
            }
            false => {
                *code = call!(self.query => (state => *mut u8, &mut fields => *mut Fields) -> i32)
            }
        });
        (statuses::decode(fields), result)
    }

    pub fn free(self) -> Result<()> {
        let state = self.state.pointer();
        Self::run(self.free, "free a request", |code| match self.is_fortran {
            true => call!(self.free => (state => *mut u8, code => *mut i32)),
            false => *code = call!(self.free => (state => *mut u8) -> i32),
        })
    }

    pub fn cancel(self, is_complete: bool) -> Result<()> {
        let state = self.state.pointer();
        let mut flag = i32::from(is_complete);
        Self::run(self.cancel, "cancel a request", |code| match self.is_fortran {
            true => {
                call!(self.cancel => (state => *mut u8, &mut flag => *mut i32, code => *mut i32))
            }
            false => *code = call!(self.cancel => (state => *mut u8, flag => i32) -> i32),
        })
    }
}

/// The callbacks of a data representation of the program's own.
#[derive(Clone, Copy)]
pub struct ConversionCallbacks {
    pub read: Address,
    pub write: Address,
    pub extent: Address,
    pub state: Address,
}

impl ConversionCallbacks {
    pub fn extent(self, datatype: i32) -> Result<i64> {
        let mut extent = 0;
        let code = unlocked(
            || call!(self.extent => (datatype => i32, &mut extent => *mut i64, self.state.pointer() => *mut u8) -> i32),
        );
        outcome(code, "give a type's extent in a file").map(|()| extent)
    }

    /// Converts `count` items, from the one numbered `position` in the program's buffer. `function` is `read` or `write`.
    pub fn convert(
        self,
        function: Address,
        user: Address,
        datatype: i32,
        count: i32,
        file: Address,
        position: i64,
    ) -> Result<()> {
        // In a register, this count suits both forms of the function.
        let code = unlocked(|| {
            call!(function => (
            user.pointer() => *mut u8, datatype => i32, count.into() => i64,
            file.pointer() => *mut u8, position => i64, self.state.pointer() => *mut u8
        ) -> i32)
        });
        outcome(code, "convert a file's data")
    }
}
