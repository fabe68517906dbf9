//! The calls that take a window's lock, and what holds it for the program.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    time::Instant,
};

use super::{LockMode, Tenure};
use crate::{
    Deadline, Endpoint, Handle, Remote, Result, Window,
    api::window::runner::{Runner, block},
};

impl Endpoint {
    /// Waits for the lock on the part of a window that `rank` has. Fails with
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if a rank is lost while it holds that lock, until that is
    /// [recovered](Self::recover_lock). One that is lost while it waits is passed over.
    ///
    /// The lock holds up only those who ask for it. It needs the progress of `rank` where atomics do.
    pub fn lock<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        mode: LockMode,
    ) -> Result<LockGuard<'a>> {
        self.lock_timeout(window, rank, mode, Deadline::NEVER)
    }

    /// Like [`lock`](Self::lock), with a deadline at which this rank leaves the queue. An attempt that is
    /// under way gets 50 ms more, so a deadline that has passed takes a lock that is free.
    pub fn lock_timeout<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        mode: LockMode,
        deadline: impl Into<Deadline>,
    ) -> Result<LockGuard<'a>> {
        self.take_lock(window, rank, mode, false, deadline.into())
    }

    /// Takes a lock exclusively, though holders that are lost have not given it up. The program can then repair the part.
    /// Once the guard is dropped, the lock works as before.
    ///
    /// A holder that is lost only to this rank may still be running. After an [agreement](Self::agree) it has been cut off.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// # let window = ep.alloc_window(&world, 8, Sharing::new())?;
    /// if ep.lock(&window, 0, LockMode::Shared).is_err_and(|error| error.kind() == ErrorKind::Poisoned) {
    ///     let mut guard = ep.recover_lock(&window, 0)?;
    ///     let part = guard.part();
    ///     guard.put(part.at(0), &[0u64])?;
    /// }
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn recover_lock<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
    ) -> Result<LockGuard<'a>> {
        self.recover_lock_timeout(window, rank, Deadline::NEVER)
    }

    /// Like [`recover_lock`](Self::recover_lock), with a deadline as in [`lock_timeout`](Self::lock_timeout).
    pub fn recover_lock_timeout<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<LockGuard<'a>> {
        self.take_lock(window, rank, LockMode::Exclusive, true, deadline.into())
    }

    fn take_lock<'a>(
        &'a mut self,
        window: &'a Window,
        rank: usize,
        mode: LockMode,
        recovers: bool,
        deadline: Deadline,
    ) -> Result<LockGuard<'a>> {
        let deadline = deadline.moment(self.view().host());
        let tenure =
            block(Tenure::new(&mut Runner::Blocking(self), &window.parts, rank, deadline))?;
        let mut guard =
            LockGuard { ep: self, data: tenure.data, tenure: None, window: PhantomData };
        block(guard.tenure.insert(tenure).take(
            &mut Runner::Blocking(guard.ep),
            mode,
            recovers,
            deadline,
        ))?;
        Ok(guard)
    }
}

/// A lock that is held. It dereferences to the endpoint, and dropping it is [`unlock`](Self::unlock).
#[must_use = "the lock is given up when this is dropped"]
pub struct LockGuard<'a> {
    ep: &'a mut Endpoint,
    data: Remote,
    /// Absent once it has been given up.
    tenure: Option<Tenure>,
    window: PhantomData<&'a Window>,
}

impl LockGuard<'_> {
    /// The part that is locked.
    pub fn part(&self) -> Remote {
        self.data
    }

    /// Waits until this rank's operations on the part are visible, and gives up the lock.
    pub fn unlock(self) -> Result<()> {
        self.unlock_timeout(Deadline::NEVER)
    }

    /// Like [`unlock`](Self::unlock), with a deadline after which the endpoint finishes that as it makes progress.
    pub fn unlock_timeout(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let limit = deadline.into().moment(self.ep.view().host());
        self.give_up(limit)
    }

    fn give_up(&mut self, limit: Option<Instant>) -> Result<()> {
        let Some(mut tenure) = self.tenure.take() else { return Ok(()) };
        tenure.memory.set_limit(limit);
        let outcome = block(tenure.give_up(&mut Runner::Blocking(self.ep)));
        if !tenure.is_given_up() {
            self.ep.worker().leave_unfinished(move |worker| tenure.give_up_unattended(worker));
        }
        outcome
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let Some(tenure) = &self.tenure else { return };
        // Only one that was never held has a limit, which is that of its attempt.
        let limit = tenure.memory.limit();
        let _ = self.give_up(limit);
    }
}

impl Deref for LockGuard<'_> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        self.ep
    }
}

impl DerefMut for LockGuard<'_> {
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.ep
    }
}

impl fmt::Debug for LockGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LockGuard({:?})", self.data.owner())
    }
}

impl Handle {
    /// See [`Endpoint::lock`]. Tasks that share the handle take turns at one part, in either mode. Dropping it leaves the queue.
    ///
    /// ```
    /// # use matchwire::*;
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// # let (ep, world) = init()?;
    /// let handle = ep.into_handle()?;
    /// let window = handle.alloc_window(&world, 8, Sharing::new()).await?;
    /// let lock = handle.lock(&window, 0, LockMode::Exclusive).await?;
    /// handle.run(Op::put(lock.part().at(0), [7u64])).await.0?;
    /// lock.unlock().await?;
    /// handle.free_window(window).await?;
    /// # Ok::<(), Error>(()) }).unwrap();
    /// ```
    pub fn lock(
        &self,
        window: &Window,
        rank: usize,
        mode: LockMode,
    ) -> impl Future<Output = Result<WindowLock>> + Send + use<> {
        self.take_lock(window, rank, mode, false)
    }

    /// See [`Endpoint::recover_lock`].
    pub fn recover_lock(
        &self,
        window: &Window,
        rank: usize,
    ) -> impl Future<Output = Result<WindowLock>> + Send + use<> {
        self.take_lock(window, rank, LockMode::Exclusive, true)
    }

    fn take_lock(
        &self,
        window: &Window,
        rank: usize,
        mode: LockMode,
        recovers: bool,
    ) -> impl Future<Output = Result<WindowLock>> + Send + use<> {
        let handle = self.clone();
        let parts = window.parts.clone();
        async move {
            let runner = &mut Runner::Async(&handle);
            let tenure = Tenure::new(runner, &parts, rank, None).await?;
            let mut lock = WindowLock { handle: handle.clone(), data: tenure.data, tenure: None };
            lock.tenure.insert(tenure).take(runner, mode, recovers, None).await?;
            Ok(lock)
        }
    }
}

/// A lock that a task holds, from [`Handle::lock`]. Dropping it is [`unlock`](Self::unlock), with nobody waiting for that.
#[must_use = "the lock is given up when this is dropped"]
pub struct WindowLock {
    handle: Handle,
    data: Remote,
    /// Absent only while it is being dropped.
    tenure: Option<Tenure>,
}

impl WindowLock {
    /// The part that is locked.
    pub fn part(&self) -> Remote {
        self.data
    }

    /// Waits until this rank's operations on the part are visible, and gives up the lock.
    pub async fn unlock(mut self) -> Result<()> {
        let Some(tenure) = &mut self.tenure else { return Ok(()) };
        tenure.give_up(&mut Runner::Async(&self.handle)).await
    }
}

impl Drop for WindowLock {
    fn drop(&mut self) {
        if let Some(tenure) = self.tenure.take() {
            self.handle.leave_to_driver(move |worker| tenure.give_up_unattended(worker));
        }
    }
}

impl fmt::Debug for WindowLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WindowLock({:?})", self.data.owner())
    }
}
