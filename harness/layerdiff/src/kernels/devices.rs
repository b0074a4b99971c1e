//! Finds the devices that run each language, and gives each the launch files that are in it.

use std::sync::Arc;

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::Runner;
use layerdiff_report::shell::quoted;

use super::LaunchFile;
use super::backend::LaunchBackend;
use super::launch::Language;
use crate::backends::{choose_device, split_name};
use crate::{Candidate, Error};

type Open = Arc<dyn Fn() -> Result<Box<dyn Runner>, BackendError> + Send + Sync>;
/// Lists a backend's devices, best first.
type Find = fn() -> Result<Vec<(Description, Open)>, BackendError>;

/// The backends that run launch files. Of those for one language, the first is the usual one.
const RUNNERS: &[(&str, Language, Find)] = &[
    #[cfg(feature = "wgpu")]
    ("wgpu", Language::Wgsl, || {
        let device = |each: layerdiff_wgpu::Adapter| (each.description(), boxed(move || each.runner()));
        Ok(layerdiff_wgpu::adapters()?.into_iter().map(device).collect())
    }),
    #[cfg(feature = "cuda")]
    ("cuda", Language::Cuda, || {
        let mut all = layerdiff_cuda::devices()?;
        let reason = all.first().and_then(|first| first.unavailable().cloned());
        all.retain(|each| each.unavailable().is_none());
        let device = |each: layerdiff_cuda::Device| (each.description(), boxed(move || each.runner()));
        reason.filter(|_| all.is_empty()).map_or_else(|| Ok(all.into_iter().map(device).collect()), Err)
    }),
    #[cfg(feature = "cuda-on-host")]
    ("cuda-on-host", Language::Cuda, || single(layerdiff_host::cuda_runner)),
    #[cfg(all(feature = "metal", target_os = "macos"))]
    ("metal", Language::Metal, || single(layerdiff_metal::runner)),
    #[cfg(feature = "metal")]
    ("metal-on-host", Language::Metal, || single(layerdiff_host::metal_runner)),
    // Away from a Mac it is not the usual one, and only says why it cannot run.
    #[cfg(all(feature = "metal", not(target_os = "macos")))]
    ("metal", Language::Metal, || single(layerdiff_metal::runner)),
];

/// The one device of a backend.
#[cfg(any(feature = "cuda-on-host", feature = "metal"))]
fn single<R: Runner + 'static>(
    open: fn() -> Result<R, BackendError>,
) -> Result<Vec<(Description, Open)>, BackendError> {
    Ok(vec![(open()?.describe(), boxed(open))])
}

fn boxed<R: Runner + 'static>(open: impl Fn() -> Result<R, BackendError> + Send + Sync + 'static) -> Open {
    Arc::new(move || Ok(Box::new(open()?)))
}

/// The text of our own source files with these names.
pub(super) fn our_files(language: Language, names: &[&str]) -> String {
    match language {
        #[cfg(feature = "wgpu")]
        Language::Wgsl => layerdiff_wgpu::files(names),
        #[cfg(any(feature = "cuda", feature = "cuda-on-host"))]
        Language::Cuda => layerdiff_cuda::files(names),
        // No backend of this build runs the file, which `choose_backends` will say.
        _ => names.concat(),
    }
}

fn backends_for(file: &LaunchFile) -> impl Iterator<Item = &'static str> {
    let own = file.description().language;
    RUNNERS.iter().filter(move |(_, language, _)| *language == own).map(|(name, ..)| *name)
}

/// The backends that `names` ask for. One that runs some of `files` has their kernels and no others.
///
/// With no names, these are the usual backends for the files or, with no files either, the best device of every backend. It
/// is an error if a file would not run.
pub fn choose_backends(names: &[String], files: &[LaunchFile]) -> Result<Vec<Candidate>, Error> {
    if names.is_empty() && files.is_empty() {
        let mut all = crate::candidates();
        all.dedup_by(|later, first| later.name == first.name);
        return Ok(all);
    }
    let mut wanted = Vec::from_iter(names.iter().map(String::as_str));
    for usual in files.iter().filter_map(|file| backends_for(file).next()).filter(|_| names.is_empty()) {
        wanted.extend((!wanted.contains(&usual)).then_some(usual));
    }
    let chosen = wanted.iter().map(|name| select(name, files)).collect::<Result<Vec<_>, _>>()?;
    for (index, file) in files.iter().enumerate() {
        let (own, backends) = (file.description(), Vec::from_iter(backends_for(file)));
        let hides = |earlier: &&LaunchFile| {
            let other = earlier.description();
            let shares_type = other.types.iter().any(|(a, _)| own.types.iter().any(|(b, _)| a == b));
            let shares_format =
                own.format == other.format || own.format.xor(other.format).is_some_and(is_dense);
            (other.language, &other.op.value) == (own.language, &own.op.value) && shares_type && shares_format
        };
        let differs = |other: &&LaunchFile| {
            let other = other.description();
            (other.language, &other.op.value) == (own.language, &own.op.value) && other.allow != own.allow
        };
        if let Some(other) = files.iter().find(differs) {
            let reason = format!(
                "{} has another `allow`, which would hold for both; test them apart",
                other.0.argument
            );
            return Err(Error::IdleKernel { path: file.0.argument.clone(), reason });
        }
        let device = chosen.iter().find(|candidate| backends.contains(&candidate.name.as_str()));
        let reason = match (files[..index].iter().find(hides), device) {
            (Some(earlier), _) => {
                format!(
                    "{} has a kernel for {} too; give one, with a [[launch]] for each",
                    earlier.0.argument,
                    file.trial()
                )
            }
            (_, None) if backends.is_empty() => {
                "this build of layerdiff has no backend for its language".to_owned()
            }
            (_, None) => format!("it needs --backend {}", backends.join(" or ")),
            (_, Some(Candidate { name, unavailable: Some(reason), .. })) if name == "cuda" => {
                format!("{reason}, or pass --backend cuda-on-host to run it on the CPU")
            }
            _ => continue,
        };
        return Err(Error::IdleKernel { path: file.0.argument.clone(), reason });
    }
    Ok(chosen)
}

fn is_dense(format: crate::weight_format::WeightFormat) -> bool {
    matches!(format, crate::weight_format::WeightFormat::Dense(_))
}

/// The backend that `name` asks for, which is one of ours unless some of `files` are in its language.
fn select(name: &str, files: &[LaunchFile]) -> Result<Candidate, Error> {
    let runner = RUNNERS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(split_name(name).0));
    let Some(&(known, language, find)) = runner else { return crate::select(name) };
    let own = Vec::from_iter(files.iter().filter(|file| file.description().language == language).cloned());
    if own.is_empty() && language == Language::Metal {
        let reason = "it has no kernels of its own; give it a launch file with --kernel, or use wgpu, which runs ours on Metal".to_owned();
        return Err(Error::Unavailable { backend: known.to_owned(), reason });
    } else if own.is_empty() {
        return crate::select(name);
    }
    let candidate = |(description, open): (Description, Open)| {
        let own = own.clone();
        Candidate::new(description, move || Ok(LaunchBackend::new(open()?, &own)))
    };
    let options = String::from_iter(own.iter().map(|file| format!(" --kernel {}", quoted(&file.0.argument))));
    choose_device(name, known, find().map(|devices| devices.into_iter().map(candidate).collect()), &options)
}
