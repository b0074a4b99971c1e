//! One module under one form, restated as an op that the judge knows.

use layerdiff_core::{Encoding, Matmul, Op, RmsNorm, Schedule, Weight};
use layerdiff_cpu::fast::{self, dequantize};
use layerdiff_cpu::reference;
use layerdiff_judge::{Judgement, OpRun, PlainRows, Settings};
use layerdiff_report::Fault;
use layerdiff_trace::Distance;
use ndarray::{ArcArray2, Array1, Array2, Axis};

use super::form::Form;
use super::recorded::{ModuleKind, ModuleTaps, RecordedModule};
use crate::Error;

/// Rows on which a form's distance is measured.
const SAMPLE_ROWS: usize = 8;
/// The narrowest head that a norm without a weight may run over.
const MIN_HEAD_WIDTH: usize = 4;

/// What the judge makes of a module under a form.
pub(super) struct FormResult {
    pub form: Form,
    pub judgement: Judgement,
    /// Whether every recorded row was judged.
    pub is_whole: bool,
}

impl FormResult {
    pub fn passes(&self) -> bool {
        self.judgement.fault.is_none() && self.judgement.rows > 0
    }
}

/// A module as `finish(op(input))`.
pub(super) struct Restated<'a> {
    module: &'a RecordedModule<'a>,
    pub values: &'a ModuleTaps,
    pub form: Form,
    pub op: Op,
    schedule: Schedule,
    /// A norm's bias, for each column.
    pub shift: Option<Array1<f64>>,
}

impl<'a> Restated<'a> {
    /// `None` if a table has no row for some token or position.
    pub fn new(module: &'a RecordedModule, values: &'a ModuleTaps, form: Form) -> Option<Self> {
        let schedule = module.trace.schedule();
        let with = |op| Self { module, values, form, op, schedule: schedule.clone(), shift: None };
        match (&module.kind, form) {
            (ModuleKind::Table(table), _) => {
                let mut restated = with(Op::Embed(table.clone()));
                for step in &mut restated.schedule.steps {
                    if let Form::Positions { offset } = form {
                        step.tokens = step.positions().map(|at| (at as u32).saturating_add(offset)).collect();
                    }
                    step.tokens.iter().all(|&row| (row as usize) < table.rows()).then_some(())?;
                }
                Some(restated)
            }
            (ModuleKind::Linear { weight, bias, .. }, _) => {
                let weight = if form == Form::Transposed { transposed(weight)? } else { weight.clone() };
                let op = Op::Matmul(Matmul { weight, bias: bias.clone() });
                op.output_width(&[module.inputs?]).map(|_| with(op))
            }
            (ModuleKind::Norm { weight: Some(weight), bias }, Form::Norm { adds_one, eps, .. }) => {
                let weight = weight.iter().map(|w| w + f32::from(adds_one)).collect();
                let shift = bias.as_ref().map(|bias| repeated(bias, module.outputs));
                Some(Self { shift, ..with(Op::RmsNorm(RmsNorm { weight, eps })) })
            }
            // No weight shows the width of a head, and it may differ between layers.
            (ModuleKind::Norm { .. }, Form::Norm { eps, .. }) => (MIN_HEAD_WIDTH..=module.outputs)
                .filter(|&length| module.outputs.is_multiple_of(length))
                .map(|length| with(Op::RmsNorm(RmsNorm { weight: vec![1.0; length].into(), eps })))
                .map(|restated| (restated.distance(), restated))
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map(|(_, restated)| restated),
            (ModuleKind::Norm { .. }, _) => None,
        }
    }

    /// The relative error of a typical row. It is infinite if there is none to compare.
    pub fn distance(&self) -> f64 {
        let usable = self.values.usable_rows();
        let rows = Vec::from_iter(usable.iter().copied().step_by(usable.len().div_ceil(SAMPLE_ROWS).max(1)));
        let x = self.values.input.as_ref().map(|input| input.values.select(Axis(0), &rows));
        let replay = match (&self.op, x) {
            _ if rows.is_empty() => return f64::INFINITY,
            (op @ Op::Matmul(_), Some(x)) => fast::run(op, &[], &[], &[x.mapv(f64::from).view()]),
            (op, x) => {
                let tokens = Vec::from_iter(self.schedule.steps.iter().flat_map(|step| &step.tokens));
                let x = x.map(|x| self.centred(x.mapv(f64::from)));
                let tokens = Vec::from_iter(rows.iter().map(|&row| *tokens[row]));
                reference::run(op, &tokens, &[], &Vec::from_iter(x.iter().map(|x| x.view())))
            }
        };
        let mut errors = Vec::from_iter(rows.iter().zip(replay.rows()).map(|(&row, replay)| {
            let mut distance = Distance { squared_error: 0.0, squared_size: f64::MIN_POSITIVE };
            for (column, (&got, &y)) in self.values.output.values.row(row).iter().zip(replay).enumerate() {
                distance += Distance::of_value(got.into(), self.finish(y, column));
            }
            // NaN counts as infinite.
            distance.relative().min(f64::INFINITY)
        }));
        errors.sort_by(f64::total_cmp);
        errors[(errors.len() - 1) / 2]
    }

