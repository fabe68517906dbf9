//! A launcher's `PMI_process_mapping`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &str)| {
    let (rank, others, map) = input;
    matchwire::fuzzing::place(map, rank.into(), 1 + u32::from(rank) + u32::from(others));
});
