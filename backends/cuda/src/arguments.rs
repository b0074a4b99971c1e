//! A launch as a CUDA kernel takes it.

use layerdiff_gpu::{Binding, Launch, MAX_OPERANDS, MAX_PLANES, MORE_WORDS, PARAMETER_WORDS};

/// What every kernel takes, as `KERNEL` in `common.cu` or `KERNEL_WITH_MORE` in `more.cu` does. An address of 0 is not used.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelArguments {
    /// The `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// The `Planes` struct: the addresses of packed weights.
    pub planes: [u64; MAX_PLANES],
    /// The addresses of `y`, and of `a` to `f`.
    pub operands: [u64; MAX_OPERANDS],
    /// The address of `z`.
    pub second_output: u64,
    /// The `More` struct.
    pub more: [u32; MORE_WORDS],
}

impl KernelArguments {
    /// `address` says where kernels find a buffer, which must be aligned to 16 bytes.
    pub fn of<M>(launch: &Launch<M>, address: impl Fn(&M) -> u64) -> Self {
        let start = |binding: &Binding<M>| address(binding.memory) + 4 * binding.words.start as u64;
        Self {
            parameters: launch.parameters,
            planes: std::array::from_fn(|index| launch.planes.get(index).map_or(0, &address)),
            operands: std::array::from_fn(|index| launch.operands.get(index).map_or(0, start)),
            second_output: launch.second_output.as_ref().map_or(0, start),
            more: launch.more,
        }
    }
}
