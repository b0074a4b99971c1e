//! Accounts for the columns that no node takes: the rest of a wide tap, and the taps that only repeat judged columns.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use layerdiff_cpu::parallel;
use layerdiff_report::Gap;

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
    /// The taps that hold nothing but copies of judged columns, in any order, and padding.
    pub copies: Vec<TapId>,
    /// One for each wide tap that is judged in part, and has other columns than those.
    pub gaps: Vec<Gap>,
}

impl Dump<'_> {
    /// Looks at the taps `open`, and at the columns of the `sources` that their `forms` leave out.
    pub fn rest(&self, sources: &Sources, forms: &Forms, open: &[TapId]) -> Rest {
        let mut used = BTreeMap::<TapId, BTreeSet<usize>>::new();
        for (id, &tap) in sources {
            match forms.get(id).and_then(|form| form.columns.as_deref()) {
                Some(columns) => used.entry(tap).or_default().extend(columns),
                None => used.entry(tap).or_default().extend(0..self.taps[tap].width),
            }
        }
        let mut all =
            Vec::from_iter(used.keys().copied().filter(|tap| used[tap].len() < self.taps[*tap].width));
        all.extend(open.iter().filter(|tap| !used.contains_key(tap)));
        if all.is_empty() {
            return Rest::default();
        }
        let hashes = parallel::map(&used, |(&tap, used)| {
            let columns = columns_of(&self.taps[tap]);
            Vec::from_iter(used.iter().map(|&column| columns[column].hash))
        });
        let (judged, mut rest) = (HashSet::<u64>::from_iter(hashes.into_iter().flatten()), Rest::default());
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
                    rest.copies.push(id)
                }
                _ => {}
            }
        }
        rest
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
