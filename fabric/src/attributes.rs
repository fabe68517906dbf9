//! What a libfabric provider can do: its `fi_info`, corrected by what is known of each provider.

use matchwire_transport::Capabilities;

use crate::{
    choice::{Choice, VERBS},
    endpoint::MAX_IOV,
    sys,
};

/// A longer transfer would hold up the frames behind it on a provider that has one stream.
const LONGEST_TRANSFER: usize = 4 << 20;
/// What the layered providers send without a handshake of their own.
const USUAL_MESSAGE: usize = 16 << 10;
/// Each message through a bare TCP stream costs system calls, and none a handshake.
const STREAM_MESSAGE: usize = 64 << 10;

/// The receives that all links share. A provider in software buffers a message that finds none posted.
const RECEIVES: usize = 31;
/// A device has only a little room for such messages, and then stops all its senders.
const DEVICE_RECEIVES: usize = 255;

/// What copies the bytes of a transfer to and from this process's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copier {
    /// The provider, inside its calls.
    Progress,
    /// The provider inside its calls, or the peer's process whenever it runs.
    Peer,
    /// A device, which loses its access when an MR is closed.
    UncachedDevice,
    /// A device, or whatever else an unknown provider has.
    Device,
}

/// What the provider has said of itself.
#[derive(Clone, Copy)]
pub(crate) struct ProviderAttrs {
    /// Here `max_frame` is the longest message, with its header.
    pub(crate) limits: Capabilities,
    pub(crate) protocol: u32,
    pub(crate) inject: usize,
    /// How many receives to keep posted.
    pub(crate) receives: usize,
    pub(crate) mr_mode: u32,
    pub(crate) key_bytes: usize,
    pub(crate) has_completion_data: bool,
    pub(crate) orders_reads: bool,
    /// Whether a read also comes after all the data of earlier writes.
    pub(crate) orders_reads_after_writes: bool,
    /// Whether a dead peer's kernel may go on sending its writes for long.
    pub(crate) outlives_peers: bool,
    /// Whether a transfer with a dead peer ends with an error, rather than never.
    pub(crate) fails_transfers: bool,
    pub(crate) copier: Copier,
}

/// # Safety
///
/// The domain and the endpoint must be the choice's.
pub(crate) unsafe fn provider_attrs(
    choice: &Choice,
    domain: *mut sys::fid_domain,
    fid_ep: *mut sys::fid_ep,
) -> ProviderAttrs {
    use sys::*;
    // SAFETY: the library filled in every attribute.
    unsafe {
        let info = &*choice.info.ptr();
        let tx = &*info.tx_attr;
        let attributes = &*info.domain_attr;
        let longest = (*info.ep_attr).max_msg_size;
        let has = |op, kind: u64| {
            let mut most = fi_atomic_attr::default();
            let mut status = call!(domain, ops: query_atomic(FI_UINT64, op, &mut most, kind));
            // `opx` leaves the answer to its endpoints.
            if status == -(FI_ENOSYS as i32) && kind == FI_FETCH_ATOMIC {
                status = call!(fid_ep, atomic: readwritevalid(FI_UINT64, op, &mut most.count));
            } else if status == -(FI_ENOSYS as i32) {
                status = call!(fid_ep, atomic: compwritevalid(FI_UINT64, op, &mut most.count));
            }
            status == 0 && most.count > 0
        };
        let has_rma = choice.capabilities & FI_RMA != 0;
        let copier = match choice.core() {
            "tcp" | "net" | "sockets" | "udp" => Copier::Progress,
            "shm" => Copier::Peer,
            "verbs" if choice.provider == VERBS => Copier::UncachedDevice,
            _ => Copier::Device,
        };
        let frame = match tx.inject_size {
            // A message that is injected in software is out of this process's hands, and arrives even if that dies.
            inject @ 4096.. if copier != Copier::Device => inject.min(USUAL_MESSAGE),
            _ if matches!(&*choice.provider, "tcp" | "net") => STREAM_MESSAGE,
            _ => USUAL_MESSAGE,
        };
        let receives = if copier == Copier::Device { DEVICE_RECEIVES } else { RECEIVES };
        ProviderAttrs {
            limits: Capabilities {
                max_frame: frame.min(longest),
                max_transfer: if has_rma { longest.min(LONGEST_TRANSFER) } else { 0 },
                max_gather: tx.iov_limit.clamp(1, MAX_IOV),
                has_mrs: has_rma,
                has_sinks: has_rma && matches!(copier, Copier::Device | Copier::UncachedDevice),
                has_revocable_pins: false,
                has_atomics: choice.capabilities & FI_ATOMIC != 0
                    && has(FI_SUM, FI_FETCH_ATOMIC)
                    && has(FI_CSWAP, FI_COMPARE_ATOMIC),
                reads_outlast_link: true,
                has_bulk: false,
            },
            protocol: (*info.ep_attr).protocol,
            inject: tx.inject_size,
            receives: (*info.rx_attr).size.clamp(2, receives),
            mr_mode: attributes.mr_mode as u32,
            key_bytes: attributes.mr_key_size,
            // The size speaks only for messages. On writes, `cxi` needs a variable, `opx` before 2.1 drops the data
            // with no error, and `verbs` takes it for a message if the peer has an SRQ.
            has_completion_data: attributes.cq_data_size >= 4
                && matches!(choice.core(), "tcp" | "net" | "efa" | "shm"),
            outlives_peers: choice.is_stream() && choice.ip.is_some_and(|ip| !ip.is_loopback()),
            fails_transfers: !matches!(choice.core(), "shm" | "udp"),
            copier,
            orders_reads: tx.msg_order & (u64::from(FI_ORDER_RAR) | FI_ORDER_RMA_RAR) != 0,
            orders_reads_after_writes: tx.msg_order & (u64::from(FI_ORDER_RAW) | FI_ORDER_RMA_RAW)
                != 0
                && (*info.ep_attr).max_order_raw_size >= longest,
        }
    }
}
