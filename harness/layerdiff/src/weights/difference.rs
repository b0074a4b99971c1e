//! Tells one tensor's quantization noise from a mistake in its conversion.

use layerdiff_core::{Encoding, Precision, Weight};
use layerdiff_cpu::parallel;
use layerdiff_report::Cause;
use layerdiff_report::wording::number;
use layerdiff_trace::Distance;
use ndarray::{Array2, ArrayView1, ArrayView2, Axis, Zip, s};

use super::blocks;
use super::contents::ScaledWeight;

/// Unrelated or reordered weights are √2 apart, and even one bit a value keeps them closer than this.
const UNRELATED: f64 = 0.95;
/// Two bits a value leave less noise than this.
const MAX_NOISE: f64 = 0.6;
/// The most values that share a scale in the usual formats.
const GROUP: usize = 128;
/// The most rows and columns on which mistakes are tried. No head is longer.
const CORNER: usize = 512;

const ONE_ADDED: &str = "1 was added to the weights, as when 1 + w is applied twice";
const ONE_MISSING: &str = "the weights are 1 too small, as when 1 + w is never applied";
const OFF_BY_ONE: &str = "each zero point is off by one, as when gptq is taken for gptq_v2, or the reverse";
const PERMUTED: &str =
    "each head's rows are reordered for RoPE's other pairing, once too often or too seldom";

/// How a tensor differs by more than its format explains.
pub(super) struct Difference {
    pub text: String,
    pub causes: Vec<Cause>,
    /// The relative error, if the shapes agree.
    pub error: Option<f64>,
    /// Whether it is spread as quantization noise is, and no larger than that of two bits.
    pub is_noise: bool,
    /// Whether a careless quantizer could leave that much.
    pub is_possible: bool,
    /// Whether a positive factor for each row and for each column explains it.
    pub is_rescaled: bool,
}

/// The relative error that storing a matrix explains.
#[derive(Clone, Copy, Default)]
pub(super) struct FormatNoise {
    /// That of a dense type.
    rounding: f64,
    /// Half a step of a quantized format, as a share of the largest value of a group.
    half_step: f64,
    /// The columns that share a scale, if any do.
    group: Option<usize>,
    /// The RMS of the steps between codes, if so many values share a scale that the largest of 128 says little about it.
    step: f64,
}

impl FormatNoise {
    /// The sum for two matrices.
    pub fn of(matrices: [&ScaledWeight; 2]) -> Self {
        let [a, b] = matrices.map(|matrix| {
            let noises = Vec::from_iter(matrix.weight.sources().iter().map(Self::of_format));
            noises.into_iter().max_by(|a, b| a.most().total_cmp(&b.most())).unwrap_or_default()
        });
        let (rounding, half_step) = (a.rounding + b.rounding, a.half_step + b.half_step);
        Self { rounding, half_step, group: a.group.max(b.group), step: a.step + b.step }
    }

    pub fn of_type(precision: Precision) -> Self {
        Self { rounding: 2.0 * precision.unit_roundoff(), ..Self::default() }
    }

    fn of_format(weight: &Weight) -> Self {
        let (bits, group) =
            match weight.row_range(0, if weight.is_transposed() { 1 } else { weight.rows() }).encoding() {
                Encoding::Dense(precision, _) => return Self::of_type(*precision),
                Encoding::Affine(affine) => (affine.bits as f64, Some(affine.group)),
                Encoding::Ggml(format, _) => (format.kind().bits(), Some(format.kind().block_values)),
                Encoding::Microscaled(packed) if packed.mode.bits() == 4 => (4.0, Some(packed.mode.group())),
                // E4M3 has three bits of fraction, whatever its range.
                Encoding::Microscaled(packed) => (6.0, Some(packed.mode.group())),
                Encoding::Fp8(_) => (6.0, None),
                Encoding::Nvfp4(_) => (4.0, Some(16)),
                Encoding::Bnb4(packed) => (4.0, Some(packed.block)),
                Encoding::Integers(packed) => {
                    let is_short = packed.group <= GROUP && packed.group < packed.columns;
                    let scales = (0..weight.rows())
                        .flat_map(|row| (0..packed.groups()).map(move |group| (row, group)));
                    let squares = scales.map(|(row, group)| f64::from(packed.scale(row, group)).powi(2));
                    let step = if is_short {
                        0.0
                    } else {
                        (squares.sum::<f64>() / (weight.rows() * packed.groups()) as f64).sqrt()
                    };
                    let group = (is_short && packed.group_indices.is_none()).then_some(packed.group);
                    return Self { rounding: 0.0, half_step: (-(packed.bits as f64)).exp2(), group, step };
                }
            };
        Self { half_step: (-bits).exp2(), group, ..Self::default() }
    }

    /// The same for a matrix in which the largest values of 128 have this RMS.
    fn with_peak(self, peak: f64) -> Self {
        Self { half_step: self.half_step.max(self.step / 2.0 / peak), ..self }
    }

