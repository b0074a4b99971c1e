//! Compiling CUDA C with NVRTC, which needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;
use layerdiff_core::BackendError;
use layerdiff_gpu::Routine;
use libloading::Library;

use crate::sources::{compile_error, source};

/// The compute capability that [`compile_all`] builds for: the oldest that CUDA 13 supports.
const OLDEST_ARCHITECTURE: (i32, i32) = (7, 5);
/// The libraries of NVRTC 13 and 12. cudarc would load only one, and does not know the name of 12 on Windows.
const LIBRARIES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};
const INSTALL: &str = if cfg!(windows) {
    "install the CUDA toolkit, or PyPI's nvidia-cuda-nvrtc with the folder of its DLLs on PATH"
} else {
    "install the CUDA toolkit, or PyPI's nvidia-cuda-nvrtc with its lib folder on LD_LIBRARY_PATH"
};

/// Compiles every kernel that needs no tensor cores, with every decoder, and counts them. It needs no GPU.
pub fn compile_all() -> Result<usize, BackendError> {
    let nvrtc = Nvrtc::installed()?[0];
    Routine::all()
        .try_fold(0, |count, routine| nvrtc.compile(&source(routine), OLDEST_ARCHITECTURE).map(|_| count + 1))
}

/// The cubin of one kernel for a compute capability, such as `(9, 0)`. It needs no GPU.
pub fn machine_code(routine: Routine, capability: (i32, i32)) -> Result<Vec<u8>, BackendError> {
    Nvrtc::installed()?[0].compile(&source(routine), capability)
}

/// Says what to install if NVRTC is missing. It compiles nothing.
pub fn find_nvrtc() -> Result<(), BackendError> {
    Nvrtc::installed().map(drop)
}

type Texts = *const *const c_char;

/// The two functions with which NVRTC gives the size of one of its results, and then its bytes.
#[derive(Clone, Copy, Debug)]
struct ResultGetters {
    size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> c_int,
    copy: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> c_int,
}

/// One version of NVRTC, which stays loaded until the process ends. Its functions return 0 on success.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nvrtc {
    library: &'static str,
    create:
        unsafe extern "C" fn(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut nvrtcProgram) -> c_int,
    add_name: unsafe extern "C" fn(nvrtcProgram, *const c_char) -> c_int,
    lowered_name: unsafe extern "C" fn(nvrtcProgram, *const c_char, *mut *const c_char) -> c_int,
    log: ResultGetters,
    cubin: ResultGetters,
}

impl Nvrtc {
    /// The installed versions, newest first. The list is never empty.
    pub(crate) fn installed() -> Result<Vec<Self>, BackendError> {
        let found = Vec::from_iter(LIBRARIES.into_iter().filter_map(|library| Self::load(library).ok()));
        if found.is_empty() {
            return Err(BackendError::Unavailable(format!("no NVRTC 12 or 13; {INSTALL}")));
        }
        Ok(found)
    }

    fn load(library: &'static str) -> Result<Self, libloading::Error> {
        // SAFETY: the library is NVIDIA's and is never unloaded, and the fields have the types of `nvrtc.h`.
        unsafe {
            let loaded = std::mem::ManuallyDrop::new(Library::new(library)?);
            Ok(Self {
                library,
                create: *loaded.get("nvrtcCreateProgram")?,
                compile: *loaded.get("nvrtcCompileProgram")?,
                destroy: *loaded.get("nvrtcDestroyProgram")?,
                add_name: *loaded.get("nvrtcAddNameExpression")?,
                lowered_name: *loaded.get("nvrtcGetLoweredName")?,
                log: ResultGetters {
                    size: *loaded.get("nvrtcGetProgramLogSize")?,
                    copy: *loaded.get("nvrtcGetProgramLog")?,
                },
                cubin: ResultGetters {
                    size: *loaded.get("nvrtcGetCUBINSize")?,
                    copy: *loaded.get("nvrtcGetCUBIN")?,
                },
            })
        }
    }

    /// The first of `versions` that compiles an empty kernel for `capability`, to code that `load` accepts.
    ///
    /// NVRTC may be too new for the card, too old for it, or too new for the driver.
    pub(crate) fn first_usable(
        versions: &[Self],
        capability: (i32, i32),
        load: impl Fn(Vec<u8>) -> Result<(), BackendError>,
    ) -> Result<Self, BackendError> {
        let mut refusals = Vec::new();
        for &version in versions {
            match version.compile(r#"extern "C" __global__ void run() {}"#, capability).and_then(&load) {
                Ok(()) => return Ok(version),
                Err(BackendError::Kernel(cause)) => refusals.push(format!("{}: {cause}", version.library)),
                Err(other) => return Err(BackendError::Unavailable(other.to_string())),
            }
        }
        let remedy = if capability < OLDEST_ARCHITECTURE {
            "install NVRTC 12 (PyPI's nvidia-cuda-nvrtc-cu12), as 13 has dropped this card"
        } else {
            "install the NVRTC of the CUDA version that nvidia-smi shows"
        };
        let (major, minor) = capability;
        Err(BackendError::Unavailable(format!(
            "no installed NVRTC suits this sm_{major}{minor} GPU and its driver ({}); {remedy}",
            refusals.join("; ")
        )))
    }

