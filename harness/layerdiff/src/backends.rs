//! Finds the backends and devices that this build and this machine have.

use std::sync::Arc;

use layerdiff_core::{Backend, BackendError, Description};
use layerdiff_cpu::Cpu;
use serde::Serialize;

use crate::{AnyBackend, Error};

type Open = Arc<dyn Fn() -> Result<AnyBackend, BackendError> + Send + Sync>;
type Find = fn() -> Vec<Candidate>;

/// A backend on one device, or a backend that is missing.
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
}

impl Candidate {
    /// A backend that `open` starts. Each test gets an instance of its own.
    pub fn new<B: Backend + 'static>(
        description: Description,
        open: impl Fn() -> Result<B, BackendError> + Send + Sync + 'static,
    ) -> Self {
        let open = Arc::new(move || open().map(AnyBackend::new));
        Self { name: description.name, device: Some(description.device), unavailable: None, open }
    }

    /// A backend that cannot run here.
    pub fn missing(name: &str, reason: BackendError) -> Self {
        let unavailable = Some(reason.to_string());
        Self { name: name.to_owned(), device: None, unavailable, open: Arc::new(move || Err(reason.clone())) }
    }

    /// Starts the backend.
    pub fn open(&self) -> Result<AnyBackend, Error> {
        (self.open)()
            .map_err(|cause| Error::Unavailable { backend: self.name.clone(), reason: cause.to_string() })
    }
}

const BUILT_IN: &[(&str, Find)] = &[
    ("cpu", || vec![Candidate::new(Cpu.describe(), || Ok(Cpu))]),
    #[cfg(feature = "wgpu")]
    ("wgpu", || match layerdiff_wgpu::adapters() {
        Ok(all) => {
            all.into_iter().map(|each| Candidate::new(each.description(), move || each.open())).collect()
        }
        Err(reason) => vec![Candidate::missing("wgpu", reason)],
    }),
    #[cfg(feature = "cuda")]
    ("cuda", || match layerdiff_cuda::devices() {
        Ok(all) => {
            all.into_iter().map(|each| Candidate::new(each.description(), move || each.open())).collect()
        }
        Err(reason) => vec![Candidate::missing("cuda", reason)],
    }),
];

/// Every backend of this build: once for each of its devices, best first, or once as missing.
pub fn candidates() -> Vec<Candidate> {
    BUILT_IN.iter().flat_map(|(_, find)| find()).collect()
}

/// The backend that `name` asks for: `wgpu` for its best device, or `wgpu:1` for its second.
pub fn select(name: &str) -> Result<Candidate, Error> {
    let unknown =
        |known: Vec<String>| Error::UnknownBackend { name: name.to_owned(), known: known.join(", ") };
    let (backend, index) = name.trim().split_once(':').unwrap_or((name.trim(), "0"));
    let Some((_, find)) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(backend)) else {
        return Err(unknown(BUILT_IN.iter().map(|(known, _)| (*known).to_owned()).collect()));
    };
    let found = find();
    let chosen = index.parse().ok().and_then(|index: usize| found.get(index).cloned());
    chosen.ok_or_else(|| unknown((0..found.len()).map(|index| format!("{backend}:{index}")).collect()))
}