    /// A group's largest value is at most this many times its RMS.
    fn most(self) -> f64 {
        self.rounding + (GROUP as f64).sqrt() * self.half_step
    }

    /// Where the groups' largest values are `peak` times the RMS. Rounding to the nearest step leaves 0.58 half steps.
    fn usual(self, peak: f64) -> f64 {
        self.rounding + 1.5 * peak * self.half_step
    }
}

/// PairSums over the values `a` of one matrix and `b` of the other.
#[derive(Clone, Copy, Default)]
struct PairSums {
    /// Of `b` from `a`.
    distance: Distance,
    /// Σab.
    products: f64,
    /// Σa², if each value were the largest of its group.
    peaks: f64,
}

impl PairSums {
    fn of(a: ArrayView1<f32>, b: ArrayView1<f32>) -> Self {
        let peak = |group: ArrayView1<f32>| {
            f64::from(group.fold(0.0, |most, a| a.abs().max(most))).powi(2) * group.len() as f64
        };
        let peaks = Self { peaks: a.axis_chunks_iter(Axis(0), GROUP).map(peak).sum(), ..Self::default() };
        Zip::from(a).and(b).fold(peaks, |sums, &a, &b| {
            let (a, b) = (f64::from(a), f64::from(b));
            sums.plus(Self { distance: Distance::of_value(b, a), products: a * b, peaks: 0.0 })
        })
    }

