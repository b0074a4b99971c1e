//! Builds C++ into a shared library with the host's compiler, once in a process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use layerdiff_core::BackendError;
use layerdiff_cuda::{REFLECT_HEADERS, SIGNATURE_WORDS, compile_error, read_parameters};
use layerdiff_gpu::runner::{Parameter, Program};
use libloading::Library;

use crate::abi::{EntryPoint, State};

/// Any source may include these.
const HEADERS: [(&str, &str); 3] = [
    ("layerdiff/runtime.h", include_str!("runtime.h")),
    REFLECT_HEADERS[0],
    ("layerdiff/call.h", include_str!("call.h")),
];

const FLAGS: &[&str] = &[
    "-std=c++17",
    "-O2",
    "-w",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-threadsafe-statics",
    // Only the source's own `fmaf` fuses, and `-march=native` makes that one instruction.
    "-ffp-contract=off",
    "-march=native",
    // Kernels cast pointers freely, and their integers wrap.
    "-fno-strict-aliasing",
    "-fwrapv",
    // A large local array must not jump over the guard of its stack.
    "-fstack-clash-protection",
];

/// A compiled kernel. Its library stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub(crate) run: EntryPoint,
    pub(crate) state: *mut State,
    describe: Option<unsafe extern "C" fn(*mut u32)>,
    /// Whoever runs the kernel in this process holds this, since there is one state.
    pub(crate) lock: &'static Mutex<()>,
}

// SAFETY: the state is never freed, and is used only under the lock or in a forked child.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// What the library's `layerdiff_describe` tells.
    pub(crate) fn parameters(self) -> Result<Vec<Parameter>, BackendError> {
        let describe = self.describe.ok_or_else(|| BackendError::Kernel("it has no signature".into()))?;
        let mut words = vec![0; SIGNATURE_WORDS];
        // SAFETY: this is an empty `Words` of `reflect.h`.
        unsafe { describe(words.as_mut_ptr()) };
        read_parameters(&words)
    }
}

/// A C++ compiler, and what a language adds to its command line.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Compiler {
    pub program: OsString,
    pub is_clang: bool,
    /// These come after the flags that all languages share, and so override them.
    pub flags: Vec<OsString>,
    /// The name and text of each header that the language brings.
    pub headers: Vec<(&'static str, &'static str)>,
}

impl Compiler {
    /// Fails if `program` does not run.
    pub(crate) fn new(program: impl Into<OsString>) -> io::Result<Self> {
        let program = program.into();
        let version = Command::new(&program).arg("--version").output()?;
        let is_clang = String::from_utf8_lossy(&version.stdout).contains("clang");
        Ok(Self { program, is_clang, flags: Vec::new(), headers: Vec::new() })
    }

    /// Expands the includes and macros of `source`, with the program's folders and defines. The result has line markers.
    pub(crate) fn preprocess(&self, source: &str, program: &Program) -> Result<String, BackendError> {
        self.invoke(source, |command, _| {
            command.arg("-E");
            command.args(program.includes.iter().flat_map(|folder| ["-I".as_ref(), folder.as_os_str()]));
            command.args(program.defines.iter().map(|(name, text)| format!("-D{name}={text}")));
        })
        .map(|(_, text)| text)
    }

    /// The result is kept under the text, so `source` must include no file that can change: preprocess it first.
    pub(crate) fn compile(&self, source: &str) -> Result<Kernel, BackendError> {
        type Built = Arc<OnceLock<Result<Kernel, BackendError>>>;
        static BUILT: Mutex<BTreeMap<(String, Compiler), Built>> = Mutex::new(BTreeMap::new());
        let key = (source.to_owned(), self.clone());
        let built = BUILT.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        built.get_or_init(|| self.build(source)).clone()
    }

    fn build(&self, source: &str) -> Result<Kernel, BackendError> {
        let name = libloading::library_filename("kernel");
        let (folder, _) = self.invoke(source, |command, folder| {
            command.arg("-shared").arg("-o").arg(folder.join(&name));
        })?;
        load(&folder.path().join(&name)).map_err(|cause| {
            let cause = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
            let cause = cause.rsplit_once(&*name.to_string_lossy()).map_or(&*cause, |(_, rest)| rest);
            BackendError::Kernel(format!("it compiles, but does not load on the host{cause}"))
        })
    }

    /// Runs the compiler in a new folder with the headers, and gives that folder and what was printed.
    fn invoke(
        &self,
        source: &str,
        finish: impl FnOnce(&mut Command, &std::path::Path),
    ) -> Result<(tempfile::TempDir, String), BackendError> {
        let run = || {
            let folder = tempfile::tempdir()?;
            for (name, text) in HEADERS.iter().chain(&self.headers).chain(&[("layerdiff/entry.cpp", source)])
            {
                let path = folder.path().join(name);
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                std::fs::write(path, text)?;
            }
            let mut command = Command::new(&self.program);
            command.env("LC_ALL", "C").args(FLAGS).args(&self.flags).arg("-I").arg(folder.path());
            finish(command.arg(folder.path().join("layerdiff/entry.cpp")), folder.path());
            io::Result::Ok((command.output()?, folder))
        };
        let (output, folder) = run().map_err(|cause| {
            BackendError::Unavailable(format!("cannot run {} ({cause})", self.program.display()))
        })?;
        // The folder's name is new each time, and must not be in a message or in the key of the cache.
        let prefix = folder.path().join("").to_string_lossy().into_owned();
        let plain = |text: &[u8]| String::from_utf8_lossy(text).replace(&prefix, "");
        match output.status.success() {
            true => Ok((folder, plain(&output.stdout))),
            false => Err(compile_error(&plain(&output.stderr))),
        }
    }
}

fn load(path: &std::path::Path) -> Result<Kernel, libloading::Error> {
    // SAFETY: `runtime.h` and `call.h` give these functions their types. The library is never unloaded.
    unsafe {
        // A missing symbol is an error now, and a forked child never needs the loader.
        #[cfg(unix)]
        let library = Library::from(libloading::os::unix::Library::open(Some(path), libc::RTLD_NOW)?);
        #[cfg(not(unix))]
        let library = Library::new(path)?;
        let library = std::mem::ManuallyDrop::new(library);
        Ok(Kernel {
            run: *library.get("layerdiff_run")?,
            state: library.get::<unsafe extern "C" fn() -> *mut State>("layerdiff_state")?(),
            describe: library.get("layerdiff_describe").ok().map(|symbol| *symbol),
            lock: Box::leak(Box::default()),
        })
    }
}
