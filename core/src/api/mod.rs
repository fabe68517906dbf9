//! The API: an endpoint, and the ways to run an operation on it.
//!
//! This layer checks arguments, lends buffers and takes them back, and leaves all else to the worker. Its
//! `unsafe` is that of reclaiming a buffer once its request has ended, and of the public `unsafe` calls.

mod accept;
pub mod action;
mod blocking;
mod close;
mod collectives;
mod completion;
mod counters;
mod dial;
mod fetched;
mod handle;
mod insight;
mod one_sided;
mod op;
mod peers;
mod posted;
mod prepared;
mod probe;
mod recovery;
mod refused;
mod runtime;
mod scope;
mod segments;
mod window;

use std::{fmt, time::Duration};

pub use close::Undelivered;
pub use completion::Completion;
pub use handle::{Driver, Handle, Messages, PackedMessages, PeerEvents, Run};
pub use op::Op;
pub use prepared::Prepared;
pub use probe::Claim;
pub use refused::Refused;
pub use runtime::{Issued, Silent};
pub use scope::{Scope, Ticket};
pub use window::{LockGuard, LockMode, Window, WindowLock};

use crate::{Buf, Group, Result, fork::ProcessOwned, setup::Setup, worker::Worker};

/// One end of every connection that a thread has, with its queues and its registered memory.
///
/// It makes progress only inside its own calls, and takes no lock; each thread that communicates
/// has an endpoint of its own, or shares a [`Handle`](crate::Handle). An [`Op`] runs on it in one of these ways:
///
/// | Way | Buffer | Calls |
/// |---|---|---|
/// | blocking | borrowed | [`send`](Self::send), [`recv`](Self::recv), [`run`](Self::run) |
/// | scoped | borrowed | [`scope`](Self::scope) |
/// | posted | owned | [`post`](Self::post), then [`poll`](Self::poll) or [`wait`](Self::wait) |
/// | prepared | owned, reused | [`prepare`](Self::prepare), [`start`](Self::start), [`finish`](Self::finish) |
/// | async | owned | [`into_handle`](Self::into_handle), then [`Handle::run`](crate::Handle::run) |
///
/// Dropping it is [`close`](Self::close), which then waits for the ranks of its job for as long as they live,
/// and for other peers up to the `linger` setting.
///
/// ```
/// let (mut ep, world) = matchwire::init()?;
/// let next = world.peer((world.rank() + 1) % world.size());
/// ep.send(next, 7, &[1.0f64, 2.0])?;
/// assert_eq!(ep.recv_vec::<f64>(matchwire::Match::tag(7))?.0, [1.0, 2.0]);
/// ep.close(std::time::Duration::from_secs(5))?;
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "worker", alias = "ucp_worker", alias = "fid_ep")]
pub struct Endpoint {
    worker: ProcessOwned<Box<Worker>>,
}

impl Endpoint {
    /// Opens an endpoint and makes it known to its job.
    #[doc(hidden)]
    pub fn open(setup: Setup) -> Result<(Self, Group)> {
        let mut endpoint = Self { worker: ProcessOwned::new(Box::new(Worker::new(setup)?)) };
        let world = endpoint.worker.start()?;
        Ok((endpoint, world))
    }

    #[inline(always)]
    pub(crate) fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> &Worker {
        &self.worker
    }

    /// Allocates `len` zeroed bytes of registered memory, aligned to 64 bytes, or to 4096 if there
    /// are that many.
    #[doc(alias = "ibv_reg_mr", alias = "ucp_mem_map")]
    pub fn alloc(&mut self, len: usize) -> Result<Buf> {
        self.alloc_aligned(len, 1)
    }

    /// Like [`alloc`](Self::alloc), at a multiple of `alignment` too, which is a power of two up to 1 GiB.
    ///
    /// ```
    /// # let (mut ep, _) = matchwire::init()?;
    /// let buf = ep.alloc_aligned(100, 2 << 20)?;
    /// assert_eq!((buf.len(), buf.as_ptr().addr() % (2 << 20)), (100, 0));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn alloc_aligned(&mut self, len: usize, alignment: usize) -> Result<Buf> {
        self.worker.alloc_by(matchwire_transport::Heap::allocate, len, alignment)
    }

    /// Makes progress for a while.
    pub(crate) fn idle(&mut self, time: Duration) {
        self.worker().wait_until(time.into(), |_| false);
    }

    /// Panics if its tables disagree with each other. It is slow, and meant for tests.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.view().check_invariants();
    }

    /// Moves whatever can move without waiting, and returns whether anything did.
    #[doc(alias = "ucp_worker_progress")]
    pub fn progress(&mut self) -> bool {
        self.worker().poll()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.worker.conn().name(self.me()))
    }
}
