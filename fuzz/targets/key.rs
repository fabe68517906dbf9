//! A key, as it comes and with a true checksum.

#![no_main]

use matchwire::Key;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let sealed = [bytes, &blake3::hash(bytes).as_bytes()[..8]].concat();
    for key in [bytes, &sealed].into_iter().flat_map(Key::from_bytes) {
        // The bytes that were read may differ, in the fields of a record that the key does not have.
        let (written, again) = (key.to_bytes(), Key::from_bytes(&key.to_bytes()).unwrap());
        assert_eq!((again.to_bytes(), format!("{again:?}")), (written.clone(), format!("{key:?}")));
        assert_eq!(written[..1 + 5 * 8], bytes[..1 + 5 * 8]);
    }
});
