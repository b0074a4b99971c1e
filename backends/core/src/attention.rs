//! Attention with all of its options, and the choice of keys that may come before it.

use std::ops::Range;
use std::sync::Arc;

use crate::{Field, FieldSource, Row};

/// Grouped-query causal attention.
///
/// A call first writes its `k` and `v` rows into the caches, which are `[positions, kv_heads · head_dim]`,
/// at their tokens' positions. Later rows of the caches hold garbage and must not reach the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads. Divides `heads`.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Multiplies each score before the softmax.
    pub scale: f64,
    /// The most keys that a query sees, its own included.
    pub window: Option<usize>,
    /// Turns each scaled score into `cap · tanh(score / cap)`.
    pub soft_cap: Option<f64>,
}

impl Attention {
    /// The positions of the keys that a query at `position` sees.
    pub fn visible(&self, position: usize) -> Range<usize> {
        GeneralAttention::from(self).visible(position)
    }

    /// Values in a row of keys or of values.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        use Field::{Count, Number, Unset};
        vec![
            ("heads", Count(self.heads)),
            ("kv_heads", Count(self.kv_heads)),
            ("head_dim", Count(self.head_dim)),
            ("scale", Number(self.scale)),
            ("window", self.window.map_or(Unset, Count)),
            ("soft_cap", self.soft_cap.map_or(Unset, Number)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            heads: from.get("heads")?,
            kv_heads: from.get("kv_heads")?,
            head_dim: from.get("head_dim")?,
            scale: from.get("scale")?,
            window: from.optional("window")?,
            soft_cap: from.optional("soft_cap")?,
        })
    }
}

/// [`Attention`] with more options. Its inputs are `q`, `k` and `v`, then `bias` if it has `distances`, and then `keys`
/// if it has `chosen_keys`.
///
/// A score is `scale · q·k`, then capped, and then gets the terms of `slopes` and `distances`. A query that sees no key
/// gives zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct GeneralAttention {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads. Divides `heads`.
    pub kv_heads: usize,
    /// Values in a head of the queries and the keys.
    pub head_dim: usize,
    /// Values in a head of the values and the result.
    pub value_dim: usize,
    /// Multiplies each product of a query and a key.
    pub scale: f64,
    /// The most keys that a query sees, its own included.
    pub window: Option<usize>,
    /// Turns each scaled product into `cap · tanh(product / cap)`.
    pub soft_cap: Option<f64>,
    /// A query sees only the keys that have its own `⌊position / chunk⌋`.
    pub chunk: Option<usize>,
    /// For each head, one more score in the softmax, which has no value.
    pub sinks: Option<Arc<[f32]>>,
    /// ALiBi: for each head, what a score loses for each position that its key lies before the query.
    pub slopes: Option<Arc<[f32]>>,
    /// The input `bias` has this many values for each head, and value `d` is added to the score of the key that lies `d`
    /// positions before the query.
    pub distances: Option<usize>,
    /// The width of the input `keys`. A query sees only the positions that its row lists, in any order. Other numbers,
    /// such as −1, are padding.
    pub chosen_keys: Option<usize>,
    /// Whether a token of an image also sees the later tokens of that image.
    pub two_way: bool,
}

impl From<&Attention> for GeneralAttention {
    fn from(&Attention { heads, kv_heads, head_dim, scale, window, soft_cap }: &Attention) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            window,
            soft_cap,
            chunk: None,
            sinks: None,
            slopes: None,
            distances: None,
            chosen_keys: None,
            two_way: false,
        }
    }
}

impl GeneralAttention {
    /// The positions that the window and the chunk leave to a query at `position`.
    pub fn visible(&self, position: usize) -> Range<usize> {
        let in_window = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        in_window.max(self.chunk_start(position))..position + 1
    }

    /// The same for a row that may lie in an image, or have a mask of the caller's.
    pub fn visible_to(&self, row: &Row) -> Range<usize> {
        let usual = self.visible(row.position);
        let start = if row.ignores_window { 0 } else { usual.start };
        start..if self.two_way { row.image_end } else { usual.end }
    }

    /// The first position of the chunk that `position` lies in.
    pub fn chunk_start(&self, position: usize) -> usize {
        self.chunk.map_or(0, |chunk| position - position % chunk)
    }

    /// Query heads that share one KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Values in a row of keys, and in one of values.
    pub fn cache_widths(&self) -> [usize; 2] {
        [self.head_dim, self.value_dim].map(|dim| self.kv_heads.saturating_mul(dim))
    }

    /// Values in a row of the result.
    pub fn width(&self) -> usize {
        self.heads.saturating_mul(self.value_dim)
    }

    /// The index of the input `bias`.
    pub fn bias_input(&self) -> Option<usize> {
        self.distances.map(|_| 3)
    }

