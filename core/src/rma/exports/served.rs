//! The valid keys, as the target of an emulated access needs them, in a table that the control thread shares.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use matchwire_transport::{EndpointId, LocalAtomics, RemoteAddr};

use crate::{
    reduce::Update,
    rma::{denial::Denial, key::KeyAttributes, local_target::LocalTarget, op::nic_atomic},
};

pub(in crate::rma) struct ServedKey {
    pub(in crate::rma) attributes: KeyAttributes,
    pub(in crate::rma) target: LocalTarget,
    pub(in crate::rma) grantee: Option<EndpointId>,
    /// The NIC that does its atomics, and where its MR starts.
    pub(super) nic: Option<(Arc<dyn LocalAtomics>, RemoteAddr)>,
}

// SAFETY: a segment's memory and its lock are made for other threads and processes to use.
unsafe impl Send for ServedKey {}

impl ServedKey {
    /// Does an atomic at `offset` in its range through this endpoint's NIC, and returns the old value.
    pub(in crate::rma) fn update_by_nic(
        &self,
        offset: usize,
        update: &Update,
        operand: u64,
    ) -> Result<u64, Denial> {
        let (nic, start) = self.nic.as_ref().ok_or(Denial::NicFailed)?;
        nic.update(nic_atomic(update, operand), start.offset(offset as u64))
            .map_err(|_| Denial::NicFailed)
    }
}

/// By their ids. A key's range is alive while the key is here, so the lock is held for the length of each access.
#[derive(Clone, Default)]
pub(in crate::rma) struct ServedKeys(Arc<Mutex<HashMap<u64, ServedKey>>>);

impl ServedKeys {
    /// As [`ServedKey::update_by_nic`], unless the key has been revoked.
    pub(in crate::rma) fn update_by_nic(
        &self,
        key_id: u64,
        offset: usize,
        update: &Update,
        operand: u64,
    ) -> Result<u64, Denial> {
        self.lock().get(&key_id).ok_or(Denial::Revoked)?.update_by_nic(offset, update, operand)
    }

    pub(in crate::rma) fn lock(&self) -> MutexGuard<'_, HashMap<u64, ServedKey>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
