//! Error codes and their texts. Any thread may use them at any time.
//!
//! A code that the library returns has its class in the low bits, and above those the number of its message.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;

use super::{Error, Result, ensure};
use crate::abi::{arguments::Text, constants::*};

const CLASS_BITS: u32 = 7;
/// The messages of this many codes are kept. An older code still has the text of its class.
const REMEMBERED: usize = 256;

struct Codes {
    issued: i32,
    recent: VecDeque<(i32, String)>,
    /// The program's own classes and codes, which are above `ERR_LASTCODE`.
    added: BTreeMap<i32, Added>,
}

struct Added {
    class: i32,
    text: Option<String>,
}

static CODES: Mutex<Codes> =
    Mutex::new(Codes { issued: 0, recent: VecDeque::new(), added: BTreeMap::new() });

pub fn describe(class: i32) -> Option<&'static str> {
    Some(match class {
        SUCCESS => "no error",
        ERR_BUFFER => "invalid buffer",
        ERR_COUNT => "invalid count",
        ERR_TYPE => "invalid datatype",
        ERR_TAG => "invalid tag",
        ERR_COMM => "invalid communicator",
        ERR_RANK => "invalid rank",
        ERR_ROOT => "invalid root",
        ERR_GROUP => "invalid group",
        ERR_OP => "invalid operator",
        ERR_TOPOLOGY => "invalid topology",
        ERR_DIMS => "invalid dimensions",
        ERR_ARG => "invalid argument",
        ERR_UNKNOWN => "unknown error",
        ERR_TRUNCATE => "message truncated",
        ERR_OTHER => "error of no other class",
        ERR_INTERN => "internal error",
        ERR_IN_STATUS => "the statuses have the errors",
        ERR_PENDING => "the request is pending",
        ERR_REQUEST => "invalid request",
        ERR_ACCESS => "permission denied",
        ERR_AMODE => "invalid access mode",
        ERR_BAD_FILE => "invalid file name",
        ERR_CONVERSION => "data conversion failed",
        ERR_DUP_DATAREP => "the data representation is already registered",
        ERR_FILE_EXISTS => "the file exists",
        ERR_FILE_IN_USE => "the file is in use",
        ERR_FILE => "invalid file",
        ERR_INFO => "invalid info object",
        ERR_INFO_KEY => "invalid info key",
        ERR_INFO_VALUE => "invalid info value",
        ERR_INFO_NOKEY => "no such info key",
        ERR_IO => "input or output failed",
        ERR_NAME => "no such service name",
        ERR_NO_MEM => "out of memory",
        ERR_NOT_SAME => "the ranks' calls differ",
        ERR_NO_SPACE => "out of space",
        ERR_NO_SUCH_FILE => "no such file",
        ERR_PORT => "invalid port",
        ERR_QUOTA => "quota exceeded",
        ERR_READ_ONLY => "the file is read-only",
        ERR_SERVICE => "invalid service name",
        ERR_SPAWN => "spawning failed",
        ERR_UNSUPPORTED_DATAREP => "unsupported data representation",
        ERR_UNSUPPORTED_OPERATION => "unsupported operation",
        ERR_WIN => "invalid window",
        ERR_BASE => "invalid base address",
        ERR_LOCKTYPE => "invalid lock type",
        ERR_KEYVAL => "invalid attribute key",
        ERR_RMA_CONFLICT => "conflicting accesses to a window",
        ERR_RMA_SYNC => "wrong synchronization of a window",
        ERR_SIZE => "invalid size",
        ERR_DISP => "invalid displacement",
        ERR_ASSERT => "invalid assertion",
        ERR_RMA_RANGE => "access outside a window",
        ERR_RMA_ATTACH => "the memory cannot be attached",
        ERR_RMA_SHARED => "the memory cannot be shared",
        ERR_RMA_FLAVOR => "wrong kind of window",
        T_ERR_MEMORY..=T_ERR_INVALID | T_ERR_NOT_SUPPORTED | T_ERR_NOT_ACCESSIBLE => {
            "error in the tools interface"
        }
        ERR_SESSION => "invalid session",
        ERR_PROC_ABORTED => "a process has aborted",
        ERR_VALUE_TOO_LARGE => "value too large",
        ERR_ERRHANDLER => "invalid error handler",
        ERR_PROC_FAILED => "a process has failed",
        ERR_PROC_FAILED_PENDING => "a possible sender has failed, and the request is still pending",
        ERR_REVOKED => "the communicator has been revoked",
        _ => return None,
    })
}

