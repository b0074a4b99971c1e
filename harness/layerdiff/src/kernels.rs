//! A user's kernel files, and the backends that run them in place of ours.

use std::path::Path;

use layerdiff_core::Op;
pub use layerdiff_gpu::KernelFile;
use layerdiff_model::{Model, map_file};

use crate::backends::select_with;
use crate::{Candidate, Error};

/// Each language's extension, and its backends with the usual one first.
const LANGUAGES: [(&str, &[&str]); 2] = [("wgsl", &["wgpu"]), ("cu", &["cuda", "cuda-on-host"])];
/// Far more than any kernel, so that a checkpoint given by mistake is not compiled.
const MAX_BYTES: usize = 4 << 20;

/// Reads the file of an argument such as `rms_norm=my.wgsl`.
pub fn read_kernel(argument: &str) -> Result<KernelFile, Error> {
    let parts = argument.split_once('=').filter(|(_, path)| !backends_for(path).is_empty());
    let (name, path) = parts.ok_or_else(|| Error::NotAKernel(argument.to_owned()))?;
    if !KernelFile::names().contains(name) {
        let known = match name {
            "attention" => "scores, softmax or mix, which are the three kernels of attention".to_owned(),
            "gated_delta" => "delta_write or delta_read, which are the two kernels of that op".to_owned(),
            "delta_rule" | "selective_scan" => {
                "state_write or state_read, which are the two kernels of that op".to_owned()
            }
            _ => Vec::from_iter(KernelFile::names()).join(", "),
        };
        return Err(Error::UnknownKernel { name: name.to_owned(), known });
    }
    let read = map_file(path.as_ref()).and_then(|bytes| match bytes.len() {
        ..=MAX_BYTES => String::from_utf8(bytes.to_vec()).map_err(std::io::Error::other),
        _ => Err(std::io::ErrorKind::FileTooLarge.into()),
    });
    let text = read.map_err(|cause| Error::Io { path: path.into(), cause })?;
    Ok(KernelFile { name: name.to_owned(), path: path.to_owned(), text })
}

/// The backends that can run the kernel file at `path`, going by its extension.
fn backends_for(path: &str) -> &'static [&'static str] {
    let is_own =
        |(extension, _): &&(&str, _)| Path::new(path).extension().is_some_and(|own| own == *extension);
    LANGUAGES.iter().find(is_own).map_or(&[], |(_, backends)| backends)
}

/// The backends that `names` ask for, each with those of `kernels` that are in its language.
///
/// With no names, these are the backends that the kernels need or, with no kernels either, the best device
/// of every backend. It is an error if a kernel would not run.
///
/// # Safety
///
/// `cuda-on-host` runs kernels in this process, so there they must stay inside their buffers.
pub unsafe fn choose_backends(names: &[String], kernels: &[KernelFile]) -> Result<Vec<Candidate>, Error> {
    if names.is_empty() && kernels.is_empty() {
        let mut all = crate::candidates();
        all.dedup_by(|later, first| later.name == first.name);
        return Ok(all);
    }
    let runs = |backend: &str, file: &KernelFile| backends_for(&file.path).contains(&backend);
    let mut wanted = Vec::from_iter(names.iter().map(String::as_str));
    let usual = LANGUAGES.iter().map(|(_, backends)| backends[0]);
    wanted.extend(usual.filter(|usual| names.is_empty() && kernels.iter().any(|file| runs(usual, file))));
    let own = |backend: &str| kernels.iter().filter(|file| runs(backend, file)).cloned().collect();
    let chosen = wanted.iter().map(|name| select_with(name, &own)).collect::<Result<Vec<_>, _>>()?;
    let no_cuda = chosen.iter().find(|each| each.name == "cuda").and_then(|each| each.unavailable.as_ref());
    for (index, file) in kernels.iter().enumerate() {
        let replaces = |later: &KernelFile| {
            later.name == file.name && backends_for(&later.path) == backends_for(&file.path)
        };
        let reason = if kernels[index + 1..].iter().any(replaces) {
            format!("a later file replaces {} too; give one", file.name)
        } else if !chosen.iter().any(|candidate| runs(&candidate.name, file)) {
            format!("it needs --backend {}", backends_for(&file.path).join(" or "))
        } else if let Some(reason) = no_cuda.filter(|_| runs("cuda", file)) {
            format!("{reason}, or pass --backend cuda-on-host to run it on the CPU")
        } else {
            continue;
        };
        return Err(Error::IdleKernel { path: file.path.clone(), reason });
    }
    Ok(chosen)
}

/// Refuses a kernel that no op of `model` runs, as a check would pass without it.
pub fn check_kernels_run(kernels: &[KernelFile], model: &Model) -> Result<(), Error> {
    check_used(kernels, model.graph().nodes.iter().map(|node| &node.op))
}

/// Refuses a kernel that none of `ops` runs.
pub(crate) fn check_used<'a>(
    kernels: &[KernelFile],
    ops: impl IntoIterator<Item = &'a Op> + Clone,
) -> Result<(), Error> {
    let idle = kernels.iter().find(|file| !ops.clone().into_iter().any(|op| file.is_used_by(op)));
    let Some(KernelFile { name, path, .. }) = idle else { return Ok(()) };
    Err(Error::IdleKernel { path: path.clone(), reason: format!("none of these ops uses {name}") })
}
