//! The backend that has the kernels of some launch files, and no others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use layerdiff_core::{Allow, Backend, BackendError, Call, Description, Fused, Op, Precision};
use layerdiff_gpu::runner::{Dispatch, Program, Runner, Scalar, Signature};
use ndarray::{ArrayView2, s};

use super::LaunchFile;
use super::dispatch::{dispatch, program};
use super::launch::{At, Launch, Stop};
use super::memory::{Arrangement, Memory, NAN_BYTE, Placed};
use super::numbers::decode;
use super::operands::{Operands, dense};
use super::scope::Scope;
use super::settings::{Settings, parts_of};
use super::tensors::{Converted, StepBuffers, weights};
use crate::executor::fused_name;

/// A kernel that takes one token at a time gets several in one run, as each run has a cost of its own. The run ends at this
/// many, or once their tensors have this many bytes.
const MAX_STEPS_IN_A_RUN: usize = 32;
const MAX_BYTES_IN_A_RUN: usize = 16 << 20;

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
    /// Whether the kernel took the first step that it was offered, if the op is recurrent.
    takes_steps: OnceLock<bool>,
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
            let weights = blaming_us(|| accept(file, &settings, precision).map_err(|stop| file.error(stop)))?;
            return Ok(Prepared {
                file: file.clone(),
                precision,
                settings,
                weights,
                takes_steps: OnceLock::new(),
            });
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

    fn run_call(&mut self, kernel: &Prepared, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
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
        let size = if file.told.contains("tokens") { rows } else { 1 };
        let mut steps = (0..rows).step_by(size).map(|first| first..first + size).peekable();
        while finished.is_ok() && steps.peek().is_some() {
            finished = self.run_steps(kernel, &mut operands, &mut steps, summary.as_deref_mut());
        }
        // The reference computes a declined step, and cannot go on from a state in the kernel's layout, nor the kernel from its.
        let is_taken = !matches!(finished, Err(Stop::Declined(_)));
        if op.is_recurrent() && *kernel.takes_steps.get_or_init(|| is_taken) != is_taken {
            let remedy = "for a kernel that takes one token, leave `tokens` out of the file";
            finished = Err(file
                .op
                .misfit(format!("a recurrent kernel must take all steps of a case or none; {remedy}")));
        }
        finished.map_err(|stop| kernel.file.error(stop))?;

        let precision = op.output_precision(kernel.precision);
        for (part, values) in parts.zip(&operands.outputs) {
            let places = (0..layout.rows).flat_map(|row| layout.row(row).skip(part.start).take(part.len()));
            places.zip(values).for_each(|(place, &value)| output.buffer[place] = precision.round(value));
        }
        summary.into_iter().for_each(|summary| state[0][..summary.len()].copy_from_slice(&summary));
        Ok(())
    }

    /// Runs the first few of `steps`, which are ranges of rows, and fills those rows of the outputs.
    fn run_steps(
        &mut self,
        kernel: &Prepared,
        operands: &mut Operands,
        steps: &mut impl Iterator<Item = Range<usize>>,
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
        let bytes = |memory: &Memory| memory.buffers.iter().map(Vec::len).sum::<usize>();
        let limit = bytes(&memory) + MAX_BYTES_IN_A_RUN;
        for rows in steps.take(MAX_STEPS_IN_A_RUN) {
            let scope = Scope::new(
                file,
                &kernel.settings,
                Some(operands.step(file.signature, &kernel.settings, &rows)),
            )?;
            let mut buffers =
                StepBuffers { scope: &scope, precision: kernel.precision, indices: lasting.clone() };
            for launch in launches(&scope)? {
                launch.has_run.store(true, Ordering::Relaxed);
                dispatches.push(dispatch(launch, &self.compile(launch, &scope)?, &mut buffers, &mut memory)?);
            }
            let indices = file.signature.outputs.iter().map(|name| buffers.indices[file.buffer_of(name)]);
            results.extend(indices.enumerate().map(|(output, index)| (output, rows.clone(), index)));
            if bytes(&memory) > limit {
                break;
            }
        }
        memory.run(|buffers| self.runner.run(buffers, &dispatches)).map_err(|error| match error {
            BackendError::InvalidCall(problem) => file.launches[0]
                .grid
                .misfit(format!("{problem}; change the launch, or decline the case with `where`")),
            BackendError::Kernel(problem) => file.launches[0].entry.misfit(problem),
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

/// The suite takes a backend's panic for a fault of its kernel. Here the kernel runs elsewhere, so a panic is ours.
fn blaming_us<T>(work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
    let ours = "layerdiff itself panicked, which says nothing of the kernel; please report that";
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(BackendError::Kernel(ours.to_owned())))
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
        let (parts, last) = parts_of(fused).zip(fused.stages().pop()).ok_or(BackendError::Unsupported)?;
        self.prepare_parts(fused_name(fused), &parts, &last.op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(&mut self, kernel: &Prepared, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
        blaming_us(|| self.run_call(kernel, call))
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}
