//! Negotiates with libfabric, and chooses its provider, domain and address.

use std::{
    cmp::Reverse,
    ffi::CString,
    net::IpAddr,
    ptr::{NonNull, null, null_mut},
};

use matchwire_transport::{Result, wireup::Interface};
use nix::{
    libc,
    sys::socket::{SockaddrLike, SockaddrStorage},
};

use crate::{
    Options,
    sys::{self, library, signals, text, unavailable},
};

/// The providers that are known, best first. Any other comes last, and has the last name.
const RANKING: [&str; 12] = [
    "fabric:cxi",
    "fabric:efa",
    "fabric:opx",
    "fabric:psm3",
    "fabric:psm2",
    "fabric:verbs",
    "fabric:net",
    "fabric:tcp",
    "fabric:udp",
    "fabric:sockets",
    "fabric:shm",
    "fabric",
];
/// How many of them, from the first, have a device.
const WITH_DEVICES: usize = 6;

/// How the names in `/dev` start that those providers need.
const DEVICE_FILES: [&str; 3] = ["infiniband", "hfi1", "cxi"];

/// The providers that share locks between processes, which one that is killed can leave held.
const WEDGED_BY_A_KILL: [&str; 3] = ["shm", "sm2", "lnx"];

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
    /// Such as `tcp;ofi_rxm`.
    pub(crate) provider: String,
    pub(crate) domain: String,
    /// Its own address, if it has one in IP.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) capabilities: u32,
}

impl Choice {
    pub(crate) fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub(crate) fn is_stream(&self) -> bool {
        matches!(self.core(), "tcp" | "net" | "sockets")
    }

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

    /// The same choice with its source address at this port. It must have an IP address.
    pub(crate) fn at_port(&self, port: u16) -> Result<Self> {
        assert!(self.ip.is_some());
        // SAFETY: the copy owns its address, and both families have the port at the same place.
        unsafe {
            let choice = describe(&*self.info.ptr(), self.capabilities)?;
            (*(*choice.info.ptr()).src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be();
            Ok(choice)
        }
    }

    /// Whether it is safe to choose, or else the user has named it.
    fn is_allowed(&self, options: &Options) -> bool {
        let named = std::env::var("FI_PROVIDER").unwrap_or_default();
        !WEDGED_BY_A_KILL.contains(&self.core())
            || options.is_provider_asked_for
            || !named.starts_with('^')
                && named.split(',').any(|name| name.eq_ignore_ascii_case(self.core()))
    }

    fn place(&self) -> usize {
        let known =
            RANKING.iter().position(|name| name.strip_prefix("fabric:") == Some(self.core()));
        known.unwrap_or(RANKING.len() - 1)
    }

    /// What users and addresses call it.
    pub(crate) fn name(&self) -> &'static str {
        RANKING[self.place()]
    }

    fn suits(&self, options: &Options, allowed: &[Interface]) -> bool {
        let is_device = |name: &String| {
            self.domain.split(['-', '/']).next() == Some(name) || self.domain == *name
        };
        options.provider.as_ref().is_none_or(|name| name == self.core() || *name == self.provider)
            && (options.devices.is_empty()
                || self.place() >= WITH_DEVICES
                || options.devices.iter().any(is_device))
            && (self.place() < WITH_DEVICES || !options.wants_device)
            && !(options.skips_verbs && self.core() == "verbs")
            && (self.ip.is_none()
                || !options.selection.restricts()
                || self.place_among(allowed).is_some())
    }

    fn place_among(&self, allowed: &[Interface]) -> Option<usize> {
        allowed.iter().position(|interface| Some(interface.ip()) == self.ip)
    }

    /// The least is best. A provider that is reliable by itself beats one under a layer.
    fn rank(&self, options: &Options, allowed: &[Interface]) -> impl Ord + use<> {
        let layer = ["", "ofi_rxm"]
            .iter()
            .position(|&layer| self.provider.split(';').nth(1).unwrap_or_default() == layer);
        let is_misplaced = self.ip.is_some_and(|ip| ip.is_loopback() != options.is_local);
        let is_link_local = matches!(self.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        let place = self.place_among(allowed);
        let preference = place.and_then(|at| options.selection.place(&allowed[at].name, self.ip));
        (
            (layer.is_none(), self.place(), layer),
            (self.ip.is_none(), is_link_local, is_misplaced, place.is_none()),
            (preference, options.near.is_some() && self.ip != options.near, place),
            Reverse(self.capabilities),
        )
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
        info.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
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
        Ok(Choice { info: Info::copy(info)?, provider, domain, ip, capabilities })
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
    let allowed = options.selection.interfaces().map_err(unavailable)?;
    let mut all = Vec::new();
    for capabilities in CAPABILITIES {
        all.extend(offers(capabilities, options.provider.as_deref())?);
    }
    let suitable = all.into_iter().filter(|choice| choice.suits(options, &allowed));
    let (allowed_choices, unasked): (Vec<_>, Vec<_>) =
        suitable.partition(|choice| choice.is_allowed(options));
    let best = allowed_choices.into_iter().min_by_key(|choice| choice.rank(options, &allowed));
    let Some(choice) = best else {
        if options.wants_device {
            return Err(unavailable(
                "libfabric has no provider with a device that suits the settings",
            ));
        }
        if let Some(name) = unasked.first().map(Choice::core) {
            return Err(unavailable(format_args!(
                "a killed peer can hang libfabric's {name}, so it is used only with MATCHWIRE_PROVIDER=fabric:{name}"
            )));
        }
        let describe = |choice: Choice| format!("{} on {}", choice.core(), choice.domain);
        let found: std::collections::BTreeSet<_> =
            offers(sys::FI_MSG, None)?.into_iter().map(describe).collect();
        let found =
            if found.is_empty() { "none".to_owned() } else { Vec::from_iter(found).join(", ") };
        let wanted = options.provider.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        return Err(unavailable(format_args!(
            "libfabric has no provider{wanted} that suits the settings and FI_PROVIDER; it offers {found}"
        )));
    };
    Ok(choice)
}