/// Makes a code of a class that has this message.
pub fn remember(class: i32, text: String) -> i32 {
    let mut codes = CODES.lock();
    codes.issued = codes.issued % (ERR_LASTCODE >> CLASS_BITS) + 1;
    let code = codes.issued << CLASS_BITS | class;
    codes.recent.truncate(REMEMBERED - 1);
    codes.recent.push_front((code, text));
    code
}

/// The value of the attribute `MPI_LASTUSEDCODE`, which is the last class.
pub fn last_used() -> i32 {
    CODES.lock().added.values().map(|added| added.class).fold(ERR_LASTCODE, i32::max)
}

fn unknown(code: i32) -> Error {
    Error::new(ERR_ARG, format_args!("{code} is no error code"))
}

pub fn error_class(code: i32) -> Result<i32> {
    match code {
        ERR_LASTCODE => Ok(code),
        0..ERR_LASTCODE => Ok(code & ((1 << CLASS_BITS) - 1)),
        _ => CODES.lock().added.get(&code).map(|added| added.class).ok_or_else(|| unknown(code)),
    }
}

pub fn text_of(code: i32) -> Result<String> {
    let class = error_class(code)?;
    let codes = CODES.lock();
    if let Some(added) = codes.added.get(&code) {
        return Ok(added.text.clone().unwrap_or_default());
    }
    let summary = describe(class).unwrap_or("unknown error class");
    let message = codes.recent.iter().find(|(recent, _)| *recent == code);
    Ok(message.map_or(summary.to_owned(), |(_, text)| format!("{text} ({summary})")))
}

pub fn error_string(code: i32, string: Text) -> Result<i32> {
    string.write(&text_of(code)?, MAX_ERROR_STRING)
}

/// A new code, which is a class of its own if it is given none.
fn add(class: Option<i32>) -> Result<i32> {
    let added = &mut CODES.lock().added;
    let code = added.last_key_value().map_or(ERR_LASTCODE, |(&last, _)| last).checked_add(1);
    let code = code.ok_or_else(|| Error::new(ERR_OTHER, "there are no more error codes"))?;
    added.insert(code, Added { class: class.unwrap_or(code), text: None });
    Ok(code)
}

pub fn add_error_class() -> Result<i32> {
    add(None)
}

pub fn add_error_code(class: i32) -> Result<i32> {
    ensure!(error_class(class)? == class, ERR_ARG, "{class} is a code, and not a class");
    add(Some(class))
}

fn change<T>(code: i32, change: impl FnOnce(&mut Added) -> T) -> Result<T> {
    let changed = CODES.lock().added.get_mut(&code).map(change);
    changed.ok_or_else(|| {
        Error::new(ERR_ARG, format_args!("the program has added no error code {code}"))
    })
}

pub fn add_error_string(code: i32, text: String) -> Result<()> {
    change(code, |added| added.text = Some(text))
}

pub fn remove_error_string(code: i32) -> Result<()> {
    let had_text = change(code, |added| added.text.take().is_some())?;
    ensure!(had_text, ERR_ARG, "the error code {code} has no string");
    Ok(())
}

fn remove(code: i32, is_class: bool) -> Result<()> {
    let (class, has_text) = change(code, |added| (added.class, added.text.is_some()))?;
    ensure!(
        (class == code) == is_class,
        ERR_ARG,
        "{code} is not an error {}",
        if is_class { "class" } else { "code" }
    );
    let added = &mut CODES.lock().added;
    let has_codes =
        is_class && added.iter().any(|(&other, added)| other != code && added.class == code);
    ensure!(
        !has_text && !has_codes,
        ERR_ARG,
        "the string and the codes of {code} must be removed first"
    );
    added.remove(&code);
    Ok(())
}

pub fn remove_error_code(code: i32) -> Result<()> {
    remove(code, false)
}

pub fn remove_error_class(class: i32) -> Result<()> {
    remove(class, true)
}
