//! An error, from where it is found until it is raised.

pub mod codes;
pub mod handler;

use std::{fmt::Display, io};

use handler::Raiser;
use matchwire::ErrorKind;

use crate::abi::constants::*;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    class: i32,
    text: String,
    /// A code that is returned as it is, since the program has made it or tests for it.
    code: Option<i32>,
    /// Whose handler gets it, if the call does not name the object.
    raiser: Option<Raiser>,
}

impl Error {
    #[cold]
    pub fn new(class: i32, text: impl Display) -> Self {
        Self(Box::new(Details { class, text: text.to_string(), code: None, raiser: None }))
    }

    /// For a code that one of the program's functions has returned.
    #[cold]
    pub fn from_program(code: i32, task: &str) -> Self {
        let class = codes::error_class(code).unwrap_or(ERR_OTHER);
        Self::new(
            class,
            format_args!("the program's function to {task} returned the error code {code}"),
        )
        .with_code(code)
    }

    pub fn with_code(mut self, code: i32) -> Self {
        self.0.code = Some(code);
        self
    }

    pub fn with_class(mut self, class: i32) -> Self {
        self.0.class = class;
        self.0.code = None;
        self
    }

    pub fn raised_by(mut self, raiser: Raiser) -> Self {
        self.0.raiser.get_or_insert(raiser);
        self
    }

    pub fn class(&self) -> i32 {
        self.0.class
    }

    /// The number that the program gets, for which `MPI_Error_string` then gives the text.
    pub fn code(&self, call: &str) -> i32 {
        self.0
            .code
            .unwrap_or_else(|| codes::remember(self.0.class, format!("{call}: {}", self.0.text)))
    }

    /// For a failure in the kernel, given what was being done.
    pub fn from_io(cause: impl Into<io::Error>, task: impl Display) -> Self {
        use io::ErrorKind::*;
        let cause = cause.into();
        let class = match cause.kind() {
            NotFound => ERR_NO_SUCH_FILE,
            PermissionDenied => ERR_ACCESS,
            AlreadyExists => ERR_FILE_EXISTS,
            StorageFull => ERR_NO_SPACE,
            QuotaExceeded => ERR_QUOTA,
            ReadOnlyFilesystem => ERR_READ_ONLY,
            InvalidFilename | IsADirectory | NotADirectory => ERR_BAD_FILE,
            ResourceBusy | ExecutableFileBusy => ERR_FILE_IN_USE,
            _ => ERR_IO,
        };
        Self::new(class, format_args!("cannot {task}: {cause}"))
    }
}

impl From<matchwire::Error> for Error {
    #[cold]
    fn from(error: matchwire::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::Poisoned | ErrorKind::Excluded => ERR_PROC_FAILED,
            ErrorKind::GroupRevoked => ERR_REVOKED,
            ErrorKind::Truncated => ERR_TRUNCATE,
            ErrorKind::Mismatch => ERR_NOT_SAME,
            ErrorKind::OutOfRange | ErrorKind::Revoked => ERR_RMA_RANGE,
            ErrorKind::InvalidInput | ErrorKind::Misaligned => ERR_ARG,
            _ => ERR_OTHER,
        };
        Self::new(class, error)
    }
}

impl<T> From<matchwire::Refused<T>> for Error {
    fn from(refused: matchwire::Refused<T>) -> Self {
        matchwire::Error::from(refused).into()
    }
}

/// Returns an error of a class, with a formatted text, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $class:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::new($class, format_args!($($text)+)));
        }
    };
}

pub(crate) use ensure;
