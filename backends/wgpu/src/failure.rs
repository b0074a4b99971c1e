//! Collects what wgpu reports through callbacks, where its default is to panic.

use std::sync::{Arc, OnceLock};

use layerdiff_core::BackendError;

/// The first failure of a device. It stays: queued work may have gone with it, so no later result is safe.
#[derive(Clone, Default)]
pub(crate) struct FirstFailure(Arc<OnceLock<BackendError>>);

impl FirstFailure {
    pub(crate) fn watch(device: &wgpu::Device) -> Self {
        let failure = Self::default();
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.record(match error {
                wgpu::Error::OutOfMemory { source } => {
                    BackendError::OutOfMemory(one_line(&source.to_string()))
                }
                other => BackendError::Kernel(one_line(&other.to_string())),
            });
        }));
        device.set_device_lost_callback(move |reason, message| {
            let cause = match reason {
                wgpu::DeviceLostReason::Destroyed => "it was destroyed".to_owned(),
                wgpu::DeviceLostReason::Unknown => one_line(&message),
            };
            on_loss.record(BackendError::DeviceLost(cause));
        });
        failure
    }

    /// Keeps `error` unless another came first, and returns the one that is kept.
    pub(crate) fn record(&self, error: BackendError) -> BackendError {
        self.0.get_or_init(|| error).clone()
    }

    pub(crate) fn lose(&self, cause: impl ToString) -> BackendError {
        self.record(BackendError::DeviceLost(cause.to_string()))
    }

    /// Waits until the device is idle.
    pub(crate) fn wait(&self, device: &wgpu::Device) -> Result<(), BackendError> {
        // `wgpu::Device::poll` panics when the driver reports a loss; the layer below returns the error.
        let idle = wgpu::wgt::PollType::wait_indefinitely();
        if let Some(Err(cause)) = device.as_core().map(|device| device.poll(idle)) {
            return Err(self.lose(cause));
        }
        self.check()
    }

    pub(crate) fn check(&self) -> Result<(), BackendError> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

pub(crate) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
