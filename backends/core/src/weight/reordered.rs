//! A matrix whose rows a file holds in another order, in several tensors or as columns. They stay where they are.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{Encoding, Storage, Weight, WeightError};
use crate::Precision;

#[derive(Clone, Debug)]
pub(super) struct Reordered {
    sources: Arc<[Weight]>,
    /// How each source gives its rows.
    parts: Arc<[Part]>,
    /// For each row of the whole matrix, which of the parts' rows it is. With none, they are in their order.
    order: Option<Arc<[usize]>>,
    /// The row of the whole matrix at which this block starts.
    first: usize,
    /// Whether any part is transposed.
    is_transposed: bool,
    /// Belongs to this handle alone, so that the copy of a block goes when the block does.
    copy: OnceLock<Box<Encoding>>,
}

#[derive(Clone, Copy, Debug)]
struct Part {
    /// The rows that this part and those above it give.
    end: usize,
    /// Whether its rows are the source's columns.
    is_transposed: bool,
}

impl Reordered {
    fn new(sources: Arc<[Weight]>, parts: Arc<[Part]>, order: Option<Arc<[usize]>>) -> Self {
        let is_transposed = parts.iter().any(|part| part.is_transposed);
        Self { sources, parts, order, first: 0, is_transposed, copy: OnceLock::new() }
    }

    pub fn skipping(&self, rows: usize) -> Self {
        Self {
            first: self.first + rows,
            ..Self::new(self.sources.clone(), self.parts.clone(), self.order.clone())
        }
    }

    /// Which of the parts' rows, counted through all of them, a row of this block is.
    fn stacked_row(&self, row: usize) -> usize {
        self.order.as_ref().map_or(self.first + row, |order| order[self.first + row])
    }

    fn stacked_rows(&self) -> usize {
        self.parts.last().map_or(0, |part| part.end)
    }

    /// Whether a block of this many rows has all rows of the parts, in their order.
    fn is_whole(&self, rows: usize) -> bool {
        self.order.is_none() && rows == self.stacked_rows()
    }

    #[inline]
    fn place(&self, row: usize) -> (usize, usize) {
        let row = self.stacked_row(row);
        let part = self.parts.partition_point(|part| part.end <= row);
        (part, row - part.checked_sub(1).map_or(0, |above| self.parts[above].end))
    }

    /// The first `rows` rows in their order: still packed, unless a source is transposed or they differ in format.
    pub fn encoding(&self, rows: usize) -> &Encoding {
        self.copy.get_or_init(|| Box::new(self.copy(rows)))
    }

    fn copy(&self, rows: usize) -> Encoding {
        let places = Vec::from_iter((0..rows).map(|row| self.place(row)));
        let runs = places.chunk_by(|a, b| a.0 == b.0);
        let runs = runs.map(|run| (run[0].0, Vec::from_iter(run.iter().map(|&(_, row)| row))));
        let first = self.sources[0].encoding();
        let are_alike = self.sources[1..].iter().all(|source| can_join(first, source.encoding()));
        if are_alike && !self.is_transposed {
            return joined(&Vec::from_iter(runs.map(|(part, rows)| self.sources[part].gather(&rows))));
        }
        let precision = match first {
            Encoding::Dense(precision, _) if are_alike => *precision,
            _ => Precision::F32,
        };
        let mut bytes = Vec::new();
        for (part, rows) in runs {
            let source = &self.sources[part];
            if !self.parts[part].is_transposed {
                bytes.extend_from_slice(&floats(&source.gather(&rows), precision));
            } else if precision.size() == 2 {
                append_columns::<2>(&floats(source, precision), source.columns, &rows, &mut bytes);
            } else {
                append_columns::<4>(&floats(source, precision), source.columns, &rows, &mut bytes);
            }
        }
        Encoding::Dense(precision, bytes.into())
    }
}

