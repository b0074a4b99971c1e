//! The kernels that both GPU backends have, and their grids.

use strum::{EnumIter, IntoEnumIterator};

use crate::decoder::Decoder;
use crate::limits::{CHUNK, THREADS, TILE_ROWS, TILE_TOKENS};
use crate::parameters::Parameters;

/// A kernel that each GPU backend has in its own language. It writes `y` and reads `a` and `b`.
///
/// One that has the file `more` may also read `c` to `f`, and write `z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter)]
pub enum Routine {
    /// `a` holds token ids. Tokens outside the given rows of the table are left alone.
    Embed(Decoder),
    /// `a` is the input and `b` the bias.
    Matmul(Decoder),
    /// `a` is the input and `b` the weight.
    RmsNorm,
    /// `a` is the input, and `b` holds the weight, then the bias.
    LayerNorm,
    /// `RmsNorm` with more threads, for a long row.
    LongRmsNorm,
    /// `LayerNorm` with more threads, for a long row.
    LongLayerNorm,
    /// `a` is the input, and a row of `b` holds a token's cosines, then its sines.
    Rope,
    /// Scores of the queries `a` against a run of keys `b`.
    Scores,
    /// Turns the scores in `y` into probabilities.
    Softmax,
    /// Adds a run of values `b`, weighted by the probabilities `a`, to `y`.
    Mix,
    /// Masks the scores in `y` of the keys whose positions are not in `a`.
    KeyMask,
    /// As `Softmax`, with masked scores and the position biases `a`. `b` holds each head's slope, then each head's sink.
    BiasedSoftmax,
    /// An indexer's scores of a run of keys `b`. A row of `a` holds a token's queries, then the heads' weights.
    KeyScores,
    /// The positions that the chosen groups `a` stand for.
    KeyPositions,
    /// A function of `a`, or of `a` and `b`.
    Elementwise,
    /// The `Unary` function of `a` that has the number `first`.
    Unary,
    /// The `Binary` function of `a` and `b` that has the number `first`.
    Binary,
    /// Writes `b` over `y` where `a` is not 0.
    Where,
    /// The `Reduction` that has the number `first`, of each run of `depth` columns of `a`.
    ReduceRuns,
    /// Those of the `count` columns of `a` that the ids `b` name.
    Gather,
    /// Writes the `count` values `b` over the columns of `y` that the ids `a` name.
    Scatter,
    /// The best experts by the logits `a`.
    TopK,
    /// The weights of the experts `b` by the logits `a`.
    RouterWeights,
    /// Updates the delta rule's state `y` for one token, whose `qkv` is `a` and whose gates are `b`.
    DeltaWrite,
    /// The result for one token, whose `qkv` is `a`, from the delta rule's state `b`.
    DeltaRead,
    /// Updates the state `y` of a scan or a plain delta rule for one token, which writes `a` and has the decays `b`.
    StateWrite,
    /// The result for one token, whose queries are `a`, from such a state `b`.
    StateRead,
}

/// The groups of a launch, from its parameters and the tokens and columns of `y`.
type GridOf = fn(&Parameters, usize, usize) -> [usize; 3];

const THREAD_PER_COLUMN: GridOf = |_, tokens, columns| [columns.div_ceil(THREADS), tokens, 1];
const THREAD_PER_STATE_ROW: GridOf = |p, _, _| [(p.heads * p.count).div_ceil(THREADS), 1, 1];
/// One group for each run of `depth` columns.
const GROUP_PER_HEAD: GridOf = |p, tokens, columns| [columns / p.depth, tokens, 1];

