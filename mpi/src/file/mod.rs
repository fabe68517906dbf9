//! MPI-IO. Every rank opens the file, and reads and writes its own part of it with `pread` and `pwrite`.

pub mod access;
pub mod pointers;
pub mod representation;
mod scattered;
pub mod view;

use std::{
    cell::{Cell, RefCell},
    ffi::OsStr,
    fs::{self, OpenOptions},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use view::View;

use crate::{
    abi::{arguments::Place, constants::*},
    collective::internal,
    comm::Comm,
    engine::{helper::Helper, lock::unlocked},
    error::{
        Error, Result, ensure,
        handler::{FOR_FILES, HandlerSlot},
    },
    group::Group,
    handle::{Handle, Object, object},
    info::Info,
    request::status::Status,
    window::exposure::{self, Words},
};

/// By these, programs tell MPICH which kind of file system a name is on.
const PREFIXES: [&str; 6] = ["ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:"];
const HINTS: [(&str, &str); 2] =
    [("collective_buffering", "true"), ("mpi_memory_alloc_kinds", "mpi,system")];

pub struct File {
    handle: Handle<Self>,
    /// A duplicate of its own.
    comm: Rc<Comm>,
    file: fs::File,
    path: PathBuf,
    mode: i32,
    view: RefCell<Rc<View>>,
    /// In etypes of the view.
    position: Cell<i64>,
    /// Rank 0's word is the shared position.
    shared: Words,
    _helper: Option<Rc<Helper>>,
    is_atomic: Cell<bool>,
    /// Held with the lock on the file, which this process's threads have in common.
    locker: parking_lot::Mutex<()>,
    /// The status of a split collective that has begun.
    split: Cell<Option<Status>>,
    pub errhandler: HandlerSlot,
}

object!(File, "file", FILE_NULL as i32, ERR_FILE, const KIND: i32 = 0x1000_0000;);

impl File {
    fn failure(&self, task: &str, cause: impl Into<std::io::Error>) -> Error {
        Error::from_io(cause, format_args!("{task} {}", self.path.display()))
    }

    fn size(&self) -> Result<i64> {
        Ok(self.file.metadata().map_err(|cause| self.failure("examine", cause))?.len() as i64)
    }

    fn check_is_writable(&self) -> Result<()> {
        ensure!(
            self.mode & MODE_RDONLY == 0,
            ERR_READ_ONLY,
            "{} was opened with MPI_MODE_RDONLY",
            self.path.display()
        );
        Ok(())
    }

    fn check_is_random(&self) -> Result<()> {
        ensure!(
            self.mode & MODE_SEQUENTIAL == 0,
            ERR_UNSUPPORTED_OPERATION,
            "the file was opened with MPI_MODE_SEQUENTIAL"
        );
        Ok(())
    }

    /// A collective in which rank 0 does something, once all have come.
    fn on_first_rank(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        internal::barrier(&self.comm)?;
        internal::all_succeed(
            &self.comm,
            if self.comm.members()?.rank == 0 { work() } else { Ok(()) },
        )
    }
}

fn without_prefix(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    PREFIXES
        .iter()
        .find_map(|prefix| bytes.strip_prefix(prefix.as_bytes()))
        .map_or(path, |rest| OsStr::from_bytes(rest).as_ref())
}

fn check_mode(mode: i32) -> Result<()> {
    ensure!(
        mode & !(2 * MODE_SEQUENTIAL - 1) == 0,
        ERR_AMODE,
        "the mode {mode:#x} has bits that mean nothing"
    );
    let direction = mode & (MODE_RDONLY | MODE_WRONLY | MODE_RDWR);
    ensure!(
        direction.count_ones() == 1,
        ERR_AMODE,
        "the mode needs one of MPI_MODE_RDONLY, MPI_MODE_WRONLY and MPI_MODE_RDWR"
    );
    ensure!(
        direction != MODE_RDONLY || mode & (MODE_CREATE | MODE_EXCL) == 0,
        ERR_AMODE,
        "a file that is only read cannot be created"
    );
    ensure!(
        direction != MODE_RDWR || mode & MODE_SEQUENTIAL == 0,
        ERR_AMODE,
        "a sequential file cannot be both read and written"
    );
    Ok(())
}

pub fn open(parent: Rc<Comm>, path: PathBuf, mode: i32, _hints: Info) -> Result<Rc<File>> {
    parent.members()?.check_is_intra()?;
    let comm = parent.duplicate()?;
    internal::check_is_same(&comm, mode.into(), "the file's mode")?;
    check_mode(mode)?;
    let path = without_prefix(&path);
    let open = |creates: bool| {
        let mut options = OpenOptions::new();
        options
            .read(mode & MODE_WRONLY == 0)
            .write(mode & MODE_RDONLY == 0)
            .create(creates)
            .create_new(creates && mode & MODE_EXCL != 0);
        unlocked(|| options.open(path))
            .map_err(|cause| Error::from_io(cause, format_args!("open {}", path.display())))
    };
    let is_creator = mode & MODE_CREATE != 0 && comm.members()?.rank == 0;
    let created = internal::all_succeed(&comm, is_creator.then(|| open(true)).transpose())?;
    let file = internal::all_succeed(&comm, created.map_or_else(|| open(false), Ok))?;
    let shared = Words::new(&comm, 1)?;
    let file = Rc::new(File {
        handle: Handle::new(),
        _helper: exposure::helper_if(&comm, shared.all.next_needs_progress(&comm))?,
        comm,
        file,
        // The program may change its directory before the file is deleted.
        path: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
        mode,
        view: Rc::new(View::of_bytes()?).into(),
        position: Cell::new(0),
        shared,
        is_atomic: false.into(),
        locker: Default::default(),
        split: Cell::default(),
        errhandler: FOR_FILES.clone(),
    });
    if mode & MODE_APPEND != 0 {
        file.position.set(file.size()?);
        file.on_first_rank(|| file.set_shared_position(file.position.get()))?;
    }
    Ok(file)
}

pub fn close(place: Place) -> Result<()> {
    let file = File::to_free(place)?;
    let detached = file.shared.all.detach_all();
    let deleted = file.on_first_rank(|| {
        if file.mode & MODE_DELETE_ON_CLOSE == 0 {
            Ok(())
        } else {
            delete(file.path.clone(), Info::default())
        }
    });
    file.free(place);
    detached.and(deleted)
}

pub fn delete(path: PathBuf, _hints: Info) -> Result<()> {
    fs::remove_file(without_prefix(&path))
        .map_err(|cause| Error::from_io(cause, format_args!("delete {}", path.display())))
}

fn resize(file: &File, size: i64, change: impl FnOnce(u64) -> std::io::Result<()>) -> Result<()> {
    internal::check_is_same(&file.comm, size, "the file's size")?;
    ensure!(size >= 0, ERR_ARG, "a file cannot have {size} bytes");
    file.check_is_random()?;
    file.check_is_writable()?;
    file.on_first_rank(|| change(size as u64).map_err(|cause| file.failure("resize", cause)))
}

pub fn set_size(file: Rc<File>, size: i64) -> Result<()> {
    resize(&file, size, |size| file.file.set_len(size))
}

pub fn preallocate(file: Rc<File>, size: i64) -> Result<()> {
    resize(&file, size, |size| {
        if size == 0 {
            Ok(())
        } else {
            Ok(nix::fcntl::posix_fallocate(&file.file, 0, size as i64)?)
        }
    })
}

pub fn get_size(file: Rc<File>) -> Result<i64> {
    file.size()
}

pub fn get_group(file: Rc<File>) -> Result<Rc<Group>> {
    file.comm.members()?.local_group()
}

pub fn get_amode(file: Rc<File>) -> Result<i32> {
    Ok(file.mode)
}

/// No hint changes how a file is accessed, and the standard has only those in use reported.
pub fn set_info(_file: Rc<File>, _hints: Info) -> Result<()> {
    Ok(())
}

pub fn get_info(file: Rc<File>) -> Result<Info> {
    let mut info = Info::of(&HINTS);
    info.set("filename", file.path.display());
    Ok(info)
}

pub fn set_atomicity(file: Rc<File>, is_atomic: bool) -> Result<()> {
    internal::check_is_same(&file.comm, is_atomic.into(), "the file's atomicity")?;
    file.is_atomic.set(is_atomic);
    Ok(())
}

pub fn get_atomicity(file: Rc<File>) -> Result<bool> {
    Ok(file.is_atomic.get())
}

pub fn sync(file: Rc<File>) -> Result<()> {
    unlocked(|| file.file.sync_data()).map_err(|cause| file.failure("sync", cause))
}
