//! Joins the traces of a run that was split over several processes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_model::StoredTensor;

use crate::step_tensor::is_state;
use crate::trace::StoredTap;
use crate::{Trace, TraceError, TraceProblem};

/// One trace for each rank of a run.
#[derive(Clone, Debug)]
pub struct Ranks<'a>(Vec<&'a Trace>);

/// The part of a tap that one rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The rank.
    pub rank: usize,
    /// Its columns of the whole tensor.
    pub columns: Range<usize>,
}

impl<'a> Ranks<'a> {
    /// Fails unless `first` and `others` are all the ranks of one run, in any order.
    pub fn new(first: &'a Trace, others: &'a [Trace]) -> Result<Self, TraceError> {
        let mut all = BTreeMap::<usize, &Trace>::new();
        let (_, count) = first.metadata.rank.ok_or_else(|| TraceProblem::NoRank.at(first.path()))?;
        for trace in [first].into_iter().chain(others) {
            let (rank, ranks) = trace.metadata.rank.ok_or_else(|| TraceProblem::NoRank.at(trace.path()))?;
            if ranks != count || trace.schedule != first.schedule || trace.step_rows != first.step_rows {
                return Err(TraceProblem::OtherRun(first.path().to_owned()).at(trace.path()));
            } else if let Some(other) = all.insert(rank, trace) {
                let (what, other) = (format!("rank {rank}"), other.path().to_owned());
                return Err(TraceProblem::Twice { what, other }.at(trace.path()));
            }
        }
        match (0..count).find(|rank| !all.contains_key(rank)) {
            Some(missing) => Err(TraceProblem::MissingRank { missing, count }.at(first.path())),
            None => Ok(Self(all.into_values().collect())),
        }
    }

    /// The traces, by rank.
    pub fn all(&self) -> &[&'a Trace] {
        &self.0
    }

    /// The canonical name of each tap that any rank has.
    pub fn taps(&self) -> BTreeSet<&'a str> {
        self.0.iter().flat_map(|trace| trace.taps.keys().map(String::as_str)).collect()
    }

    /// The copies of a tap that the ranks hold, each as its shards. Ranks that share a shard are neighbours.
    ///
    /// Where its whole `width` is not known, it is taken to be split unless all ranks have the same values.
    pub fn copies(&self, name: &str, width: Option<usize>) -> Vec<Vec<Shard>> {
        let holders = (0..self.0.len()).filter(|&rank| self.0[rank].taps.contains_key(name));
        let own_width = |rank: usize| self.0[rank].tensors(name).first().map_or(0, |tensor| tensor.width);
        let holders = Vec::from_iter(holders.map(|rank| (rank, own_width(rank))));
        let is_whole = |&(rank, own): &(usize, usize)| match width {
            _ if own == 0 || is_state(name) => true,
            Some(width) => own >= width,
            None => self.agree(name, [rank, holders[0].0]),
        };
        let count = match width {
            _ if holders.iter().all(is_whole) => holders.len(),
            Some(width) => {
                (holders.iter().map(|(_, own)| own).sum::<usize>() / width).clamp(1, holders.len())
            }
            None => 1,
        };
        let copy = |first: usize| {
            let shard = |end: &mut usize, &(rank, own): &(usize, usize)| {
                Some(Shard { rank, columns: std::mem::replace(end, *end + own)..*end })
            };
            holders[first..].iter().step_by(count).scan(0, shard).collect()
        };
        (0..count).map(copy).collect()
    }

    /// Whether two ranks have the same bytes for a tap.
    pub fn agree(&self, name: &str, ranks: [usize; 2]) -> bool {
        let [first, second] =
            ranks.map(|rank| self.0[rank].stored(name).map(|(step, tensor)| (step, &tensor.bytes[..])));
        first.eq(second)
    }

    /// The run as one trace, which has each of these `taps` with its shards side by side.
    pub fn joined<'t>(&self, taps: impl IntoIterator<Item = (&'t str, &'t [Shard])>) -> Trace {
        let mut whole = self.0[0].clone();
        whole.taps.clear();
        whole.metadata.rank = None;
        for trace in &self.0[1..] {
            whole.metadata.allow.extend(trace.metadata.allow.iter().cloned());
            whole.import_info.unmodelled =
                whole.import_info.unmodelled.or(trace.import_info.unmodelled.clone());
            whole.import_info.non_finite.extend(trace.import_info.non_finite.clone());
            for (reason, names) in &trace.import_info.left_out {
                names.iter().for_each(|name| whole.import_info.leave_out(reason, name));
            }
        }
        for (name, shards) in taps {
            let parts =
                Vec::from_iter(shards.iter().map(|it| (&self.0[it.rank].taps[name], it.columns.len())));
            let by_step = parts[0].0.by_step.keys().map(|&step| Some((step, side_by_side(&parts, step)?)));
            match by_step.collect::<Option<_>>() {
                Some(by_step) => {
                    _ = whole.taps.insert(name.to_owned(), StoredTap { by_step, ..parts[0].0.clone() })
                }
                None => whole.import_info.set_aside(
                    UNLIKE,
                    name,
                    self.0.iter().find_map(|it| it.non_finite(name)),
                ),
            }
        }
        whole
    }
}

const UNLIKE: &str =
    "the ranks' parts of it differ in their steps, rows or types; record it alike on each rank";

/// The tensor of `step`, from `parts` that each come with their width.
fn side_by_side(parts: &[(&StoredTap, usize)], step: usize) -> Option<StoredTensor> {
    let first = parts[0].0.by_step.get(&step)?;
    if parts.len() == 1 {
        return Some(first.clone());
    }
    let size = first.precision()?.size();
    let rows = first.bytes.len().checked_div(parts[0].1 * size)?;
    let row_by_row = parts.iter().map(|&(tap, width)| {
        let fits = |it: &&StoredTensor| {
            it.dtype == first.dtype && width > 0 && it.bytes.len() == rows * width * size
        };
        Some(tap.by_step.get(&step).filter(fits)?.bytes.chunks(width * size))
    });
    let (mut row_by_row, mut bytes) = (row_by_row.collect::<Option<Vec<_>>>()?, Vec::new());
    for _ in 0..rows {
        row_by_row.iter_mut().filter_map(Iterator::next).for_each(|row| bytes.extend_from_slice(row));
    }
    let width = parts.iter().map(|(_, width)| width).sum();
    Some(StoredTensor { dtype: first.dtype, shape: vec![rows, width], bytes: bytes.into() })
}
