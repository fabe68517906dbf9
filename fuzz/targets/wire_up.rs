//! The packets of a control connection, and the route in an address.

#![no_main]

use matchwire_transport::wireup::{WIRE_VERSION, fuzzing};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzzing::packet(bytes);
    let version = (WIRE_VERSION as u16).to_le_bytes();
    let len = (bytes.len() as u16).to_le_bytes();
    fuzzing::packet(&[&b"mwdoor"[..], &version, &len, bytes].concat());
    fuzzing::route(bytes);
});
