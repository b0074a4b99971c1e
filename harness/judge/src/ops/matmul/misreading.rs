//! Replays an op with its weights decoded wrongly.

use layerdiff_core::{Encoding, Op, Weight};
use layerdiff_cpu::fast::dequantize;
use layerdiff_cpu::reference::{self, assignments};
use ndarray::{Array2, Axis, concatenate};

use crate::ops::matmul::mistakes::with_bias;
use crate::ops::shared::Site;

/// Gives the wrong values of any block of a matrix's rows, or `None` if the mistake cannot be made in its format.
type Decode<'a> = &'a dyn Fn(&Weight) -> Option<Array2<f64>>;

/// The values that another `encoding` gives a matrix of the shape of `weight`.
pub(super) fn decode_as(weight: &Weight, encoding: Encoding) -> Option<Array2<f64>> {
    let weight = Weight::new(weight.name(), weight.rows(), weight.columns(), encoding).ok()?;
    Some(dequantize(&weight).mapv(f64::from))
}

/// The op's result if `decode` gave the values of any block of rows of its weights.
pub(super) fn decoded_by(
    site: &Site,
    decode: impl Fn(&Weight) -> Option<Array2<f64>>,
) -> Option<Array2<f64>> {
    let times = |x: &Array2<f64>, weight: &Weight| {
        let blocks = weight.row_chunks(reference::BLOCK_ROWS);
        join(1, blocks.iter().map(|block| Some(x.dot(&as_stored(block, &decode)?.t()))))
    };
    match site.piece.op {
        Op::Embed(table) => {
            join(0, site.piece.rows.iter().map(|row| decode(&table.row_range(row.token as usize, 1))))
        }
        Op::Matmul(op) => Some(with_bias(op, times(site.x(), &op.weight)?, 1.0)),
        // Each try decodes every chosen expert, which takes too long for the many mistakes of the other formats.
        Op::ExpertMatmul(experts) if is_of_library(&experts[0]) => {
            let ids = &site.piece.inputs[1];
            let mut y = Array2::from_elem((ids.nrows(), ids.ncols() * experts[0].rows()), f64::NAN);
            for work in assignments(experts, ids.view()) {
                work.scatter(&times(&work.gather(site.x().view()), work.weight)?, &mut y);
            }
            Some(y)
        }
        _ => None,
    }
}

fn is_of_library(weight: &Weight) -> bool {
    let format = weight.sources()[0].format();
    matches!(
        format,
        Encoding::Integers(_) | Encoding::Nvfp4(_) | Encoding::Bnb4(_) | Encoding::Microscaled(_)
    )
}

/// Decodes each run of a block's rows where it is stored. A copy would lose the format, or the places of the rows in it.
fn as_stored(block: &Weight, decode: Decode) -> Option<Array2<f64>> {
    if !is_of_library(block) {
        return decode(block);
    }
    let places = Vec::from_iter((0..block.rows()).map(|row| block.place_of(row)));
    let runs = places.chunk_by(|a, b| (a.0, a.1 + 1) == *b);
    join(0, runs.map(|run| decode(&block.sources()[run[0].0].row_range(run[0].1, run.len()))))
}

fn join(axis: usize, blocks: impl Iterator<Item = Option<Array2<f64>>>) -> Option<Array2<f64>> {
    let blocks: Vec<_> = blocks.collect::<Option<_>>()?;
    concatenate(Axis(axis), &Vec::from_iter(blocks.iter().map(|block| block.view()))).ok()
}
