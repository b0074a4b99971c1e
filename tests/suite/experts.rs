//! What a GPU backend uploads, reads back and launches for a mixture of experts.

use std::cell::RefCell;

use layerdiff::{TrialResult, Trials};
use layerdiff_core::{Backend, Call, Encoding, Layout, Op, Precision, View, ViewMut, Weight};

use crate::counting::{self, Request};

pub fn add(trials: &mut Trials) {
    trials.add("experts::are_stacked", are_stacked);
    trials.add("experts::too_large_to_stack", too_large_to_stack);
}

/// The experts that were uploaded, the reads and the launches.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counts {
    uploads: usize,
    reads: usize,
    launches: usize,
}

impl Counts {
    fn of(requests: &[Request]) -> Self {
        let mut counts = Self::default();
        for request in requests {
            match request {
                Request::Store(bytes) => counts.uploads += bytes / EXPERT_BYTES,
                Request::Fetch => counts.reads += 1,
                Request::Launch(_) => counts.launches += 1,
                Request::Reserve => {}
            }
        }
        counts
    }
}

const SIDE: usize = 32;
const EXPERT_BYTES: usize = 4 * SIDE * SIDE;

/// The totals after each of five steps, in which two tokens choose two of twelve experts. Every id is 0.
fn counts(binding_limit: usize) -> [Counts; 5] {
    let requests = RefCell::default();
    let mut backend = counting::backend(&requests).with_binding_limit(binding_limit);
    let all = Weight::new(
        "all",
        12 * SIDE,
        SIDE,
        Encoding::Dense(Precision::F32, vec![0; 12 * EXPERT_BYTES].into()),
    );
    let kernel =
        backend.prepare(&Op::ExpertMatmul(all.unwrap().row_chunks(SIDE).into()), Precision::F32).unwrap();
    let [x, ids, mut y] =
        [SIDE, 2, 2 * SIDE].map(|width| backend.allocate(2 * width, Precision::F32).unwrap());
    let layout = |width| Layout::of_rows(0..2, width);
    std::array::from_fn(|_| {
        let inputs =
            vec![View { buffer: &x, layout: layout(SIDE) }, View { buffer: &ids, layout: layout(2) }];
        let output = ViewMut { buffer: &mut y, layout: layout(2 * SIDE) };
        backend
            .run(&kernel, Call { tokens: &[0; 2], start: 0, segments: &[], inputs, state: vec![], output })
            .unwrap();
        Counts::of(&requests.borrow())
    })
}

fn are_stacked() -> TrialResult {
    let [_, before, .., last] = counts(1 << 20);
    assert_eq!(before, Counts { uploads: 8, reads: 2, launches: 8 });
    assert_eq!(last, Counts { uploads: 8 + 12, reads: 2, launches: 8 + 3 });
    Ok(())
}

/// Twelve experts would fill twelve bindings.
fn too_large_to_stack() -> TrialResult {
    let [.., last] = counts(EXPERT_BYTES + 256);
    assert_eq!(last, Counts { uploads: 8 + 1, reads: 5, launches: 20 });
    Ok(())
}
