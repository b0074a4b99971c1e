//! Compiles our own WGSL for a device.

/// Without `bindings`, the kernel gets those that it declares.
pub(crate) fn compile(
    device: &wgpu::Device,
    name: &str,
    source: &str,
    bindings: Option<&wgpu::BindGroupLayout>,
) -> wgpu::ComputePipeline {
    let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
    let layout = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[bindings], ..Default::default() };
    // wgpu would count the turns of every loop, which keeps a driver from unrolling it.
    let checks =
        wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
    // SAFETY: this compiles only our own kernels, each of whose loops counts up to a size that the host has bounded.
    let module = unsafe {
        device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
    };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: bindings.map(|_| device.create_pipeline_layout(&layout)).as_ref(),
        module: &module,
        entry_point: None,
        // Our kernels write that memory first, and clearing it costs a barrier.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
