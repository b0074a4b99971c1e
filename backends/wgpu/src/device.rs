//! Buffers, submissions and reading back.

use std::sync::mpsc;

use layerdiff_core::BackendError;
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};
use wgpu::BufferUsages as Usages;

use crate::bind_groups::{BindGroups, ELEMENT, Memory, SLOT, buffer};
use crate::failure::FirstFailure;
use crate::pipelines;
use crate::sources::source;

/// Launches for one token in one submission: enough to share its cost, too few for a watchdog to end it.
const BATCH: usize = 64;
/// A launch for several tokens counts as this many.
const WIDE_LAUNCH: usize = 4;
/// wgpu keeps a second copy of each upload until a submission has finished. This many bytes force one.
const MAX_STAGED: usize = 16 << 20;

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: [u32; 3],
}

/// An open wgpu device.
pub type Wgpu = GpuBackend<WgpuDriver>;

/// The [`Driver`] of an open [`Adapter`](crate::Adapter), which queues launches and submits them in batches.
pub struct WgpuDriver {
    device: wgpu::Device,
    queue: wgpu::Queue,
    limits: wgpu::Limits,
    failure: FirstFailure,
    bind_groups: BindGroups,
    /// Launches that are not yet submitted, and their parameter blocks.
    waiting: Vec<Dispatch>,
    waiting_parameters: Vec<u8>,
    /// What they count as, towards `BATCH`.
    waiting_count: usize,
    /// The buffer through which the last result was read, if it is small enough to keep.
    staging: Option<wgpu::Buffer>,
    /// Adds 1 to `finished`, which must keep up with `submitted`.
    marker: Dispatch,
    finished: wgpu::Buffer,
    submitted: u32,
    /// The bytes that were uploaded since the device was last idle.
    staged: usize,
}

impl WgpuDriver {
    pub(crate) fn new(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self, BackendError> {
        let failure = FirstFailure::watch(&device);
        let finished = buffer(&device, 4, Usages::STORAGE | Usages::COPY_SRC);
        let pipeline = pipelines::compile(&device, "marker", include_str!("kernels/marker.wgsl"), None);
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: finished.as_entire_binding() }],
        });
        let opened = Self {
            limits: device.limits(),
            bind_groups: BindGroups::new(&device, BATCH),
            waiting: Vec::new(),
            waiting_parameters: Vec::new(),
            waiting_count: 0,
            staging: None,
            marker: Dispatch { pipeline, bindings, grid: [1; 3] },
            finished,
            submitted: 0,
            staged: 0,
            device,
            queue,
            failure,
        };
        opened.failure.check().map(|()| opened)
    }

    /// Loses the device, as a driver reset would, so that a caller can test how it handles that.
    pub fn destroy(&self) {
        self.device.destroy();
        // wgpu reports the loss once the queue is idle.
        self.failure.wait(&self.device).ok();
    }

    fn read_piece(
        &mut self,
        memory: &wgpu::Buffer,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), BackendError> {
        let size = out.len() as u64 + 4;
        let kept = self.staging.take().filter(|kept| kept.size() >= size);
        let staging =
            kept.unwrap_or_else(|| buffer(&self.device, size as usize, Usages::MAP_READ | Usages::COPY_DST));
        let mut encoder = self.encode_waiting();
        encoder.copy_buffer_to_buffer(memory, offset as u64, &staging, 0, out.len() as u64);
        encoder.copy_buffer_to_buffer(&self.finished, 0, &staging, out.len() as u64, 4);
        self.queue.submit([encoder.finish()]);
        self.failure.check()?;

        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, ..size, move |result| drop(sender.send(result)));
        self.failure.wait(&self.device)?;
        self.staged = 0;
        if mapped.try_recv() != Ok(Ok(())) {
            return Err(self.failure.lose("a result could not be mapped"));
        }
        let view = staging.get_mapped_range(..size).map_err(|cause| self.failure.lose(cause))?;
        let (bytes, finished) = view.split_at(out.len());
        if finished != self.submitted.to_le_bytes() {
            return Err(self.failure.lose("it dropped submitted work"));
        }
        out.copy_from_slice(bytes);
        drop(view);
        staging.unmap();
        self.staging = Some(staging).filter(|it| it.size() <= MAX_STAGED as u64);
        Ok(())
    }

    /// Starts a submission with the waiting launches and the marker.
    fn encode_waiting(&mut self) -> wgpu::CommandEncoder {
        self.queue.write_buffer(&self.bind_groups.parameters, 0, &self.waiting_parameters);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        let slots = (0..).step_by(SLOT).map(|slot| Some([slot; 2]));
        for (dispatch, offsets) in self.waiting.iter().zip(slots).chain([(&self.marker, None)]) {
            let Dispatch { pipeline, bindings, grid: [x, y, z] } = dispatch;
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, offsets.as_slice().as_flattened());
            pass.dispatch_workgroups(*x, *y, *z);
        }
        drop(pass);
        self.waiting.clear();
        self.waiting_parameters.clear();
        self.waiting_count = 0;
        self.submitted = self.submitted.wrapping_add(1);
        encoder
    }
}

