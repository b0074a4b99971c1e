//! Compiling CUDA C with NVRTC, which needs no GPU.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use layerdiff_core::BackendError;
use layerdiff_core::launch::Routine;

use crate::sources::{compile_error, source};

/// The compute capability that [`compile_all`] builds for: the oldest that CUDA 13 supports.
const OLDEST_ARCHITECTURE: (i32, i32) = (7, 5);

/// Compiles every kernel with every decoder to machine code, and counts them. It needs no GPU.
pub fn compile_all() -> Result<usize, BackendError> {
    let nvrtc = Nvrtc::load()?;
    Routine::all().try_fold(0, |count, routine| {
        nvrtc.compile(&source(routine.into(), &[]), OLDEST_ARCHITECTURE).map(|_| count + 1)
    })
}

/// Says what to install if NVRTC is missing. It compiles nothing.
pub fn find_nvrtc() -> Result<(), BackendError> {
    Nvrtc::load().map(drop)
}

/// Proof that the library is there. cudarc panics on any call without it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nvrtc(());

impl Nvrtc {
    pub(crate) fn load() -> Result<Self, BackendError> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this loads NVIDIA's library and, if that worked, has it write two integers.
        let found =
            unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() };
        if found && major >= 12 {
            return Ok(Self(()));
        }
        Err(BackendError::Unavailable(
            "no NVRTC 12 or 13; install the CUDA toolkit, or PyPI's nvidia-cuda-nvrtc with its lib folder on \
             LD_LIBRARY_PATH"
                .into(),
        ))
    }

    /// Machine code for one compute capability. Unlike PTX, it loads in a driver a little older than NVRTC.
    pub(crate) fn compile(self, source: &str, (major, minor): (i32, i32)) -> Result<Vec<u8>, BackendError> {
        let refuse = |cause: result::NvrtcError| BackendError::Kernel(format!("NVRTC said {:?}", cause.0));
        let source = CString::new(source).map_err(|cause| BackendError::Kernel(cause.to_string()))?;
        let program = Program(result::create_program(&source, None).map_err(refuse)?);
        // Only the source's own fmaf fuses, so the unrolled copies of a loop give every token the same bits.
        let options = [&format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17", "--fmad=false"];
        // SAFETY: the program is live and so is its source, and NVRTC says how long the buffer must be.
        unsafe {
            if let Err(cause) = result::compile_program(program.0, &options) {
                return Err(compile_error(&format!("{}\nNVRTC said {:?}", program.log(), cause.0)));
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(refuse)?;
            let mut cubin = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(refuse)?;
            Ok(cubin)
        }
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn log(&self) -> String {
        // SAFETY: the program is live.
        let log = unsafe { result::get_program_log(self.0) }.unwrap_or_default();
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
        log.to_string_lossy().into_owned()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        unsafe { result::destroy_program(self.0) }.ok();
    }
}
