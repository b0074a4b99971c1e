//! The kernels that both GPU backends have, and their grids.

use layerdiff_core::Precision;
use strum::{EnumIter, IntoEnumIterator};

use crate::decoder::Decoder;
use crate::limits::{ATTENTION_COLUMNS, ATTENTION_QUERIES, TENSOR_QUERIES};
use crate::limits::{CHUNK, MATMUL_THREADS, TEAM_ROWS, TENSOR_TILE, THREADS, TILE_TOKENS};
use crate::parameters::Parameters;

/// A kernel that each GPU backend has in its own language. It writes `y` and reads `a` and `b`.
///
/// One that has the file `more` may also read `c` to `f`, and write `z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter)]
pub enum Routine {
    /// `a` holds token ids. Tokens outside the given rows of the table are left alone.
    Embed(Decoder),
    /// `a` is the input and `b` the bias. A group takes eight tokens.
    Matmul(Decoder),
    /// The same bits, with one token for a group. `b` may instead choose matrices of a stack.
    Matvec(Decoder),
    /// Packs the inputs `a` into 16 bits each, for `TensorMatmul`.
    Narrow,
    /// `Matmul` on tensor cores, with inputs of this 16-bit type.
    TensorMatmul(Decoder, Precision),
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
    /// Copies `a` to `y` and `b` to `z`.
    CopyBoth,
    /// Attention of the queries `a` over a run of keys `b` and values `c`, with partial results in `z`. `d` holds each
    /// head's slope and then its sink, `e` the position biases, and `f` the chosen keys.
    Attention,
    /// Packs a run of keys `a` and values `b` into 16 bits each, for `TensorAttention`.
    PackKeys,
    /// `Attention` on tensor cores, in this 16-bit type and for heads of at most 64 or 128 values. `b` is what `PackKeys`
    /// wrote, and `c` holds the slopes and sinks. It has no position biases and no chosen keys.
    TensorAttention(Precision, usize),
    /// Joins attention's partial results `a`. `b` is its `d`.
    Merge,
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
    /// A causal convolution of `a` with the weights `b` and the state `z`.
    Conv,
    /// A delta rule or a selective scan, with the state `z`.
    Scan,
}

/// The groups of a launch, from its parameters and the tokens and columns of `y`.
type GridOf = fn(&Parameters, usize, usize) -> [usize; 3];

const THREAD_PER_COLUMN: GridOf = |_, tokens, columns| [columns.div_ceil(THREADS), tokens, 1];
/// One group for each run of `depth` columns.
const GROUP_PER_HEAD: GridOf = |p, tokens, columns| [columns / p.depth, tokens, 1];

/// A group for each split of the keys that are bound, each tile of queries, and each part of a KV head's columns.
fn attention_grid(p: &Parameters, tiles: usize, columns: usize) -> [usize; 3] {
    let splits = (p.first + p.count - 1) / p.more.split + 1 - p.first / p.more.split;
    [splits, tiles, p.heads / p.group * (columns / p.heads).div_ceil(ATTENTION_COLUMNS)]
}

const GROUP_PER_TILE: GridOf =
    |_, tokens, columns| [tokens.div_ceil(TENSOR_TILE), columns.div_ceil(TENSOR_TILE), 1];

/// `matmul.cu` says what the parameters mean. The columns of `y` are those of one matrix for each slot.
fn matmul_grid<const TOKENS: usize>(p: &Parameters, tokens: usize, columns: usize) -> [usize; 3] {
    [p.window.div_ceil((MATMUL_THREADS >> p.heads) * TEAM_ROWS), tokens.div_ceil(TOKENS), columns / p.window]
}

