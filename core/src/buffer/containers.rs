//! The containers that programs keep bytes in, other than vectors. An operation boxes one for as long as it owns it.

use std::sync::Arc;

use bytemuck::Pod;

use super::{
    Boxed, Elements, Held, Lend, Lent, Owned, Portable, Sink, Source, Values, lend::plain,
};

/// Implements `Lend` for a container, given its elements, and what stands for one that has been withheld.
macro_rules! lend_container {
    ($(#[$only:meta])* [$($generics:tt)*] $container:ty, $item:ty, |$it:ident| $start:expr, $empty:expr $(, $moves:literal)?) => {
        $(#[$only])*
        const _: () = {
            impl<$($generics)*> Source for $container {}

            impl<$($generics)*> Elements for $container {
                type Item = $item;
            }

            impl<$($generics)*> Portable for $container {
                fn unpark(_: &Option<Held>) {}

                fn take_from(held: &mut Held) -> Option<Self> {
                    held.buffer.take_other().map(|boxed| *boxed)
                }
            }

            impl<$($generics)*> Lend for $container {
                type Back = Self;
                type Loan = ();
                $(const MOVES: bool = $moves;)?

                #[inline]
                fn contiguous_len(&self) -> Option<usize> {
                    Some(size_of_val(&self[..]))
                }

                fn lend(self) -> Lent<()> {
                    let count = self.len();
                    let (boxed, container) = Boxed::new(Box::new(self));
                    // SAFETY: it has just been boxed, and nothing else refers to it.
                    let $it = unsafe { &mut *container };
                    Lent { span: plain::<$item>($start, count), held: Some(Owned::Other(boxed).into()), loan: () }
                }

                unsafe fn reclaim((): (), held: Option<Held>) -> Self {
                    held.and_then(|mut held| Self::take_from(&mut held)).unwrap_or_else(|| $empty)
                }
            }
        };
    };
}

/// Marks the containers that can be written.
macro_rules! sinks {
    ($($(#[$only:meta])* [$($generics:tt)*] $container:ty;)*) => {$(
        $(#[$only])*
        const _: () = {
            impl<$($generics)*> Sink for $container {}
            impl<$($generics)*> Values for $container {}
        };
    )*};
}

lend_container!([T: Pod + Send] Box<[T]>, T, |items| items.as_mut_ptr(), Box::default());
lend_container!([T: Pod + Send, const N: usize] [T; N], T, |items| items.as_mut_ptr(), [T::zeroed(); N], true);
lend_container!([T: Pod + Send + Sync] Arc<[T]>, T, |items| items.as_ptr(), Arc::default());
lend_container!([T: Pod + Send + Sync] Arc<Vec<T>>, T, |items| items.as_ptr(), Arc::default());
lend_container!([] String, u8, |text| text.as_ptr(), String::new());
lend_container!(#[cfg(feature = "bytes")] [] bytes::Bytes, u8, |bytes| bytes.as_ptr(), Self::new());
lend_container!(#[cfg(feature = "bytes")] [] bytes::BytesMut, u8, |bytes| bytes.as_mut_ptr(), Self::new());

sinks! {
    [T: Pod + Send] Box<[T]>;
    [T: Pod + Send, const N: usize] [T; N];
    #[cfg(feature = "bytes")] [] bytes::BytesMut;
}
