//! A user's kernels as they are shipped, each with a launch file that says how to call it.
//!
//! ```no_run
//! use layerdiff::Suite;
//! use layerdiff::kernels::LaunchFile;
//!
//! let kernel = LaunchFile::open("kernels/rms_norm.toml")?;
//! Suite::default().only(kernel.trial()).run(kernel.backend()?.open()?)?.assert_passed();
//! kernel.check_all_ran()?;
//! # Ok::<(), layerdiff::Error>(())
//! ```
//!
//! `parse` reads a file into a `launch::Description`, and `backend` makes a [`Backend`](crate::Backend) of such files. For
//! each op it lists the `settings`, and for each step it gives the file's names a `scope`, copies the `tensors` into
//! guarded `memory`, and hands a `dispatch` to the [`Runner`](layerdiff_gpu::runner::Runner) of the kernel's language.

mod backend;
mod convention;
mod devices;
mod dispatch;
mod expression;
mod launch;
mod memory;
mod numbers;
mod operands;
mod parse;
mod parts;
mod scope;
mod settings;
mod signatures;
mod syntax;
mod tensors;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

pub use devices::choose_backends;
use launch::{At, Description, Language, Stop};
use layerdiff_core::BackendError;
use layerdiff_model::map_file;

use crate::{Candidate, Error};

/// Far more than any launch file, so that a checkpoint given by mistake is not parsed.
const MAX_BYTES: usize = 64 << 10;

/// A parsed launch file. Clones share the record of whether its kernel has run.
#[derive(Clone, Debug)]
pub struct LaunchFile(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// What `--kernel` takes for it.
    argument: String,
    description: Description,
    trial: String,
    /// Why it declined the first case that it did.
    first_decline: Mutex<Option<String>>,
}

impl LaunchFile {
    /// Reads a launch file. What does not fit the kernel's signature shows only when that is compiled, for its first case.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = map_file(path).and_then(|bytes| match bytes.len() {
            ..=MAX_BYTES => String::from_utf8(bytes.to_vec()).map_err(std::io::Error::other),
            _ => Err(std::io::ErrorKind::FileTooLarge.into()),
        });
        let text = text.map_err(|cause| Error::Io { path: path.to_owned(), cause })?;
        let parsed = parse::parse(&text, path.parent().unwrap_or(Path::new("")));
        let description = parsed.map_err(|At { line, value }| Error::LaunchFile {
            path: path.to_owned(),
            line,
            problem: value,
        })?;
        Ok(Self::new(&path.to_string_lossy(), description))
    }

    /// Reads what `--kernel` takes: a launch file, or `OP=SOURCE` for a kernel that is written as our own are.
    pub fn of_argument(argument: &str) -> Result<Self, Error> {
        let Some(language) = Language::of(argument.as_ref()) else { return Self::open(argument) };
        let default = argument
            .split_once('=')
            .and_then(|(op, path)| Some((convention::launch_file(op, path, language)?, path)));
        let unknown =
            || Error::NoLaunchFile { argument: argument.to_owned(), ops: convention::ops().join(", ") };
        let ((text, files), path) = default.ok_or_else(unknown)?;
        let parsed = parse::parse(&text, Path::new(""));
        let description =
            parsed.map_err(|error| Error::IdleKernel { path: path.to_owned(), reason: error.value })?;
        Ok(Self::new(
            argument,
            Description { prelude: Some(devices::our_files(language, files)), ..description },
        ))
    }

    fn new(argument: &str, description: Description) -> Self {
        let (op, argument) = (&description.op.value, argument.to_owned());
        // A fused trial has every format.
        let format = description.format.filter(|_| !op.starts_with("fused::"));
        let trial = format.map_or(op.clone(), |format| format!("{op}::{format}"));
        Self(Arc::new(Shared { argument, description, trial, first_decline: None.into() }))
    }

    /// The trials of the op suite that test it, as [`Suite::only`](crate::Suite::only) takes them.
    pub fn trial(&self) -> &str {
        &self.0.trial
    }

    /// The source files that it names.
    pub fn sources(&self) -> Vec<PathBuf> {
        self.description().launches.iter().map(|launch| launch.source.clone()).collect()
    }

    /// The backend that has this kernel and no other, on the usual device for its language.
    pub fn backend(&self) -> Result<Candidate, Error> {
        Ok(choose_backends(&[], std::slice::from_ref(self))?.remove(0))
    }

    /// The same on the backend with this name, such as `cuda-on-host` or `wgpu:1`.
    pub fn backend_on(&self, name: &str) -> Result<Candidate, Error> {
        Ok(choose_backends(&[name.to_owned()], std::slice::from_ref(self))?.remove(0))
    }

    /// An error with the reason, unless the kernel has run. A pass says nothing of a kernel that did not.
    pub fn check_ran(&self) -> Result<(), Error> {
        if self.idle_launches().count() < self.description().launches.len() {
            return Ok(());
        }
        let reason = match &*self.0.first_decline.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(reason) => format!("it declined every case, the first because {reason}"),
            None => {
                let types =
                    Vec::from_iter(self.description().types.iter().map(|(precision, _)| precision.name()));
                format!(
                    "it is for {} with activations in {}, and this run has no such op or another type",
                    self.trial(),
                    types.join(" or ")
                )
            }
        };
        Err(Error::IdleKernel { path: self.0.argument.clone(), reason })
    }

    /// As [`LaunchFile::check_ran`], for each of its launches. After the whole op suite, every one should have run.
    pub fn check_all_ran(&self) -> Result<(), Error> {
        self.check_ran()?;
        let problem = "this launch never ran, so nothing is known of it; check its `where`, or add a --shape that meets that";
        let idle = |line| Error::LaunchFile {
            path: self.0.argument.clone().into(),
            line,
            problem: problem.to_owned(),
        };
        self.idle_launches().next().map_or(Ok(()), |line| Err(idle(line)))
    }

    /// The line of each launch that has not run.
    fn idle_launches(&self) -> impl Iterator<Item = usize> {
        let idle =
            self.description().launches.iter().filter(|launch| !launch.has_run.load(Ordering::Relaxed));
        idle.map(|launch| launch.condition.as_ref().map_or(launch.entry.line, |condition| condition.line))
    }

    fn description(&self) -> &Description {
        &self.0.description
    }

    /// What a backend answers when its kernel stops.
    fn error(&self, stop: Stop) -> BackendError {
        let Shared { argument, description, first_decline, .. } = &*self.0;
        match stop {
            Stop::Declined(reason) => {
                first_decline.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(reason);
                BackendError::Unsupported
            }
            Stop::Misfit(At { value, .. }) if description.prelude.is_some() => BackendError::Kernel(format!(
                "{argument} does not fit the default launch file: {value}; write one of its own"
            )),
            Stop::Misfit(At { line, value }) => BackendError::Kernel(format!("{argument}:{line}: {value}")),
            Stop::Backend(error) => error,
        }
    }
}
