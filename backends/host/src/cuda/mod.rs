//! CUDA C++ as plain C++: our own headers in place of NVIDIA's, and a few rewrites of the text.

mod rewrite;
#[cfg(all(test, unix))]
mod tests;

use layerdiff_core::{BackendError, Description};
use layerdiff_cuda::{REFLECT_HEADERS, explain_entry, include_folders, program_source};
use layerdiff_gpu::runner::Program;

use crate::compiler::{Compiler, Kernel};
use crate::runner::{FrontEnd, Limits, Translation};
use rewrite::rewrite;

macro_rules! headers {
    ($($name:literal),*) => {
        [$((concat!("layerdiff/cuda/", $name), include_str!(concat!("include/", $name)))),*]
    };
}

const CORE_HEADER: [(&str, &str); 1] = headers!("core.h");
const HEADERS: [(&str, &str); 10] = headers!(
    "cuda.h",
    "vectors.h",
    "floats.h",
    "integers.h",
    "halves.h",
    "half_type.h",
    "fp8.h",
    "atomics.h",
    "warps.h",
    "host_api.h"
);

/// The headers that a file may include, and what stands in for each. Most are empty, since `cuda.h` always comes first.
const TOOLKIT_HEADERS: [(&str, &str); 21] = [
    ("assert.h", include_str!("include/assert.h")),
    ("cassert", include_str!("include/assert.h")),
    ("cuda.h", ""),
    ("cuda_bf16.h", ""),
    ("cuda_fp16.h", ""),
    ("cuda_fp8.h", ""),
    ("cuda_runtime.h", ""),
    ("cuda_runtime_api.h", ""),
    ("device_launch_parameters.h", ""),
    ("math_constants.h", ""),
    ("vector_functions.h", ""),
    ("vector_types.h", ""),
    ("cuda/std/array", "#include <array>"),
    ("cuda/std/cassert", "#include <cassert>"),
    ("cuda/std/cfloat", "#include <cfloat>"),
    ("cuda/std/cmath", "#include <cmath>"),
    ("cuda/std/cstddef", "#include <cstddef>"),
    ("cuda/std/cstdint", "#include <cstdint>"),
    ("cuda/std/limits", ""),
    ("cuda/std/type_traits", ""),
    ("cuda/std/utility", "#include <utility>"),
];

/// The front end for CUDA.
pub(crate) struct Cuda {
    /// It has only what our own kernels need.
    compiler: Compiler,
}

impl Cuda {
    pub(crate) fn new() -> Result<Self, BackendError> {
        Self::with_compiler(std::env::var_os("CXX").unwrap_or("c++".into()))
    }

    fn with_compiler(program: std::ffi::OsString) -> Result<Self, BackendError> {
        let mut compiler = Compiler::new(program).map_err(|cause| {
            BackendError::Unavailable(format!(
                "no C++ compiler ({cause}); install g++ or clang++, or set CXX"
            ))
        })?;
        compiler.headers.extend(CORE_HEADER);
        if !compiler.is_clang {
            compiler.flags.push("-fwhole-program".into());
        }
        Ok(Self { compiler })
    }

    /// Compiles one of our own kernels.
    pub(crate) fn compile_own(&self, source: &str) -> Result<Kernel, BackendError> {
        let headers = concat!(include_str!("include/own.h"), include_str!("include/own_ptx.h"));
        let parts = [headers, &rewrite(source), include_str!("include/own_entry.h")];
        self.compiler.compile(&parts.concat())
    }

    fn compiler_for_users(&self) -> Compiler {
        let mut compiler = self.compiler.clone();
        compiler.headers.extend(HEADERS.into_iter().chain(TOOLKIT_HEADERS).chain([REFLECT_HEADERS[1]]));
        // `cuda.h` has the sanitizer's one handler, so its library must not be linked. `-Wp` hides it from GCC's driver.
        // GCC would also cut a loop short that runs past an array, and so hide the stray access.
        let own: &[&str] = match compiler.is_clang {
            true => &["-fsanitize=alignment", "-fno-sanitize-link-runtime"],
            false => &["-Wp,-fsanitize=alignment", "-fno-aggressive-loop-optimizations", "-fpermissive"],
        };
        // NVIDIA's compiler only warns of narrowing. A loop that never ends must stay one.
        let shared = ["-fno-sanitize-recover=alignment", "-Wno-narrowing", "-fno-finite-loops"];
        compiler.flags.extend(own.iter().chain(&shared).map(Into::into));
        compiler
    }
}

impl FrontEnd for Cuda {
    const LIMITS: Limits = Limits::CUDA;

    fn describe(&self) -> Description {
        Description { name: "cuda-on-host".into(), device: "CUDA kernels run on the CPU, not a GPU".into() }
    }

    fn translate(&self, program: &Program) -> Result<Translation, BackendError> {
        let compiler = self.compiler_for_users();
        let source =
            program_source(program, "layerdiff/cuda/cuda.h", &format!("LAYERDIFF_ENTRY({})", program.entry))?;
        let with_own_folder = Program { includes: include_folders(program), ..program.clone() };
        let source = rewrite(&compiler.preprocess(&source, &with_own_folder)?);
        // The result is kept, so the runner does not compile it again.
        compiler.compile(&source).map_err(|error| explain_entry(program, error))?;
        Ok(Translation { compiler, source, names: Vec::new(), shared: None })
    }
}
