//! Finds the backends and devices that this build and this machine have.

use std::path::Path;
use std::sync::Arc;

use layerdiff_core::{Backend, BackendError, Description};
use layerdiff_cpu::Cpu;
use layerdiff_gpu::KernelFile;
use serde::Serialize;

use crate::{AnyBackend, Error, OpsError};

type Open = Arc<dyn Fn() -> Result<AnyBackend, BackendError> + Send + Sync>;
/// Lists a backend's devices. It takes the kernel files that replace the backend's own.
type Find = fn(&[KernelFile]) -> Vec<Candidate>;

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
    pub(crate) is_required: bool,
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

    /// Whether it may not be skipped: it was asked for by name, or `LAYERDIFF_REQUIRE` names it.
    pub fn is_required(&self) -> bool {
        self.is_required || is_required(&self.name)
    }

    /// Starts the backend.
    pub fn open(&self) -> Result<AnyBackend, Error> {
        (self.open)().map_err(|cause| match cause {
            BackendError::Kernel(message) => OpsError::BrokenKernel(message).into(),
            cause => Error::Unavailable { backend: self.name.clone(), reason: cause.to_string() },
        })
    }

    /// The command that runs a saved case on `candidate`, or else judges its saved output.
    pub(crate) fn replay_command(candidate: Option<&Self>, case: &Path) -> String {
        let arguments = candidate.and_then(|candidate| candidate.arguments.as_ref());
        let command = format!("layerdiff ops --replay {}", quoted(&case.to_string_lossy()));
        arguments.iter().fold(command, |command, arguments| format!("{command} {arguments}"))
    }

    /// Notes the arguments that choose this backend: its device number `index`, with these kernel files.
    fn selected_by(self, index: usize, kernels: &[KernelFile]) -> Self {
        let device = if index == 0 { String::new() } else { format!(":{index}") };
        let swap =
            |file: &KernelFile| format!(" --kernel {}", quoted(&format!("{}={}", file.name, file.path)));
        let arguments =
            format!("--backend {}{device}{}", self.name, String::from_iter(kernels.iter().map(swap)));
        Self { arguments: Some(arguments), ..self }
    }
}

/// Whether the environment variable `LAYERDIFF_REQUIRE`, a list with commas, has `name`.
pub(crate) fn is_required(name: &str) -> bool {
    std::env::var("LAYERDIFF_REQUIRE").is_ok_and(|names| names.split(',').any(|each| each.trim() == name))
}

/// `word` as this system's shell takes it.
fn quoted(word: &str) -> String {
    quoted_for(word, cfg!(windows))
}

fn quoted_for(word: &str, is_windows: bool) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./=:".contains(c) || is_windows && c == '\\';
    if word.chars().all(is_plain) {
        word.to_owned()
    } else if is_windows {
        // Both cmd and PowerShell take these quotes, and no path on Windows holds one.
        format!("\"{word}\"")
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// The backends that run unless others are named.
const BUILT_IN: &[(&str, Find)] = &[
    ("cpu", |_| vec![Candidate::new(Cpu.describe(), || Ok(Cpu))]),
    #[cfg(feature = "wgpu")]
    ("wgpu", |kernels| match layerdiff_wgpu::adapters() {
        Ok(all) => {
            let candidate = |each: layerdiff_wgpu::Adapter| {
                let kernels = kernels.to_vec();
                Candidate::new(each.description(), move || each.open_with_kernels(&kernels))
            };
            all.into_iter().map(candidate).collect()
        }
        Err(reason) => vec![Candidate::missing("wgpu", reason)],
    }),
    #[cfg(feature = "cuda")]
    ("cuda", |kernels| match layerdiff_cuda::devices() {
        Ok(all) => {
            let candidate = |each: layerdiff_cuda::Device| {
                if let Some(reason) = each.unavailable() {
                    return Candidate::missing("cuda", reason.clone());
                }
                let kernels = kernels.to_vec();
                // SAFETY: on a GPU, a kernel cannot reach this process's memory.
                Candidate::new(each.description(), move || unsafe { each.open()?.with_kernels(&kernels) })
            };
            all.into_iter().map(candidate).collect()
        }
        Err(reason) => vec![Candidate::missing("cuda", reason)],
    }),
];

/// Backends that run only when they are named, because they only imitate a GPU.
const ONLY_BY_NAME: &[(&str, Find)] = &[
    #[cfg(feature = "cuda-on-host")]
    ("cuda-on-host", |kernels| {
        let kernels = kernels.to_vec();
        // SAFETY: kernels come only from `choose_backends`, whose caller promises that they are safe.
        let open = move || unsafe { layerdiff_host::open()?.with_kernels(&kernels) };
        match layerdiff_host::open() {
            Ok(host) => vec![Candidate::new(host.describe(), open)],
            Err(reason) => vec![Candidate::missing("cuda-on-host", reason)],
        }
    }),
];

/// Every backend of this build: once for each of its devices, best first, or once as missing.
pub fn candidates() -> Vec<Candidate> {
    let found = BUILT_IN.iter().flat_map(|(_, find)| find(&[]).into_iter().enumerate());
    found.map(|(index, candidate)| candidate.selected_by(index, &[])).collect()
}

/// The backend that `name` asks for: `wgpu` for its best device, or `wgpu:1` for its second.
pub fn select(name: &str) -> Result<Candidate, Error> {
    select_with(name, &|_| Vec::new())
}

/// `kernels` gives the files that replace those of the backend with some name.
pub(crate) fn select_with(name: &str, kernels: &dyn Fn(&str) -> Vec<KernelFile>) -> Result<Candidate, Error> {
    let unknown =
        |known: Vec<String>| Error::UnknownBackend { name: name.to_owned(), known: known.join(", ") };
    let (backend, index) = name.trim().split_once(':').unwrap_or((name.trim(), "0"));
    let all = || BUILT_IN.iter().chain(ONLY_BY_NAME);
    let Some((backend, find)) = all().find(|(known, _)| known.eq_ignore_ascii_case(backend)) else {
        return Err(unknown(all().map(|(known, _)| (*known).to_owned()).collect()));
    };
    let kernels = kernels(backend);
    let found = find(&kernels);
    let chosen = index
        .parse()
        .ok()
        .and_then(|index: usize| Some(found.get(index)?.clone().selected_by(index, &kernels)));
    let chosen = chosen.map(|candidate| Candidate { is_required: true, ..candidate });
    chosen.ok_or_else(|| unknown((0..found.len()).map(|index| format!("{backend}:{index}")).collect()))
}

#[cfg(test)]
mod tests {
    use super::quoted_for;

    #[test]
    fn a_path_is_quoted_for_the_shell_of_its_system() {
        assert_eq!(quoted_for("my cases/it's.case", false), r"'my cases/it'\''s.case'");
        assert_eq!(quoted_for(r"C:\my cases\it's.case", true), r#""C:\my cases\it's.case""#);
        assert_eq!(quoted_for(r"layerdiff-cases\a.case", true), r"layerdiff-cases\a.case");
    }
}
