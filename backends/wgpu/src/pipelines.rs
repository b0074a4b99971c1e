//! Puts each routine's WGSL together, and compiles it when it is first used.

use std::collections::HashMap;

use layerdiff_core::launch::Routine;

use crate::decoders;

/// Bindings after the parameters: `y`, `a` and `b`, then three planes of weights.
pub(crate) const OPERANDS: usize = 3;
pub(crate) const PLANES: usize = 3;

fn source(routine: Routine) -> String {
    let mut decode = String::new();
    let mut decoding = |decoder, kernel| {
        decode = decoders::source(decoder);
        vec![kernel]
    };
    let reducing = |kernel| vec![include_str!("kernels/reduce.wgsl"), kernel];
    let parts = match routine {
        Routine::Embed(decoder) => decoding(decoder, include_str!("kernels/embed.wgsl")),
        Routine::Matmul(decoder) => decoding(decoder, include_str!("kernels/matmul.wgsl")),
        Routine::RmsNorm => reducing(include_str!("kernels/rms_norm.wgsl")),
        Routine::Rope => vec![include_str!("kernels/rope.wgsl")],
        Routine::Scores => vec![include_str!("kernels/scores.wgsl")],
        Routine::Softmax => reducing(include_str!("kernels/softmax.wgsl")),
        Routine::Mix => vec![include_str!("kernels/mix.wgsl")],
        Routine::TopK => vec![include_str!("kernels/top_k.wgsl")],
        Routine::RouterWeights => vec![include_str!("kernels/router_weights.wgsl")],
        Routine::DeltaWrite => vec![include_str!("kernels/delta_write.wgsl")],
        Routine::DeltaRead => vec![include_str!("kernels/delta_read.wgsl")],
        Routine::Elementwise => vec![include_str!("kernels/elementwise.wgsl")],
    };
    include_str!("kernels/common.wgsl").to_owned() + &decode + &parts.concat()
}

/// The compiled routines of one device, which all have the same bindings.
pub(crate) struct Pipelines {
    pub(crate) bindings: wgpu::BindGroupLayout,
    layout: wgpu::PipelineLayout,
    compiled: HashMap<Routine, wgpu::ComputePipeline>,
}

impl Pipelines {
    pub(crate) fn new(device: &wgpu::Device) -> Self {
        let entries = (0..=(OPERANDS + PLANES) as u32).map(|binding| {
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
        Self { bindings, layout, compiled: HashMap::new() }
    }

    pub(crate) fn get(&mut self, device: &wgpu::Device, routine: Routine) -> &wgpu::ComputePipeline {
        let build = || compile(device, &format!("{routine:?}"), &source(routine), Some(&self.layout));
        self.compiled.entry(routine).or_insert_with(build)
    }
}

/// The kernel that counts finished submissions.
pub(crate) fn marker(device: &wgpu::Device) -> wgpu::ComputePipeline {
    compile(device, "marker", include_str!("kernels/marker.wgsl"), None)
}

fn compile(
    device: &wgpu::Device,
    name: &str,
    source: &str,
    layout: Option<&wgpu::PipelineLayout>,
) -> wgpu::ComputePipeline {
    let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: None,
        // Every kernel writes its workgroup memory before reading it, and clearing it costs a barrier.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
