//! Bindings to the statically linked libzmq.

mod ffi;
mod message;
mod socket;

use std::ffi::{CStr, c_char, c_int};
use std::fmt;

pub use message::Message;
pub use socket::{Context, Ending, KeyPair, Kind, Monitor, Setting, Socket};

/// A failed call: libzmq's error, or a C++ exception that it let through.
#[derive(Debug)]
pub struct Error {
    pub code: c_int,
    text: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn last() -> Self {
        Self::from_code(errno())
    }

    fn from_code(code: c_int) -> Self {
        let text = match code {
            ffi::THROWN => format!(
                "a C++ exception in libzmq: {}",
                text(ffi::guarded_exception_text())
            ),
            _ => text(ffi::zmq_strerror(code)),
        };
        Self { code, text }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

fn check(status: c_int) -> Result<()> {
    if status < 0 {
        Err(Error::last())
    } else {
        Ok(())
    }
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: every caller passes a terminated string that the library keeps alive.
    unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .into_owned()
}

/// The version of the linked libzmq.
pub fn zmq_version() -> String {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    ffi::zmq_version(&mut major, &mut minor, &mut patch);
    format!("{major}.{minor}.{patch}")
}

/// The version of the linked libsodium.
pub fn sodium_version() -> String {
    text(ffi::sodium_version_string())
}

/// The version of the linked libc++, whose macro spells 21.1.0 as 210100.
pub fn libcxx_version() -> String {
    let code = ffi::guarded_libcxx_version();
    format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
}
