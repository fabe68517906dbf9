//! The MPI library that the command carries: `matchwire mpi`, and what `matchwire run --mpi` does for its ranks.

mod installation;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use elf::{ElfStream, abi::DT_NEEDED, endian::AnyEndian};
pub use installation::Installation;

pub const EXAMPLES: &str = "\
Examples:
  eval \"$(matchwire mpi)\"; srun --mpi=pmi2 ./program
  eval \"$(matchwire mpi)\"; mpicc program.c -o program
  matchwire mpi --prefix /shared/matchwire-mpi > /shared/matchwire-mpi.sh";

#[derive(Args)]
pub struct Options {
    /// Where to put the files, which every node must be able to read [default: in the user's cache]
    #[arg(long, value_name = "DIRECTORY")]
    prefix: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<u8> {
    let installation = match &options.prefix {
        Some(prefix) => Installation::at(prefix)?,
        None => Installation::cached().context("give a --prefix")?,
    };
    for (name, path) in installation.for_running().into_iter().chain(installation.for_building()) {
        let path = shlex::bytes::try_quote(path.as_os_str().as_bytes())?;
        crate::print(
            [
                format!("export {name}=").as_bytes(),
                &path,
                format!("\"${{{name}:+:${name}}}\"\n").as_bytes(),
            ]
            .concat(),
        )?;
    }
    Ok(0)
}

/// The variables that have a rank load the library in the place of MPICH's.
pub fn environment(installation: &Installation) -> Vec<(&'static str, OsString)> {
    let extend = |(name, path): (&'static str, PathBuf)| {
        let old = env::var_os(name).filter(|old| !old.is_empty());
        (name, Vec::from_iter([path.into_os_string()].into_iter().chain(old)).join(OsStr::new(":")))
    };
    installation.for_running().map(extend).into()
}

/// The libraries that a program is linked with, if it is an ELF file.
fn libraries_of(program: &OsStr) -> Option<Vec<String>> {
    let mut file =
        ElfStream::<AnyEndian, _>::open_stream(File::open(which::which(program).ok()?).ok()?)
            .ok()?;
    let needed =
        Vec::from_iter(file.dynamic().ok()??.iter().filter(|entry| entry.d_tag == DT_NEEDED));
    let header = *file.section_header_by_name(".dynstr").ok()??;
    let names = file.section_data_as_strtab(&header).ok()?;
    needed.iter().map(|entry| Some(names.get(entry.d_val() as usize).ok()?.to_owned())).collect()
}

/// The library finds this out too when it is initialized, but a program does not get so far without Open MPI's files.
pub fn check_is_not_for_open_mpi(program: &OsStr) -> Result<()> {
    let is_open_mpi = |name: &String| name.starts_with("libmpi") && name.ends_with(".so.40");
    if let Some(library) = libraries_of(program).into_iter().flatten().find(is_open_mpi) {
        bail!(
            "{} was built for Open MPI ({library}), and matchwire has MPICH's ABI; use a build of it for MPICH",
            program.display()
        );
    }
    Ok(())
}
