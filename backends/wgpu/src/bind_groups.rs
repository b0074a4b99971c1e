//! The bind groups of our own kernels. A model launches on the same buffers at every step, so they are kept.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};

use layerdiff_gpu::{Binding, Launch, MAX_OPERANDS, Routine};
use wgpu::BufferUsages as Usages;

/// Bytes from one launch's parameters to the next one's, which is WebGPU's alignment of a uniform binding.
pub(crate) const SLOT: usize = 256;
/// Bytes in the widest element of any binding.
pub(crate) const ELEMENT: usize = 16;
/// The bindings of `p` and of `more`, which show one slot. `common.wgsl` and `more.wgsl` list the others.
pub(crate) const PARAMETERS: [u32; 2] = [0, 9];
/// The bindings of `y` and of `z`.
pub(crate) const OUTPUTS: [u32; 2] = [1, 8];
/// The bindings of `y`, and then of the inputs `a` to `f`.
const OPERANDS: [u32; MAX_OPERANDS] = [1, 2, 3, 7, 4, 5, 6];
const PLANES: [u32; 3] = [4, 5, 6];
/// The most bind groups that are kept.
const MAX_KEPT: usize = 1 << 13;

/// A buffer on a wgpu device.
pub type Memory = Arc<wgpu::Buffer>;

/// A binding's number, its buffer's address on the host, and its offset and size in bytes.
type Key = Vec<(u32, usize, u64, u64)>;

pub(crate) struct BindGroups {
    /// That of the routines with one output, and that of those with two.
    layouts: [wgpu::BindGroupLayout; 2],
    /// A slot for each launch of a submission.
    pub parameters: wgpu::Buffer,
    /// Fills the inputs that a launch does not have.
    unused: wgpu::Buffer,
    binding_limit: u64,
    /// The weak references keep the addresses in a key from being used again.
    kept: HashMap<Key, (wgpu::BindGroup, Vec<Weak<wgpu::Buffer>>)>,
}

impl BindGroups {
    pub fn new(device: &wgpu::Device, slots: usize) -> Self {
        Self {
            layouts: [false, true].map(|has_second_output| layout(device, has_second_output)),
            parameters: buffer(device, slots * SLOT, Usages::UNIFORM | Usages::COPY_DST),
            unused: buffer(device, ELEMENT, Usages::STORAGE),
            binding_limit: device.limits().max_storage_buffer_binding_size / 4 * 4,
            kept: HashMap::new(),
        }
    }

    pub fn layout(&self, routine: Routine) -> &wgpu::BindGroupLayout {
        &self.layouts[usize::from(routine.has_second_output())]
    }

    /// The bind group of a launch. Its parameters are at the dynamic offset.
    pub fn of(&mut self, device: &wgpu::Device, launch: &Launch<Memory>) -> wgpu::BindGroup {
        let start = |binding: &Binding<Memory>| 4 * binding.words.start as u64;
        let operands = OPERANDS.into_iter().zip(&launch.operands);
        let operands = operands.chain(launch.second_output.iter().map(|z| (OUTPUTS[1], z)));
        let planes = PLANES.into_iter().zip(launch.planes).map(|(number, plane)| (number, plane, 0));
        let bound = operands.map(|(number, it)| (number, it.memory, start(it))).chain(planes);
        // A binding is as long as it may be, so that it stays the same while a cache fills.
        let size = |memory: &Memory, offset: u64| (memory.size() - offset).min(self.binding_limit);
        let key = Key::from_iter(
            bound
                .clone()
                .map(|(number, it, offset)| (number, Arc::as_ptr(it).addr(), offset, size(it, offset))),
        );
        if let Some((known, _)) = self.kept.get(&key) {
            return known.clone();
        }
        let has_second_output = launch.second_output.is_some();
        let entries = Vec::from_iter(numbers(has_second_output).map(|binding| {
            let (buffer, offset, size) = match bound.clone().find(|&(number, ..)| number == binding) {
                Some((_, memory, offset)) => (&**memory, offset, size(memory, offset)),
                None if PARAMETERS.contains(&binding) => (&self.parameters, 0, SLOT as u64),
                None => (&self.unused, 0, ELEMENT as u64),
            };
            let part = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(size) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) }
        }));
        let layout = &self.layouts[usize::from(has_second_output)];
        let group =
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
        if self.kept.len() == MAX_KEPT {
            self.kept.clear();
        }
        self.kept.insert(key, (group.clone(), bound.map(|(_, memory, _)| Arc::downgrade(memory)).collect()));
        group
    }

    /// A bind group keeps its buffers alive, so this drops those that have a buffer which nothing else holds.
    pub fn drop_stale(&mut self) {
        self.kept.retain(|_, (_, buffers)| buffers.iter().all(|buffer| buffer.strong_count() > 0));
    }
}

fn numbers(has_second_output: bool) -> impl Iterator<Item = u32> {
    (0..=PARAMETERS[1]).filter(move |&number| has_second_output || number != OUTPUTS[1])
}

fn layout(device: &wgpu::Device, has_second_output: bool) -> wgpu::BindGroupLayout {
    let entries = Vec::from_iter(numbers(has_second_output).map(|binding| {
        let has_dynamic_offset = PARAMETERS.contains(&binding);
        let ty = match has_dynamic_offset {
            true => wgpu::BufferBindingType::Uniform,
            false => wgpu::BufferBindingType::Storage { read_only: !OUTPUTS.contains(&binding) },
        };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    }));
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

pub(crate) fn buffer(device: &wgpu::Device, bytes: usize, usage: Usages) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage,
        mapped_at_creation: false,
    })
}
