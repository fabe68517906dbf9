//! A launcher's answers to a rank that joins over PMI-1.

#![no_main]

use rustix::net::{self, AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType};

const GREETING: &[u8] =
    b"cmd=response_to_init\ncmd=maxes vallen_max=64\ncmd=my_kvsname kvsname=matchwire\n";

libfuzzer_sys::fuzz_target!(
    // SAFETY: no other thread has started.
    init: unsafe {
        std::env::set_var("PMI_RANK", "1");
        std::env::set_var("PMI_SIZE", "4");
    },
    |input: (bool, &[u8])| {
        // Each line is a packet, so that a read takes one answer although all are sent beforehand.
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::NONBLOCK);
        let (launcher, rank) = net::socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
        let answers = [if input.0 { GREETING } else { &[] }, input.1].concat();
        for line in answers.split_inclusive(|&byte| byte == b'\n').take(32) {
            let _ = net::send(&launcher, line, SendFlags::empty());
        }
        net::shutdown(&launcher, Shutdown::Write).unwrap();
        matchwire::fuzzing::converse(rank.into());
    }
);
