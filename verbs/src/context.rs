//! An open device (`ibv_context`): what its ports are like, and its asynchronous events.

use std::{
    ffi::CStr,
    io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    ptr::null_mut,
};

use matchwire_transport::{
    Error, ParentOnly, Result, is_on_this_numa_node, line_rate, wireup::Interface,
};

use crate::{
    path::PARTITION,
    port::{Gid, GidEntry, IbAddress, LinkLayer, Port, RoceVersion},
    sys::{self, Owned, check, ibverbs, own},
};

/// The most P_Keys that are read from a port's table, and offered to a peer.
const MAX_PKEYS: usize = 128;
/// `ARPHRD_INFINIBAND`, as sysfs shows an interface's type.
const IPOIB_TYPE: &str = "32";

pub(crate) struct Context {
    /// While a child had the command descriptor, the QPs would go on answering after this process's death.
    _parent_only: ParentOnly,
    raw: Owned<sys::ibv_context>,
    pub(crate) name: String,
    pub(crate) attributes: sys::ibv_device_attr,
}

/// What an asynchronous event means for the endpoint.
pub(crate) enum AsyncEvent {
    /// The device, the CQ or the SRQ will not work again.
    Fatal,
    /// A port's state, LID, GIDs or P_Keys have changed.
    PortChanged,
    /// The QP with this number has gone to the error state.
    QpFailed(u32),
    Other,
}

/// The text of a file in sysfs, or none if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

impl Context {
    /// Opens each of the machine's devices, or only the one with a name.
    pub(crate) fn open_all(only: Option<&str>) -> Result<Vec<Result<Self>>> {
        sys::load()?;
        // SAFETY: the count is optional.
        let list = unsafe { ibverbs().ibv_get_device_list(null_mut()) };
        if list.is_null() && io::Error::last_os_error().kind() == io::ErrorKind::Unsupported {
            return Ok(Vec::new());
        }
        let list = own!(list, ibv_free_device_list, "list the RDMA devices");
        let list = list.map_err(sys::unavailable)?;
        // SAFETY: a null pointer ends the list.
        let devices = (0..).map(|place| unsafe { *list.ptr().add(place) });
        let devices = devices.take_while(|device| !device.is_null());
        // SAFETY: the list keeps its devices alive.
        let name_of = |device| unsafe { CStr::from_ptr(ibverbs().ibv_get_device_name(device)) };
        let devices = devices.filter(|&device| {
            only.is_none_or(|only| name_of(device).to_bytes() == only.as_bytes())
        });
        // SAFETY: as above.
        Ok(devices.map(|device| unsafe { Self::open(device) }).collect())
    }

