//! Values in the launcher's datastore, which other nodes can read without a fence. Slurm has none.

use std::{ffi::c_char, ptr};

use super::{Pmix, Value, bindings::*, object};
use crate::Result;

impl Pmix {
    pub(super) fn publish(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let key = self.shared(self.me.rank, key);
        let entry = pmix_info_t { key, value: object(bytes), ..Default::default() };
        // SAFETY: the entry outlives the call, which blocks, and changes nothing in it.
        self.call("Publish", || unsafe { self.library.PMIx_Publish(&entry, 1) })
    }

    /// Fails at once if the rank has yet to publish the value.
    pub(super) fn look_up(&self, rank: u32, key: &str) -> Result<Value> {
        let mut entry = pmix_pdata_t { key: self.shared(rank, key), ..Default::default() };
        // SAFETY: it blocks, fills in the one entry, and is given no directives.
        self.call(&format!("Lookup of {key}"), || unsafe {
            self.library.PMIx_Lookup(&mut entry, 1, ptr::null(), 0)
        })?;
        Ok(Value(entry.value))
    }

    /// All of a user's jobs may share the datastore, so a key ends with the job's namespace.
    fn shared(&self, rank: u32, key: &str) -> pmix_key_t {
        let start = format!("{}-{rank}-", self.own(key).to_string_lossy());
        let name = start.bytes().map(|byte| byte as c_char).chain(self.me.nspace);
        let mut key = [0; size_of::<pmix_key_t>()];
        let [text @ .., _terminator] = &mut key;
        text.iter_mut().zip(name).for_each(|(to, from)| *to = from);
        key
    }
}
