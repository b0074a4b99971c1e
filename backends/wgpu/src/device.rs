//! Buffers, submissions and reading back.

use std::num::NonZeroU64;
use std::sync::mpsc;

use layerdiff_core::BackendError;
use layerdiff_gpu::{Binding, KernelFile, Launch, Launcher, MAX_OPERANDS, MAX_PLANES, PARAMETER_WORDS};
use wgpu::BufferUsages as Usages;

use crate::failure::FirstFailure;
use crate::pipelines::{self, Pipelines};
use crate::sources::Shader;

/// Launches in one submission: enough to share its cost, too few for a watchdog to end it.
const BATCH: usize = 16;
/// Bytes from one parameter block to the next, which is WebGPU's alignment of a uniform binding.
const SLOT: usize = 256;
/// Bytes in the widest element of any binding.
const ELEMENT: usize = 16;
/// wgpu keeps a second copy of each upload until a submission has finished. This many bytes force one.
const MAX_STAGED: usize = 16 << 20;

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

/// An open device, which queues launches and submits them in batches.
pub(crate) struct WgpuLauncher {
    device: wgpu::Device,
    queue: wgpu::Queue,
    limits: wgpu::Limits,
    failure: FirstFailure,
    pipelines: Pipelines,
    /// Launches that are not yet submitted, and their parameter blocks.
    waiting: Vec<Dispatch>,
    waiting_parameters: Vec<u8>,
    parameters: wgpu::Buffer,
    /// Fills the bindings that a routine does not use.
    unused: wgpu::Buffer,
    /// Adds 1 to `finished`, which must keep up with `submitted`.
    marker: Dispatch,
    finished: wgpu::Buffer,
    submitted: u32,
    /// The bytes that were uploaded since the device was last idle.
    staged: usize,
}

impl WgpuLauncher {
    pub(crate) fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        replacements: &[KernelFile],
    ) -> Result<Self, BackendError> {
        let failure = FirstFailure::watch(&device);
        let finished = buffer(&device, 4, Usages::STORAGE | Usages::COPY_SRC);
        let pipeline = pipelines::marker(&device);
        let bindings = bind(&device, &pipeline.get_bind_group_layout(0), [finished.as_entire_binding()]);
        let mut opened = Self {
            limits: device.limits(),
            pipelines: Pipelines::new(&device, replacements.to_vec()),
            waiting: Vec::new(),
            waiting_parameters: Vec::new(),
            parameters: buffer(&device, BATCH * SLOT, Usages::UNIFORM | Usages::COPY_DST),
            unused: buffer(&device, ELEMENT, Usages::STORAGE),
            marker: Dispatch { pipeline, bindings, grid: [1; 3] },
            finished,
            submitted: 0,
            staged: 0,
            device,
            queue,
            failure,
        };
        opened.failure.check()?;
        replacements.iter().try_for_each(|file| opened.check(file, replacements))?;
        Ok(opened)
    }

    /// Checks every variant that holds `file`, and has the driver compile one of them.
    fn check(&mut self, file: &KernelFile, replacements: &[KernelFile]) -> Result<(), BackendError> {
        for (index, variant) in file.variants().into_iter().enumerate() {
            let source = Shader::new(variant, replacements);
            // naga is asked first, as its errors have places. What the device lacks, wgpu then says.
            source.check(naga::valid::Capabilities::all())?;
            if index == 0 {
                self.pipelines.get(&self.device, variant);
            }
            self.failure.check().map_err(|error| match error {
                BackendError::Kernel(message) => source.error([], &message),
                other => other,
            })?;
        }
        Ok(())
    }

    pub(crate) fn destroy(&self) {
        self.device.destroy();
        // wgpu reports the loss once the queue is idle.
        self.wait().ok();
    }

    fn read_piece(
        &mut self,
        memory: &wgpu::Buffer,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), BackendError> {
        let staging = buffer(&self.device, out.len() + 4, Usages::MAP_READ | Usages::COPY_DST);
        let mut encoder = self.encode_waiting();
        encoder.copy_buffer_to_buffer(memory, offset as u64, &staging, 0, out.len() as u64);
        encoder.copy_buffer_to_buffer(&self.finished, 0, &staging, out.len() as u64, 4);
        self.queue.submit([encoder.finish()]);
        self.failure.check()?;

        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        self.wait()?;
        self.staged = 0;
        if mapped.try_recv() != Ok(Ok(())) {
            return Err(self.lose("a result could not be mapped"));
        }
        let view = staging.get_mapped_range(..).map_err(|cause| self.lose(cause))?;
        let (bytes, finished) = view.split_at(out.len());
        if finished != self.submitted.to_le_bytes() {
            return Err(self.lose("it dropped submitted work"));
        }
        out.copy_from_slice(bytes);
        Ok(())
    }

    /// Starts a submission with the waiting launches and the marker.
    fn encode_waiting(&mut self) -> wgpu::CommandEncoder {
        self.queue.write_buffer(&self.parameters, 0, &self.waiting_parameters);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for Dispatch { pipeline, bindings, grid: [x, y, z] } in self.waiting.iter().chain([&self.marker]) {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[]);
            pass.dispatch_workgroups(*x, *y, *z);
        }
        drop(pass);
        self.waiting.clear();
        self.waiting_parameters.clear();
        self.submitted = self.submitted.wrapping_add(1);
        encoder
    }

    fn wait(&self) -> Result<(), BackendError> {
        // `wgpu::Device::poll` panics when the driver reports a loss; the layer below returns the error.
        let idle = wgpu::wgt::PollType::wait_indefinitely();
        if let Some(Err(cause)) = self.device.as_core().map(|device| device.poll(idle)) {
            return Err(self.lose(cause));
        }
        self.failure.check()
    }

    fn lose(&self, cause: impl ToString) -> BackendError {
        self.failure.record(BackendError::DeviceLost(cause.to_string()))
    }
}