/// The values of a stored matrix, in a type that holds them exactly.
fn floats(weight: &Weight, precision: Precision) -> Bytes {
    match weight.encoding() {
        Encoding::Dense(own, bytes) if *own == precision => bytes.clone(),
        _ => precision.encode(&weight.decode()).into(),
    }
}

/// Appends the `columns` of a matrix of this `width`, one after the other. Each value takes `SIZE` bytes.
fn append_columns<const SIZE: usize>(matrix: &[u8], width: usize, columns: &[usize], out: &mut Vec<u8>) {
    /// Rows that are read side by side. With more, a width that is a power of two would evict them from the cache.
    const BAND: usize = 8;
    /// Columns that are written side by side.
    const GROUP: usize = 64;
    let (values, start) = (matrix.as_chunks::<SIZE>().0, out.len());
    let height = values.len() / width;
    out.resize(start + columns.len() * height * SIZE, 0);
    let out = out[start..].as_chunks_mut::<SIZE>().0;
    for (columns, out) in columns.chunks(GROUP).zip(out.chunks_mut(GROUP * height)) {
        for (band, values) in values.chunks(BAND * width).enumerate() {
            for (&column, out) in columns.iter().zip(out.chunks_mut(height)) {
                for (out, row) in out[band * BAND..].iter_mut().zip(values.chunks_exact(width)) {
                    *out = row[column];
                }
            }
        }
    }
}

/// Whether the rows of both can lie in one matrix as they are.
fn can_join(a: &Encoding, b: &Encoding) -> bool {
    match (a, b) {
        (Encoding::Dense(a, _), Encoding::Dense(b, _)) => a == b,
        (Encoding::Ggml(a, _), Encoding::Ggml(b, _)) => a == b,
        (Encoding::Microscaled(a), Encoding::Microscaled(b)) => a.mode == b.mode,
        (Encoding::Affine(a), Encoding::Affine(b)) => {
            (a.bits, a.group, a.precision) == (b.bits, b.group, b.precision)
        }
        _ => false,
    }
}

/// The rows of stored matrices that [can be joined](can_join), one below the other.
fn joined(blocks: &[Weight]) -> Encoding {
    if let [only] = blocks {
        return only.encoding().clone();
    }
    // A format visits its parts, such as codes and scales, in the same order every time.
    let parts_of = |block: &Weight| {
        let parts = RefCell::new(Vec::new());
        block.encoding().with_rows(|part| {
            parts.borrow_mut().push(part.clone());
            Bytes::new()
        });
        parts.into_inner().into_iter()
    };
    let all = RefCell::new(Vec::from_iter(blocks.iter().map(parts_of)));
    let next_parts = || Vec::from_iter(all.borrow_mut().iter_mut().filter_map(Iterator::next));
    blocks[0].encoding().with_rows(|_| next_parts().concat().into())
}

impl Weight {
    /// A matrix whose row `i` is row `order[i]` of the `sources`, laid one below the other. Nothing is copied.
    pub fn reordered(sources: &[Self], order: &[usize]) -> Result<Self, WeightError> {
        Self::joined(sources)?.picked(&order.into())
    }

    /// The `matrices`, one below the other. Nothing is copied.
    pub fn joined(matrices: &[Self]) -> Result<Self, WeightError> {
        let fits = |first: &&Self| matrices.iter().all(|matrix| matrix.columns == first.columns);
        let Some(first) = matrices.first().filter(fits) else { return Err(unfit(matrices.first())) };
        let all = Vec::from_iter(matrices.iter().map(|matrix| (matrix.rows, matrix.as_reordered())));
        let is_in_order = all.iter().all(|(rows, each)| each.is_whole(*rows));
        let (mut sources, mut parts, mut order, mut above) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (rows, each) in &all {
            sources.extend_from_slice(&each.sources);
            parts.extend(each.parts.iter().map(|part| Part { end: above + part.end, ..*part }));
            if !is_in_order {
                order.extend((0..*rows).map(|row| above + each.stacked_row(row)));
            }
            above += each.stacked_rows();
        }
        let rows = all.iter().map(|(rows, _)| rows).sum();
        let order = (!is_in_order).then(|| order.into());
        Ok(first.with_parts(rows, Reordered::new(sources.into(), parts.into(), order)))
    }

