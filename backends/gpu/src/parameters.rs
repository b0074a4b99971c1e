//! What a launch tells its kernel.

use layerdiff_core::Precision;

/// Words in the parameter block of a launch.
pub const PARAMETER_WORDS: usize = 20;

/// The settings of a launch. `common.wgsl` and `common.cu` say what each means to a kernel.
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
    /// `exp(−b · softplus(a))`.
    Decay,
    Renormalise,
}
