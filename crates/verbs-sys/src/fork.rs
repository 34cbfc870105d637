//! Closing the parent's devices in a forked child.
//!
//! The kernel keeps a device's queue pairs and registrations until the last descriptor and the last
//! mapping of it are gone. A child that kept one, such as a data loader's worker, would let the NIC
//! go on serving the buffers of a parent that has died.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

const DEVICES: &str = "/dev/infiniband/uverbs";

/// To be called in a child before it opens a device. No verbs object works across a fork, whichever
/// library made it. Stand-ins keep the numbers and addresses taken, in case a destructor uses them.
pub fn forget_inherited() {
    let null = File::open("/dev/null");
    for entry in fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten()
    {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        let fd = entry.file_name().to_string_lossy().parse();
        if let (true, Ok(fd), Ok(null)) = (target.to_string_lossy().starts_with(DEVICES), fd, &null)
        {
            // SAFETY: the descriptor stays open, and the child has no use for what it named.
            unsafe { libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(mapping) {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range stays mapped, and held only the parent's queues and doorbells.
        unsafe { libc::mmap(start as _, end - start, access, flags, -1, 0) };
    }
}

/// The range in a line of /proc/self/maps, if it maps a device.
fn mapping(line: &str) -> Option<(usize, usize)> {
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let is_device = fields.nth(4)?.starts_with(DEVICES);
    is_device.then_some((address(start)?, address(end)?))
}

#[cfg(test)]
mod tests {
    use super::mapping;

    #[test]
    fn only_a_devices_mapping_is_replaced() {
        let line = |path| format!("7f00-7f40 rw-s 00000000 00:05 171   {path}");
        assert_eq!(
            mapping(&line("/dev/infiniband/uverbs3")),
            Some((0x7f00, 0x7f40))
        );
        assert_eq!(mapping(&line("/tmp/dev/infiniband/uverbs3")), None);
        assert_eq!(mapping(&line("")), None);
    }
}
