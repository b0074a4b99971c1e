//! One token times a matrix. The weights go from their decoder into the sums without being stored, and the sums have
//! the order of the tuned matmul.

use layerdiff_core::Weight;

use super::decode::blocks::{BlockDecoder, WithDecoder, with_decoder};
use super::level::{SimdLevel, WithLevel, dispatch, is_fallback};
use crate::parallel;

/// Weight rows whose sums run side by side, as each sum waits for its own last term.
const ROWS: usize = 4;
/// The fewest weights that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 16;

/// Fills `y` with `W · x`, and says whether it did. That takes one [`BlockDecoder`] for all rows, and vector instructions.
pub(super) fn matvec(weight: &Weight, x: &[f32], y: &mut [f32]) -> bool {
    let [source] = weight.sources() else { return false };
    !is_fallback() && with_decoder(source, Matvec { weight, first_row: 0, x, y })
}

/// The product for as many rows as `y` has, from `first_row` on.
struct Matvec<'a> {
    weight: &'a Weight,
    first_row: usize,
    x: &'a [f32],
    y: &'a mut [f32],
}

impl Matvec<'_> {
    /// Runs `work` on parts of the rows, on all cores.
    fn split(self, work: &(dyn Fn(Matvec) + Sync)) {
        let Self { weight, x, y, .. } = self;
        // A few long tasks for each thread, as the start of each is not prefetched.
        let share = y.len().div_ceil(4 * rayon::current_num_threads());
        let rows = TASK_VALUES.div_ceil(x.len()).max(share).next_multiple_of(ROWS);
        let tasks = (0..).step_by(rows).zip(y.chunks_mut(rows));
        parallel::for_each(tasks, |(first_row, y)| work(Matvec { weight, first_row, x, y }));
    }
}

impl WithDecoder for Matvec<'_> {
    fn with(self, decoder: impl BlockDecoder) {
        self.split(&|part| dispatch((part, decoder)));
    }
}

impl<D: BlockDecoder> WithLevel for (Matvec<'_>, D) {
    #[inline(always)]
    fn with<S: SimdLevel>(self, simd: S) {
        if S::IS_FALLBACK {
            unreachable!("`matvec` checked, so that the loop below is not compiled for this level");
        }
        let (Matvec { weight, first_row, x, y }, decoder) = self;
        let (blocks, x) = (x.len() / D::VALUES, S::as_simd_f32s(x).0);
        let vectors = D::VALUES / S::F32_LANES;
        // Each sum walks its own quarter of the rows, so that memory is read in long runs.
        let (count, share) = (y.len(), y.len().div_ceil(ROWS));
        for first in 0..share {
            let mut sums = [simd.splat_f32s(0.0); ROWS];
            let row = |index: usize| (first + index * share).min(count - 1);
            let mut starts = [0; ROWS];
            for (index, start) in starts.iter_mut().enumerate() {
                *start = weight.place_of(first_row + row(index)).1 * blocks;
            }
            decoder.rows(
                simd,
                (starts, blocks),
                #[inline(always)]
                |at, w| {
                    let x = x[at.block * vectors..][..vectors][at.vector];
                    sums[at.row] = simd.mul_add_e_f32s(x, w, sums[at.row]);
                },
            );
            for (index, sum) in simd.four_sums(sums).into_iter().enumerate() {
                y[row(index)] = sum;
            }
        }
    }
}
