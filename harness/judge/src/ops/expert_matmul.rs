//! A matmul with the matrix of each of a token's chosen experts.

use std::ops::Range;
use std::sync::Mutex;

use layerdiff_core::{Matmul, Op, Weight};
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::assignments;
use ndarray::{Array2, ArrayView1};

use crate::ops::matmul;
use crate::ops::shared::{Effort, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED};
use crate::stats::Expectation;

pub(super) fn rules(experts: &[Weight]) -> OpRules<'_> {
    let with_rows = |rows: Range<usize>| {
        Op::ExpertMatmul(experts.iter().map(|expert| expert.row_range(rows.start, rows.len())).collect())
    };
    OpRules {
        with_matrix_rows: Some(Box::new(with_rows)),
        // Each expert gets only a few of a piece's rows, and those must pay for decoding its weights.
        piece_values: 1 << 22,
        ..OpRules::new(OutputKind::Mixed, matmul::ROUNDINGS, UNBIASED, |piece, effort| {
            expect(experts, piece, effort)
        })
    }
}

/// Each expert is a matmul of the tokens that chose it.
fn expect(experts: &[Weight], piece: &Piece, effort: Effort) -> Expectation {
    const NO_PANIC: &str = "scattering does not panic";
    let (x, ids) = (&piece.inputs[0], &piece.inputs[1]);
    let unknown = Array2::from_elem((ids.nrows(), ids.ncols() * experts[0].rows()), f64::NAN);
    let whole = Mutex::new(Expectation { value: unknown.clone(), variance: unknown, bias: 0.0, shared: 0.0 });
    parallel::for_each(assignments(experts, ids.view()), |work| {
        let own = Piece {
            rows: Vec::new(),
            history: Vec::new(),
            inputs: vec![work.gather(x.view())],
            noise: vec![piece.noise[0].as_ref().map(|noise| work.gather(noise.view()))],
            whole_input: None,
            ..*piece
        };
        let part = matmul::scale::expect(&Matmul { weight: work.weight.clone(), bias: None }, &own, effort);
        let whole = &mut *whole.lock().expect(NO_PANIC);
        work.scatter(&part.value, &mut whole.value);
        work.scatter(&part.variance, &mut whole.variance);
        (whole.bias, whole.shared) = (whole.bias.max(part.bias), whole.shared.max(part.shared));
    });
    whole.into_inner().expect(NO_PANIC)
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("expert-stride", "every token gets the matrix of expert 0")
        .gives(|site, _| with_ids(site, |_, _| 0.0)),
    Mistake::new("expert-first-choice", "a token's first expert stands in for all of its others")
        .gives(|site, _| with_ids(site, |ids, _| ids[0])),
];

fn with_ids(site: &Site, id: fn(ArrayView1<f64>, usize) -> f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::ExpertMatmul(_)).then(|| site.with_slots(id))
}