impl Routine {
    /// Its own source files, how many operands it may get, and its grid.
    fn definition(self) -> (&'static [&'static str], usize, GridOf) {
        match self {
            Self::Embed(_) => {
                (&["embed"], 2, |_, tokens, columns| [columns.div_ceil(CHUNK * THREADS), tokens, 1])
            }
            Self::Matmul(_) => (&["eight_tokens", "matmul"], 3, matmul_grid::<TILE_TOKENS>),
            Self::Matvec(_) => (&["one_token", "matmul"], 3, matmul_grid::<1>),
            Self::Narrow => (&["decoders/common", "tensor_cores", "narrow"], 2, |p, tokens, _| {
                [p.depth.div_ceil(8 * CHUNK), tokens.div_ceil(8), 1]
            }),
            Self::TensorMatmul(_, Precision::F16) => {
                (&["in_f16", "tensor_cores", "tensor_matmul"], 3, GROUP_PER_TILE)
            }
            Self::TensorMatmul(..) => (&["in_bf16", "tensor_cores", "tensor_matmul"], 3, GROUP_PER_TILE),
            Self::RmsNorm | Self::LongRmsNorm => (&["reduce", "rms_norm"], 3, GROUP_PER_HEAD),
            Self::LayerNorm | Self::LongLayerNorm => (&["reduce", "layer_norm"], 3, GROUP_PER_HEAD),
            Self::Rope => (&["rope"], 3, THREAD_PER_COLUMN),
            Self::CopyBoth => (&["more", "copy_both"], 4, |p, tokens, columns| {
                [columns.max(p.count).div_ceil(THREADS), tokens, 1]
            }),
            Self::Attention => {
                (&["more", "masked", "quads", "keys", "attention"], 8, |p, tokens, columns| {
                    attention_grid(p, (tokens * p.group).div_ceil(ATTENTION_QUERIES), columns)
                })
            }
            Self::PackKeys => (&["quads", "tensor_cores", "pack_keys"], 3, |p, tiles, _| [p.heads, tiles, 1]),
            Self::TensorAttention(..) => (
                &["more", "masked", "quads", "keys", "tensor_cores", "tensor_attention"],
                5,
                |p, tokens, columns| attention_grid(p, (tokens * p.group).div_ceil(TENSOR_QUERIES), columns),
            ),
            Self::Merge => (&["more", "masked", "keys", "merge"], 3, |p, tokens, columns| {
                [(columns / p.heads).div_ceil(16), tokens, p.heads]
            }),
            Self::KeyScores => {
                (&["masked", "key_scores"], 3, |p, tokens, _| [p.count.div_ceil(THREADS), tokens, 1])
            }
            Self::KeyPositions => (&["key_positions"], 2, THREAD_PER_COLUMN),
            Self::Elementwise => (&["gates", "elementwise"], 3, THREAD_PER_COLUMN),
            Self::Unary => (&["logarithm", "unary"], 2, THREAD_PER_COLUMN),
            Self::Binary => (&["logarithm", "binary"], 3, THREAD_PER_COLUMN),
            Self::Where => (&["where"], 3, THREAD_PER_COLUMN),
            Self::ReduceRuns => (&["reduce_runs"], 2, THREAD_PER_COLUMN),
            Self::Gather => (&["gather"], 3, THREAD_PER_COLUMN),
            Self::Scatter => (&["scatter"], 3, THREAD_PER_COLUMN),
            Self::TopK => (&["top_k"], 2, |p, tokens, _| [p.count.div_ceil(THREADS), tokens, 1]),
            Self::RouterWeights => (&["router_weights"], 3, THREAD_PER_COLUMN),
            Self::Conv => (&["more", "conv"], 4, THREAD_PER_COLUMN),
            Self::Scan => {
                (&["more", "gates", "scan"], 8, |p, _, columns| [(columns * p.bits).div_ceil(THREADS), 1, 1])
            }
        }
    }

    /// Every routine that needs no tensor cores, with every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let decoding =
            Decoder::all().flat_map(|each| [Self::Embed(each), Self::Matmul(each), Self::Matvec(each)]);
        let needs_tensor_cores =
            |routine: &Self| matches!(routine, Self::Narrow | Self::PackKeys | Self::TensorAttention(..));
        decoding.chain(
            Self::iter().filter(move |routine| routine.decoder().is_none() && !needs_tensor_cores(routine)),
        )
    }

    /// The decoder of its weights, if it reads any.
    pub fn decoder(self) -> Option<Decoder> {
        match self {
            Self::Embed(decoder) | Self::Matmul(decoder) | Self::Matvec(decoder) => Some(decoder),
            Self::TensorMatmul(decoder, _) => Some(decoder),
            _ => None,
        }
    }

    /// How many operands it may get.
    pub fn operands(self) -> usize {
        self.definition().1
    }

    /// Whether it writes `z` as well as `y`.
    pub fn has_second_output(self) -> bool {
        matches!(self, Self::CopyBoth | Self::Attention | Self::TensorAttention(..) | Self::Conv | Self::Scan)
    }

    /// The threads in one of its groups, which its source knows as `THREADS`.
    pub fn threads(self) -> usize {
        match self {
            Self::Matmul(_) | Self::Matvec(_) => MATMUL_THREADS,
            Self::TensorMatmul(..) => TENSOR_TILE,
            Self::LongRmsNorm | Self::LongLayerNorm => 256,
            Self::Attention | Self::PackKeys | Self::TensorAttention(..) => 128,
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
        let decoding = self
            .decoder()
            .map(|decoder| [&["decoders/common"], decoder.files(), &["decoders/spans"]].concat());
        let choices = match self {
            Self::TensorAttention(precision, head) => vec![
                if precision == Precision::F16 { "in_f16" } else { "in_bf16" },
                if head <= 64 { "head_64" } else { "head_128" },
            ],
            _ => Vec::new(),
        };
        [&["common"], &*decoding.unwrap_or_default(), &choices, self.definition().0].concat()
    }
}
