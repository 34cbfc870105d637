//! Finding and opening devices.

use std::ffi::{CStr, c_char, c_void};
use std::io;
use std::sync::Arc;

use crate::ffi::{self, Handle, Limits, Port, check};

/// # Safety
/// `text` must be a C string.
pub(crate) unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_string_lossy().into_owned()
}

/// The providers (user-space drivers) that the linker kept.
pub fn providers() -> Vec<String> {
    // SAFETY: the table ends with null, where this stops; the other entries are static strings.
    let name = |index| unsafe {
        let name = ffi::fv_provider(index);
        (!name.is_null()).then(|| owned(name))
    };
    (0..).map_while(name).collect()
}

/// Calls `visit` with the name and pointer of each device that a provider serves.
fn each_device(mut visit: impl FnMut(String, *mut c_void)) -> io::Result<()> {
    // SAFETY: the list ends with null, and its devices are valid until it is freed.
    unsafe {
        let list = ffi::fv_devices();
        if list.is_null() {
            let error = io::Error::last_os_error();
            // ENOSYS is a kernel without RDMA.
            return match error.raw_os_error() {
                Some(libc::ENOSYS) => Ok(()),
                _ => Err(error),
            };
        }
        for device in (0..).map(|i| *list.add(i)).take_while(|d| !d.is_null()) {
            visit(owned(ffi::ibv_get_device_name(device)), device);
        }
        ffi::ibv_free_device_list(list);
    }
    Ok(())
}

/// The devices that a linked provider serves.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    each_device(|name, _| names.push(name))?;
    Ok(names)
}

/// An entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u32,
    pub bytes: [u8; 16],
    pub roce_v2: bool,
}

struct Context(Handle);

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is open, and whatever was made from it is gone.
        unsafe { ffi::ibv_close_device(self.0.raw()) };
    }
}

/// An open device with one protection domain.
pub struct Device {
    pub(crate) domain: Handle,
    context: Context,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let mut context = Err(io::ErrorKind::NotFound.into());
        each_device(|found, device| {
            if found == name {
                // SAFETY: the device is valid during the visit, and opening it holds it.
                context = Handle::new(unsafe { ffi::ibv_open_device(device) });
            }
        })?;
        let context = Context(context?);
        // SAFETY: the context is open.
        let domain = Handle::new(unsafe { ffi::ibv_alloc_pd(context.0.raw()) })?;
        Ok(Arc::new(Self { domain, context }))
    }

    pub fn limits(&self) -> io::Result<Limits> {
        let mut limits = Limits::default();
        // SAFETY: the context is open, and the result has room.
        check(unsafe { ffi::fv_limits(self.context.0.raw(), &raw mut limits) })?;
        Ok(limits)
    }

    /// Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut port = Port::default();
        // SAFETY: the context is open, and the result has room.
        check(unsafe { ffi::fv_port(self.context.0.raw(), number, &raw mut port) })?;
        Ok(port)
    }

    /// The partition key at `index`, or 0 if there is none.
    pub fn pkey(&self, port: u8, index: u16) -> u16 {
        // SAFETY: the context is open.
        unsafe { ffi::fv_pkey(self.context.0.raw(), port, index) }
    }

    /// The entry at `index`, unless it is empty.
    pub fn gid(&self, port: u8, index: u32) -> Option<Gid> {
        let (mut bytes, mut roce_v2) = ([0; 16], 0);
        let context = self.context.0.raw();
        // SAFETY: the context is open, and the results have room.
        let error = unsafe {
            ffi::fv_gid(
                context,
                port.into(),
                index,
                bytes.as_mut_ptr(),
                &raw mut roce_v2,
            )
        };
        (error == 0 && bytes != [0; 16]).then_some(Gid {
            index,
            bytes,
            roce_v2: roce_v2 != 0,
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every registration and queue pair holds the device, so none is left.
        unsafe { ffi::ibv_dealloc_pd(self.domain.raw()) };
    }
}
