//! Negotiates with libfabric, and has [`ranking`](crate::ranking) choose among what it offers.

use std::{
    ffi::CString,
    path::Path,
    ptr::{NonNull, null, null_mut},
};

use matchwire_transport::{Result, is_on_this_numa_node};
use nix::{
    libc,
    sys::socket::{SockaddrLike, SockaddrStorage},
};

use crate::{
    Options,
    ranking::{Candidate, Criteria, Refusal},
    sys::{self, library, signals, text, unavailable},
};

/// How the names in `/dev` start that providers with a device need.
const DEVICE_FILES: [&str; 3] = ["infiniband", "hfi1", "cxi"];

pub(crate) const VERBS: &str = "verbs;ofi_rxm";

/// What is asked for in turn. Each provider counts with the first that it has.
const CAPABILITIES: [u32; 3] =
    [sys::FI_MSG | sys::FI_RMA | sys::FI_ATOMIC, sys::FI_MSG | sys::FI_RMA, sys::FI_MSG];

/// An `fi_info` that the library allocated, with those that follow it.
pub(crate) struct Info(NonNull<sys::fi_info>);

impl Info {
    /// A copy of one `fi_info`, or with null an empty one.
    unsafe fn copy(info: *const sys::fi_info) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        NonNull::new(unsafe { library().fi_dupinfo(info) })
            .map(Self)
            .ok_or_else(|| unavailable("memory has run out"))
    }

    pub(crate) fn ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { library().fi_freeinfo(self.ptr()) };
    }
}

/// One way to open an endpoint.
pub(crate) struct Choice {
    pub(crate) info: Info,
    candidate: Candidate,
}

impl std::ops::Deref for Choice {
    type Target = Candidate;

    fn deref(&self) -> &Candidate {
        &self.candidate
    }
}

impl Choice {
    /// The provider's version, such as 117 for that of libfabric 1.17.
    pub(crate) fn version(&self) -> u32 {
        // SAFETY: the library filled in the attributes.
        unsafe { (*(*self.info.ptr()).fabric_attr).prov_version >> 16 }
    }

    /// What to open the domain and its endpoint with.
    ///
    /// Without an SRQ, `rxm` over `verbs` crashes when a connection ends with a message unread. It uses
    /// one if `FI_OFI_RXM_USE_SRX` says so, which cannot be set soundly beside other threads, or else
    /// if their provider's name mentions `tcp`. Excluding `tcp` by name does that.
    pub(crate) fn info_for_domain(&self) -> Result<Info> {
        // SAFETY: the copy has its attributes, and owns its name, which `fi_freeinfo` frees.
        unsafe {
            let info = Info::copy(self.info.ptr())?;
            if self.provider == VERBS {
                let name = &mut (*(*info.ptr()).fabric_attr).prov_name;
                libc::free(name.cast());
                *name = libc::strdup(c"verbs;ofi_rxm;^tcp".as_ptr());
            }
            Ok(info)
        }
    }