    /// The index of the input `keys`.
    pub fn keys_input(&self) -> Option<usize> {
        self.chosen_keys.map(|_| 3 + usize::from(self.distances.is_some()))
    }

    /// The width of each input.
    pub fn input_widths(&self) -> Vec<usize> {
        let of_heads = |each: usize| self.heads.saturating_mul(each);
        let optional = self.distances.map(of_heads).into_iter().chain(self.chosen_keys);
        [of_heads(self.head_dim)].into_iter().chain(self.cache_widths()).chain(optional).collect()
    }

    /// Whether its settings fit each other, and inputs of these widths.
    pub(crate) fn takes(&self, inputs: &[usize]) -> bool {
        let is_per_head = |all: &Option<Arc<[f32]>>| all.as_ref().is_none_or(|all| all.len() == self.heads);
        inputs == self.input_widths()
            && inputs.iter().chain([&self.width()]).all(|width| (1..usize::MAX).contains(width))
            && self.heads.is_multiple_of(self.kv_heads)
            && ![self.window, self.chunk].contains(&Some(0))
            && is_per_head(&self.sinks)
            && is_per_head(&self.slopes)
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        use Field::{Count, Unset};
        let &Self { heads, kv_heads, head_dim, scale, window, soft_cap, .. } = self;
        let more = vec![
            ("value_dim", Count(self.value_dim)),
            ("chunk", self.chunk.map_or(Unset, Count)),
            ("sinks", self.sinks.as_ref().map_or(Unset, Field::vector)),
            ("slopes", self.slopes.as_ref().map_or(Unset, Field::vector)),
            ("distances", self.distances.map_or(Unset, Count)),
            ("chosen_keys", self.chosen_keys.map_or(Unset, Count)),
            ("two_way", if self.two_way { Field::Flag(true) } else { Unset }),
        ];
        [Attention { heads, kv_heads, head_dim, scale, window, soft_cap }.fields(), more].concat()
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        let plain = Attention::from_fields(from)?;
        Ok(Self {
            value_dim: from.optional("value_dim")?.unwrap_or(plain.head_dim),
            chunk: from.optional("chunk")?,
            sinks: from.optional_floats("sinks")?,
            slopes: from.optional_floats("slopes")?,
            distances: from.optional("distances")?,
            chosen_keys: from.optional("chosen_keys")?,
            two_way: from.optional("two_way")?.unwrap_or(false),
            ..Self::from(&plain)
        })
    }
}

/// An indexer's choice of the keys that attention sees. Its inputs are `q`, `k`, which has one head, and `weights`.
///
/// The score of a key is `Σ weights[h] · relu(q[h]·k)` over the heads. Positions form groups, and the key at a group's last
/// position stands for it. The result lists the positions of the best whole groups up to the query, and those after the last
/// whole group. They are in any order, padded with −1, and never rounded.
///
/// A call first writes its `k` rows into the cache, as [`Attention`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChooseKeys {
    /// Query heads, each of which has a weight.
    pub heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// The most positions in the chosen groups together.
    pub count: usize,
    /// Positions in a group.
    pub group: usize,
}

impl ChooseKeys {
    /// No input bounds the width of the result, so this does.
    const MAX_COUNT: usize = 1 << 20;

    /// Values in a row of the result.
    pub fn width(&self) -> usize {
        self.count.saturating_add(self.group).saturating_sub(1)
    }

    /// The most groups that are chosen.
    pub fn budget(&self) -> usize {
        self.count / self.group
    }

    /// The whole groups that a query at `position` chooses from.
    pub fn candidates(&self, position: usize) -> usize {
        (position + 1) / self.group
    }

    /// The result for a query at `position` that chooses these `groups`, in their order.
    pub fn row(&self, position: usize, groups: &[usize]) -> Vec<f64> {
        let whole = groups.iter().flat_map(|group| group * self.group..(group + 1) * self.group);
        let all = whole.chain(self.candidates(position) * self.group..position + 1);
        all.map(|position| position as f64).chain(std::iter::repeat(-1.0)).take(self.width()).collect()
    }

    /// Whether its settings fit each other, and inputs of these widths.
    pub(crate) fn takes(&self, inputs: &[usize]) -> bool {
        self.heads
            .checked_mul(self.head_dim)
            .is_some_and(|q| q > 0 && inputs == [q, self.head_dim, self.heads])
            && (1..=self.count).contains(&self.group)
            && self.count <= Self::MAX_COUNT
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        let &Self { heads, head_dim, count, group } = self;
        let all = [("heads", heads), ("head_dim", head_dim), ("count", count), ("group", group)];
        all.map(|(key, value)| (key, Field::Count(value))).into()
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            heads: from.get("heads")?,
            head_dim: from.get("head_dim")?,
            count: from.get("count")?,
            group: from.optional("group")?.unwrap_or(1),
        })
    }
}
