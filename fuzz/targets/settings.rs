//! The value of any one setting.

#![no_main]

use matchwire::{Builder, internal::SETTINGS};

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let setting = &SETTINGS[usize::from(input.0) % SETTINGS.len()];
    let _ = Builder::new().set(setting.name(), input.1).config();
});
