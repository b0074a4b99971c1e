//! The backend that has the kernels of some launch files, and no others.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::{Allow, Backend, BackendError, Call, Description, Fused, Layout, Op, Precision};
use layerdiff_gpu::runner::{Dispatch, Program, Runner, Scalar, Signature};
use ndarray::{Array2, ArrayView2, s};

use super::LaunchFile;
use super::dispatch::{dispatch, program};
use super::launch::{At, Launch, Stop};
use super::memory::{Arrangement, Memory, NAN_BYTE, Placed};
use super::numbers::decode;
use super::scope::{Scope, Step};
use super::settings::{Settings, parts_of};
use super::tensors::{Converted, StepBuffers, weights};

/// A kernel that takes one token at a time gets up to this many in one run, as each run has a cost of its own.
const STEPS_IN_A_RUN: usize = 32;

/// Its buffers stay on the host as f32. Each step's tensors are copied to the device in the kernel's own types.
pub(super) struct LaunchBackend {
    runner: Box<dyn Runner>,
    files: Vec<LaunchFile>,
    compiled: Vec<(Program, (usize, Signature))>,
}

/// An op that one of the files takes.
pub(super) struct Prepared {
    file: LaunchFile,
    precision: Precision,
    settings: Settings,
    weights: BTreeMap<String, Converted>,
}

/// The tensors of a call, with no gaps, under the names that the launch file has for them.
struct Operands<'a> {
    start: usize,
    token_ids: &'a [u32],
    inputs: Vec<Array2<f32>>,
    /// The keys and the values of every position so far.
    caches: Vec<ArrayView2<'a, f32>>,
    outputs: Vec<Array2<f32>>,
    is_strided: bool,
    padding: u8,
}

impl LaunchBackend {
    pub fn new(runner: Box<dyn Runner>, files: &[LaunchFile]) -> Self {
        Self { runner, files: files.to_vec(), compiled: Vec::new() }
    }

    fn prepare_parts(
        &self,
        name: &str,
        parts: &[(&str, Op)],
        last: &Op,
        precision: Precision,
    ) -> Result<Prepared, BackendError> {
        for file in self.files.iter().filter(|file| file.description().op.value == name) {
            let Some(settings) = Settings::new(file.description(), parts, last.clone(), precision) else {
                continue;
            };
            let weights = accept(file, &settings, precision).map_err(|stop| file.error(stop))?;
            return Ok(Prepared { file: file.clone(), precision, settings, weights });
        }
        Err(BackendError::Unsupported)
    }

    fn compile(&mut self, launch: &Launch, scope: &Scope) -> Result<(usize, Signature), Stop> {
        let program = program(launch, scope)?;
        if let Some((_, known)) = self.compiled.iter().find(|(other, _)| *other == program) {
            return Ok(known.clone());
        }
        let compiled = self.runner.compile(&program).map_err(|error| match error {
            BackendError::Kernel(message) if scope.file.prelude.is_none() => launch.entry.misfit(message),
            other => Stop::Backend(other),
        })?;
        self.compiled.push((program, compiled.clone()));
        Ok(compiled)
    }

    /// Runs some consecutive ranges of rows, each as a step of its own, and fills those rows of the outputs.
    fn run_steps(
        &mut self,
        kernel: &Prepared,
        operands: &mut Operands,
        steps: &[Range<usize>],
        state: Option<&mut [f32]>,
    ) -> Result<(), Stop> {
        let (file, mut memory) = (kernel.file.description(), Memory::new(operands.padding));
        let weights = kernel
            .weights
            .iter()
            .map(|(name, (tensor, bytes))| (name.clone(), memory.add(tensor.clone(), bytes)));
        let mut lasting = BTreeMap::from_iter(weights);
        if let Some(state) = &state {
            let (name, arrangement) = ("state".to_owned(), Arrangement::flat(state.len()));
            let tensor =
                Placed { name, element: Scalar::F32, is_packed: false, is_written: true, arrangement };
            lasting.insert("state".to_owned(), memory.add(tensor, &Precision::F32.encode(state)));
        }
        let (mut dispatches, mut results) = (Vec::<Dispatch>::new(), Vec::new());
        for rows in steps {
            let scope = Scope::new(file, &kernel.settings, Some(operands.step(kernel, rows)))?;
            let mut buffers =
                StepBuffers { scope: &scope, precision: kernel.precision, indices: lasting.clone() };
            for launch in launches(&scope)? {
                dispatches.push(dispatch(launch, &self.compile(launch, &scope)?, &mut buffers, &mut memory)?);
            }
            let indices = file.signature.outputs.iter().map(|name| buffers.indices[file.buffer_of(name)]);
            results.extend(indices.enumerate().map(|(output, index)| (output, rows.clone(), index)));
        }
        memory.run(|buffers| self.runner.run(buffers, &dispatches)).map_err(|error| match error {
            BackendError::InvalidCall(problem) => file.launches[0]
                .grid
                .misfit(format!("{problem}; change the launch, or decline the case with `where`")),
            other => Stop::Backend(other),
        })?;
        for (output, rows, index) in results {
            let values = decode(memory.tensors[index].element, &memory.read(index));
            operands.outputs[output]
                .slice_mut(s![rows, ..])
                .iter_mut()
                .zip(values)
                .for_each(|(y, value)| *y = value as f32);
        }
        if let Some(state) = state {
            Precision::F32.decode_into(&memory.read(lasting["state"]), state);
        }
        Ok(())
    }
}

