//! The library's files on disk: the shared object under MPICH's names, its header, and the means to build against it.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmpi.so"));
const HEADER: &[u8] = include_bytes!(env!("MPI_HEADER"));
const NAME: &str = "libmpi.so.12";
/// Debian's name for MPICH, and the two that a linker looks for.
const OTHER_NAMES: [&str; 3] = ["libmpich.so.12", "libmpich.so", "libmpi.so"];
const COMPILER: &str = include_str!("mpicc.sh");
const PKG_CONFIG: &str = concat!(
    "prefix=${pcfiledir}/../..\nName: matchwire\nDescription: MPI over matchwire\n",
    // Builds ask for a least version of MPICH, whose numbers follow the standard's.
    "Version: 4.1\nCflags: -I${prefix}/include\nLibs: -L${prefix}/lib -Wl,-rpath,${prefix}/lib -lmpi\n",
);

pub struct Installation {
    prefix: PathBuf,
    /// Deletes the files when it is dropped.
    _temporary: Option<TempDir>,
}

/// Replaces a file whole, since a running job may have the old one mapped. One that is already right is left.
fn put(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    let directory = path.parent().context("a file has a directory")?;
    fs::create_dir_all(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

impl Installation {
    pub fn at(prefix: &Path) -> Result<Self> {
        let installation = Self { prefix: std::path::absolute(prefix)?, _temporary: None };
        installation
            .write()
            .with_context(|| format!("cannot put the MPI library in {}", prefix.display()))?;
        Ok(installation)
    }

    /// Each build of the library has a directory of its own there.
    pub fn cached() -> Result<Self> {
        let cache = dirs::cache_dir().context("this user has no cache directory")?;
        Self::at(&cache.join(concat!("matchwire/mpi-", env!("MPI_LIBRARY_HASH"))))
    }

    /// A compute node's home directory may be absent or read-only.
    pub fn for_one_job() -> Result<Self> {
        Self::cached().or_else(|_| {
            let directory = TempDir::with_prefix("matchwire-mpi-")?;
            Ok(Self { prefix: Self::at(directory.path())?.prefix, _temporary: Some(directory) })
        })
    }

    fn write(&self) -> Result<()> {
        let has_separator =
            self.prefix.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
        ensure!(
            !has_separator,
            "LD_PRELOAD cannot name a path that has a space, a colon, a semicolon or a dollar sign"
        );
        let lib = self.prefix.join("lib");
        put(&lib.join(NAME), LIBRARY, 0o755)?;
        for link in OTHER_NAMES.map(|name| lib.join(name)) {
            // Another launcher may have just made it.
            symlink(NAME, &link).or_else(|cause| {
                fs::read_link(&link).ok().filter(|target| target == NAME).map(drop).ok_or(cause)
            })?;
        }
        put(&self.prefix.join("include/mpi.h"), HEADER, 0o644)?;
        for name in ["mpi.pc", "mpich.pc"] {
            put(&lib.join("pkgconfig").join(name), PKG_CONFIG.as_bytes(), 0o644)?;
        }
        ["mpicc", "mpicxx"].iter().try_for_each(|name| {
            put(&self.prefix.join("bin").join(name), COMPILER.as_bytes(), 0o755)
        })
    }

    /// What to put first in each variable. A program's `RPATH` beats the search path, and a preloaded library beats that.
    pub fn for_running(&self) -> [(&'static str, PathBuf); 2] {
        let lib = self.prefix.join("lib");
        [("LD_PRELOAD", lib.join(NAME)), ("LD_LIBRARY_PATH", lib)]
    }

    pub fn for_building(&self) -> [(&'static str, PathBuf); 2] {
        [("PATH", self.prefix.join("bin")), ("PKG_CONFIG_PATH", self.prefix.join("lib/pkgconfig"))]
    }
}
