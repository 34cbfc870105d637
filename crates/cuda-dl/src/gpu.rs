//! One GPU's context, streams and events.

use std::ptr::null_mut;
use std::sync::Mutex;

use crate::Result;
use crate::api::cuda::{CU_EVENT_DISABLE_TIMING, CUDA_ERROR_NOT_READY};
use crate::driver::{Driver, call};
use crate::staging::Lane;

pub struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) ordinal: u32,
    /// Handles are kept as numbers: the driver takes them from any thread.
    context: usize,
    pub(crate) idle_lanes: Mutex<Vec<Lane>>,
}

/// While this lives, the thread's calls go to one GPU. Dropping it restores the caller's context.
pub(crate) struct Entered(&'static Driver);

impl Drop for Entered {
    fn drop(&mut self) {
        let mut popped = null_mut();
        // SAFETY: this pops what `enter` pushed.
        unsafe { (self.0.api.cuCtxPopCurrent_v2)(&raw mut popped) };
    }
}

impl Gpu {
    pub(crate) fn open(driver: &'static Driver, ordinal: u32) -> Result<Self> {
        let (device, mut context) = (driver.device(ordinal)?, null_mut());
        // SAFETY: the result has room. The context is held for the life of the process.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&raw mut context, device)) }?;
        Ok(Self {
            driver,
            ordinal,
            context: context as usize,
            idle_lanes: Mutex::default(),
        })
    }

    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    pub(crate) fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.context as _)) }?;
        Ok(Entered(self.driver))
    }

    /// Waits for all that is queued on `stream`.
    ///
    /// # Safety
    /// `stream` must be 0 or a live stream of this GPU.
    pub unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuStreamSynchronize(stream as _)) }
    }

    /// Marks the end of what is now queued on `stream`.
    ///
    /// # Safety
    /// `stream` must be 0 or a live stream of this GPU.
    pub unsafe fn record(&'static self, stream: usize) -> Result<Event> {
        let _entered = self.enter()?;
        let event = self.new_event()?;
        // SAFETY: the caller's promise.
        unsafe { event.record(stream) }.map(|()| event)
    }

    /// The thread must have entered this GPU.
    pub(crate) fn new_event(&'static self) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: the result has room.
        unsafe {
            call!(
                self.driver,
                cuEventCreate(&raw mut handle, CU_EVENT_DISABLE_TIMING)
            )
        }?;
        Ok(Event {
            gpu: self,
            handle: handle as usize,
        })
    }
}

pub struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    /// # Safety
    /// `stream` must be 0 or a live stream of its GPU, which the thread must have entered.
    pub(crate) unsafe fn record(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.gpu.driver,
                cuEventRecord(self.handle as _, stream as _)
            )
        }
    }

    /// The thread must have entered its GPU.
    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.gpu.driver, cuEventSynchronize(self.handle as _)) }
    }

    /// Whether the stream has got past it.
    pub fn reached(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event is live.
        match unsafe { (self.gpu.driver.api.cuEventQuery)(self.handle as _) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => self.gpu.driver.check("cuEventQuery", code).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // A forked child must leave the driver alone.
        if let Ok(_entered) = crate::driver().and_then(|_| self.gpu.enter()) {
            // SAFETY: the event is live, and this is its last use.
            unsafe { (self.gpu.driver.api.cuEventDestroy_v2)(self.handle as _) };
        }
    }
}