impl Routine {
    /// Its own source files, how many operands it may get, and its grid.
    fn definition(self) -> (&'static [&'static str], usize, GridOf) {
        match self {
            Self::Embed(_) => {
                (&["embed"], 2, |_, tokens, columns| [columns.div_ceil(CHUNK * THREADS), tokens, 1])
            }
            Self::Matmul(_) => (&["matmul"], 3, |_, tokens, columns| {
                [columns.div_ceil(TILE_ROWS), tokens.div_ceil(TILE_TOKENS), 1]
            }),
            Self::RmsNorm | Self::LongRmsNorm => (&["reduce", "rms_norm"], 3, GROUP_PER_HEAD),
            Self::LayerNorm | Self::LongLayerNorm => (&["reduce", "layer_norm"], 3, GROUP_PER_HEAD),
            Self::Rope => (&["rope"], 3, THREAD_PER_COLUMN),
            Self::Scores => (&["scores"], 3, |p, tokens, _| [p.count.div_ceil(THREADS), tokens, p.heads]),
            Self::Softmax => (&["reduce", "softmax"], 1, |p, tokens, _| [p.heads, tokens, 1]),
            Self::Mix => (&["mix"], 3, THREAD_PER_COLUMN),
            Self::KeyMask => {
                (&["masked", "key_mask"], 2, |p, tokens, _| [p.window.div_ceil(THREADS), tokens, 1])
            }
            Self::BiasedSoftmax => {
                (&["reduce", "masked", "biased_softmax"], 3, |p, tokens, _| [p.heads, tokens, 1])
            }
            Self::KeyScores => {
                (&["masked", "key_scores"], 3, |p, tokens, _| [p.count.div_ceil(THREADS), tokens, 1])
            }
            Self::KeyPositions => (&["key_positions"], 2, THREAD_PER_COLUMN),
            Self::Elementwise => (&["elementwise"], 3, THREAD_PER_COLUMN),
            Self::Unary => (&["logarithm", "unary"], 2, THREAD_PER_COLUMN),
            Self::Binary => (&["logarithm", "binary"], 3, THREAD_PER_COLUMN),
            Self::Where => (&["where"], 3, THREAD_PER_COLUMN),
            Self::ReduceRuns => (&["reduce_runs"], 2, THREAD_PER_COLUMN),
            Self::Gather => (&["gather"], 3, THREAD_PER_COLUMN),
            Self::Scatter => (&["scatter"], 3, THREAD_PER_COLUMN),
            Self::TopK => (&["top_k"], 2, |p, tokens, _| [p.count.div_ceil(THREADS), tokens, 1]),
            Self::RouterWeights => (&["router_weights"], 3, THREAD_PER_COLUMN),
            Self::DeltaWrite => (&["delta_write"], 3, THREAD_PER_STATE_ROW),
            Self::StateWrite => (&["state_write"], 3, THREAD_PER_STATE_ROW),
            Self::StateRead => (&["state_read"], 3, THREAD_PER_COLUMN),
            Self::DeltaRead => (&["delta_read"], 3, THREAD_PER_COLUMN),
        }
    }

    /// Every routine with every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let decoding = Decoder::all().flat_map(|each| [Self::Embed(each), Self::Matmul(each)]);
        decoding.chain(Self::iter().filter(|routine| routine.decoder().is_none()))
    }

    /// The decoder of its weights, if it reads any.
    pub fn decoder(self) -> Option<Decoder> {
        if let Self::Embed(decoder) | Self::Matmul(decoder) = self { Some(decoder) } else { None }
    }

    /// How many operands it may get.
    pub fn operands(self) -> usize {
        self.definition().1
    }

    /// Whether it writes `z` as well as `y`.
    pub fn has_second_output(self) -> bool {
        false
    }

    /// The threads in one of its groups, which its source knows as `THREADS`.
    pub fn threads(self) -> usize {
        match self {
            Self::LongRmsNorm | Self::LongLayerNorm => 256,
            _ => THREADS,
        }
    }

    /// Its `source`, with its own number of threads in place of the usual one that the file `common` declares.
    pub fn with_threads(self, source: &str) -> String {
        source.replacen(&format!("THREADS = {THREADS}"), &format!("THREADS = {}", self.threads()), 1)
    }

    pub(crate) fn grid(self, p: &Parameters, tokens: usize, columns: usize) -> [usize; 3] {
        self.definition().2(p, tokens, columns)
    }

    /// Paths under a backend's `src/kernels`, with no extension. Each file uses only those before it, and the last
    /// has the entry point.
    pub fn files(self) -> Vec<&'static str> {
        let decoding = self.decoder().map(|decoder| [&["decoders/common"], decoder.files()].concat());
        [&["common"], &*decoding.unwrap_or_default(), self.definition().0].concat()
    }
}
