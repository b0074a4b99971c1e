//! What a launch tells its kernel.

use layerdiff_core::Precision;

/// The settings of a launch. `common.wgsl` and `common.cu` say what each means to a kernel.
#[derive(Clone, Copy, Default)]
pub(super) struct Parameters {
    pub rounding: Precision,
    pub depth: usize,
    pub function: Function,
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
    /// The kernels' struct after the operands' places, for an output of this shape.
    pub fn words(self, tokens: usize, columns: usize) -> [u32; 14] {
        let Self { depth, bits, group, first, count, start, window, heads, .. } = self;
        let [rounding, function, stored] =
            [self.rounding as usize, self.function as usize, self.stored as usize];
        let factor = self.factor.to_bits() as usize;
        [
            tokens, columns, rounding, depth, function, stored, bits, group, first, count, start, window,
            heads, factor,
        ]
        .map(|word| word as u32)
    }
}

/// What `Routine::Elementwise` computes, or the variant of another routine.
#[derive(Clone, Copy, Default)]
pub(super) enum Function {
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
