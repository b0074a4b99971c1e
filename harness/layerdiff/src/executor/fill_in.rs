//! Lets the reference take a call that a backend declines.

use layerdiff_core::{Backend, BackendError, Call, Layout, Precision, Stage, View, ViewMut};
use layerdiff_cpu::Cpu;
use ndarray::ArcArray2;

/// Runs `call` on the backend, and says whether that took it.
pub(crate) fn offer<B: Backend>(
    backend: &mut B,
    kernel: &B::Kernel,
    call: &mut Call<B::Buffer>,
) -> Result<bool, BackendError> {
    let borrowed = Call {
        inputs: call.inputs.iter().map(|view| View { buffer: view.buffer, layout: view.layout }).collect(),
        state: call.state.iter_mut().map(|buffer| &mut **buffer).collect(),
        output: ViewMut { buffer: call.output.buffer, layout: call.output.layout },
        ..*call
    };
    match backend.run(kernel, borrowed) {
        Err(BackendError::Unsupported) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Runs `call` on the reference, and gives the rows of its output, which it does not write.
///
/// It does write the state, so that the backend can take the next call. Each op says how its state lies in memory.
pub(crate) fn fill_in<B: Backend>(
    backend: &mut B,
    stages: &[Stage],
    precision: Precision,
    call: Call<B::Buffer>,
) -> Result<ArcArray2<f32>, BackendError> {
    let inputs = call.inputs.iter().map(|view| Ok((backend.download(view.buffer)?, view.layout)));
    let mut tensors = inputs.collect::<Result<Vec<_>, BackendError>>()?;
    let state = call.state.iter().map(|buffer| backend.download(buffer));
    let (mut state, rows) = (state.collect::<Result<Vec<_>, _>>()?, call.tokens.len());
    for Stage { op, inputs } in stages {
        let view = |&input: &usize| View { buffer: &tensors[input].0, layout: tensors[input].1 };
        let inputs = Vec::from_iter(inputs.iter().map(view));
        let widths = Vec::from_iter(inputs.iter().map(|view| view.layout.columns));
        let layout = Layout::of_rows(0..rows, op.output_width(&widths).unwrap_or_default());
        let mut output = vec![f32::NAN; layout.end()];
        let on_host = Call {
            tokens: call.tokens,
            start: call.start,
            segments: call.segments,
            inputs,
            state: state.iter_mut().collect(),
            output: ViewMut { buffer: &mut output, layout },
        };
        Cpu.run(&Cpu.prepare(op, precision)?, on_host)?;
        tensors.push((output, layout));
    }
    for (buffer, values) in call.state.into_iter().zip(state) {
        *buffer = backend.upload(&values, stages[0].op.state_precision(precision))?;
    }
    let (output, layout) = tensors.pop().expect("a kernel has a stage");
    Ok(ArcArray2::from_shape_vec((rows, layout.columns), output).expect("it was allocated for this shape"))
}
