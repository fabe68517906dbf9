//! How the result of a function is stored where the program asked for it.

use std::rc::Rc;

use super::constants::{INFO_NULL, UNDEFINED};
use crate::{handle::Object, info::Info, request::Request};

pub trait Output<C>: Sized {
    /// Nothing, if the program's variable is to stay as it is.
    fn into_c(self) -> Option<C>;

    /// # Safety
    ///
    /// The pointer must be writable.
    #[inline(always)]
    unsafe fn store(self, pointer: *mut C) {
        if let Some(value) = self.into_c() {
            // SAFETY: the caller vouches for it.
            unsafe { pointer.write_unaligned(value) }
        }
    }
}

macro_rules! outputs {
    ($($from:ty => $to:ty, |$value:ident| $convert:expr;)*) => {$(
        impl Output<$to> for $from {
            #[inline(always)]
            fn into_c(self) -> Option<$to> {
                let $value = self;
                $convert
            }
        }
    )*};
}

outputs! {
    i32 => i32, |value| Some(value);
    i64 => i64, |value| Some(value);
    isize => isize, |value| Some(value);
    bool => i32, |value| Some(value.into());
    i64 => i32, |value| Some(value.try_into().unwrap_or(UNDEFINED));
    Option<i32> => i32, |value| value;
    Option<isize> => isize, |value| value;
    Info => i32, |info| Some(info.into_handle());
    Option<Info> => i32, |info| Some(info.map_or(INFO_NULL, Info::into_handle));
    Request => i32, |request| Some(request.into_handle());
}

impl<T: Object, C: From<i32>> Output<C> for Rc<T> {
    fn into_c(self) -> Option<C> {
        Some(self.into_handle().into())
    }
}

impl<T: Object> Output<i32> for Option<Rc<T>> {
    fn into_c(self) -> Option<i32> {
        Some(self.map_or(T::NULL, T::into_handle))
    }
}
