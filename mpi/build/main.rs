//! Makes `mpi.h`, the constants and the exported functions from `interface.txt`.

mod exports;
mod header;
mod kinds;
mod table;

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=interface.txt");
    println!("cargo::metadata=root={}", env::current_dir()?.display());
    let table = table::parse(&fs::read_to_string("interface.txt")?);
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    println!("cargo::metadata=header={}", out.join("mpi.h").display());
    fs::write(out.join("mpi.h"), header::write(&table))?;
    fs::write(out.join("constants.rs"), exports::constants(&table))?;
    fs::write(out.join("exports.rs"), exports::functions(&table))
}
