//! Integer codes with a zero point and a scale for each group, as GPTQ, AWQ and compressed-tensors store them.

use bytes::Bytes;
use strum::{IntoStaticStr, VariantArray};

use super::decode::numbers::{float, word32};
use crate::Precision;

/// Where the codes, the zero points and the scales of [`Integers`] lie.
///
/// Packed numbers fill 32-bit words from their low bits on. Those of 3 bits straddle words, and the last word may be
/// padded. [`Integers::shapes`] gives the shape of each tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum IntegerLayout {
    /// As `GptqV2`, with each zero point stored as one less than it is.
    ///
    /// GPTQModel subtracts those ones from whole words, so a zero point of 0 borrows from the next. With 3 bits, each
    /// wraps around on its own.
    Gptq,
    /// All tensors are transposed. A word of codes holds neighbouring columns, and one of zero points neighbouring rows.
    GptqV2,
    /// All tensors are transposed. A word of codes or of zero points holds eight rows, in the order 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
    /// compressed-tensors' `pack-quantized`. A word of codes holds neighbouring columns, and one of zero points
    /// neighbouring rows.
    Packed,
    /// Each code and each zero point is a signed byte.
    Signed,
}

impl IntegerLayout {
    /// Every layout.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// Such as `gptq_v2`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The supported code widths.
    pub fn bits(self) -> &'static [usize] {
        if self == Self::Awq { &[4] } else { &[2, 3, 4, 8] }
    }

    /// Whether its tensors are stored as `[inputs, outputs]`.
    pub fn is_transposed(self) -> bool {
        matches!(self, Self::Gptq | Self::GptqV2 | Self::Awq)
    }
}

/// value = (code − zero point) · scale.
///
/// A row of a transposed layout is spread over all of its bytes, so a part of a matrix keeps the tensors of the whole and
/// says where it starts. [`Weight::trimmed`](super::Weight::trimmed) gives tensors that hold nothing else.
#[derive(Clone)]
pub struct Integers {
    /// How the tensors are arranged.
    pub layout: IntegerLayout,
    /// Bits in a code, one of the layout's [`bits`](IntegerLayout::bits). A signed code takes a byte all the same.
    pub bits: usize,
    /// Values of a row that share a zero point and a scale. The last group may be shorter.
    pub group: usize,
    /// The rows that the tensors hold.
    pub stored_rows: usize,
    /// Which of those is this matrix's first.
    pub first_row: usize,
    /// Values in a row.
    pub columns: usize,
    /// One for each value.
    pub codes: Bytes,
    /// One for each group. Without them, every zero point is the middle of the range of codes.
    pub zero_points: Option<Bytes>,
    /// One for each group.
    pub scales: Bytes,
    /// The type of the scales.
    pub precision: Precision,
    /// The group of each column as a 32-bit integer, which checkpoints call `g_idx`. Without it, groups are consecutive.
    pub group_indices: Option<Bytes>,
}

/// Where one packed number lies: it is number `index` of a sequence that starts at byte `start`, and whose words are
/// `stride` bytes apart.
#[derive(Clone, Copy)]
struct Place {
    start: usize,
    stride: usize,
    index: usize,
}

impl Place {
    /// The bytes that hold its lowest and its highest bit, and where it starts in the first.
    #[inline]
    fn bytes(self, bits: usize) -> ([usize; 2], usize) {
        let byte = |bit: usize| self.start + bit / 32 * self.stride + bit % 32 / 8;
        let first = self.index * bits;
        ([byte(first), byte(first + bits - 1)], first % 8)
    }

    #[inline]
    fn read(self, bytes: &[u8], bits: usize) -> u8 {
        let ([low, high], shift) = self.bytes(bits);
        (u16::from_le_bytes([bytes[low], bytes[high]]) >> shift & ((1 << bits) - 1)) as u8
    }

    /// The number's bits must still be clear.
    fn write(self, bytes: &mut [u8], bits: usize, number: i32) {
        let ([low, high], shift) = self.bytes(bits);
        let pair = ((number & ((1 << bits) - 1)) << shift).to_le_bytes();
        bytes[low] |= pair[0];
        bytes[high] |= pair[1];
    }
}

