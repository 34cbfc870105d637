//! dlopen, for libraries that are never unloaded.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};

use libloading::os::unix;

use crate::{Error, Result};

pub struct Library {
    /// Both libraries start threads, so unloading one would crash the process.
    handle: ManuallyDrop<unix::Library>,
    name: String,
}

impl Library {
    /// The copy that the process has already loaded under this soname, from whatever folder.
    pub fn adopt(soname: &str) -> Option<Self> {
        Self::open_with(soname, libc::RTLD_NOLOAD).ok()
    }

    /// The error is the dynamic loader's message.
    pub fn open(name: &str) -> std::result::Result<Self, String> {
        Self::open_with(name, 0)
    }

    fn open_with(name: &str, flags: c_int) -> std::result::Result<Self, String> {
        // SAFETY: NVIDIA's libraries are made to be loaded at any time, from any thread.
        match unsafe { unix::Library::open(Some(name), flags | unix::RTLD_LAZY | unix::RTLD_LOCAL) }
        {
            Ok(handle) => Ok(Self {
                handle: ManuallyDrop::new(handle),
                name: name.into(),
            }),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// # Safety
    /// `T` must be the type of a pointer to that function.
    pub unsafe fn function<T: Copy>(&self, symbol: &str) -> Result<T> {
        // SAFETY: the caller's promise; the pointer stays valid as the library stays loaded.
        let found = unsafe { self.handle.get::<T>(symbol) };
        found.map(|function| *function).map_err(|_| {
            Error::Unavailable(format!(
                "{} has no {symbol}, so it is too old or is another library. Ferrule needs a \
                 driver for CUDA 11.1 or later, and NCCL 2.14 or later.",
                self.name
            ))
        })
    }
}

/// The file that holds the code at `address`.
pub fn file_of(address: *const c_void) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr only looks the address up; its name is null or a C string.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        text(info.assume_init().dli_fname)
    }
}

/// # Safety
/// `pointer` must be null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().into_owned()
}
