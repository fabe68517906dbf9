//! Keeps the port at which libfabric listens for TCP within `MATCHWIRE_TCP_PORTS`.

use std::net::TcpListener;

use matchwire_transport::{Error, ErrorKind, Result, wireup::Ports};

use crate::{choice::Choice, endpoint::FiEndpoint};

/// Opens an endpoint, at one of `ports` if it listens for TCP.
pub(crate) fn open_within(choice: Choice, ports: &Ports) -> Result<FiEndpoint> {
    let Some(ip) = choice.ip.filter(|_| choice.is_stream() && !ports.0.is_empty()) else {
        return FiEndpoint::open(choice);
    };
    let is_taken = |port| {
        use std::io::ErrorKind::{AddrInUse, PermissionDenied};
        TcpListener::bind((ip, port))
            .is_err_and(|cause| matches!(cause.kind(), AddrInUse | PermissionDenied))
    };
    for port in ports.to_try().into_iter().filter(|&port| !is_taken(port)) {
        let open = || FiEndpoint::open(choice.at_port(port)?);
        // Another rank may have had the port meanwhile, if only to see whether it was free.
        match open().or_else(|_| open()) {
            Err(_) if is_taken(port) => {}
            outcome => return outcome,
        }
    }
    let text = format_args!(
        "cannot listen at {ip}: none of the ports {ports} is free; MATCHWIRE_TCP_PORTS needs one for libfabric too, for each endpoint of a machine"
    );
    Err(Error::new(ErrorKind::System, text))
}
