//! What runs a user's kernel as it is shipped, with its own signature, types and grid.

use std::path::PathBuf;

use layerdiff_core::{BackendError, Description};
use strum::{Display, EnumString};

/// Compiles and launches kernels in one language, on one device.
///
/// It knows nothing of ops. A launch file says which buffers and values a kernel gets, and the harness holds those
/// against the kernel's [`Signature`] before it launches anything.
pub trait Runner {
    /// Names the backend and its device.
    fn describe(&self) -> Description;

    /// Whether kernels run on a real GPU.
    fn is_gpu(&self) -> bool;

    /// Compiles one entry point, and gives the number by which a [`Dispatch`] names it.
    ///
    /// Source that does not compile, an entry point or a constant that it lacks, and a constant that the entry point
    /// needs and is not given, are a [`BackendError::Kernel`] with the file and line where there is one.
    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError>;

    /// Copies the buffers to the device, runs the dispatches in order, and copies every buffer back.
    ///
    /// A dispatch past the device's limits is a [`BackendError::InvalidCall`]. A kernel that crashes, hangs or misuses
    /// shared memory or a barrier is a [`BackendError::Faulted`], after which the runner can be used again.
    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError>;
}

/// One entry point of a source file, with everything that is settled when it is compiled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    /// The file. An `#include "…"` is looked for beside the file that has it, and then in `includes`. A WGSL
    /// program that is all prelude has an empty path.
    pub path: PathBuf,
    /// Source that is compiled together with the file, and whose declarations the file may use.
    pub prelude: String,
    /// Folders of headers.
    pub includes: Vec<PathBuf>,
    /// Macros, each with its name and its text.
    pub defines: Vec<(String, String)>,
    /// A function's name, a Metal `host_name`, or an instance of a template such as `norm<float, 4>`. It is empty for
    /// the only entry point of a WGSL file.
    pub entry: String,
    /// Metal's function constants or WGSL's overrides, by name. A flag is 0 or 1.
    pub constants: Vec<(String, f64)>,
}

/// The type of one number in a buffer or an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
#[expect(missing_docs, reason = "each has the name of its type")]
pub enum Scalar {
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Scalar {
    /// Its size, which is also its alignment.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// What an entry point takes from its caller.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    /// In CUDA's order of declaration, Metal's order of buffer indices, or WGSL's order of bindings. Built-in values,
    /// threadgroup memory and parameters that a function constant turns off are not among them.
    pub parameters: Vec<Parameter>,
    /// How many blocks of shared memory get their size at the launch: Metal's `threadgroup` parameters. It is `None` in
    /// CUDA, where any kernel takes none or one.
    pub shared: Option<usize>,
    /// The threads of a group, where the source settles them, as WGSL does.
    pub threads: Option<[u32; 3]>,
}

/// One parameter of an entry point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its name in the source, or empty if the compiler does not tell.
    pub name: String,
    /// What it takes.
    pub kind: ParameterKind,
}

/// What a parameter takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    /// A pointer, or WGSL's array of no fixed length. It takes an [`Argument::Buffer`].
    Pointer {
        /// The numbers that it points to, alone or in vectors or atomics. It is `None` for `void` and for structs.
        element: Option<Scalar>,
        /// False for a pointer to constants.
        is_writable: bool,
    },
    /// A number, vector, array or struct: by value in CUDA, by reference in Metal, or a uniform in WGSL. It takes
    /// [`Argument::Bytes`] of its size.
    Value {
        /// Each number in it, with its offset in bytes. It is empty if the compiler does not tell.
        fields: Vec<(usize, Scalar)>,
        /// Its size, with padding.
        bytes: usize,
    },
}

/// One launch of a compiled entry point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// What [`Runner::compile`] gave.
    pub function: usize,
    /// One for each of its [`Signature::parameters`].
    pub arguments: Vec<Argument>,
    /// The threads of the whole grid, on each axis. Only in Metal may that be no multiple of `threads`, and the last
    /// groups are then smaller.
    pub grid: [u64; 3],
    /// The threads of a group, on each axis.
    pub threads: [u32; 3],
    /// The bytes of each block of shared memory that gets its size at the launch.
    pub shared: Vec<usize>,
}

/// What one parameter gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A place in one of the buffers.
    Buffer {
        /// Which of the buffers of [`Runner::run`]. Each starts on a multiple of 256 bytes, and is a multiple of 16 long.
        index: usize,
        /// In bytes, and a multiple of 256.
        offset: usize,
        /// The length of the tensor there, which a WGSL kernel can ask for. Guards follow it in the buffer.
        bytes: usize,
    },
    /// A null pointer, for a parameter that the kernel does not use.
    Null,
    /// A value.
    Bytes(Vec<u8>),
}
