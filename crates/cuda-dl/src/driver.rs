//! Loading libcuda, and what it says of the machine.

use std::ffi::{c_char, c_int};
use std::ptr::null;
use std::sync::OnceLock;

use crate::api::cuda::{
    Api, CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_STUB_LIBRARY, CUDA_SUCCESS, CUdevice, CUresult,
};
use crate::gpu::Gpu;
use crate::library::{Library, file_of, text};
use crate::{Error, Result};

const SONAME: &str = "libcuda.so.1";
const FORKED: &str = "CUDA was started before this process forked, it cannot be used here. Start \
    the process with multiprocessing's \"spawn\" method.";

pub struct Driver {
    pub(crate) api: Api,
    process: u32,
    gpus: Vec<OnceLock<Gpu>>,
}

/// Calls a function of the driver. An error carries the function's name.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.api.$name)($($argument),*))
    };
}
pub(crate) use call;

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// The initialised driver. A failure is not remembered.
pub fn driver() -> Result<&'static Driver> {
    let driver = match DRIVER.get() {
        Some(driver) => driver,
        None => load().map(|driver| DRIVER.get_or_init(|| driver))?,
    };
    if driver.process != std::process::id() {
        return Err(Error::Unavailable(format!("Since {FORKED}")));
    }
    Ok(driver)
}

/// The driver, if this process has started it, perhaps through torch. Starting it takes a while,
/// and leaves later forks without CUDA.
pub fn driver_in_use() -> Option<&'static Driver> {
    if DRIVER.get().is_none() {
        let (api, mut count) = (Api::bind(&Library::adopt(SONAME)?).ok()?, 0);
        // SAFETY: the result has room. Before `cuInit` the call only fails.
        if unsafe { (api.cuDeviceGetCount)(&raw mut count) } != CUDA_SUCCESS {
            return None;
        }
    }
    driver().ok()
}

fn load() -> Result<Driver> {
    // The loader itself prefers a copy that is already loaded under this soname.
    let library = Library::open(SONAME).map_err(|cause| {
        Error::Unavailable(format!(
            "NVIDIA's driver library cannot be loaded ({cause}). Install the driver; give a \
             container the GPUs (docker run --gpus all), or put the folder of {SONAME} on \
             LD_LIBRARY_PATH."
        ))
    })?;
    let mut driver = Driver {
        api: Api::bind(&library)?,
        process: std::process::id(),
        gpus: Vec::new(),
    };
    // SAFETY: it takes only flags.
    let code = unsafe { (driver.api.cuInit)(0) };
    driver.check("cuInit", code).map_err(|cause| {
        Error::Unavailable(match code {
            // The toolkit's stub library has no text for its own error, so `cause` is useless.
            CUDA_ERROR_STUB_LIBRARY => format!(
                "{} is the CUDA toolkit's stub, not the driver. Take its folder off \
                 LD_LIBRARY_PATH, and install NVIDIA's driver.",
                driver.path()
            ),
            // This is the error in a forked child whose parent had started CUDA, as torch does.
            CUDA_ERROR_NOT_INITIALIZED => format!("{cause} If {FORKED}"),
            _ => format!(
                "NVIDIA's driver finds no GPU to use: {cause} Check nvidia-smi and \
                 CUDA_VISIBLE_DEVICES."
            ),
        })
    })?;
    let mut count = 0;
    // SAFETY: the result has room.
    unsafe { call!(driver, cuDeviceGetCount(&raw mut count)) }?;
    driver.gpus.resize_with(count as usize, OnceLock::new);
    Ok(driver)
}

type TextQuery = unsafe extern "C" fn(*mut c_char, c_int, CUdevice) -> CUresult;

impl Driver {
    pub(crate) fn check(&self, function: &str, code: CUresult) -> Result<()> {
        if code == CUDA_SUCCESS {
            return Ok(());
        }
        let (mut name, mut meaning) = (null(), null());
        // SAFETY: each call leaves null or a static string.
        let (name, meaning) = unsafe {
            (self.api.cuGetErrorName)(code, &raw mut name);
            (self.api.cuGetErrorString)(code, &raw mut meaning);
            (text(name), text(meaning))
        };
        Err(Error::Failed(format!(
            "{function} failed with error {code} {name} ({meaning})."
        )))
    }

    pub fn path(&self) -> String {
        file_of(self.api.cuInit as *const _)
    }

    /// The newest CUDA that the driver supports, such as "12.4".
    pub fn version(&self) -> Result<String> {
        let mut version = 0;
        // SAFETY: the result has room.
        unsafe { call!(self, cuDriverGetVersion(&raw mut version)) }?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    /// How many GPUs this process can see.
    pub fn count(&self) -> u32 {
        self.gpus.len() as u32
    }

    pub(crate) fn device(&self, ordinal: u32) -> Result<CUdevice> {
        if ordinal >= self.count() {
            return Err(Error::Unavailable(format!(
                "There is no GPU {ordinal}: this process sees {}. Check CUDA_VISIBLE_DEVICES.",
                self.count()
            )));
        }
        let mut device = 0;
        // SAFETY: the result has room.
        unsafe { call!(self, cuDeviceGet(&raw mut device, ordinal.cast_signed())) }?;
        Ok(device)
    }

    fn ask(&self, function: &str, query: TextQuery, ordinal: u32) -> Result<String> {
        let (device, mut answer) = (self.device(ordinal)?, [0; 256]);
        // SAFETY: the driver writes within the length given, which spares the final zero.
        unsafe {
            self.check(function, query(answer.as_mut_ptr(), 255, device))?;
            Ok(text(answer.as_ptr()))
        }
    }

    pub fn name(&self, ordinal: u32) -> Result<String> {
        self.ask("cuDeviceGetName", self.api.cuDeviceGetName, ordinal)
    }

    /// As sysfs spells it. Unlike an ordinal, it means the same in every process of a host.
    pub fn pci_address(&self, ordinal: u32) -> Result<String> {
        let address = self.ask("cuDeviceGetPCIBusId", self.api.cuDeviceGetPCIBusId, ordinal)?;
        Ok(address.to_lowercase())
    }

    /// Whether this process has the GPU's primary context, which costs hundreds of its megabytes.
    pub fn has_context(&self, ordinal: u32) -> Result<bool> {
        let (device, mut flags, mut active) = (self.device(ordinal)?, 0, 0);
        // SAFETY: the results have room.
        unsafe {
            call!(
                self,
                cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut active)
            )
        }?;
        Ok(active != 0)
    }

    /// A GPU, through the primary context that torch uses too. The first call makes that context.
    pub fn gpu(&'static self, ordinal: u32) -> Result<&'static Gpu> {
        if let Some(gpu) = self.gpus.get(ordinal as usize).and_then(OnceLock::get) {
            return Ok(gpu);
        }
        let gpu = Gpu::open(self, ordinal)?;
        Ok(self.gpus[ordinal as usize].get_or_init(|| gpu))
    }
}
