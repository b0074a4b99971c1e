//! Runs a user's kernel on a real GPU, through NVRTC and cudarc.

use std::sync::Arc;

use cudarc::driver::sys::{CUfunction_attribute, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::{Argument, Dispatch, Program, Runner, Signature};

use crate::dispatch::{Limits, check_arguments};
use crate::driver::failure;
use crate::headers::{INSTALL_HEADERS, STANDARD_HEADERS, toolkit_folders};
use crate::nvrtc::{Nvrtc, Unit};
use crate::program::{explain_entry, include_folders, program_source};
use crate::signature::{REFLECT_HEADERS, SIGNATURE_WORDS, read_parameters};

pub(crate) struct CudaRunner {
    description: Description,
    ordinal: usize,
    capability: (i32, i32),
    nvrtc: Nvrtc,
    /// It is opened when it is first needed, and again after a crash, which spoils a context for good.
    stream: Option<Arc<CudaStream>>,
    kernels: Vec<Kernel>,
}

struct Kernel {
    cubin: Vec<u8>,
    name: String,
    signature: Signature,
    /// In the present context.
    function: Option<CudaFunction>,
}

/// The machine code of a program and of a kernel that tells its signature, and the name of its entry point there.
fn build(nvrtc: Nvrtc, capability: (i32, i32), program: &Program) -> Result<(Vec<u8>, String), BackendError> {
    let entry = &program.entry;
    let describe = format!(
        "extern \"C\" __global__ void layerdiff_describe(layerdiff::Words* words) {{ \
         layerdiff::describe_all(*words, decltype(layerdiff::pointer_to(&{entry}))()); }}"
    );
    let source = program_source(program, REFLECT_HEADERS[1].0, &describe)?;
    let toolkit = toolkit_folders(nvrtc);
    let folders = include_folders(program).into_iter().chain(toolkit.iter().cloned());
    let options = (folders.map(|folder| format!("-I{}", folder.display())))
        .chain(program.defines.iter().map(|(name, text)| format!("-D{name}={text}")))
        .chain(["--device-as-default-execution-space".into()]);
    let headers = [&REFLECT_HEADERS[..], &STANDARD_HEADERS].concat();
    let unit = Unit { source: &source, headers: &headers, options: options.collect(), entry: Some(entry) };
    nvrtc.build(unit, capability).map_err(|error| match error {
        BackendError::Kernel(log) if toolkit.is_empty() && log.contains("open source file \"cuda") => {
            BackendError::Kernel(format!("{log}; {INSTALL_HEADERS}"))
        }
        error => explain_entry(program, error),
    })
}

impl CudaRunner {
    pub(crate) fn new(
        description: Description,
        ordinal: usize,
        capability: (i32, i32),
        nvrtc: Nvrtc,
    ) -> Self {
        Self { description, ordinal, capability, nvrtc, stream: None, kernels: Vec::new() }
    }

    fn stream(&mut self) -> Result<Arc<CudaStream>, BackendError> {
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => {
                let context = CudaContext::new_non_primary(self.ordinal, 0);
                let context =
                    context.map_err(|DriverError(code)| BackendError::DeviceLost(format!("{code:?}")))?;
                // SAFETY: all work goes to one stream, which orders it without events.
                unsafe { context.disable_event_tracking() };
                context.default_stream()
            }
        };
        Ok(self.stream.insert(stream).clone())
    }

    fn launch_all(
        &mut self,
        stream: &Arc<CudaStream>,
        buffers: &mut [Vec<u8>],
        dispatches: &[Dispatch],
    ) -> Result<(), DriverError> {
        // CUDA refuses to allocate nothing.
        let upload = |buffer: &Vec<u8>| stream.clone_htod(if buffer.is_empty() { &[0][..] } else { buffer });
        let memory = buffers.iter().map(upload).collect::<Result<Vec<_>, _>>()?;
        for Dispatch { function, arguments, grid, threads, shared } in dispatches {
            let Kernel { cubin, name, function, .. } = &mut self.kernels[*function];
            let function = match function {
                Some(function) => function,
                None => function.insert(load(stream, cubin, name)?),
            };
            let values = Vec::from_iter(arguments.iter().map(|argument| match argument {
                Argument::Buffer { index, offset, .. } => {
                    (memory[*index].device_ptr(stream).0 + *offset as u64).to_le_bytes().into()
                }
                Argument::Null => vec![0; size_of::<u64>()],
                Argument::Bytes(bytes) => bytes.clone(),
            }));
            let shared = shared.first().map_or(0, |&bytes| bytes as u32);
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(attribute, shared as i32)?;
            let groups = [0, 1, 2].map(|axis| (grid[axis] / u64::from(threads[axis])) as u32);
            let size = LaunchConfig {
                grid_dim: groups.into(),
                block_dim: (*threads).into(),
                shared_mem_bytes: shared,
            };
            let mut builder = stream.launch_builder(function);
            for value in &values {
                // CUDA takes the address of each value, and knows its size.
                builder.arg(&value[0]);
            }
            // SAFETY: the values fit the kernel's signature. It can reach only the memory of its own context.
            unsafe { builder.launch(size) }?;
        }
        stream.synchronize()?;
        for (memory, buffer) in memory.iter().zip(buffers).filter(|(_, buffer)| !buffer.is_empty()) {
            stream.memcpy_dtoh(memory, buffer)?;
        }
        stream.synchronize()
    }
}