// SAFETY: each buffer is new and at least as large as was asked, and the device was opened within the limit.
unsafe impl Launcher for WgpuLauncher {
    type Memory = wgpu::Buffer;

    fn binding_limit(&self) -> usize {
        self.limits.max_storage_buffer_binding_size as usize
    }

    fn store(&mut self, bytes: &[u8]) -> Result<wgpu::Buffer, BackendError> {
        let memory = self.reserve(bytes.len())?;
        // wgpu copies whole words only.
        let (words, rest) = bytes.as_chunks::<4>();
        self.queue.write_buffer(&memory, 0, words.as_flattened());
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            self.queue.write_buffer(&memory, 4 * words.len() as u64, &last);
        }
        self.staged += bytes.len();
        if self.staged >= MAX_STAGED {
            self.queue.submit([]);
            self.wait()?;
            self.staged = 0;
        }
        self.failure.check().map(|()| memory)
    }

    fn reserve(&mut self, bytes: usize) -> Result<wgpu::Buffer, BackendError> {
        let (size, most) = (bytes.max(1).next_multiple_of(ELEMENT), self.limits.max_buffer_size);
        if size as u64 > most {
            return Err(BackendError::OutOfMemory(format!(
                "a buffer of {size} bytes, where {most} is the most"
            )));
        }
        let memory = buffer(&self.device, size, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST);
        self.failure.check().map(|()| memory)
    }

    fn fetch(&mut self, memory: &wgpu::Buffer, length: usize) -> Result<Vec<f32>, BackendError> {
        let mut values = vec![0.0; length];
        let piece = self.binding_limit().max(4) / 4;
        for (index, values) in values.chunks_mut(piece).enumerate() {
            self.read_piece(memory, 4 * index * piece, bytemuck::cast_slice_mut(values))?;
        }
        self.failure.check().map(|()| values)
    }

    fn launch(&mut self, launch: Launch<'_, wgpu::Buffer>) -> Result<(), BackendError> {
        let slot = self.waiting_parameters.len();
        let parameters = Binding { memory: &self.parameters, words: slot / 4..slot / 4 + PARAMETER_WORDS };
        let unused = std::iter::repeat_with(|| self.unused.as_entire_binding());
        let operands = launch.operands.iter().map(binding).chain(unused).take(MAX_OPERANDS);
        let planes = launch.planes.iter().map(wgpu::Buffer::as_entire_binding).chain(unused).take(MAX_PLANES);
        let resources = [binding(&parameters)].into_iter().chain(operands).chain(planes);
        let bindings = bind(&self.device, &self.pipelines.bindings, resources);
        let variant = launch.variant.given(&self.pipelines.replacements);
        let pipeline = self.pipelines.get(&self.device, variant).clone();

        self.waiting.push(Dispatch { pipeline, bindings, grid: launch.grid });
        self.waiting_parameters.extend_from_slice(bytemuck::cast_slice(&launch.parameters));
        self.waiting_parameters.resize(slot + SLOT, 0);
        if self.waiting.len() == BATCH {
            let commands = self.encode_waiting().finish();
            self.queue.submit([commands]);
        }
        self.failure.check()
    }
}

fn buffer(device: &wgpu::Device, bytes: usize, usage: Usages) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage,
        mapped_at_creation: false,
    })
}

fn binding<'a>(part: &Binding<'a, wgpu::Buffer>) -> wgpu::BindingResource<'a> {
    let (offset, size) = (4 * part.words.start as u64, NonZeroU64::new(4 * part.words.len() as u64));
    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: part.memory, offset, size })
}

fn bind<'a>(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    resources: impl IntoIterator<Item = wgpu::BindingResource<'a>>,
) -> wgpu::BindGroup {
    let entries = (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout,
        entries: &entries.collect::<Vec<_>>(),
    })
}

#[cfg(test)]
mod tests {
    use layerdiff_gpu::Launcher;

    use super::MAX_STAGED;

    #[test]
    fn uploads_are_not_held_twice() {
        // The suite reports a missing adapter.
        let Ok(adapters) = crate::adapters() else { return };
        let mut device = adapters[0].open().unwrap().device;
        let piece = vec![1; MAX_STAGED / 2];
        let stored = Vec::from_iter((0..9).map(|_| device.store(&piece).unwrap()));
        // Metal keeps no such report.
        if let Some(report) = device.device.generate_allocator_report() {
            let held = report.total_allocated_bytes as usize;
            assert!(held < stored.len() * piece.len() + MAX_STAGED, "{held}");
        }
        assert_eq!(device.fetch(&stored[0], 1).unwrap(), [f32::from_bits(0x0101_0101)]);
    }
}
