//! Compiles each routine when it is first used.

use std::collections::HashMap;

use layerdiff_gpu::{KernelFile, MAX_OPERANDS, MAX_PLANES, Variant};

use crate::sources::Shader;

/// The compiled routines of one device, which all have the same bindings: the parameters, the operands and the planes.
pub(crate) struct Pipelines {
    pub(crate) bindings: wgpu::BindGroupLayout,
    layout: wgpu::PipelineLayout,
    compiled: HashMap<Variant, wgpu::ComputePipeline>,
    pub(crate) replacements: Vec<KernelFile>,
}

impl Pipelines {
    pub(crate) fn new(device: &wgpu::Device, replacements: Vec<KernelFile>) -> Self {
        let entries = (0..=(MAX_OPERANDS + MAX_PLANES) as u32).map(|binding| {
            let ty = match binding {
                0 => wgpu::BufferBindingType::Uniform,
                _ => wgpu::BufferBindingType::Storage { read_only: binding > 1 },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        });
        let entries = &entries.collect::<Vec<_>>();
        let bindings =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&bindings)],
            ..Default::default()
        });
        Self { bindings, layout, compiled: HashMap::new(), replacements }
    }

    pub(crate) fn get(&mut self, device: &wgpu::Device, variant: Variant) -> &wgpu::ComputePipeline {
        self.compiled.entry(variant).or_insert_with(|| {
            let source = Shader::new(variant, &self.replacements);
            compile(
                device,
                &format!("{:?}", variant.routine),
                &source.text,
                Some(&self.layout),
                !self.replacements.is_empty(),
            )
        })
    }
}

/// The kernel that counts finished submissions.
pub(crate) fn marker(device: &wgpu::Device) -> wgpu::ComputePipeline {
    compile(device, "marker", include_str!("kernels/marker.wgsl"), None, false)
}

fn compile(
    device: &wgpu::Device,
    name: &str,
    source: &str,
    layout: Option<&wgpu::PipelineLayout>,
    zero_initialize_workgroup_memory: bool,
) -> wgpu::ComputePipeline {
    let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: None,
        // WGSL promises this to a user's kernel. Ours write that memory first, and clearing it costs a barrier.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory,
            ..Default::default()
        },
        cache: None,
    })
}
