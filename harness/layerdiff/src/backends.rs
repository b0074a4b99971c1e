//! Finds the backends and devices that this build and this machine have.

use std::path::Path;
use std::sync::Arc;

use layerdiff_core::{Backend, BackendError, Description};
use layerdiff_cpu::Cpu;
use layerdiff_report::shell::quoted;
use serde::Serialize;

use crate::{AnyBackend, Error};

type Open = Arc<dyn Fn() -> Result<AnyBackend, BackendError> + Send + Sync>;
/// Lists a backend's devices.
type Find = fn() -> Result<Vec<Candidate>, BackendError>;

/// A backend on one device that has not been started yet, or a backend that is missing.
///
/// A missing one is kept, with its reason, so that reports and test lists can say what did not run.
#[derive(Clone, Serialize)]
pub struct Candidate {
    /// Such as `wgpu`.
    pub name: String,
    /// The hardware, if there is any.
    pub device: Option<String>,
    /// Why there is none.
    pub unavailable: Option<String>,
    #[serde(skip)]
    open: Open,
    /// What selects it on the command line, if it is one of ours.
    #[serde(skip)]
    pub(crate) arguments: Option<String>,
    /// Whether it was asked for by name, so that it may not be skipped.
    #[serde(skip)]
    is_required: bool,
}

impl Candidate {
    /// A backend that `open` starts. Each test gets an instance of its own.
    pub fn new<B: Backend + 'static>(
        description: Description,
        open: impl Fn() -> Result<B, BackendError> + Send + Sync + 'static,
    ) -> Self {
        let open = Arc::new(move || open().map(AnyBackend::new));
        let (name, device) = (description.name, Some(description.device));
        Self { name, device, unavailable: None, open, arguments: None, is_required: false }
    }

    /// A backend that cannot run here.
    pub fn missing(name: &str, reason: BackendError) -> Self {
        let unavailable = Some(reason.to_string());
        let open = Arc::new(move || Err(reason.clone()));
        Self { name: name.to_owned(), device: None, unavailable, open, arguments: None, is_required: false }
    }

    /// Starts the backend.
    pub fn open(&self) -> Result<AnyBackend, Error> {
        (self.open)().map_err(|cause| match cause {
            BackendError::Kernel(message) => Error::BrokenKernel(message),
            cause => Error::Unavailable { backend: self.name.clone(), reason: cause.to_string() },
        })
    }

    /// Starts the backend, or gives the reason to skip it. One that was asked for by name, or that
    /// `LAYERDIFF_REQUIRE` names, may not be skipped.
    pub fn open_or_skip(&self) -> Result<Result<AnyBackend, String>, Error> {
        let may_skip = !self.is_required && !is_required(&self.name);
        match self.open() {
            Err(Error::Unavailable { reason, .. }) if may_skip => Ok(Err(reason)),
            opened => opened.map(Ok),
        }
    }

    /// The command that runs a saved case on `candidate`, or else judges its saved output.
    pub(crate) fn replay_command(candidate: Option<&Self>, case: &Path) -> String {
        let arguments = candidate.and_then(|candidate| candidate.arguments.as_ref());
        let command = format!("layerdiff ops --replay {}", quoted(&case.to_string_lossy()));
        arguments.iter().fold(command, |command, arguments| format!("{command} {arguments}"))
    }
}

/// Whether the environment variable `LAYERDIFF_REQUIRE`, a list with commas, has `name`.
pub(crate) fn is_required(name: &str) -> bool {
    std::env::var("LAYERDIFF_REQUIRE").is_ok_and(|names| names.split(',').any(|each| each.trim() == name))
}

/// The backends that run unless others are named.
const BUILT_IN: &[(&str, Find)] = &[
    ("cpu", || Ok(vec![Candidate::new(Cpu.describe(), || Ok(Cpu))])),
    #[cfg(feature = "wgpu")]
    ("wgpu", || {
        let candidate =
            |each: layerdiff_wgpu::Adapter| Candidate::new(each.description(), move || each.open());
        Ok(layerdiff_wgpu::adapters()?.into_iter().map(candidate).collect())
    }),
    #[cfg(feature = "cuda")]
    ("cuda", || {
        let candidate = |each: layerdiff_cuda::Device| match each.unavailable() {
            Some(reason) => Candidate::missing("cuda", reason.clone()),
            None => Candidate::new(each.description(), move || each.open()),
        };
        Ok(layerdiff_cuda::devices()?.into_iter().map(candidate).collect())
    }),
];

/// Backends that run only when they are named, because they only imitate a GPU.
const ONLY_BY_NAME: &[(&str, Find)] = &[
    #[cfg(feature = "cuda-on-host")]
    ("cuda-on-host", || Ok(vec![Candidate::new(layerdiff_host::open()?.describe(), layerdiff_host::open)])),
];

/// A backend once for each of the devices that were `found`, or once as missing. Each has the arguments that choose it,
/// which end in `options`.
fn devices(name: &str, found: Result<Vec<Candidate>, BackendError>, options: &str) -> Vec<Candidate> {
    let mut found = found.unwrap_or_else(|reason| vec![Candidate::missing(name, reason)]);
    for (index, candidate) in found.iter_mut().enumerate() {
        let device = if index == 0 { name.to_owned() } else { format!("{name}:{index}") };
        candidate.arguments = Some(format!("--backend {device}{options}"));
    }
    found
}

/// Every backend of this build: once for each of its devices, best first, or once as missing.
pub fn candidates() -> Vec<Candidate> {
    BUILT_IN.iter().flat_map(|(name, find)| devices(name, find(), "")).collect()
}

/// The backend that `name` asks for: `wgpu` for its best device, or `wgpu:1` for its second.
pub fn select(name: &str) -> Result<Candidate, Error> {
    let all = || BUILT_IN.iter().chain(ONLY_BY_NAME);
    let Some((own, find)) = all().find(|(known, _)| known.eq_ignore_ascii_case(split_name(name).0)) else {
        let known = Vec::from_iter(all().map(|(known, _)| *known)).join(", ");
        return Err(Error::UnknownBackend { name: name.to_owned(), known });
    };
    choose_device(name, own, find(), "")
}

/// The backend and the number of the device in a name such as `wgpu:1`.
pub(crate) fn split_name(name: &str) -> (&str, &str) {
    name.trim().split_once(':').unwrap_or((name.trim(), "0"))
}

/// The one of a backend's [`devices`] that `name` asks for.
pub(crate) fn choose_device(
    name: &str,
    backend: &str,
    found: Result<Vec<Candidate>, BackendError>,
    options: &str,
) -> Result<Candidate, Error> {
    let found = devices(backend, found, options);
    let chosen = split_name(name).1.parse().ok().and_then(|index: usize| found.get(index).cloned());
    chosen.map(|candidate| Candidate { is_required: true, ..candidate }).ok_or_else(|| {
        let known = Vec::from_iter((0..found.len()).map(|index| format!("{backend}:{index}"))).join(", ");
        Error::UnknownBackend { name: name.to_owned(), known }
    })
}
