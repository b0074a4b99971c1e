//! The [`Runner`] of a Mac's GPU.

use std::ptr::NonNull;

use layerdiff_core::{BackendError, Description};
use layerdiff_cuda::{Limits, check_arguments};
use layerdiff_gpu::runner::{Argument, Dispatch, Program, Runner, Signature};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_metal::{
    MTLBuffer, MTLCommandBuffer, MTLCommandBufferError, MTLCommandBufferStatus, MTLCommandEncoder,
    MTLCommandQueue, MTLComputeCommandEncoder, MTLComputePipelineState, MTLCreateSystemDefaultDevice,
    MTLDevice, MTLResourceOptions, MTLSize,
};

use crate::compile::{Pipeline, compile};

// Without this framework, there is no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

type Buffer = Retained<ProtocolObject<dyn MTLBuffer>>;

pub(crate) struct Metal {
    device: Retained<ProtocolObject<dyn MTLDevice>>,
    pipelines: Vec<Pipeline>,
}

impl Metal {
    pub(crate) fn open() -> Result<Self, BackendError> {
        let device = MTLCreateSystemDefaultDevice().ok_or_else(|| {
            BackendError::Unavailable("this Mac has no Metal device; try metal-on-host".into())
        })?;
        Ok(Self { device, pipelines: Vec::new() })
    }

    /// The dispatch's pipeline, if the device can run it so.
    fn checked(&self, dispatch: &Dispatch, buffers: &[Vec<u8>]) -> Result<&Pipeline, BackendError> {
        let pipeline = (self.pipelines.get(dispatch.function)).ok_or_else(|| {
            BackendError::InvalidCall(format!("no function {} was compiled", dispatch.function))
        })?;
        let (most, state) = (self.device.maxThreadsPerThreadgroup(), &pipeline.state);
        let limits = Limits {
            groups: [u32::MAX; 3],
            threads: [most.width, most.height, most.depth].map(|size| size as u32),
            group_threads: state.maxTotalThreadsPerThreadgroup() as u32,
            shared_bytes: self
                .device
                .maxThreadgroupMemoryLength()
                .saturating_sub(state.staticThreadgroupMemoryLength()),
            has_partial_groups: true,
        };
        limits.check(dispatch)?;
        check_arguments(dispatch, Some(&pipeline.signature), buffers).map(|()| pipeline)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer, BackendError> {
        let buffer = self
            .device
            .newBufferWithLength_options(bytes.len().max(16), MTLResourceOptions::StorageModeShared);
        let buffer =
            buffer.ok_or_else(|| BackendError::OutOfMemory(format!("a buffer of {} bytes", bytes.len())))?;
        // SAFETY: the buffer is new, shared with the CPU, and at least as long.
        unsafe {
            buffer.contents().cast().copy_from_nonoverlapping(NonNull::from(bytes).cast::<u8>(), bytes.len())
        };
        Ok(buffer)
    }

    /// Runs one dispatch to its end, in a queue of its own, since Metal ignores a queue whose work has failed.
    fn launch(
        &self,
        pipeline: &Pipeline,
        dispatch: &Dispatch,
        buffers: &[Buffer],
    ) -> Result<(), BackendError> {
        let values = dispatch.arguments.iter().map(|argument| match argument {
            Argument::Buffer { index, offset, .. } => Ok((Some(buffers[*index].clone()), *offset)),
            Argument::Bytes(bytes) => Ok((Some(self.upload(bytes)?), 0)),
            Argument::Null => Ok((None, 0)),
        });
        let values = values.collect::<Result<Vec<_>, BackendError>>()?;
        let lost = || BackendError::DeviceLost("Metal takes no commands".into());
        let queue = self.device.newCommandQueue().ok_or_else(lost)?;
        let commands = queue.commandBuffer().ok_or_else(lost)?;
        let encoder = commands.computeCommandEncoder().ok_or_else(lost)?;
        encoder.setComputePipelineState(&pipeline.state);
        // SAFETY: the indices are the pipeline's own, and the offsets and sizes were checked.
        unsafe {
            for ((buffer, offset), &index) in values.iter().zip(&pipeline.buffers) {
                encoder.setBuffer_offset_atIndex(buffer.as_deref(), *offset, index);
            }
            for (bytes, &index) in dispatch.shared.iter().zip(&pipeline.blocks) {
                encoder.setThreadgroupMemoryLength_atIndex(bytes.next_multiple_of(16), index);
            }
        }
        let size = |[width, height, depth]: [usize; 3]| MTLSize { width, height, depth };
        let (grid, threads) = (dispatch.grid.map(|n| n as usize), dispatch.threads.map(|n| n as usize));
        encoder.dispatchThreads_threadsPerThreadgroup(size(grid), size(threads));
        encoder.endEncoding();
        commands.commit();
        commands.waitUntilCompleted();
        if commands.status() == MTLCommandBufferStatus::Completed {
            return Ok(());
        }
        let error = commands.error().ok_or_else(lost)?;
        let detail = error.localizedDescription().to_string();
        Err(match MTLCommandBufferError(error.code() as usize) {
            MTLCommandBufferError::PageFault => {
                BackendError::Faulted { id: "crash", text: "the kernel crashes", detail }
            }
            MTLCommandBufferError::OutOfMemory => BackendError::OutOfMemory(detail),
            // The watchdog also ends a right kernel that is slow, so a timeout is no verdict.
            _ => BackendError::DeviceLost(detail),
        })
    }
}

impl Runner for Metal {
    fn describe(&self) -> Description {
        Description { name: "metal".into(), device: self.device.name().to_string() }
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError> {
        let pipeline = autoreleasepool(|_| compile(&self.device, program))?;
        let compiled = (self.pipelines.len(), pipeline.signature.clone());
        self.pipelines.push(pipeline);
        Ok(compiled)
    }

    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError> {
        autoreleasepool(|_| {
            let uploaded = buffers.iter().map(|bytes| self.upload(bytes)).collect::<Result<Vec<_>, _>>()?;
            for dispatch in dispatches {
                self.launch(self.checked(dispatch, buffers)?, dispatch, &uploaded)?;
            }
            for (bytes, buffer) in buffers.iter_mut().zip(uploaded) {
                // SAFETY: the GPU is done with the buffer, which is at least as long.
                unsafe {
                    bytes
                        .as_mut_ptr()
                        .copy_from_nonoverlapping(buffer.contents().as_ptr().cast(), bytes.len())
                };
            }
            Ok(())
        })
    }
}
