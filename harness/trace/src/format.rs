//! The names and limits of the trace format, which reading and writing share.

/// Ends the name of a tap that holds the indices of chosen experts, as integers.
pub(crate) const IDS_SUFFIX: &str = ".topk_ids";

/// The most tokens in one run.
pub const MAX_TOKENS: usize = 1 << 20;
/// The most positions, summed over a run's rollbacks and forks, that come before them. Judging keeps a list for each.
pub(crate) const MAX_SHARED: usize = 1 << 26;

/// The most that RoPE may add to a position. Far past it, the rounding of an angle in f32 could explain any result.
pub(crate) const MAX_ROPE_OFFSET: u32 = 1 << 24;

/// The newest format version. A run that version 1 can describe is written as that.
pub(crate) const FORMAT_VERSION: u32 = 2;

/// What a step may say of each of its rows besides its token, with the integers that this takes for a row.
pub(crate) const COLUMNS: [(&str, usize); 6] = [
    ("positions", 1),
    ("parents", 1),
    ("given", 1),
    ("image_cells", 3),
    ("rope_offsets", 1),
    ("ignores_window", 1),
];

/// Lists the rows of a step that a shorter tensor, such as the logits, holds.
pub(crate) const OUTPUTS: &str = "outputs";

/// What a trace says about itself. A file may leave any of it out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The engine that ran.
    pub engine: Option<String>,
    /// The roundings that the engine declares, by the names that `--allow` takes.
    pub allow: Vec<String>,
    /// In a run that is split over several processes, this one's rank, and how many ranks there are.
    pub rank: Option<(usize, usize)>,
}

pub(crate) const VERSION_KEY: &str = "layerdiff_version";
pub(crate) const ENGINE_KEY: &str = "engine";
pub(crate) const ALLOW_KEY: &str = "allow";
pub(crate) const UNMODELLED_KEY: &str = "unmodelled";
pub(crate) const RANK_KEY: &str = "rank";
