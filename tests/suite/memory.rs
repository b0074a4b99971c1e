//! Kernels read and write their own views and nothing around them.

use layerdiff::ndarray::ArcArray2;
use layerdiff::{
    AnyBackend, Backend, BackendError, Call, Candidate, Layout, Precision, TrialResult, Trials, View, ViewMut,
};

use crate::case::{Case, OP_NAMES, attention, same_bits, samples};

/// Every precision holds it, and no sample gives it.
const SENTINEL: f32 = -12_288.0;
/// Values after the last one of a tensor.
const GUARD: usize = 70;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for name in OP_NAMES {
        trials.for_each(backends, &format!("views::{name}"), move |backend| {
            let mut cases = Precision::ALL.into_iter().flat_map(|each| samples(name, each));
            cases.try_for_each(|case| views_match_whole_buffers(backend, &case))
        });
    }
    trials.for_each(backends, "long_cache::attention", long_cache);
}

/// A tensor with gaps before, between and after its rows. Each operand has its own offset and stride.
#[derive(Clone, Copy)]
struct Padded(Layout);

impl Padded {
    fn new(operand: usize, (rows, columns): (usize, usize)) -> Self {
        Self(Layout { offset: 3 + 67 * operand, rows, columns, stride: columns + 1 + 2 * operand })
    }

    fn rows(self, rows: &std::ops::Range<usize>) -> Layout {
        Layout { offset: self.0.offset + rows.start * self.0.stride, rows: rows.len(), ..self.0 }
    }

    fn buffer(self, values: &ArcArray2<f32>, padding: f32) -> Vec<f32> {
        let mut buffer = vec![padding; self.0.end() + GUARD];
        for ((row, column), &value) in values.indexed_iter() {
            buffer[self.0.offset + row * self.0.stride + column] = value;
        }
        buffer
    }
}

fn as_row(values: Vec<f32>) -> ArcArray2<f32> {
    ArcArray2::from_shape_vec((1, values.len()), values).expect("one row holds any values")
}

fn views_match_whole_buffers(backend: &mut AnyBackend, case: &Case) -> TrialResult {
    let (expected, precision) = (case.run(&mut *backend)?, case.precision);
    case.judge(&expected)?;
    let kernel = backend.prepare(&case.op, precision)?;
    let mut inputs = Vec::new();
    for (index, values) in case.inputs.iter().enumerate() {
        let place = Padded::new(index + 1, values.dim());
        inputs.push((place, backend.upload(&place.buffer(values, f32::NAN), precision)?));
    }
    let lengths = case.op.state_lengths(case.schedule.positions());
    let poisoned = |&length: &usize| [vec![f32::NAN; length], vec![SENTINEL; GUARD]].concat();
    let state = lengths.iter().map(|length| backend.upload(&poisoned(length), precision));
    let mut state = state.collect::<Result<Vec<_>, BackendError>>()?;
    let place = Padded::new(0, expected.dim());
    let mut output = backend.upload(&vec![SENTINEL; place.0.end() + GUARD], precision)?;

    for (step, rows) in case.schedule.spans() {
        let call = Call {
            tokens: &step.tokens,
            start: step.start,
            inputs: inputs.iter().map(|(place, buffer)| View { buffer, layout: place.rows(&rows) }).collect(),
            state: state.iter_mut().collect(),
            output: ViewMut { buffer: &mut output, layout: place.rows(&rows) },
        };
        backend.run(&kernel, call)?;
    }

    let whole = as_row(place.buffer(&expected, SENTINEL));
    same_bits(&as_row(backend.download(&output)?), &whole, &format!("the output's buffer after {case}"))?;
    if case.op.is_recurrent() {
        let after = backend.download(&state[0])?.split_off(lengths[0]);
        return same_bits(
            &as_row(after),
            &as_row(vec![SENTINEL; GUARD]),
            &format!("past the state of {case}"),
        );
    }
    // The caches of attention hold its last two inputs.
    for (cache, rows) in state.iter().zip(case.inputs.iter().skip(1)) {
        let whole = as_row(rows.iter().copied().chain([SENTINEL; GUARD]).collect());
        same_bits(&as_row(backend.download(cache)?), &whole, &format!("a cache after {case}"))?;
    }
    Ok(())
}

/// Two keys on either side of position 32,768 tie for the best score, so the result is their values' mean.
fn long_cache(backend: &mut AnyBackend) -> TrialResult {
    const START: usize = 32_771;
    let (op, _) = attention(1, 1, 1, None);
    // The others score 200 less, and exp(-200) is zero in f32.
    let (mut keys, mut values) = (vec![-1.0; START], vec![1000.0; START]);
    for (position, value) in [(3, 5.0), (32_769, 8.0)] {
        (keys[position], values[position]) = (1.0, value);
    }
    let mut upload = |values: &[f32]| backend.upload(&[values, &[f32::NAN; GUARD]].concat(), Precision::F32);
    let (mut keys, mut values, mut output) = (upload(&keys)?, upload(&values)?, upload(&[])?);
    let inputs = [upload(&[100.0])?, upload(&[-1.0])?, upload(&[1000.0])?];
    let layout = Layout::of_rows(0..1, 1);
    let call = Call {
        tokens: &[0],
        start: START,
        inputs: inputs.iter().map(|buffer| View { buffer, layout }).collect(),
        state: vec![&mut keys, &mut values],
        output: ViewMut { buffer: &mut output, layout },
    };
    let kernel = backend.prepare(&op, Precision::F32)?;
    backend.run(&kernel, call)?;
    assert_eq!(backend.download(&output)?[0], 6.5, "attention over {START} cached keys");
    Ok(())
}
