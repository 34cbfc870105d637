//! Every device that the kernel has, whether it can be used, and if not, why.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Options;
use crate::nic::{self, Nic};

/// One device. `nics` are its ports that can be used; `problems` explain the rest.
pub struct Finding {
    pub name: String,
    /// The kernel's driver, if the device is on a bus.
    pub driver: Option<String>,
    pub nics: Vec<Nic>,
    pub problems: Vec<String>,
}

/// libibverbs honours this variable, so the two agree on which devices there are.
pub(crate) fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from)
}

pub(crate) fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub(crate) fn entries(folder: &Path) -> Vec<String> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = found
        .map(|e| e.file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

pub fn survey(options: &Options) -> Vec<Finding> {
    let folder = sysfs().join("class/infiniband");
    let names = entries(&folder);
    // libibverbs prints a warning about a low memlock, even where it would find no device.
    if names.is_empty() {
        return Vec::new();
    }
    ferrule_verbs_sys::raise_memlock_limit();
    let served = ferrule_verbs_sys::device_names();
    let examine = |name: String| {
        let link = fs::read_link(folder.join(&name).join("device/driver")).ok();
        let driver = link.and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
        let ports = match &served {
            // An unsupported transport is the only problem worth reporting for such a device.
            _ if is_foreign(&folder.join(&name)) => vec![Err(nic::NO_CONNECTIONS.into())],
            Ok(served) if served.contains(&name) => nic::open(&name, options),
            Ok(_) => vec![Err(why_unserved(&name, driver.as_deref()))],
            Err(error) => vec![Err(format!("libibverbs cannot list it ({error})"))],
        };
        let (mut nics, mut problems) = (Vec::new(), Vec::new());
        for port in ports {
            match port {
                Ok(nic) => nics.push(nic),
                Err(problem) => problems.push(problem),
            }
        }
        Finding {
            name,
            driver,
            nics,
            problems,
        }
    };
    names.into_iter().map(examine).collect()
}

/// Node types 1 to 3 speak InfiniBand's transport, as RoCE does. iWARP is 4, usNIC 5 and 6, EFA 7.
fn is_foreign(device: &Path) -> bool {
    let kind = read(&device.join("node_type")).unwrap_or_default();
    matches!(kind.split_once(':'), Some(("4" | "5" | "6" | "7", _)))
}

/// libibverbs leaves a device out of its list, silently, for any of three reasons.
fn why_unserved(name: &str, driver: Option<&str>) -> String {
    let folder = sysfs().join("class/infiniband_verbs");
    let is_its = |entry: &String| read(&folder.join(entry).join("ibdev")).as_deref() == Some(name);
    let Some(entry) = entries(&folder).into_iter().find(is_its) else {
        return "the kernel does not offer it to programs; run `modprobe ib_uverbs`".into();
    };
    let node = Path::new("/dev/infiniband").join(entry);
    if !node.exists() {
        return format!(
            "{} is missing; give a container the devices (docker run --device /dev/infiniband)",
            node.display()
        );
    }
    format!(
        "no linked provider serves it (its kernel driver is {}); it needs a build of Ferrule \
         with an rdma-core newer than {}, or with the vendor's. Some providers also need Linux \
         5.3, and a sandbox that allows netlink",
        driver.unwrap_or("unknown"),
        ferrule_verbs_sys::VERSION
    )
}