    /// Machine code for one compute capability. Unlike PTX, it loads in a driver a little older than NVRTC.
    pub(crate) fn compile(self, source: &str, capability: (i32, i32)) -> Result<Vec<u8>, BackendError> {
        // Only the source's own fmaf fuses, so the unrolled copies of a loop give every token the same bits.
        let unit = Unit { source, headers: &[], options: vec!["--fmad=false".into()], entry: None };
        self.build(unit, capability).map(|(cubin, _)| cubin)
    }

    /// The machine code, and the name that the unit's entry point has in it.
    pub(crate) fn build(
        self,
        mut unit: Unit,
        (major, minor): (i32, i32),
    ) -> Result<(Vec<u8>, String), BackendError> {
        unit.options.extend([format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17".into()]);
        let (source, entry) = (CTexts::new([unit.source])?, CTexts::new(unit.entry)?);
        let options = CTexts::new(unit.options.iter().map(String::as_str))?;
        let names = CTexts::new(unit.headers.iter().map(|header| header.0))?;
        let headers = CTexts::new(unit.headers.iter().map(|header| header.1))?;
        let mut program = ptr::null_mut();
        // SAFETY: the texts outlive the program, which is live until it is destroyed here. So is the lowered name.
        unsafe {
            let (source, count) = (source.pointers[0], headers.pointers.len() as c_int);
            succeeded((self.create)(
                &mut program,
                source,
                ptr::null(),
                count,
                headers.pointers.as_ptr(),
                names.pointers.as_ptr(),
            ))?;
            let compile = || {
                entry.pointers.iter().try_for_each(|&entry| succeeded((self.add_name)(program, entry)))?;
                let code =
                    (self.compile)(program, options.pointers.len() as c_int, options.pointers.as_ptr());
                if code != 0 {
                    let log = self.log.read(program)?;
                    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                    return Err(compile_error(&format!("{log}\nNVRTC returned {code}")));
                }
                let mut name = c"".as_ptr();
                entry
                    .pointers
                    .iter()
                    .try_for_each(|&entry| succeeded((self.lowered_name)(program, entry, &mut name)))?;
                Ok((self.cubin.read(program)?, CStr::from_ptr(name).to_string_lossy().into_owned()))
            };
            let result = compile();
            (self.destroy)(&mut program);
            result
        }
    }

    /// The folder that the library was loaded from, if it is on the loader's path.
    pub(crate) fn folder(self) -> Option<PathBuf> {
        let path = std::env::var_os(if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" })?;
        std::env::split_paths(&path).find(|folder| folder.join(self.library).exists())
    }
}

/// What NVRTC compiles at once.
pub(crate) struct Unit<'a> {
    pub source: &'a str,
    /// The name and text of each header that is not a file.
    pub headers: &'a [(&'a str, &'a str)],
    pub options: Vec<String>,
    /// A kernel as C++ names it. If it is an instance of a template, naming it here compiles it.
    pub entry: Option<&'a str>,
}

/// An array of C strings.
struct CTexts {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl CTexts {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, BackendError> {
        let texts: Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let texts = texts.map_err(|cause| BackendError::Kernel(cause.to_string()))?;
        Ok(Self { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts })
    }
}

impl ResultGetters {
    /// # Safety
    ///
    /// `program` must be live, and come from the same library.
    unsafe fn read(self, program: nvrtcProgram) -> Result<Vec<u8>, BackendError> {
        let mut size = 0;
        // SAFETY: the caller vouches for the program, and NVRTC says how long the buffer must be.
        unsafe {
            succeeded((self.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            succeeded((self.copy)(program, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }
}

fn succeeded(code: c_int) -> Result<(), BackendError> {
    if code == 0 { Ok(()) } else { Err(BackendError::Kernel(format!("NVRTC returned {code}"))) }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use layerdiff_core::BackendError;

    use super::Nvrtc;

    #[test]
    fn a_version_that_does_not_suit_is_passed_over_or_named() {
        // The suite reports a missing NVRTC.
        let Ok(&[nvrtc, ..]) = Nvrtc::installed().as_deref() else { return };
        let unavailable = |result| match result {
            Err(BackendError::Unavailable(reason)) => reason,
            other => panic!("{other:?}"),
        };
        let old_card = unavailable(Nvrtc::first_usable(&[nvrtc], (3, 0), |_| Ok(())));
        assert!(old_card.contains("sm_30") && old_card.contains("install NVRTC 12"), "{old_card}");

        let loads = Cell::new(0);
        let refuse_twice = |cubin: Vec<u8>| {
            assert!(cubin.starts_with(b"\x7fELF"));
            loads.set(loads.get() + 1);
            if loads.get() > 2 { Ok(()) } else { Err(BackendError::Kernel("INVALID_IMAGE".into())) }
        };
        let old_driver = unavailable(Nvrtc::first_usable(&[nvrtc], (8, 0), refuse_twice));
        assert!(old_driver.contains("INVALID_IMAGE") && old_driver.contains("nvidia-smi"), "{old_driver}");
        Nvrtc::first_usable(&[nvrtc, nvrtc], (8, 0), refuse_twice).unwrap();
    }
}