// SAFETY: each buffer is new and at least as large as was asked.
unsafe impl Driver for WgpuDriver {
    type Memory = Memory;
    type Function = wgpu::ComputePipeline;

    fn store(&mut self, bytes: &[u8]) -> Result<Memory, BackendError> {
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
            self.failure.wait(&self.device)?;
            self.staged = 0;
        }
        self.failure.check().map(|()| memory)
    }

    fn reserve(&mut self, bytes: usize) -> Result<Memory, BackendError> {
        let (size, most) = (bytes.max(1).next_multiple_of(ELEMENT), self.limits.max_buffer_size);
        if size as u64 > most {
            return Err(BackendError::OutOfMemory(format!(
                "a buffer of {size} bytes, where {most} is the most"
            )));
        }
        self.bind_groups.drop_stale();
        let memory = buffer(&self.device, size, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST);
        self.failure.check().map(|()| memory.into())
    }

    fn fetch(&mut self, memory: &Memory, out: &mut [u8]) -> Result<(), BackendError> {
        let piece = (self.limits.max_storage_buffer_binding_size as usize).max(4) / 4 * 4;
        for (index, out) in out.chunks_mut(piece).enumerate() {
            self.read_piece(memory, index * piece, out)?;
        }
        self.failure.check()
    }

    fn compile(&mut self, routine: Routine) -> Result<Self::Function, BackendError> {
        self.failure.check()?;
        let name = format!("{routine:?}");
        let kernel =
            pipelines::compile(&self.device, &name, &source(routine), Some(self.bind_groups.layout(routine)));
        self.failure.check().map(|()| kernel)
    }

    unsafe fn launch(
        &mut self,
        kernel: &Self::Function,
        launch: Launch<Self::Memory>,
    ) -> Result<(), BackendError> {
        let (slot, bindings) = (self.waiting_parameters.len(), self.bind_groups.of(&self.device, &launch));
        self.waiting.push(Dispatch { pipeline: kernel.clone(), bindings, grid: launch.grid });
        self.waiting_parameters.extend_from_slice(bytemuck::cast_slice(&launch.parameters));
        self.waiting_parameters.extend_from_slice(bytemuck::cast_slice(&launch.more));
        self.waiting_parameters.resize(slot + SLOT, 0);
        self.waiting_count += if launch.tokens > 1 { WIDE_LAUNCH } else { 1 };
        if self.waiting_count >= BATCH {
            let commands = self.encode_waiting().finish();
            self.queue.submit([commands]);
        }
        self.failure.check()
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Backend, Precision};

    use super::MAX_STAGED;

    #[test]
    fn uploads_are_not_held_twice() {
        // The suite reports a missing adapter.
        let Ok(adapters) = crate::adapters() else { return };
        let mut backend = adapters[0].open().unwrap();
        let piece = vec![1.5; MAX_STAGED / 8];
        let stored = Vec::from_iter((0..9).map(|_| backend.upload(&piece, Precision::F32).unwrap()));
        // Metal keeps no such report.
        if let Some(report) = backend.driver().device.generate_allocator_report() {
            let held = report.total_allocated_bytes as usize;
            assert!(held < stored.len() * 4 * piece.len() + MAX_STAGED, "{held}");
        }
        assert!(backend.download(&stored[0]).unwrap() == piece);
    }
}
