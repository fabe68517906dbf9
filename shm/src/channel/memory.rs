//! The layout of what endpoints share: the memory of each channel, and each endpoint's control segment.

use std::{cell::UnsafeCell, ptr::NonNull, sync::Arc};

use crossbeam_utils::CachePadded;
use matchwire_transport::{Bytes, Mapping};

use super::{
    epochs::ConnectionEpochs,
    ready_set::{ReadySet, WakeRequest},
    ring,
    sync::{AtomicU64, Ordering},
};

/// The bytes of an endpoint's staging memory.
pub(super) const STAGING_BYTES: usize = 1 << 20;

/// A type for which any bits are valid, and whose fields all change through shared references.
///
/// # Safety
///
/// That must be so, and the type must need no more alignment than a page has.
unsafe trait SharedLayout: Sized + Sync + Send + 'static {
    /// Loom's atomics are not plain words, and so cannot be zeroed or mapped.
    #[cfg(loom)]
    fn for_model() -> Self;
}

/// A `T` in a mapping or on the heap, which clones keep alive.
struct Shared<T> {
    layout: NonNull<T>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: it is a shared reference to a `T`, which `_owner` keeps alive.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T: SharedLayout> Shared<T> {
    fn mapped(mapping: Mapping) -> Self {
        assert!(mapping.bytes().len >= size_of::<T>());
        let layout = NonNull::new(mapping.bytes().ptr.cast()).expect("a mapping is not null");
        Self { layout, _owner: Arc::new(mapping) }
    }

    fn in_process() -> Self {
        // SAFETY: any bits are a valid `T`.
        #[cfg(not(loom))]
        let owner = unsafe { Arc::<T>::new_zeroed().assume_init() };
        #[cfg(loom)]
        let owner = Arc::new(T::for_model());
        Self { layout: NonNull::from_ref(&*owner), _owner: owner }
    }

    #[inline(always)]
    fn get(&self) -> &T {
        // SAFETY: `_owner` keeps it alive. A mapping is long enough and page-aligned, and any bits
        // are a valid `T`.
        unsafe { self.layout.as_ref() }
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { layout: self.layout, _owner: self._owner.clone() }
    }
}

/// What one side of a channel tells the other, apart from frames.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub(super) struct Flags {
    pub(super) wants_frames: WakeRequest,
    pub(super) wants_room: WakeRequest,
    /// Set once this side will not touch the channel, or its peer's memory, again.
    pub(super) gone: AtomicU64,
    /// The ticket of the copy that this side offers its peer, or zero. It has a cache line of its own,
    /// since the flags above are read for every frame.
    pub(super) offer: CachePadded<AtomicU64>,
    /// The key through which this side is accessing its peer's memory, or zero.
    pub(super) active_key: CachePadded<AtomicU64>,
}

/// What one side of a channel writes.
#[repr(C)]
pub(super) struct Half {
    pub(super) flags: Flags,
    pub(super) outgoing: [AtomicU64; ring::WORDS],
}

#[repr(C)]
struct Halves {
    connector: Half,
    acceptor: Half,
}

// SAFETY: it holds only atomics, aligned to cache lines.
unsafe impl SharedLayout for Halves {
    #[cfg(loom)]
    fn for_model() -> Self {
        let half =
            || Half { flags: Flags::default(), outgoing: std::array::from_fn(|_| <_>::default()) };
        Self { connector: half(), acceptor: half() }
    }
}

/// Which half of a channel's memory is whose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that asked for the connection.
    Connector,
    /// The one that accepted it.
    Acceptor,
}

/// The memory that the two sides of a channel share: a ring each way, and their flags.
#[derive(Clone)]
pub struct ChannelMemory(Shared<Halves>);

impl ChannelMemory {
    /// Its size.
    pub const BYTES: usize = size_of::<Halves>();

    /// The channel in a mapping, which must have [`Self::BYTES`], zero at first.
    pub fn mapped(mapping: Mapping) -> Self {
        Self(Shared::mapped(mapping))
    }

    /// A new one on the heap, for two sides in this process.
    pub fn in_process() -> Self {
        Self(Shared::in_process())
    }
}

