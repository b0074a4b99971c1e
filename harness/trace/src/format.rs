//! The names and limits of the trace format, which reading and writing share.

/// Ends the name of a tap that holds the indices of chosen experts, as integers.
pub(crate) const IDS_SUFFIX: &str = ".topk_ids";

/// The most tokens in one run.
pub const MAX_TOKENS: usize = 1 << 20;
/// The most positions, summed over a run's rollbacks, that come before them. Judging keeps a list for each.
pub(crate) const MAX_REVISITED: usize = 1 << 26;

/// The newest format version, which is the one written.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// What a trace says about itself. A file may leave any of it out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The engine that ran.
    pub engine: Option<String>,
    /// The roundings that the engine declares, by the names that `--allow` takes.
    pub allow: Vec<String>,
}

pub(crate) const VERSION_KEY: &str = "layerdiff_version";
pub(crate) const ENGINE_KEY: &str = "engine";
pub(crate) const ALLOW_KEY: &str = "allow";
pub(crate) const UNMODELLED_KEY: &str = "unmodelled";
