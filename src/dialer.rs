//! Finds an endpoint by its host and port.

use std::net::{SocketAddr, ToSocketAddrs};

use matchwire_core::setup::Dialer;
use matchwire_transport::wireup::{Control, LookUpError};

use crate::{Address, Error, ErrorKind, Result};

/// Asks through an endpoint's control thread.
pub(crate) struct LookUp(pub(crate) Control);

impl Dialer for LookUp {
    fn look_up(&self, place: &str) -> Result<Address> {
        let (kind, why) = match self.0.look_up(resolve(place)?) {
            Ok((id, route)) => return Ok(Address::new(id, route.to_bytes())),
            Err(LookUpError::Unreachable(why)) => (ErrorKind::Unreachable, why),
            Err(LookUpError::Rejected(why)) => (ErrorKind::Rejected, why),
        };
        Err(Error::new(kind, format_args!("cannot connect to {place}: {why}")))
    }
}

/// The addresses of `host:port`.
pub fn resolve(place: &str) -> Result<Vec<SocketAddr>> {
    let tidy = place.split(':').map(str::trim).collect::<Vec<_>>().join(":");
    let is_whole = tidy.rsplit_once(':').is_some_and(|(host, port)| {
        port.parse::<u16>().is_ok()
            && !host.is_empty()
            && !host.contains(char::is_whitespace)
            && (!host.contains(':') || tidy.parse::<SocketAddr>().is_ok())
    });
    if !is_whole {
        let text = format_args!(
            "{place:?} is not a host and a port, such as node1:7000, 0.0.0.0:7000 or [::1]:7000"
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let found = tidy.to_socket_addrs().map(Vec::from_iter);
    found.map_err(|cause| {
        Error::new(ErrorKind::Unreachable, format_args!("cannot find {tidy}: {cause}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_read_as_people_type_them() {
        for text in ["127.0.0.1:7000", " 127.0.0.1 : 7000\n", "[::1]:7000", "LocalHost:7000"] {
            let first = resolve(text).unwrap()[0];
            assert!(first.ip().is_loopback() && first.port() == 7000, "{text}");
        }
        for text in
            ["", "7000", ":7000", "localhost", "localhost:70000", "::1:7000", "tcp://a:1", "a b:1"]
        {
            assert_eq!(resolve(text).unwrap_err().kind(), ErrorKind::InvalidInput, "{text}");
        }
    }
}