    pub fn judge(&self, settings: Settings) -> Result<FormResult, Error> {
        let (output, mut present) = (&self.values.output, self.values.output.present.clone());
        let precision = settings.precision.max(output.precision);
        let x = self.values.input.as_ref().map(|input| input.values.mapv(f64::from));
        let noise = self.noise(x.as_ref(), precision);
        let inputs = Vec::from_iter(x.map(|x| self.centred(x).mapv(|x| x as f32).into_shared()));
        let got = ArcArray2::from_shape_fn(output.values.dim(), |(row, column)| {
            self.unfinish(output.values[[row, column]].into(), column) as f32
        });
        if let Form::SoftCapped { cap } = self.form {
            // Close to the cap, a logit no longer says what the product was.
            for (present, row) in present.iter_mut().zip(output.values.rows()) {
                *present &= !row.iter().any(|y| f64::from(y.abs()) > 0.95 * cap);
            }
        }

        let run = OpRun { op: &self.op, schedule: &self.schedule, inputs: &inputs, precision };
        let mut judgement = run.judge_rows(&got, &present, noise, settings.allow, PlainRows::OnlyFailures)?;
        if let Some(fault) = &mut judgement.fault {
            let Fault { tap, layer, .. } = Fault::at(self.module.name);
            (fault.tap, fault.layer) = (tap, layer);
            if matches!(self.form, Form::Norm { is_centred: true, .. }) {
                fault.op = "layer_norm".to_owned();
            }
            // A case holds a plain op, and what the engine gave for it.
            let is_plain = self.finish(1.0, 0) == 1.0 && self.shift.is_none() && fault.op == self.op.name();
            fault.reproducer = fault.reproducer.take().filter(|_| is_plain);
            if let Some(worst) = &mut fault.worst {
                worst.got = self.finish(worst.got.into(), worst.column) as f32;
                worst.expected = self.finish(worst.expected, worst.column);
            }
        }
        let is_whole = judgement.rows == output.present.iter().filter(|&&is_there| is_there).count();
        Ok(FormResult { form: self.form, judgement, is_whole })
    }

    /// LayerNorm is RMSNorm of an input less its mean.
    pub fn centred(&self, mut x: Array2<f64>) -> Array2<f64> {
        if let (Form::Norm { is_centred: true, .. }, Op::RmsNorm(op)) = (self.form, &self.op) {
            for mut run in x.exact_chunks_mut((1, op.weight.len())) {
                run -= run.sum() / op.weight.len() as f64;
            }
        }
        x
    }

    /// What the module returns where the op gives `y`.
    fn finish(&self, y: f64, column: usize) -> f64 {
        match self.form {
            Form::Tokens { scale } => y * f64::from(scale),
            Form::SoftCapped { cap } => cap * (y / cap).tanh(),
            _ => y + self.shift.as_ref().map_or(0.0, |shift| shift[column]),
        }
    }

    fn unfinish(&self, y: f64, column: usize) -> f64 {
        match self.form {
            Form::Tokens { scale } => y / f64::from(scale),
            Form::SoftCapped { cap } => cap * (y / cap).atanh(),
            _ => y - self.shift.as_ref().map_or(0.0, |shift| shift[column]),
        }
    }
}

fn repeated(values: &[f32], length: usize) -> Array1<f64> {
    values.iter().cycle().take(length).map(|&value| f64::from(value)).collect()
}

fn transposed(weight: &Weight) -> Option<Weight> {
    let Encoding::Dense(precision, _) = *weight.encoding() else { return None };
    let bytes = precision.encode(&Vec::from_iter(dequantize(weight).t().iter().copied()));
    Weight::new(weight.name(), weight.columns(), weight.rows(), Encoding::Dense(precision, bytes.into())).ok()
}
