//! The kernels that both GPU backends have, and their grids.

use super::{CHUNK, Decoder, Parameters, THREADS, TILE};

/// One compiled kernel. It writes `y` and reads `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// `a` holds token ids. Tokens outside the block of weights are left alone.
    Embed(Decoder),
    /// `a` is the input and `b` the bias.
    Matmul(Decoder),
    /// `a` is the input and `b` the weight.
    RmsNorm,
    /// `a` is the input, and a row of `b` holds a token's cosines, then its sines.
    Rope,
    /// Scores of the queries `a` against a run of keys `b`.
    Scores,
    /// Turns the scores in `y` into probabilities.
    Softmax,
    /// Adds a run of values `b`, weighted by the probabilities `a`, to `y`.
    Mix,
    /// A function of `a`, or of `a` and `b`.
    Elementwise,
    /// The best experts by the logits `a`.
    TopK,
    /// The weights of the experts `b` by the logits `a`.
    RouterWeights,
    /// Updates the delta rule's state `y` for one token, whose `qkv` is `a` and whose gates are `b`.
    DeltaWrite,
    /// The result for one token, whose `qkv` is `a`, from the delta rule's state `b`.
    DeltaRead,
}

impl Routine {
    /// Every routine with every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let decoding = Decoder::all().flat_map(|each| [Self::Embed(each), Self::Matmul(each)]);
        decoding
            .chain([Self::RmsNorm, Self::Rope, Self::Scores, Self::Softmax, Self::Mix, Self::Elementwise])
            .chain([Self::TopK, Self::RouterWeights, Self::DeltaWrite, Self::DeltaRead])
    }

    /// The decoder of its weights, if it reads any.
    pub fn decoder(self) -> Option<Decoder> {
        if let Self::Embed(decoder) | Self::Matmul(decoder) = self { Some(decoder) } else { None }
    }

    /// How many of `y`, `a` and `b` it may get.
    pub fn operands(self) -> usize {
        match self {
            Self::Softmax => 1,
            Self::Embed(_) | Self::TopK => 2,
            _ => 3,
        }
    }

    pub(super) fn grid(self, p: &Parameters, tokens: usize, columns: usize) -> [usize; 3] {
        match self {
            Self::Embed(_) => [columns.div_ceil(CHUNK * THREADS), tokens, 1],
            Self::Matmul(_) => [columns.div_ceil(TILE.1), tokens.div_ceil(TILE.0), 1],
            Self::RmsNorm => [columns / p.depth, tokens, 1],
            Self::Scores => [p.count.div_ceil(THREADS), tokens, p.heads],
            Self::Softmax => [p.heads, tokens, 1],
            Self::TopK => [p.count.div_ceil(THREADS), tokens, 1],
            Self::DeltaWrite => [(p.heads * p.count).div_ceil(THREADS), 1, 1],
            Self::Rope | Self::Mix | Self::Elementwise | Self::RouterWeights | Self::DeltaRead => {
                [columns.div_ceil(THREADS), tokens, 1]
            }
        }
    }
}