    /// # Safety
    ///
    /// The device must be in a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device) -> Result<Self> {
        // SAFETY: the caller vouches for the device, and the context keeps its descriptors open.
        unsafe {
            let name = CStr::from_ptr(ibverbs().ibv_get_device_name(device));
            let name = name.to_string_lossy().into_owned();
            let action = format!("open {name}");
            let raw = own!(ibverbs().ibv_open_device(device), ibv_close_device, &action)?;
            let parent_only = ParentOnly::new(BorrowedFd::borrow_raw((*raw.ptr()).cmd_fd));
            let mut attributes = sys::ibv_device_attr::default();
            check(ibverbs().ibv_query_device(raw.ptr(), &mut attributes), &action)?;
            let context = Self { _parent_only: parent_only, raw, name, attributes };
            rustix::io::ioctl_fionbio(context.async_file(), true)
                .map_err(|cause| Error::system(&action, cause))?;
            Ok(context)
        }
    }

    pub(crate) fn ptr(&self) -> *mut sys::ibv_context {
        self.raw.ptr()
    }

    pub(crate) fn async_file(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.ptr()).async_fd) }
    }

    /// Takes and acknowledges the next asynchronous event, if there is one.
    pub(crate) fn next_async_event(&self) -> Option<AsyncEvent> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open.
        if unsafe { ibverbs().ibv_get_async_event(self.ptr(), &mut event) } != 0 {
            return None;
        }
        let meaning = match event.event_type {
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                // SAFETY: these name a QP, which cannot be destroyed until they have been acknowledged.
                AsyncEvent::QpFailed(unsafe { (*event.element.qp).qp_num })
            }
            sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR | sys::IBV_EVENT_DEVICE_FATAL => {
                AsyncEvent::Fatal
            }
            sys::IBV_EVENT_PORT_ACTIVE
            | sys::IBV_EVENT_PORT_ERR
            | sys::IBV_EVENT_LID_CHANGE
            | sys::IBV_EVENT_PKEY_CHANGE
            | sys::IBV_EVENT_GID_CHANGE
            | sys::IBV_EVENT_CLIENT_REREGISTER => AsyncEvent::PortChanged,
            _ => AsyncEvent::Other,
        };
        // SAFETY: the event has been filled in.
        unsafe { ibverbs().ibv_ack_async_event(&mut event) };
        Some(meaning)
    }

    fn sysfs(&self) -> PathBuf {
        Path::new("/sys/class/infiniband").join(&self.name)
    }

    /// Describes the port with this number, which starts at 1.
    pub(crate) fn query_port(&self, number: u8, interfaces: &[Interface]) -> Result<Port> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the call fills a prefix of `port`, up to its `flags`.
        let status =
            unsafe { ibverbs().ibv_query_port(self.ptr(), number, (&raw mut port).cast()) };
        check(status, &format!("query {} port {number}", self.name))?;
        // SAFETY: an open context keeps its device alive.
        let link_layer = match unsafe { (*(*self.ptr()).device).transport_type } {
            sys::IBV_TRANSPORT_IB if u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET => {
                LinkLayer::Roce(self.roce_gids(number, &port, interfaces))
            }
            sys::IBV_TRANSPORT_IB => self.infiniband(number, &port),
            sys::IBV_TRANSPORT_IWARP => LinkLayer::Unsupported(
                "iWARP, which connects only through rdma_cm and so needs the fabric provider",
            ),
            _ => LinkLayer::Unsupported(
                "neither InfiniBand nor RoCE, and so needs the fabric provider",
            ),
        };
        Ok(Port {
            device: self.name.clone(),
            number,
            is_active: port.state == sys::IBV_PORT_ACTIVE,
            mtu: port.active_mtu,
            max_msg_sz: port.max_msg_sz,
            line_rate: line_rate(&self.name, number),
            is_on_this_numa_node: is_on_this_numa_node(&self.sysfs()),
            link_layer,
        })
    }

    /// An entry of a port's GID table, unless it is empty.
    fn gid(&self, number: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: the context is open, and any bytes are a GID.
        unsafe {
            let status = ibverbs().ibv_query_gid(self.ptr(), number, index.into(), &mut gid);
            (status == 0 && gid.raw[8..] != [0; 8]).then_some(gid.raw)
        }
    }

    fn roce_gids(
        &self,
        number: u8,
        port: &sys::ibv_port_attr,
        interfaces: &[Interface],
    ) -> Vec<GidEntry> {
        let attributes = self.sysfs().join(format!("ports/{number}/gid_attrs"));
        let entry = |index: u8| {
            let raw = self.gid(number, index)?;
            let is_v2 = read(attributes.join(format!("types/{index}"))) == "RoCE v2";
            let gid = Gid { raw, version: if is_v2 { RoceVersion::V2 } else { RoceVersion::V1 } };
            let netdev = read(attributes.join(format!("ndevs/{index}")));
            let interface = interfaces.iter().find(|interface| interface.ip() == gid.ip());
            Some(GidEntry { index, gid, netdev, subnet: interface.map(|interface| interface.net) })
        };
        // An address handle has 8 bits for the index.
        (0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(entry).collect()
    }

    fn infiniband(&self, number: u8, port: &sys::ibv_port_attr) -> LinkLayer {
        let pkey = |index: u16| {
            let mut pkey = 0;
            // SAFETY: the context is open.
            let status =
                unsafe { ibverbs().ibv_query_pkey(self.ptr(), number, index.into(), &mut pkey) };
            let pkey = u16::from_be(pkey);
            (status == 0 && pkey & PARTITION != 0).then_some((index, pkey))
        };
        let (pkey_indices, pkeys) = (0..port.pkey_tbl_len).filter_map(pkey).take(MAX_PKEYS).unzip();
        let address = IbAddress {
            lid: port.lid,
            gid: self.gid(number, 0).unwrap_or_default(),
            needs_grh: u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            pkeys,
        };
        let netdevs = std::fs::read_dir(self.sysfs().join("device/net"));
        let ipoib = netdevs.into_iter().flatten().flatten().filter(|netdev| {
            read(netdev.path().join("type")) == IPOIB_TYPE
                && read(netdev.path().join("dev_port")).parse() == Ok(number - 1)
        });
        let ipoib = ipoib.map(|netdev| netdev.file_name().to_string_lossy().into_owned()).collect();
        LinkLayer::InfiniBand { address, pkey_indices, ipoib, sm_lid: port.sm_lid }
    }
}