    fn by_row(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Vec<Self> {
        a.outer_iter().zip(b.outer_iter()).map(|(a, b)| Self::of(a, b)).collect()
    }

    /// The sums of each `group` of columns over all rows.
    fn by_columns(a: ArrayView2<f32>, b: ArrayView2<f32>, group: usize) -> Vec<Self> {
        let groups = a.axis_chunks_iter(Axis(1), group).zip(b.axis_chunks_iter(Axis(1), group));
        groups.map(|(a, b)| Self::total(&Self::by_row(a, b))).collect()
    }

    fn plus(self, other: Self) -> Self {
        let (products, peaks) = (self.products + other.products, self.peaks + other.peaks);
        Self { distance: self.distance + other.distance, products, peaks }
    }

    fn total(rows: &[Self]) -> Self {
        rows.iter().copied().fold(Self::default(), Self::plus)
    }

    /// Infinite if a value is NaN.
    fn relative_error(self) -> f64 {
        self.distance.relative().min(f64::INFINITY)
    }

    /// Σa².
    fn size(self) -> f64 {
        self.distance.squared_size
    }
}

/// The relative difference if `noise` explains it.
pub(super) fn difference(a: &ScaledWeight, b: &ScaledWeight, noise: FormatNoise) -> Result<f64, Difference> {
    let shape = |matrix: &ScaledWeight| [matrix.weight.rows(), matrix.weight.columns()];
    let fault = |text, noise: FormatNoise| {
        let (causes, is_rescaled) = (causes(a, b, noise.most().min(UNRELATED)), is_rescaled(a, b, noise));
        Difference { text, causes, error: None, is_noise: false, is_possible: false, is_rescaled }
    };
    if shape(a) != shape(b) {
        return Err(fault(format!("its shape {:?} became {:?}", shape(a), shape(b)), noise));
    }
    let (left, right) = (blocks(&a.weight), blocks(&b.weight));
    let of_block = |block: usize| {
        let first = block * left[0].rows();
        let (a, b) = (a.values(&left[block], first), b.values(&right[block], first));
        let columns = noise.group.map(|group| PairSums::by_columns(a.view(), b.view(), group));
        (PairSums::by_row(a.view(), b.view()), columns.unwrap_or_default())
    };
    let (mut rows, mut columns) = (Vec::new(), Vec::new());
    for (own_rows, own_columns) in parallel::map(0..left.len(), of_block) {
        rows.extend(own_rows);
        columns.resize(own_columns.len(), PairSums::default());
        columns.iter_mut().zip(own_columns).for_each(|(all, own)| *all = all.plus(own));
    }
    let total = PairSums::total(&rows);
    let noise = noise.with_peak((total.peaks / (rows.len() * a.weight.columns()) as f64).sqrt());
    let (error, slope) = (total.relative_error(), total.products / total.size());
    let (limit, fault) =
        (noise.most().min(UNRELATED), |text| Difference { error: Some(error), ..fault(text, noise) });
    // Clipping shrinks values, but by less than the noise that it adds.
    let scatter = (error * error - (slope - 1.0).powi(2)).max(0.0).sqrt();
    let is_scaled = rows.len() * a.weight.columns() >= 64
        && (slope - 1.0).abs() > 1.5 * scatter + Precision::Bf16.unit_roundoff();
    // A faint row may drown in the noise of the scale that it shares.
    let matters = |part: &PairSums, parts: usize| part.size() * 4.0 * parts as f64 > total.size();
    let is_wrong =
        |row: &PairSums| matters(row, rows.len()) && row.relative_error() > UNRELATED.max(3.0 * error);
    if error > limit || is_scaled {
        let mut fault = fault(format!("differs by {:.2}%, which its format does not explain", 100.0 * error));
        if fault.causes.is_empty() && is_scaled && scatter < limit.min(slope.abs() / 2.0) {
            let cause = Cause::new("scaled", format!("multiplied by {}", number(slope)));
            fault.causes.push(Cause { value: Some(slope), ..cause });
        }
        let is_even = !is_scaled && error < MAX_NOISE && !rows.iter().any(is_wrong);
        return Err(Difference { is_noise: is_even && fault.causes.is_empty(), ..fault });
    }
    if let Some(first) = rows.iter().position(is_wrong) {
        let count = rows.iter().filter(|row| is_wrong(row)).count();
        return Err(fault(format!("rows that hold other values: {count}, from row {first}")));
    }
    let groups = columns.iter().filter(|group| matters(group, columns.len()));
    let mut parts = [(&total, "")].into_iter().chain(groups.map(|group| (group, " in one group of columns")));
    let is_noisy = |part: &PairSums| part.relative_error() > noise.usual((part.peaks / part.size()).sqrt());
    let Some((part, place)) = parts.find(|(part, _)| is_noisy(part)) else { return Ok(error) };
    let percent = 100.0 * part.relative_error();
    let fault =
        fault(format!("differs by {percent:.2}%{place}, which is far more than its format usually leaves"));
    Err(Difference { is_possible: fault.causes.is_empty(), ..fault })
}

fn corner(matrix: &ScaledWeight) -> Array2<f32> {
    let rows = matrix.values(&matrix.weight.row_range(0, matrix.weight.rows().min(CORNER)), 0);
    rows.slice_move(s![.., ..matrix.weight.columns().min(CORNER)])
}

/// Whether a corner of `b` is that of `a` with a positive factor on each row and each column, and the usual noise.
fn is_rescaled(a: &ScaledWeight, b: &ScaledWeight, noise: FormatNoise) -> bool {
    let (mut made, b) = (corner(a), corner(b));
    if made.dim() != b.dim() {
        return false;
    }
    // Least squares, for the columns and the rows in turn.
    for axis in [0, 1, 0, 1, 0].map(Axis) {
        let factors = (&made * &b).sum_axis(axis) / made.pow2().sum_axis(axis);
        made *= &factors.mapv(|factor| factor.max(0.0)).insert_axis(axis);
    }
    let sums = PairSums::total(&PairSums::by_row(b.view(), made.view()));
    sums.relative_error() <= noise.usual((sums.peaks / sums.size()).sqrt()).min(MAX_NOISE)
}

/// The step between two codes at each place of a corner, if the matrix holds integers.
fn steps(matrix: &ScaledWeight, shape: (usize, usize)) -> Option<Array2<f32>> {
    let block = matrix.weight.row_range(0, shape.0.min(matrix.weight.rows()));
    let Encoding::Integers(packed) = block.encoding() else { return None };
    let step = |(row, column)| packed.scale(row, packed.group_of(column));
    (shape.0 <= block.rows() && shape.1 <= block.columns()).then(|| Array2::from_shape_fn(shape, step))
}

/// The known mistakes that turn a corner of the `first` matrix into that of the `second`.
fn causes(first: &ScaledWeight, second: &ScaledWeight, limit: f64) -> Vec<Cause> {
    let (a, b) = (corner(first), corner(second));
    let fits = |made: Array2<f32>, b: ArrayView2<f32>| {
        let error = |from: &Array2<f32>| PairSums::total(&PairSums::by_row(from.view(), b)).relative_error();
        let is_nearer = || a.ncols() != b.ncols() || error(&made) < error(&a) / 1.5;
        made.dim() == b.dim() && error(&made) <= limit && is_nearer()
    };
    let is_permuted = |head: usize| {
        let interleaved = Vec::from_iter((0..head).map(|row| row % 2 * head / 2 + row / 2));
        let split = Vec::from_iter((0..head).map(|row| row % (head / 2) * 2 + row / (head / 2)));
        [interleaved, split].iter().any(|order| fits(a.select(Axis(0), order), b.slice(s![..head, ..])))
    };
    let steps = steps(second, a.dim()).or_else(|| steps(first, a.dim()));
    let is_off_by_one = steps.is_some_and(|steps| fits(&a + &steps, b.view()) || fits(&a - &steps, b.view()));
    let known = [
        (is_off_by_one, "zero-point-off-by-one", OFF_BY_ONE),
        (fits(a.t().to_owned(), b.view()), "transposed", "the matrix is transposed"),
        (fits(&a + 1.0, b.view()), "norm-one-added", ONE_ADDED),
        (fits(&a - 1.0, b.view()), "norm-one-missing", ONE_MISSING),
        ((4..=a.nrows().min(b.nrows())).step_by(2).any(is_permuted), "qk-permutation", PERMUTED),
    ];
    known.into_iter().filter(|(fits, ..)| *fits).map(|(_, id, text)| Cause::new(id, text)).collect()
}
