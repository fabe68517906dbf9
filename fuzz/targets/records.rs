//! The stream of a `tcp` link, however it is cut into reads.

#![no_main]

use arbitrary::Arbitrary;

#[derive(Arbitrary, Debug)]
enum Part {
    /// A prefix, and as many bytes as it announces.
    Record {
        kind: u8,
        len: u16,
        is_long: bool,
    },
    Raw(Vec<u8>),
}

libfuzzer_sys::fuzz_target!(|input: (Vec<Part>, Vec<u16>)| {
    let (parts, cuts) = input;
    let mut stream = Vec::new();
    for part in parts.iter().take(20) {
        match *part {
            Part::Record { kind, len, is_long } => {
                let len = if is_long { u32::from(len) * 2 } else { u32::from(len % 64) };
                stream.extend(len.to_le_bytes());
                stream.extend(u32::from(kind % 8).to_le_bytes());
                stream.extend((0..len).map(|place| (place % 251) as u8 ^ kind));
            }
            Part::Raw(ref bytes) => stream.extend(bytes),
        }
    }
    matchwire_tcp::fuzzing::records(&stream, &cuts);
});