fn load(stream: &CudaStream, cubin: &[u8], name: &str) -> Result<CudaFunction, DriverError> {
    stream.context().load_module(Ptx::from_binary(cubin.into()))?.load_function(name)
}

fn signature_words(stream: &Arc<CudaStream>, cubin: &[u8]) -> Result<Vec<u32>, DriverError> {
    let describe = load(stream, cubin, "layerdiff_describe")?;
    let mut words = stream.alloc_zeros::<u32>(SIGNATURE_WORDS)?;
    let one_thread = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the kernel takes an empty `Words` of `reflect.h`.
    unsafe { stream.launch_builder(&describe).arg(&mut words).launch(one_thread) }?;
    let words = stream.clone_dtoh(&words)?;
    stream.synchronize().map(|()| words)
}

impl Runner for CudaRunner {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError> {
        let (cubin, name) = build(self.nvrtc, self.capability, program)?;
        let parameters = read_parameters(&signature_words(&self.stream()?, &cubin).map_err(failure)?)?;
        let signature = Signature { parameters, shared: None, threads: None };
        self.kernels.push(Kernel { cubin, name, signature: signature.clone(), function: None });
        Ok((self.kernels.len() - 1, signature))
    }

    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError> {
        for dispatch in dispatches {
            Limits::CUDA.check(dispatch)?;
            check_arguments(
                dispatch,
                self.kernels.get(dispatch.function).map(|kernel| &kernel.signature),
                buffers,
            )?;
        }
        let stream = self.stream()?;
        self.launch_all(&stream, buffers, dispatches).map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => {
                BackendError::InvalidCall(format!(
                    "this kernel cannot have so many threads or so much shared memory on this GPU ({:?})",
                    error.0
                ))
            }
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
            | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
            | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUresult::CUDA_ERROR_INVALID_PC
            | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUresult::CUDA_ERROR_ASSERT
            | CUresult::CUDA_ERROR_LAUNCH_FAILED => {
                self.stream = None;
                self.kernels.iter_mut().for_each(|kernel| kernel.function = None);
                BackendError::Faulted {
                    id: "crash",
                    text: "the kernel crashes",
                    detail: format!("{:?}", error.0),
                }
            }
            _ => failure(error),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvrtc_compiles_an_instance_of_a_template_with_its_signature() {
        // The suite reports a missing NVRTC.
        let Ok(&[nvrtc, ..]) = Nvrtc::installed().as_deref() else { return };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fill.cu");
        std::fs::write(folder.path().join("sizes.cuh"), "struct Sizes { uint32_t rows[2]; float4 scale; };")
            .unwrap();
        let source = "#include <stdint.h>\n#include <cmath>\n#include \"sizes.cuh\"\n\
            template <class T, int N> __global__ void fill(T* y, Sizes s) { y[s.rows[N]] = VALUE + half_of(1); }";
        std::fs::write(&path, source).unwrap();
        let program = Program {
            path,
            prelude: "float half_of(float x) { return x / 2; }".into(),
            defines: vec![("VALUE".into(), "INFINITY".into())],
            entry: "fill<float, 1>".into(),
            ..Program::default()
        };
        let (cubin, name) = build(nvrtc, (8, 0), &program).unwrap();
        // This is how the Itanium C++ ABI writes `void fill<float, 1>(float*, Sizes)`.
        assert_eq!(name, "_Z4fillIfLi1EEvPT_5Sizes");
        assert!(String::from_utf8_lossy(&cubin).contains("layerdiff_describe"));

        let error = |program| build(nvrtc, (8, 0), &program).unwrap_err().to_string();
        let missing = error(Program { entry: "fil".into(), ..program.clone() });
        assert!(missing.contains("`fil` is not one kernel of this file"), "{missing}");
        let undefined = error(Program { defines: Vec::new(), ..program });
        assert!(undefined.contains("fill.cu(4): error") && undefined.contains("VALUE"), "{undefined}");
    }
}
