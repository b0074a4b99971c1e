//! Accounts for the columns that no node takes: the rest of a wide tap, and the taps that only repeat judged columns.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use layerdiff_cpu::parallel;
use layerdiff_model::NodeId;
use layerdiff_report::Gap;
use layerdiff_trace::logits::top_token;

use super::dump::{Dump, Forms, Sources};
use super::tap::{Tap, TapId};
use crate::columns::sequence;

/// What one column of a tap holds over the whole run.
#[derive(Clone, Copy, Default)]
struct Column {
    /// Of its values and the rows that they are in.
    hash: u64,
    /// Whether it has one value for every token. With a single token, only 0 and −∞ count as that.
    is_padding: bool,
    /// A NaN or +∞ in it. Padded logits hold −∞ so that they are never chosen.
    non_finite: Option<f32>,
}

/// What the columns that are not judged turn out to be.
#[derive(Default)]
pub(super) struct Rest {
    /// The taps that hold nothing but copies of judged columns, in any order, or a whole judged tensor and padding.
    pub copies: Vec<TapId>,
    /// One for each wide tap that is judged in part, and has other columns than those.
    pub gaps: Vec<Gap>,
}

impl Dump<'_> {
    /// Looks at the taps `open`, and at the columns of the `sources` that their `forms` leave out.
    pub fn rest(&self, sources: &Sources, forms: &Forms, open: &[TapId]) -> Rest {
        let columns_of_node = |id: &NodeId| match forms.get(id).and_then(|form| form.columns.as_deref()) {
            Some(columns) => columns.to_vec(),
            None => Vec::from_iter(0..self.taps[sources[id]].width),
        };
        let mut used = BTreeMap::<TapId, BTreeSet<usize>>::new();
        sources.iter().for_each(|(id, &tap)| used.entry(tap).or_default().extend(columns_of_node(id)));
        let mut all =
            Vec::from_iter(used.keys().copied().filter(|tap| used[tap].len() < self.taps[*tap].width));
        all.extend(open.iter().filter(|tap| !used.contains_key(tap)));
        if all.is_empty() {
            return Rest::default();
        }
        let taps = parallel::map(used.keys(), |&tap| (tap, columns_of(&self.taps[tap])));
        let taps = BTreeMap::from_iter(taps);
        let hashes = |(id, tap)| Vec::from_iter(columns_of_node(id).iter().map(|&at| taps[tap][at].hash));
        let tensors = Vec::from_iter(sources.iter().map(hashes));
        let (judged, mut rest) = (HashSet::<&u64>::from_iter(tensors.iter().flatten()), Rest::default());
        // Constant columns beside a part of a tensor may be the rest of it, which was lost.
        let has_whole_tensor = |columns: &[Column]| {
            let own = HashSet::<u64>::from_iter(columns.iter().map(|column| column.hash));
            tensors.iter().any(|tensor| tensor.iter().all(|hash| own.contains(hash)))
        };
        for (&id, columns) in all.iter().zip(parallel::map(&all, |&tap| columns_of(&self.taps[tap]))) {
            let others = || columns.iter().enumerate().filter(|(_, column)| !judged.contains(&column.hash));
            let unknown = Vec::from_iter(others().filter(|(_, it)| !it.is_padding).map(|(at, _)| at));
            let name = self.taps[id].own_name;
            let gap =
                Gap::non_finite(name, others().filter_map(|(_, column)| column.non_finite)).or_else(|| {
                    let reason = "are no padding, and match no tensor of the model";
                    (!unknown.is_empty())
                        .then(|| Gap::at(name, format!("its columns {} {reason}", sequence(&unknown))))
                });
            match gap {
                Some(gap) if used.contains_key(&id) => rest.gaps.push(gap),
                None if !used.contains_key(&id) && columns.iter().any(|it| !it.is_padding) => {
                    rest.copies
                        .extend((others().next().is_none() || has_whole_tensor(&columns)).then_some(id));
                }
                _ => {}
            }
        }
        rest.gaps.extend(self.winning_padding(sources, forms));
        rest
    }

    /// A gap if the logits are padded, and a sampler that kept the padding would choose from it.
    fn winning_padding(&self, sources: &Sources, forms: &Forms) -> Option<Gap> {
        let output = self.graph().output();
        let (tap, columns) = (&self.taps[*sources.get(&output)?], forms.get(&output)?.columns.as_ref()?);
        let is_padding = |row| columns.binary_search(&(top_token(tap.read(&[row]).row(0)) as usize)).is_err();
        let reason = "at some tokens its padding is larger than every logit; cut that off before sampling and recording";
        tap.recorded_rows().any(is_padding).then(|| Gap::at(tap.own_name, reason))
    }
}

fn columns_of(tap: &Tap) -> Vec<Column> {
    const AT_ONCE: usize = 64;
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let rows = Vec::from_iter(tap.recorded_rows());
    let first = tap.read(&rows[..1]);
    let start =
        |first: &f32| Column { is_padding: rows.len() > 1 || !first.is_normal(), ..Column::default() };
    let mut columns = Vec::from_iter(first.iter().map(start));
    for rows in rows.chunks(AT_ONCE) {
        for (&row, values) in rows.iter().zip(tap.read(rows).outer_iter()) {
            for ((column, &value), &first) in columns.iter_mut().zip(values).zip(&first) {
                let bits = (row as u64) << 32 | u64::from(value.to_bits());
                column.hash = (column.hash.rotate_left(29) ^ bits).wrapping_mul(ODD);
                column.is_padding &= value == first;
                column.non_finite =
                    column.non_finite.or((value.is_nan() || value == f32::INFINITY).then_some(value));
            }
        }
    }
    columns
}
