//! Runs a user's WGSL with its own bindings and grid.

mod loop_limit;
mod preprocess;
mod shader;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::num::NonZeroU64;

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::{Argument, Dispatch, Program, Runner, Signature};
use wgpu::BufferUsages as Usages;
use wgpu::util::DeviceExt;

use self::shader::{Shader, Slot};
use crate::Adapter;
use crate::failure::FirstFailure;

/// The [`Runner`] of an [`Adapter`].
pub(crate) struct WgslRunner {
    adapter: Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
    failure: FirstFailure,
    /// Each pipeline, with the place of each of its parameters.
    compiled: Vec<(wgpu::ComputePipeline, Vec<Slot>)>,
}

impl WgslRunner {
    pub fn new(adapter: Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { adapter, failure: FirstFailure::watch(&device), device, queue, compiled: Vec::new() }
    }

    fn limits_loops(&self) -> bool {
        self.describe().device.contains("llvmpipe")
    }

    fn store(&self, contents: &[u8]) -> wgpu::Buffer {
        let usage = Usages::STORAGE | Usages::UNIFORM | Usages::COPY_SRC;
        self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
    }

    /// The last of `buffers` is that of [`loop_limit`].
    fn encode(
        &self,
        pass: &mut wgpu::ComputePass,
        dispatch: &Dispatch,
        buffers: &[wgpu::Buffer],
    ) -> Result<(), BackendError> {
        let (pipeline, slots) = &self.compiled[dispatch.function];
        let groups = [0, 1, 2].map(|axis| dispatch.grid[axis] / u64::from(dispatch.threads[axis]));
        let limit = self.device.limits().max_compute_workgroups_per_dimension;
        if groups.iter().any(|&count| count > limit.into()) {
            let problem = format!("this adapter takes {limit} groups on an axis, and not {groups:?}");
            return Err(BackendError::InvalidCall(problem));
        }
        let counter = Argument::Buffer { index: buffers.len() - 1, offset: 0, bytes: 16 };
        let mut bound = BTreeMap::<u32, Vec<_>>::new();
        let arguments = slots.iter().zip(dispatch.arguments.iter().chain([&counter]));
        for (slot, argument) in arguments.filter(|(slot, _)| slot.is_used) {
            let (buffer, offset, bytes) = match argument {
                Argument::Buffer { index, offset, bytes } => (buffers[*index].clone(), *offset, *bytes),
                Argument::Bytes(bytes) => (self.store(bytes), 0, 0),
                // WebGPU has no null binding.
                Argument::Null => (self.store(&[0xFF; 256]), 0, 0),
            };
            // A binding takes in the guard after its tensor, unless the kernel would count that as part of the tensor.
            let size = NonZeroU64::new(bytes.next_multiple_of(4) as u64).filter(|_| slot.tells_length);
            bound.entry(slot.group).or_default().push((slot.binding, buffer, offset as u64, size));
        }
        pass.set_pipeline(pipeline);
        for (group, bindings) in bound {
            let entries = bindings.iter().map(|&(binding, ref buffer, offset, size)| {
                let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
                wgpu::BindGroupEntry { binding, resource }
            });
            let (layout, entries) = (&pipeline.get_bind_group_layout(group), &Vec::from_iter(entries));
            let bindings = wgpu::BindGroupDescriptor { label: None, layout, entries };
            pass.set_bind_group(group, &self.device.create_bind_group(&bindings), &[]);
        }
        let [x, y, z] = groups.map(|count| count as u32);
        pass.dispatch_workgroups(x, y, z);
        Ok(())
    }
}

impl Runner for WgslRunner {
    fn describe(&self) -> Description {
        self.adapter.description()
    }

    fn is_gpu(&self) -> bool {
        self.adapter.is_gpu()
    }

    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError> {
        let Shader { module, signature, slots } = Shader::new(program, self.limits_loops())?;
        let source = wgpu::ShaderSource::Naga(Cow::Owned(module));
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        self.failure.check().map_err(|error| match error {
            BackendError::Kernel(message) => {
                BackendError::Kernel(format!("{}: {message}", program.path.display()))
            }
            other => other,
        })?;
        self.compiled.push((pipeline, slots));
        Ok((self.compiled.len() - 1, signature))
    }

    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError> {
        let mut counter = loop_limit::counter();
        let mut buffers = Vec::from_iter(buffers.iter_mut().chain([&mut counter]));
        let limit = self.device.limits().max_storage_buffer_binding_size;
        if let Some(large) = buffers.iter().find(|bytes| bytes.len() as u64 > limit) {
            let problem = format!("this adapter binds {limit} bytes at most, and not {}", large.len());
            return Err(BackendError::InvalidCall(problem));
        }
        let stored = Vec::from_iter(buffers.iter().map(|bytes| self.store(bytes)));
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        dispatches.iter().try_for_each(|dispatch| self.encode(&mut pass, dispatch, &stored))?;
        drop(pass);

        let copy = |buffer: &wgpu::Buffer| {
            let usage = Usages::MAP_READ | Usages::COPY_DST;
            let staging = crate::bind_groups::buffer(&self.device, buffer.size() as usize, usage);
            encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, buffer.size());
            staging
        };
        let copies = Vec::from_iter(stored.iter().map(copy));
        self.queue.submit([encoder.finish()]);
        self.failure.check()?;
        copies.iter().for_each(|copy| copy.map_async(wgpu::MapMode::Read, .., drop));
        self.failure.wait(&self.device)?;
        for (bytes, copy) in buffers.iter_mut().zip(&copies) {
            let view = copy.get_mapped_range(..).map_err(|cause| self.failure.lose(cause))?;
            bytes.copy_from_slice(&view);
        }
        loop_limit::check(&counter)
    }
}
