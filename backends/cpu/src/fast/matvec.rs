//! One token times a [streamed](crate::fast::decode::streamed) matrix, summed in the order of the tuned matmul.

use layerdiff_core::Weight;
use rayon::prelude::*;

use crate::fast::decode::streamed::{Stream, WithStream, stream};
use crate::fast::widen::{Widen, WithWiden, dispatch};

/// Weight rows whose sums run side by side, as each sum waits for its own last term.
const ROWS: usize = 4;
/// The fewest weights that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 16;

/// Fills `y` with `W · x`, if the format of `weight` is streamed, and says whether it is.
pub(crate) fn matvec(weight: &Weight, x: &[f32], y: &mut [f32]) -> bool {
    matches!(weight.sources(), [source] if stream(source, Whole { weight, x, y }))
}

struct Whole<'a> {
    weight: &'a Weight,
    x: &'a [f32],
    y: &'a mut [f32],
}

impl WithStream for Whole<'_> {
    fn with(self, stream: impl Stream) {
        let Self { weight, x, y } = self;
        // A few long tasks for each thread, as the start of each is not prefetched.
        let share = y.len().div_ceil(4 * rayon::current_num_threads());
        let rows = TASK_VALUES.div_ceil(x.len()).max(share).next_multiple_of(ROWS);
        let tasks = y.par_chunks_mut(rows).enumerate();
        tasks.for_each(|(task, y)| dispatch(Part { weight, stream, first_row: task * rows, x, y }));
    }
}

struct Part<'a, F> {
    weight: &'a Weight,
    /// Of its one source.
    stream: F,
    first_row: usize,
    x: &'a [f32],
    y: &'a mut [f32],
}

impl<F: Stream> WithWiden for Part<'_, F> {
    #[inline(always)]
    fn with<S: Widen>(self, simd: S) {
        let (blocks, x) = (self.x.len() / F::VALUES, S::as_simd_f32s(self.x).0);
        // Each sum walks its own quarter of the rows, so that memory is read in long runs.
        let (count, share) = (self.y.len(), self.y.len().div_ceil(ROWS));
        for first in 0..share {
            let mut sums = [simd.splat_f32s(0.0); ROWS];
            let row = |index: usize| (first + index * share).min(count - 1);
            let mut starts = [0; ROWS];
            for (index, start) in starts.iter_mut().enumerate() {
                *start = self.weight.place_of(self.first_row + row(index)).1 * blocks;
            }
            for (block, x) in x.chunks_exact(F::VALUES / S::F32_LANES).enumerate() {
                macro_rules! add {
                    ($($index:literal)*) => {$(
                        self.stream.block(
                            simd,
                            starts[$index] + block,
                            #[inline(always)]
                            |vector, w| sums[$index] = simd.mul_add_e_f32s(x[vector], w, sums[$index]),
                        );
                    )*};
                }
                add!(0 1 2 3);
            }
            for (index, sum) in simd.four_sums(sums).into_iter().enumerate() {
                self.y[row(index)] = sum;
            }
        }
    }
}
