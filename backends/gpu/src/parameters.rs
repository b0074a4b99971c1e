//! What a launch tells its kernel.

use layerdiff_core::Precision;

/// Words in the parameter block of a launch.
pub const PARAMETER_WORDS: usize = 20;
/// Words in the second block, which only the kernels that are compiled with the file `more` read.
pub const MORE_WORDS: usize = 17;

/// The settings of a launch. `common.wgsl` and `common.cu` give their usual meanings, and a kernel's own file any others.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parameters {
    pub rounding: Precision,
    pub depth: usize,
    pub operation: Operation,
    pub stored: Precision,
    pub bits: usize,
    pub group: usize,
    pub first: usize,
    pub count: usize,
    pub start: usize,
    pub window: usize,
    pub heads: usize,
    pub factor: f32,
    pub more: More,
}

/// The settings in the second block. `more.wgsl` and `more.cu` say what each means to a kernel.
#[derive(Clone, Copy, Default)]
pub(crate) struct More {
    pub chunk: usize,
    pub split: usize,
    pub distances: usize,
    pub chosen: usize,
    pub scale: f32,
    pub least: f32,
    pub most: f32,
}

impl Parameters {
    /// Those of an `operation` that has no settings.
    pub fn of(operation: Operation) -> Self {
        Self { operation, ..Self::default() }
    }

    /// Those of a routine that has several functions, which it numbers as their enum in core does.
    pub fn of_function(number: usize) -> Self {
        Self { first: number, ..Self::default() }
    }

    /// The kernels' struct after the operands' places, for an output of this shape.
    pub fn words(self, tokens: usize, columns: usize) -> [u32; 14] {
        let Self { depth, bits, group, first, count, start, window, heads, .. } = self;
        let [rounding, operation, stored] =
            [self.rounding as usize, self.operation as usize, self.stored as usize];
        let factor = self.factor.to_bits() as usize;
        [
            tokens, columns, rounding, depth, operation, stored, bits, group, first, count, start, window,
            heads, factor,
        ]
        .map(|word| word as u32)
    }

    /// The second block after the operands' places.
    pub fn more_words(self) -> [u32; 7] {
        let More { chunk, split, distances, chosen, scale, least, most } = self.more;
        let [chunk, split, distances, chosen] = [chunk, split, distances, chosen].map(|word| word as u32);
        [chunk, split, distances, chosen, scale.to_bits(), least.to_bits(), most.to_bits()]
    }
}

/// What `Routine::Elementwise` computes, or a choice within another routine. The kernels have the same numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Operation {
    #[default]
    Copy,
    Add,
    Mul,
    Silu,
    Gelu,
    GeluTanh,
    Sigmoid,
    Scale,
    SoftCap,
    /// The column of `a` that `b` gives.
    Select,
    /// `y + a · b`.
    MulAdd,
    /// Tells a scan to take the softplus of its time step.
    SoftStep,
    Renormalise,
    /// Each run of `group` columns of `a`, times one value of `b`.
    MulRuns,
}
