//! Reads from the environment which launcher offers this process a rank, and how to reach it.

use std::{
    env::{var, var_os},
    os::{
        fd::{BorrowedFd, RawFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::fs::{FileType, fstat};

use super::variables;

/// Set by `matchwire run`: the abstract name at which it listens, and the inode of `PMI_FD`'s socket.
pub const SOCKET_VARIABLE: &str = "PMI_MATCHWIRE_SOCKET";

/// The variables that tell one PMIx job on this machine from every other. A server sets some of the URIs.
const PMIX_JOB: [&str; 5] = [
    "PMIX_NAMESPACE",
    "PMIX_SERVER_URI2",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_TMPDIR",
];

pub(super) enum Offer {
    /// `matchwire run` listens at this name. A wrapper may have closed its socket.
    BuiltIn {
        name: String,
        socket: Option<Inherited>,
    },
    Pmi(Inherited),
    Pmix,
    /// `RANK` and its kin, by which the ranks find each other without a launcher's help.
    Variables,
}

/// The socket that `PMI_FD` names.
#[derive(Clone, Copy)]
pub(super) struct Inherited {
    pub(super) file: BorrowedFd<'static>,
    pub(super) inode: u64,
}

impl Inherited {
    #[allow(unsafe_code)]
    pub(super) fn find() -> Option<Self> {
        let number = RawFd::from(var("PMI_FD").ok()?.trim().parse::<u16>().ok()?);
        // SAFETY: the launcher left this descriptor open for this purpose. It is never closed here,
        // and if it is not open then `fstat` fails.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let stat = fstat(file).ok()?;
        let is_socket = FileType::from_raw_mode(stat.st_mode) == FileType::Socket;
        is_socket.then_some(Self { file, inode: stat.st_ino })
    }
}

impl Offer {
    /// The innermost launcher's comes first, since nested launchers all leave their variables. A
    /// PMIx launcher closes an outer one's socket, and `matchwire run` unsets PMIx's variables.
    /// `RANK` comes last, since scripts set it for PyTorch under any launcher.
    pub(super) fn all(socket: Option<Inherited>) -> Vec<Self> {
        let listener = var(SOCKET_VARIABLE).ok().filter(|_| var_os("PMI_FD").is_some());
        let listener = listener.as_ref().and_then(|listener| listener.split_once(' '));
        let is_built_in = |socket: &Inherited| {
            listener.is_some_and(|(_, inode)| inode.parse() == Ok(socket.inode))
        };
        let mut offers = Vec::new();
        offers.extend(socket.filter(|socket| !is_built_in(socket)).map(Self::Pmi));
        if var_os("PMIX_NAMESPACE").is_some() && var_os("PMIX_RANK").is_some() {
            offers.push(Self::Pmix);
        }
        if let Some((name, _)) = listener {
            offers
                .push(Self::BuiltIn { name: name.to_owned(), socket: socket.filter(is_built_in) });
        }
        offers.extend(variables::are_set().then_some(Self::Variables));
        offers
    }

    /// A short name for the rank on offer, which no other rank on this machine has.
    pub(super) fn rank_id(&self) -> String {
        match self {
            Self::BuiltIn { name, .. } => digest(name, &["PMI_RANK"]),
            Self::Pmi(socket) => digest(&socket.inode.to_string(), &[]),
            Self::Pmix => digest(&pmix_job_id(), &["PMIX_RANK"]),
            Self::Variables => digest(&variables::job_id(), &["RANK"]),
        }
    }
}

pub(super) fn pmix_job_id() -> String {
    digest("", &PMIX_JOB)
}

/// A short hash of some text and the values of some variables.
pub(super) fn digest(text: &str, variables: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(text.as_bytes());
    for variable in variables {
        hasher.update(b"\0").update(var_os(variable).unwrap_or_default().as_bytes());
    }
    hasher.finalize().to_hex()[..24].to_owned()
}
