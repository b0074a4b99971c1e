//! Compiles WGSL for a device.

use layerdiff_gpu::{MAX_OPERANDS, MAX_PLANES};

/// The bindings that all routines have: the parameters, the operands and the planes.
pub(crate) fn bindings(device: &wgpu::Device) -> wgpu::BindGroupLayout {
    let entries = (0..=(MAX_OPERANDS + MAX_PLANES) as u32).map(|binding| {
        let ty = match binding {
            0 => wgpu::BufferBindingType::Uniform,
            _ => wgpu::BufferBindingType::Storage { read_only: binding > 1 },
        };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    });
    let entries = &entries.collect::<Vec<_>>();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries })
}

/// Without `bindings`, the kernel gets those that it declares.
pub(crate) fn compile(
    device: &wgpu::Device,
    name: &str,
    source: &str,
    bindings: Option<&wgpu::BindGroupLayout>,
) -> wgpu::ComputePipeline {
    let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
    let layout = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[bindings], ..Default::default() };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: bindings.map(|_| device.create_pipeline_layout(&layout)).as_ref(),
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: None,
        // Our kernels write that memory first, and clearing it costs a barrier.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
