//! Payloads that differ from message to message and from word to word.

use anyhow::{Result, bail};

fn word(message: u64, index: usize) -> [u8; 8] {
    let mixed = (message << 36 ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // The last term makes even a one-byte payload differ from the one before it.
    ((mixed ^ mixed >> 29) << 8 | (message + index as u64) & 0xff).to_le_bytes()
}

pub fn fill(bytes: &mut [u8], message: u64) {
    let (words, tail) = bytes.as_chunks_mut::<8>();
    tail.copy_from_slice(&word(message, words.len())[..tail.len()]);
    for (index, place) in words.iter_mut().enumerate() {
        *place = word(message, index);
    }
}

pub fn check(bytes: &[u8], message: u64) -> Result<()> {
    let whole = bytes.as_chunks::<8>().0.iter().enumerate();
    let right = whole.take_while(|&(index, found)| *found == word(message, index)).count();
    for (offset, &found) in bytes.iter().enumerate().skip(8 * right) {
        let expected = word(message, offset / 8)[offset % 8];
        if found != expected {
            bail!(
                "byte {offset} of message {message} is {found:#04x}, and should be {expected:#04x}"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_and_any_stale_payload_is_found() {
        for len in 1..40 {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 7);
            check(&bytes, 7).unwrap();
            assert!(check(&bytes, 8).is_err() && check(&bytes, 7 + 64).is_err());
            for offset in 0..len {
                bytes[offset] ^= 1;
                assert!(
                    check(&bytes, 7)
                        .unwrap_err()
                        .to_string()
                        .starts_with(&format!("byte {offset} "))
                );
                bytes[offset] ^= 1;
            }
        }
    }
}