/// The weights as the kernel takes them, unless the file does not fit the op or declines it.
fn accept(
    file: &LaunchFile,
    settings: &Settings,
    precision: Precision,
) -> Result<BTreeMap<String, Converted>, Stop> {
    let file = file.description();
    let scope = Scope::new(file, settings, None)?;
    let passed = file.passed.iter().map(|(name, given)| (name, given.line));
    if let Some((name, line)) =
        passed.chain(file.read.iter().map(|(name, line)| (name, *line))).find(|(name, _)| !scope.knows(name))
    {
        let mut known = scope.names();
        known.retain(|name| {
            ![".width", ".stride", ".head_stride", ".offset"].iter().any(|end| name.ends_with(end))
        });
        known.sort();
        known.dedup();
        return Err(Stop::Misfit(At {
            line,
            value: format!("{} has no `{name}`; use {}", file.op.value, known.join(", ")),
        }));
    }
    settings.check_mentioned(file)?;
    launches(&scope)?;
    weights(&scope, precision)
}

/// The launches whose conditions hold. The case is declined unless they give every output.
fn launches<'a>(scope: &Scope<'a>) -> Result<Vec<&'a Launch>, Stop> {
    let file = scope.file;
    if let Some(condition) = file.condition.as_ref()
        && !scope.meets(Some(condition))?
    {
        return Err(Stop::Declined(format!("`where` in line {} is false", condition.line)));
    }
    let mut chosen = Vec::new();
    for launch in &file.launches {
        chosen.extend(scope.meets(launch.condition.as_ref())?.then_some(launch));
    }
    let is_given = |output: &str| {
        chosen
            .iter()
            .flat_map(|launch| launch.tensors())
            .any(|name| file.buffer_of(name) == file.buffer_of(output))
    };
    match file.signature.outputs.iter().find(|output| !is_given(output)) {
        Some(output) => {
            Err(Stop::Declined(format!("`where` is false for each launch that gives `{output}`")))
        }
        None => Ok(chosen),
    }
}

impl Operands<'_> {
    fn step<'a>(&'a self, kernel: &Prepared, rows: &Range<usize>) -> Step<'a> {
        // A norm's rows may be heads, of which a token has several.
        let rows_per_token = self.outputs[0].nrows() / self.token_ids.len();
        let tokens = rows.start / rows_per_token..rows.end.div_ceil(rows_per_token);
        let (signature, end) = (kernel.file.description().signature, self.start + tokens.end);
        let input = |(index, values): (usize, &'a Array2<f32>)| match index
            .checked_sub(1)
            .and_then(|cache| self.caches.get(cache))
        {
            Some(cache) => cache.slice(s![..end, ..]),
            None => values.slice(s![rows.clone(), ..]),
        };
        let has_bias = kernel.settings.number("distances").is_some();
        let names = signature.inputs.iter().copied().filter(|&name| name != "position_bias" || has_bias);
        let outputs = self.outputs.iter().map(|values| values.slice(s![rows.clone(), ..]));
        let outputs = signature.outputs.iter().copied().zip(outputs);
        let operands = names.zip(self.inputs.iter().enumerate().map(input)).chain(outputs).collect();
        Step {
            start: self.start + tokens.start,
            token_ids: &self.token_ids[tokens],
            operands,
            is_strided: self.is_strided,
        }
    }
}

