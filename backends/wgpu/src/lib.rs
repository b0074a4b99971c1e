//! The wgpu backend of layerdiff: WGSL on Metal, Vulkan and DX12.
