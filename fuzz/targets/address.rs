//! An address, as bytes and as text.

#![no_main]

use matchwire::Address;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let from_bytes = Address::from_bytes(bytes).inspect(|it| assert_eq!(it.to_bytes(), bytes));
    for address in [from_bytes, String::from_utf8_lossy(bytes).parse()].into_iter().flatten() {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
});
