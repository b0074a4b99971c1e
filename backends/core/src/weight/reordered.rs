//! A matrix whose rows a file holds in another order, or in several tensors. They stay where they are.

use std::sync::{Arc, OnceLock};

use super::{Encoding, Storage, Weight, WeightError};
use crate::Precision;

#[derive(Clone, Debug)]
pub(super) struct Reordered {
    sources: Arc<[Weight]>,
    /// The source and the row in it, for each row of the whole matrix.
    places: Arc<[(usize, usize)]>,
    /// The place of this block's first row.
    first: usize,
    /// Belongs to this handle alone, so that the copy of a block goes when the block does.
    copy: OnceLock<Encoding>,
}

impl Reordered {
    pub fn skipping(&self, rows: usize) -> Self {
        Self { first: self.first + rows, copy: OnceLock::new(), ..self.clone() }
    }

    fn place(&self, row: usize) -> (usize, usize) {
        self.places[self.first + row]
    }

    /// The first `rows` rows in their order: still packed, unless the sources differ in format.
    pub fn encoding(&self, rows: usize) -> &Encoding {
        self.copy.get_or_init(|| {
            let rows = (0..rows).map(|row| self.place(row));
            let rows = Vec::from_iter(rows.map(|(source, row)| self.sources[source].row_range(row, 1)));
            let bytes =
                || rows.iter().filter_map(|row| whole_rows(row.encoding())).collect::<Vec<_>>().concat();
            let first = self.sources[0].encoding();
            if self.sources.iter().all(|source| can_join(first, source.encoding())) {
                return first.with_rows(|_| bytes().into());
            }
            let values = Vec::from_iter(rows.iter().flat_map(Weight::decode));
            Encoding::Dense(Precision::F32, Precision::F32.encode(&values).into())
        })
    }
}

/// The bytes of a format that keeps each row's scales within the row.
fn whole_rows(encoding: &Encoding) -> Option<&[u8]> {
    match encoding {
        Encoding::Dense(_, bytes) | Encoding::Ggml(_, bytes) => Some(bytes),
        _ => None,
    }
}

fn can_join(a: &Encoding, b: &Encoding) -> bool {
    match (a, b) {
        (Encoding::Dense(a, _), Encoding::Dense(b, _)) => a == b,
        (Encoding::Ggml(a, _), Encoding::Ggml(b, _)) => a == b,
        _ => false,
    }
}

impl Weight {
    /// A matrix whose row `i` is row `order[i]` of the `sources`, laid one below the other. Nothing is copied.
    pub fn reordered(sources: &[Self], order: &[usize]) -> Result<Self, WeightError> {
        let (name, columns) =
            sources.first().map_or(("".into(), 0), |first| (first.name.clone(), first.columns));
        let rows = sources
            .iter()
            .enumerate()
            .flat_map(|(index, source)| (0..source.rows).map(move |row| (index, row)));
        let stacked = Vec::from_iter(rows);
        let places: Option<Arc<[_]>> = order.iter().map(|&row| stacked.get(row).copied()).collect();
        let is_stored =
            |source: &Self| source.columns == columns && matches!(source.storage, Storage::Stored(_));
        let Some(places) = places.filter(|places| !places.is_empty() && sources.iter().all(is_stored)) else {
            return Err(WeightError {
                name: name.to_string(),
                problem: "its parts do not fit together".to_owned(),
            });
        };
        let reordered = Reordered { sources: sources.into(), places, first: 0, copy: OnceLock::new() };
        Ok(Self { name, rows: order.len(), columns, storage: Storage::Reordered(reordered) })
    }

    /// The matrices, as they are stored, that hold its rows: itself, unless it is [`reordered`](Self::reordered).
    pub fn sources(&self) -> &[Self] {
        match &self.storage {
            Storage::Stored(_) => std::slice::from_ref(self),
            Storage::Reordered(reordered) => &reordered.sources,
        }
    }

    /// Which of the [`sources`](Self::sources) holds `row`, and as which of its own rows.
    #[inline]
    pub fn place_of(&self, row: usize) -> (usize, usize) {
        match &self.storage {
            Storage::Stored(_) => (0, row),
            Storage::Reordered(reordered) => reordered.place(row),
        }
    }
}
