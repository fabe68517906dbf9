//! The calls that make, use and free a window, for an endpoint and for a handle.

use super::{
    Content, Window,
    runner::{Runner, block},
};
use crate::{Deadline, Endpoint, Group, Handle, Remote, Result, Sharing};

impl Endpoint {
    /// Allocates a zeroed segment on each rank of a group, which all call this, each with a length of its
    /// own. If any of them cannot, all fail.
    pub fn alloc_window(&mut self, group: &Group, len: usize, sharing: Sharing) -> Result<Window> {
        self.alloc_window_timeout(group, len, sharing, Deadline::NEVER)
    }

    /// Like [`alloc_window`](Self::alloc_window), with a deadline at which the group fails.
    pub fn alloc_window_timeout(
        &mut self,
        group: &Group,
        len: usize,
        sharing: Sharing,
        deadline: impl Into<Deadline>,
    ) -> Result<Window> {
        let deadline = deadline.into().moment(self.view().host());
        block(Window::allocate(&mut Runner::Blocking(self), group, len, sharing, deadline))
    }

    /// The part of a window that `rank` has, which is attached when it is first asked for.
    pub fn remote(&mut self, window: &Window, rank: usize) -> Result<Remote> {
        self.remote_timeout(window, rank, Deadline::NEVER)
    }

    /// Like [`remote`](Self::remote), with a deadline.
    pub fn remote_timeout(
        &mut self,
        window: &Window,
        rank: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<Remote> {
        let deadline = deadline.into().moment(self.view().host());
        block(window.parts.attach(&mut Runner::Blocking(self), rank, Content::Data, deadline))
    }

    /// A collective of the window's group. Once it returns, every rank's earlier one-sided operations
    /// are visible.
    pub fn fence(&mut self, window: &Window) -> Result<()> {
        self.fence_timeout(window, Deadline::NEVER)
    }

    /// Like [`fence`](Self::fence), with a deadline at which the group fails.
    pub fn fence_timeout(&mut self, window: &Window, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().moment(self.view().host());
        block(window.parts.fence(&mut Runner::Blocking(self), deadline))
    }

    /// A [`fence`](Self::fence), and then the end of the window, as dropping it is. If a member is lost or the group
    /// is revoked, it succeeds without waiting for the others, unless it has been given a group to
    /// [fence among](Window::fence_among).
    pub fn free_window(&mut self, window: Window) -> Result<()> {
        self.free_window_timeout(window, Deadline::NEVER)
    }

    /// Like [`free_window`](Self::free_window), with a deadline at which the group fails.
    pub fn free_window_timeout(
        &mut self,
        window: Window,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let deadline = deadline.into().moment(self.view().host());
        block(window.parts.free(&mut Runner::Blocking(self), deadline))
    }
}

/// The collectives among these take their places in their group's order as they are awaited, so await each before the
/// next collective starts. Dropping one that has started fails its group.
impl Handle {
    /// See [`Endpoint::alloc_window`].
    pub fn alloc_window(
        &self,
        group: &Group,
        len: usize,
        sharing: Sharing,
    ) -> impl Future<Output = Result<Window>> + Send + use<> {
        let handle = self.clone();
        let group = group.clone();
        async move { Window::allocate(&mut Runner::Async(&handle), &group, len, sharing, None).await }
    }

    /// See [`Endpoint::remote`].
    pub fn remote(
        &self,
        window: &Window,
        rank: usize,
    ) -> impl Future<Output = Result<Remote>> + Send + use<> {
        let handle = self.clone();
        let parts = window.parts.clone();
        async move { parts.attach(&mut Runner::Async(&handle), rank, Content::Data, None).await }
    }

    /// See [`Endpoint::fence`].
    pub fn fence(&self, window: &Window) -> impl Future<Output = Result<()>> + Send + use<> {
        let handle = self.clone();
        let parts = window.parts.clone();
        async move { parts.fence(&mut Runner::Async(&handle), None).await }
    }

    /// See [`Endpoint::free_window`].
    pub fn free_window(&self, window: Window) -> impl Future<Output = Result<()>> + Send + use<> {
        let handle = self.clone();
        async move { window.parts.free(&mut Runner::Async(&handle), None).await }
    }
}
