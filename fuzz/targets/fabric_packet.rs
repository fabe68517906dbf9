//! The packets of libfabric's control socket, whole or in part.

#![no_main]

use matchwire_fabric::recode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(packet) = recode(bytes) {
        assert_eq!(packet[..8], bytes[..8]);
        assert!(recode(&packet).is_some() && recode(&packet[..packet.len() - 1]).is_none());
    }
});
