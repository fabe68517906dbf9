//! Copies a rank's output with its number at the start of each line.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    thread::JoinHandle,
};

/// A line that is longer than this is broken, so that it cannot fill the launcher's memory.
const LONGEST_LINE: u64 = 1 << 20;

/// Stops when `to` cannot be written, which the rank then learns as it would without labels.
pub(super) fn copy(
    rank: u32,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> io::Result<JoinHandle<io::Result<()>>> {
    std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
        let (mut from, mut line) = (BufReader::new(from), format!("[{rank}] ").into_bytes());
        let label = line.len();
        while (&mut from).take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            to.write_all(&line)?;
            line.truncate(label);
        }
        Ok(())
    })
}
