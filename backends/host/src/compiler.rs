//! Builds a kernel into a shared library with the host's C++ compiler, once in a process.

use std::collections::BTreeMap;
use std::error::Error;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use layerdiff_core::BackendError;
use layerdiff_cuda::compile_error;
use libloading::Library;

use crate::grid::EntryPoint;

/// A compiled kernel. Its library stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Function(pub(crate) EntryPoint);

/// As with NVRTC, only the source's own `fmaf` fuses. `-march=native` makes that one instruction.
const FLAGS: [&str; 7] =
    ["-std=c++17", "-O2", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"];

fn compiler() -> Command {
    Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
}

pub(crate) fn check() -> Result<(), BackendError> {
    compiler().arg("--version").output().map(drop).map_err(|cause| {
        BackendError::Unavailable(format!("no C++ compiler ({cause}); install g++ or clang++, or set CXX"))
    })
}

pub(crate) fn compile(source: &str) -> Result<Function, BackendError> {
    static BUILT: Mutex<BTreeMap<String, (Function, Library)>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains_key(source) {
        built.insert(source.to_owned(), build(source).map_err(|cause| compile_error(&cause.to_string()))?);
    }
    Ok(built[source].0)
}

fn build(source: &str) -> Result<(Function, Library), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let input = folder.path().join("kernel.cpp");
    let output = folder.path().join(libloading::library_filename("kernel"));
    std::fs::write(&input, [include_str!("shim.h"), source, include_str!("entry.h")].concat())?;
    let result = compiler().args(FLAGS).arg(&input).arg("-o").arg(&output).output()?;
    if !result.status.success() {
        return Err(String::from_utf8_lossy(&result.stderr).into());
    }
    // SAFETY: the library has no initialisers, and `entry.h` gives `run_thread` the signature of `EntryPoint`.
    unsafe {
        let library = Library::new(&output)?;
        Ok((Function(*library.get::<EntryPoint>("run_thread")?), library))
    }
}
