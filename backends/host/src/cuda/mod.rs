//! CUDA C++ as plain C++: our own headers in place of NVIDIA's, and a few rewrites of the text.

mod rewrite;

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::Program;

use crate::compiler::{Compiler, Kernel};
use crate::runner::{FrontEnd, Limits, Translation};
use rewrite::rewrite;

/// The front end for CUDA.
pub(crate) struct Cuda {
    compiler: Compiler,
}

impl Cuda {
    pub(crate) fn new() -> Result<Self, BackendError> {
        let mut compiler =
            Compiler::new(std::env::var_os("CXX").unwrap_or("c++".into())).map_err(|cause| {
                BackendError::Unavailable(format!(
                    "no C++ compiler ({cause}); install g++ or clang++, or set CXX"
                ))
            })?;
        compiler.headers.push(("layerdiff/cuda/core.h", include_str!("include/core.h")));
        Ok(Self { compiler })
    }

    /// Compiles one of our own kernels, which need only `core.h`.
    pub(crate) fn compile_own(&self, source: &str) -> Result<Kernel, BackendError> {
        let parts = ["#include \"layerdiff/cuda/core.h\"\n", &rewrite(source), include_str!("entry.h")];
        self.compiler.compile(&parts.concat())
    }
}

impl FrontEnd for Cuda {
    const LIMITS: Limits = Limits::CUDA;

    fn describe(&self) -> Description {
        Description { name: "cuda-on-host".into(), device: "CUDA kernels run on the CPU, not a GPU".into() }
    }

    fn translate(&self, program: &Program) -> Result<Translation, BackendError> {
        let Program { path, prelude, entry, .. } = program;
        let path = std::path::absolute(path)
            .map_err(|cause| BackendError::Kernel(format!("{}: {cause}", path.display())))?;
        let source = format!(
            "#include \"layerdiff/call.h\"\n#include \"layerdiff/cuda/core.h\"\n#line 1 \"prelude\"\n{prelude}\n\
             #include \"{}\"\nLAYERDIFF_ENTRY({entry})\n",
            path.display()
        );
        let source = rewrite(&self.compiler.preprocess(&source, program)?);
        Ok(Translation { compiler: self.compiler.clone(), source, names: Vec::new(), shared: None })
    }
}