    /// A matrix whose row `i` is this one's row `rows[i]`. Nothing is copied, and matrices may share the list.
    pub fn picked(&self, rows: &Arc<[usize]>) -> Result<Self, WeightError> {
        if rows.is_empty() || rows.iter().any(|&row| row >= self.rows) {
            return Err(unfit(Some(self)));
        } else if rows.windows(2).all(|pair| pair[1] == pair[0] + 1) {
            return Ok(self.row_range(rows[0], rows.len()));
        }
        let whole = self.as_reordered();
        let order = match whole.is_whole(self.rows) {
            true => rows.clone(),
            false => rows.iter().map(|&row| whole.stacked_row(row)).collect(),
        };
        Ok(self.with_parts(rows.len(), Reordered::new(whole.sources, whole.parts, Some(order))))
    }

    /// The matrix whose rows are this one's columns. A stored matrix is not copied.
    pub fn transposed(&self) -> Self {
        let parts = [Part { end: self.columns, is_transposed: true }];
        let reordered = Reordered::new([self.to_stored()].into(), parts.into(), None);
        Self { columns: self.rows, ..self.with_parts(self.columns, reordered) }
    }

    /// Whether a file holds any of its rows as a column.
    #[inline]
    pub fn is_transposed(&self) -> bool {
        matches!(&self.storage, Storage::Reordered(reordered) if reordered.is_transposed)
    }

    /// The same matrix with each row in one piece: itself, or a copy if it [is transposed](Self::is_transposed).
    pub fn row_major(&self) -> Cow<'_, Self> {
        if self.is_transposed() { Cow::Owned(self.to_stored()) } else { Cow::Borrowed(self) }
    }

    /// The matrices, as they are stored, that hold its rows: itself, unless it is [`reordered`](Self::reordered).
    ///
    /// No stored matrix holds the rows of a transposed one. That is its own source, so ask its
    /// [`row_major`](Self::row_major) form, which does not leave a copy with this handle.
    pub fn sources(&self) -> &[Self] {
        match &self.storage {
            Storage::Reordered(reordered) if !reordered.is_transposed => &reordered.sources,
            _ => std::slice::from_ref(self),
        }
    }

    /// Which of the [`sources`](Self::sources) holds `row`, and as which of its own rows.
    #[inline]
    pub fn place_of(&self, row: usize) -> (usize, usize) {
        match &self.storage {
            Storage::Reordered(reordered) if !reordered.is_transposed => reordered.place(row),
            _ => (0, row),
        }
    }

    fn to_stored(&self) -> Self {
        let encoding = match &self.storage {
            Storage::Stored(encoding) => encoding.clone(),
            Storage::Reordered(reordered) => reordered.copy(self.rows),
        };
        Self { name: self.name.clone(), storage: Storage::Stored(encoding), ..*self }
    }

    fn as_reordered(&self) -> Reordered {
        match &self.storage {
            Storage::Reordered(reordered) => reordered.skipping(0),
            Storage::Stored(_) => {
                let parts = [Part { end: self.rows, is_transposed: false }];
                Reordered::new([self.clone()].into(), parts.into(), None)
            }
        }
    }

    fn with_parts(&self, rows: usize, reordered: Reordered) -> Self {
        Self { name: self.name.clone(), rows, columns: self.columns, storage: Storage::Reordered(reordered) }
    }
}

fn unfit(matrix: Option<&Weight>) -> WeightError {
    let name = matrix.map(Weight::name).unwrap_or_default().to_owned();
    WeightError { name, problem: "its parts do not fit together".to_owned() }
}