#[cfg_attr(not(loom), repr(C, align(4096)))]
#[cfg_attr(loom, derive(Default))]
struct PageAligned<T>(T);

#[repr(C)]
struct Control {
    ready_set: PageAligned<ReadySet>,
    epochs: PageAligned<ConnectionEpochs>,
    /// No model stages a payload, and loom's stacks are small.
    staging: UnsafeCell<[u8; if cfg!(loom) { 0 } else { STAGING_BYTES }]>,
}

// SAFETY: the staging memory is only ever copied to and from, through raw pointers.
unsafe impl Sync for Control {}

// SAFETY: it holds only atomics and a cell of bytes, aligned to pages.
unsafe impl SharedLayout for Control {
    #[cfg(loom)]
    fn for_model() -> Self {
        Self { ready_set: <_>::default(), epochs: <_>::default(), staging: UnsafeCell::new([]) }
    }
}

/// The memory of one endpoint that all of its peers map: its ready set, its connection epochs and its
/// staging memory.
#[derive(Clone)]
pub struct ControlSegment(Shared<Control>);

impl ControlSegment {
    /// Its size.
    pub const BYTES: usize = size_of::<Control>();

    /// Where its staging memory starts, which is the rest of it.
    pub(super) const STAGING_START: usize = std::mem::offset_of!(Control, staging);

    /// The segment in a mapping, which must have [`Self::BYTES`], zero at first.
    pub fn mapped(mapping: Mapping) -> Self {
        Self(Shared::mapped(mapping))
    }

    /// A new one on the heap, for an endpoint whose peers are in this process.
    pub fn in_process() -> Self {
        Self(Shared::in_process())
    }

    /// The endpoint's ready set.
    #[inline(always)]
    pub fn ready_set(&self) -> &ReadySet {
        &self.0.get().ready_set.0
    }

    /// The endpoint's connection epochs.
    #[inline(always)]
    pub fn epochs(&self) -> &ConnectionEpochs {
        &self.0.get().epochs.0
    }

    #[inline(always)]
    pub(super) fn staging(&self) -> Bytes {
        let staging = &self.0.get().staging;
        Bytes { ptr: staging.get().cast(), len: size_of_val(staging) }
    }
}

/// What one side of a channel has of its peer: the memory that it maps, and a way to wake it.
pub struct PeerMappings {
    side: Side,
    channel: ChannelMemory,
    segment: ControlSegment,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl PeerMappings {
    /// `side` is this side, `segment` is the peer's, and `wake` ends the peer's sleep.
    pub fn new(
        side: Side,
        channel: ChannelMemory,
        segment: ControlSegment,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { side, channel, segment, wake: Box::new(wake) })
    }

    /// Says on behalf of the peer, which has ended, that it is gone. Returns whether the peer had said
    /// so itself, as one that closes in good order does.
    pub fn mark_dead(&self) -> bool {
        self.theirs().flags.gone.fetch_or(1, Ordering::AcqRel) != 0
    }

    pub(super) fn ours(&self) -> &Half {
        match self.side {
            Side::Connector => &self.channel.0.get().connector,
            Side::Acceptor => &self.channel.0.get().acceptor,
        }
    }

    pub(super) fn theirs(&self) -> &Half {
        match self.side {
            Side::Connector => &self.channel.0.get().acceptor,
            Side::Acceptor => &self.channel.0.get().connector,
        }
    }

    pub(super) fn segment(&self) -> &ControlSegment {
        &self.segment
    }

    /// Sets a bit in the peer's ready set, and wakes the peer if it sleeps.
    pub(super) fn notify(&self, ready_bit: u32) {
        if self.segment.ready_set().set(ready_bit) {
            (self.wake)();
        }
    }
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
#[test]
fn the_layout_is_that_of_the_wire_version() {
    use std::mem::offset_of;
    assert_eq!([offset_of!(Flags, offer), offset_of!(Flags, active_key)], [128, 256]);
    assert_eq!([offset_of!(Half, outgoing), ChannelMemory::BYTES], [384, 36096]);
    assert_eq!([offset_of!(Control, epochs), offset_of!(Control, staging)], [4096, 17 * 4096]);
}
