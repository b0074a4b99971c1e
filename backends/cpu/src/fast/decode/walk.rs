//! The order in which a decoder goes through a few rows of blocks.

use crate::fast::level::SimdLevel;
use crate::fast::vector::{Floats, VectorAt};

/// The values of a row whose blocks get their factors in one pass, before any of them is decoded.
///
/// So no vector waits for its factors, and those lie in memory, from where copying one into all lanes is free.
pub(super) const STRETCH: usize = 1024;
/// The most values of one row before the next row's turn. A sum for each row then need not wait for its own last term.
const TURN: usize = 64;
/// How many bytes ahead of the decoder memory is prefetched. The processor's own prefetching stops at each page.
const AHEAD: usize = 2048;

/// Where a vector belongs.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Which of the rows that are decoded together.
    pub row: usize,
    /// Which block of that row.
    pub block: usize,
    /// Which vector of that block.
    pub vector: usize,
}

/// Passes each vector of `count` blocks from each of `firsts` on to `take`. A [`STRETCH`] has `BLOCKS` blocks.
///
/// `fill` is given consecutive blocks with the index of the first, and computes the factors that `decode` needs of each.
#[inline(always)]
pub(super) fn each_vector<
    S: SimdLevel,
    T: Copy + Default,
    const BYTES: usize,
    const VALUES: usize,
    const BLOCKS: usize,
    const ROWS: usize,
>(
    simd: S,
    (all, firsts, count): (&[[u8; BYTES]], [usize; ROWS], usize),
    fill: impl Fn(&[[u8; BYTES]], usize, &mut [T]),
    decode: impl Fn(&[u8; BYTES], &T, VectorAt<S>) -> Floats<S>,
    mut take: impl FnMut(Place, S::f32s),
) {
    const { assert!(ROWS <= 4) };
    let turn = VALUES.min(TURN);
    let turn_bytes = BYTES.div_ceil(VALUES / turn);
    let (mut stretches, mut factors) = ([&all[..0]; ROWS], [[T::default(); BLOCKS]; ROWS]);
    for start in (0..count).step_by(BLOCKS) {
        let length = BLOCKS.min(count - start);
        for (factors, first) in factors.iter_mut().zip(firsts) {
            fill(&all[first + start..][..length], first + start, &mut factors[..length]);
        }
        for row in 0..ROWS {
            stretches[row] = &all[firsts[row] + start..][..length];
        }
        for at in 0..length {
            for outer in 0..VALUES / turn {
                // The rows are written out, so that what `take` keeps for each can stay in a register.
                macro_rules! rows {
                    ($($row:literal)*) => {$(
                        if const { $row < ROWS } {
                            let row = $row % ROWS;
                            let bytes = &stretches[row][at];
                            for line in 0..turn_bytes.div_ceil(64) {
                                simd.prefetch(bytes.as_ptr().wrapping_add(AHEAD + outer * turn_bytes + 64 * line));
                            }
                            // This loop is short enough to be unrolled, which folds its indices.
                            for inner in 0..turn / S::F32_LANES {
                                let index = outer * turn + inner * S::F32_LANES;
                                let values = decode(bytes, &factors[row][at], VectorAt { simd, index });
                                take(Place { row, block: start + at, vector: index / S::F32_LANES }, values.1);
                            }
                        }
                    )*};
                }
                rows!(0 1 2 3);
            }
        }
    }
}