    /// This choice with its source address at `port`. It must have an IP address.
    pub(crate) fn at_port(&self, port: u16) -> Result<Self> {
        assert!(self.ip.is_some());
        // SAFETY: the copy owns its address, and both families have the port at the same place.
        unsafe {
            let choice = describe(&*self.info.ptr(), self.capabilities)?;
            (*(*choice.info.ptr()).src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be();
            Ok(choice)
        }
    }
}

fn hints(capabilities: u32, provider: Option<&str>) -> Result<Info> {
    use sys::*;
    // SAFETY: an empty `fi_info` has all its attributes, and `fi_freeinfo` frees the name.
    unsafe {
        let hints = Info::copy(null())?;
        let info = &mut *hints.ptr();
        let domain = &mut *(*hints.ptr()).domain_attr;
        info.caps = capabilities.into();
        info.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA | FI_ASYNC_IOV;
        (*info.ep_attr).type_ = FI_EP_RDM;
        // A put is over when its target can see it.
        (*info.tx_attr).op_flags =
            if capabilities & FI_RMA == 0 { 0 } else { FI_DELIVERY_COMPLETE.into() };
        domain.mr_mode =
            (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
                as i32;
        domain.threading = FI_THREAD_DOMAIN;
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.data_progress = FI_PROGRESS_MANUAL;
        if let Some(name) = provider.and_then(|name| CString::new(name).ok()) {
            (*info.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        }
        Ok(hints)
    }
}

/// # Safety
///
/// It must be one that `fi_getinfo` returned.
unsafe fn describe(info: &sys::fi_info, capabilities: u32) -> Result<Choice> {
    // SAFETY: the caller vouches for its attributes, and its address has the length that it gives.
    unsafe {
        let is_ip = matches!(
            info.addr_format,
            sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6
        );
        let address = is_ip
            .then(|| SockaddrStorage::from_raw(info.src_addr.cast(), Some(info.src_addrlen as u32)))
            .flatten();
        let ip = address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
            v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        let provider = text((*info.fabric_attr).prov_name);
        let domain = text((*info.domain_attr).name);
        let device = domain.trim_end_matches("-rdm");
        let is_near = ["/sys/class/infiniband", "/sys/class/cxi"]
            .iter()
            .any(|class| is_on_this_numa_node(&Path::new(class).join(device)));
        let candidate = Candidate { provider, domain, ip, capabilities, is_near };
        Ok(Choice { info: Info::copy(info)?, candidate })
    }
}

fn offers(capabilities: u32, provider: Option<&str>) -> Result<Vec<Choice>> {
    let hints = hints(capabilities, provider)?;
    let mut first = null_mut();
    // SAFETY: the hints are whole, and the list is freed only after it has been read.
    unsafe {
        // Older EFA devices do reads and writes themselves only for those who ask for 1.18.
        let version = library().fi_version().min(sys::VERSION + 1);
        library().fi_getinfo(version, null(), null(), 0, hints.ptr(), &mut first);
        let _list = NonNull::new(first).map(Info);
        std::iter::successors(first.as_ref(), |info| info.next.as_ref())
            .map(|info| describe(info, capabilities))
            .collect()
    }
}

fn has_device_files() -> bool {
    let mut entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    entries.any(|entry| {
        DEVICE_FILES.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start))
    })
}

/// Loads libfabric, and returns its best choice.
pub(crate) fn choose(options: &Options) -> Result<Choice> {
    // Loading the library and listing its providers take far longer than the rest of a job's start.
    if options.wants_device && !has_device_files() {
        return Err(unavailable("this machine has no RDMA, Omni-Path or Slingshot device"));
    }
    sys::load()?;
    signals::keeping_all(|| best(options))
}

fn best(options: &Options) -> Result<Choice> {
    let interfaces = options.selection.interfaces().map_err(unavailable)?;
    let fi_provider = std::env::var("FI_PROVIDER").unwrap_or_default();
    let criteria = Criteria { options, interfaces: &interfaces, fi_provider: &fi_provider };
    let mut all = Vec::new();
    for capabilities in CAPABILITIES {
        all.extend(offers(capabilities, options.provider.as_deref())?);
    }
    let candidates = Vec::from_iter(all.iter().map(|choice| choice.candidate.clone()));
    match criteria.choose(&candidates) {
        Ok(place) => Ok(all.swap_remove(place)),
        Err(Refusal::Unasked(why)) => Err(unavailable(why)),
        Err(Refusal::NoneSuits) if options.wants_device => {
            Err(unavailable("libfabric has no provider with a device that suits the settings"))
        }
        Err(Refusal::NoneSuits) => {
            let describe = |choice: Choice| format!("{} on {}", choice.core(), choice.domain);
            let found: std::collections::BTreeSet<_> =
                offers(sys::FI_MSG, None)?.into_iter().map(describe).collect();
            let found =
                if found.is_empty() { "none".to_owned() } else { Vec::from_iter(found).join(", ") };
            let wanted =
                options.provider.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            Err(unavailable(format_args!(
                "libfabric has no provider{wanted} that suits the settings and FI_PROVIDER; it offers {found}"
            )))
        }
    }
}