impl Integers {
    /// A whole matrix with no tensors yet, and with f16 scales.
    pub fn empty(layout: IntegerLayout, bits: usize, group: usize, [rows, columns]: [usize; 2]) -> Self {
        Self {
            layout,
            bits,
            group: group.min(columns),
            stored_rows: rows,
            first_row: 0,
            columns,
            codes: Bytes::new(),
            zero_points: None,
            scales: Bytes::new(),
            precision: Precision::F16,
            group_indices: None,
        }
    }

    /// Groups in a row.
    pub fn groups(&self) -> usize {
        self.columns.div_ceil(self.group)
    }

    /// The bits that a code or a zero point takes up.
    pub fn stored_bits(&self) -> usize {
        if self.layout == IntegerLayout::Signed { 8 } else { self.bits }
    }

    /// The shapes of the codes, the zero points and the scales. The first two count words, or signed bytes.
    pub fn shapes(&self) -> [[usize; 2]; 3] {
        let (rows, columns, groups) = (self.stored_rows, self.columns, self.groups());
        let (row_words, column_words) = (self.words(rows), self.words(columns));
        match self.layout {
            IntegerLayout::Gptq | IntegerLayout::GptqV2 => {
                [[column_words, rows], [groups, row_words], [groups, rows]]
            }
            IntegerLayout::Awq => [[columns, row_words], [groups, row_words], [groups, rows]],
            IntegerLayout::Packed => [[rows, column_words], [row_words, groups], [rows, groups]],
            IntegerLayout::Signed => [[rows, columns], [rows, groups], [rows, groups]],
        }
    }

    /// The bytes that the codes, the zero points and the scales take.
    pub fn lengths(&self) -> [usize; 3] {
        let size = if self.layout == IntegerLayout::Signed { 1 } else { 4 };
        let [codes, zero_points, scales] = self.shapes().map(|[down, across]| down * across);
        [codes * size, zero_points * size, scales * self.precision.size()]
    }

    /// The group that a column belongs to.
    #[inline]
    pub fn group_of(&self, column: usize) -> usize {
        self.group_indices.as_ref().map_or(column / self.group, |indices| word32(indices, column) as usize)
    }

    /// The code of one value. Here and below, rows count from this matrix's first.
    #[inline]
    pub fn code(&self, row: usize, column: usize) -> i32 {
        self.as_integer(self.code_place(row, column).read(&self.codes, self.stored_bits()))
    }

    /// The code that stands for 0 in one group.
    pub fn zero_point(&self, row: usize, group: usize) -> i32 {
        let Some(stored) = &self.zero_points else { return self.midpoint() };
        let (place, bits) = (self.zero_point_place(row, group), self.stored_bits());
        match self.layout {
            IntegerLayout::Gptq if bits == 3 => (i32::from(place.read(stored, bits)) + 1) % 8,
            IntegerLayout::Gptq => {
                let word =
                    word32(stored, place.start / 4 + place.index * bits / 32).wrapping_add(self.ones());
                (word >> (place.index * bits % 32) & ((1 << bits) - 1)).cast_signed()
            }
            _ => self.as_integer(place.read(stored, bits)),
        }
    }

    /// The middle of the range of codes.
    pub fn midpoint(&self) -> i32 {
        if self.layout == IntegerLayout::Signed { 0 } else { 1 << (self.bits - 1) }
    }

    /// The scale of one group.
    pub fn scale(&self, row: usize, group: usize) -> f32 {
        float(self.precision, &self.scales, self.scale_index(row, group))
    }

    /// These settings with new tensors of `rows` rows, made from the `code` of each row and column, and the
    /// `zero_point` and `scale` of each row and group. There are zero points only if `self` has some.
    #[must_use]
    pub fn packing(
        &self,
        rows: usize,
        code: impl Fn(usize, usize) -> i32,
        zero_point: impl Fn(usize, usize) -> i32,
        scale: impl Fn(usize, usize) -> f32,
    ) -> Self {
        let (new, bits) = (Self { stored_rows: rows, first_row: 0, ..self.clone() }, self.stored_bits());
        let [mut codes, mut zero_points, _] = new.lengths().map(|length| vec![0; length]);
        let mut scales = vec![0.0; rows * new.groups()];
        let is_less_one = self.layout == IntegerLayout::Gptq;
        for row in 0..rows {
            for column in 0..self.columns {
                new.code_place(row, column).write(&mut codes, bits, code(row, column));
            }
            for group in 0..new.groups() {
                let stored = zero_point(row, group) - i32::from(is_less_one && bits == 3);
                new.zero_point_place(row, group).write(&mut zero_points, bits, stored);
                scales[new.scale_index(row, group)] = scale(row, group);
            }
        }
        if is_less_one && bits != 3 {
            for word in zero_points.as_chunks_mut().0 {
                *word = u32::from_le_bytes(*word).wrapping_sub(self.ones()).to_le_bytes();
            }
        }
        let zero_points = self.zero_points.is_some().then(|| zero_points.into());
        Self { codes: codes.into(), zero_points, scales: self.precision.encode(&scales).into(), ..new }
    }

