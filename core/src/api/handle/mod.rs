//! An endpoint that threads and async tasks share.
//!
//! `shared` is the lock around it. A future that cannot end at once is a `waiter`: it makes progress
//! itself for a moment, and then joins the `sleepers`, whom the `driver` serves.

mod calls;
mod driver;
mod packed;
mod receives;
mod run;
mod shared;
mod sleepers;
mod streams;
mod timer;
mod waiter;
mod watching;

use std::{
    fmt,
    sync::{Arc, mpsc},
    thread::JoinHandle,
};

pub use driver::Driver;
use matchwire_transport::wireup::spawn;
pub use packed::PackedMessages;
pub use run::Run;
use shared::{Guard, Shared};
pub use streams::{Messages, PeerEvents};

use crate::{Endpoint, Error, Refused, Result};

/// An [`Endpoint`] for threads and async tasks. It is `Clone + Send + Sync`, and its futures run on any
/// executor. They are `Send`, and keep a clone of it, so they can be spawned.
///
/// Dropping the last clone drops the endpoint, which blocks while that has open sends.
/// [`close`](Self::close) does not block.
///
/// ```
/// # use matchwire::*;
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let (ep, _) = init()?;
/// let handle = ep.into_handle()?;
/// let mut requests = handle.messages(Match::any(), Fresh::<u8>::up_to_bytes(1 << 20));
/// handle.send(handle.me(), 1, b"hello".to_vec()).await?;
/// let (bytes, _envelope) = requests.recv().await.expect("the endpoint is open")?;
/// assert_eq!(bytes, b"hello");
/// # Ok::<(), Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Handle(Arc<Inner>);

/// What the clones of a handle share. The last of them stops the driver.
struct Inner {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The process that has that thread.
    process: u32,
    mailboxes: packed::Mailboxes,
}

impl Endpoint {
    /// Turns it into a handle with a progress thread, which serves peers while the program computes.
    ///
    /// It is refused as [`Busy`](crate::ErrorKind::Busy) while a [posted](Self::post) operation has not
    /// been collected.
    pub fn into_handle(self) -> Result<Handle, Refused<Self>> {
        // The thread comes first, since the endpoint could not be taken back from a driver.
        let (sender, receiver) = mpsc::channel();
        let thread = match spawn("progress", move || receiver.into_iter().for_each(Driver::run)) {
            Ok(thread) => thread,
            Err(cause) => {
                let error = Error::system("start a progress thread", cause);
                return Err(Refused { op: self, error });
            }
        };
        let (shared, driver) = Driver::new(self)?;
        let _ = sender.send(driver);
        Ok(Handle::new(shared, Some(thread)))
    }

    /// Turns it into a handle without a thread, and the driver that the program's event loop must run.
    pub fn into_driven(self) -> Result<(Handle, Driver), Refused<Self>> {
        Driver::new(self).map(|(shared, driver)| (Handle::new(shared, None), driver))
    }
}

impl Handle {
    fn new(shared: Arc<Shared>, thread: Option<JoinHandle<()>>) -> Self {
        Self(Arc::new(Inner {
            shared,
            thread,
            process: std::process::id(),
            mailboxes: Default::default(),
        }))
    }

    #[inline]
    fn shared(&self) -> &Shared {
        &self.0.shared
    }

    #[inline]
    pub(super) fn state(&self) -> Guard<'_> {
        self.shared().lock()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.timer.stop();
        // This may be the progress thread itself, if a waker that it has dropped owned the last handle.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != std::thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:?})", self.me())
    }
}