/// A copy of some of each row's columns, cut into rows of `width` values if that is given.
fn dense(buffer: &[f32], layout: Layout, columns: Range<usize>, width: Option<usize>) -> Array2<f32> {
    let values =
        Vec::from_iter((0..layout.rows).map(|row| &buffer[layout.row(row)][columns.clone()])).concat();
    let width = width.unwrap_or(columns.len());
    Array2::from_shape_vec((values.len() / width, width), values).expect("a row is a whole number of heads")
}

impl Backend for LaunchBackend {
    type Buffer = Vec<f32>;
    type Kernel = Prepared;

    fn describe(&self) -> Description {
        self.runner.describe()
    }

    fn is_gpu(&self) -> Option<bool> {
        Some(self.runner.is_gpu())
    }

    fn roundings(&self) -> Allow {
        self.files.iter().flat_map(|file| file.description().allow.iter()).collect()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Prepared, BackendError> {
        self.prepare_parts(op.name(), &[("", op.clone())], op, precision)
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Prepared, BackendError> {
        let ((name, parts), last) =
            parts_of(fused).zip(fused.stages().pop()).ok_or(BackendError::Unsupported)?;
        self.prepare_parts(name, &parts, &last.op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(&mut self, kernel: &Prepared, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
        let (file, op) = (kernel.file.description(), &kernel.settings.op);
        if op.name() == file.op.value {
            call.validate(op, Vec::len)?;
        }
        let Call { tokens: token_ids, start, inputs, mut state, output, .. } = call;
        // The suite asks with zeros around the inputs whether a fault comes from reading the NaN that is there otherwise.
        let after = inputs.first().and_then(|view| view.buffer.get(view.layout.end()));
        let padding = if after == Some(&0.0) { 0 } else { NAN_BYTE };
        // A norm's kernel that knows nothing of heads takes each as a row.
        let width = kernel.settings.norm_run().filter(|_| !file.uses("heads"));
        let inputs = Vec::from_iter(
            inputs.iter().map(|view| dense(view.buffer, view.layout, 0..view.layout.columns, width)),
        );
        let (layout, columns) = (output.layout, output.layout.columns / file.signature.outputs.len());
        let parts = (0..layout.columns).step_by(columns).map(|first| first..first + columns);
        let outputs = parts.clone().map(|part| dense(output.buffer, layout, part, width)).collect();

        let end = start + token_ids.len();
        // The kernel works on a copy, which a step that is declined half way leaves unused.
        let summary = op.state_lengths(end).pop().filter(|_| op.is_recurrent());
        let mut summary =
            summary.map(|length| if start == 0 { vec![0.0; length] } else { state[0][..length].to_vec() });
        let mut caches = Vec::new();
        for ((buffer, width), new) in state.iter_mut().zip(op.cache_widths()).zip(inputs.iter().skip(1)) {
            buffer[start * width..end * width].iter_mut().zip(new).for_each(|(held, new)| *held = *new);
            caches.push(ArrayView2::from_shape((end, width), buffer).expect("the call is valid"));
        }
        let is_strided = layout.stride != layout.columns;
        let mut operands = Operands { start, token_ids, inputs, caches, outputs, is_strided, padding };
        // A kernel that is never told the number of tokens takes one at a time.
        let (rows, mut finished) = (operands.outputs[0].nrows(), Ok(()));
        let size = if file.uses("tokens") { rows } else { 1 };
        for steps in
            Vec::from_iter((0..rows).step_by(size).map(|first| first..first + size)).chunks(STEPS_IN_A_RUN)
        {
            finished =
                finished.and_then(|()| self.run_steps(kernel, &mut operands, steps, summary.as_deref_mut()));
        }
        finished.map_err(|stop| kernel.file.error(stop))?;
        kernel.file.note_run();

        let precision = op.output_precision(kernel.precision);
        for (part, values) in parts.zip(&operands.outputs) {
            let places = (0..layout.rows).flat_map(|row| layout.row(row).skip(part.start).take(part.len()));
            places.zip(values).for_each(|(place, &value)| output.buffer[place] = precision.round(value));
        }
        summary.into_iter().for_each(|summary| state[0][..summary.len()].copy_from_slice(&summary));
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}