    /// A copy whose row `i` is row `rows[i]`.
    pub(super) fn gather(&self, rows: &[usize]) -> Self {
        self.packing(
            rows.len(),
            |row, column| self.code(rows[row], column),
            |row, group| self.zero_point(rows[row], group),
            |row, group| self.scale(rows[row], group),
        )
    }

    /// Checks all but the lengths of the codes, the zero points and the scales, which can be computed once this passes.
    pub(super) fn check_settings(&self, rows: usize, columns: usize) -> Result<(), String> {
        let Self { layout, bits, group, stored_rows, first_row, .. } = *self;
        if !layout.bits().contains(&bits) || group == 0 {
            return Err(format!(
                "{bits} bits in groups of {group} is not supported; use {:?} bits",
                layout.bits()
            ));
        }
        let is_within = first_row.checked_add(rows).is_some_and(|end| end <= stored_rows);
        if !is_within || self.columns != columns || stored_rows.saturating_mul(columns) >= usize::MAX / 32 {
            let stored = format!("{stored_rows} by {}", self.columns);
            return Err(format!(
                "{rows} by {columns} values from row {first_row} on do not lie in the {stored} stored"
            ));
        }
        match &self.group_indices {
            Some(indices) if indices.len() != 4 * columns => Err(format!("it needs {columns} group indices")),
            Some(_) if (0..columns).any(|column| self.group_of(column) >= self.groups()) => {
                Err(format!("its group indices name a group that is not among its {}", self.groups()))
            }
            _ => Ok(()),
        }
    }

    /// The words that `count` packed numbers take.
    #[inline]
    fn words(&self, count: usize) -> usize {
        (count * self.bits).div_ceil(32)
    }

    /// A word in which every packed number is 1.
    fn ones(&self) -> u32 {
        u32::MAX / ((1 << self.bits) - 1)
    }

    #[inline]
    fn as_integer(&self, stored: u8) -> i32 {
        if self.layout == IntegerLayout::Signed { stored.cast_signed().into() } else { stored.into() }
    }

    #[inline]
    fn code_place(&self, row: usize, column: usize) -> Place {
        let (row, index) = (self.first_row + row, column);
        match self.layout {
            IntegerLayout::Gptq | IntegerLayout::GptqV2 => {
                Place { start: 4 * row, stride: 4 * self.stored_rows, index }
            }
            IntegerLayout::Awq => self.across_rows(row, column),
            IntegerLayout::Packed => Place { start: 4 * row * self.words(self.columns), stride: 4, index },
            IntegerLayout::Signed => Place { start: row * self.columns, stride: 4, index },
        }
    }

    fn zero_point_place(&self, row: usize, group: usize) -> Place {
        let row = self.first_row + row;
        match self.layout {
            IntegerLayout::Gptq | IntegerLayout::GptqV2 | IntegerLayout::Awq => self.across_rows(row, group),
            IntegerLayout::Packed => Place { start: 4 * group, stride: 4 * self.groups(), index: row },
            IntegerLayout::Signed => Place { start: row * self.groups(), stride: 4, index: group },
        }
    }

    /// The place of a stored row in one `line` of a tensor whose lines have a number for every row.
    #[inline]
    fn across_rows(&self, row: usize, line: usize) -> Place {
        const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
        let index = if self.layout == IntegerLayout::Awq { row / 8 * 8 + AWQ_PLACES[row % 8] } else { row };
        Place { start: 4 * line * self.words(self.stored_rows), stride: 4, index }
    }

    fn scale_index(&self, row: usize, group: usize) -> usize {
        let row = self.first_row + row;
        if self.layout.is_transposed() { group * self.stored_rows + row } else { row * self.groups() + group }
    }
}
