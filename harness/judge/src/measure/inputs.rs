//! Finds a result that is right for an input that was read wrongly.

use layerdiff_core::{Op, Precision, Row};
use layerdiff_report::Observed;
use layerdiff_report::wording::number;
use ndarray::ArcArray2;

use crate::columns::order;
use crate::measure::context::{Role, input_name};
use crate::measure::functions::best_parameter;
use crate::measure::layouts::{StepLayout, column_orders, mixed_axes, row_rules, step_of};
use crate::measure::subject::Subject;
use crate::measure::variants::{Reader, Target, budget};

/// One input of an op that may have been changed.
struct Input<'a> {
    subject: &'a Subject<'a>,
    target: &'a Target<'a>,
    index: usize,
    values: &'a ArcArray2<f32>,
    name: String,
    head: Option<usize>,
    /// Whether it holds the ids of experts.
    is_ids: bool,
}

/// An op read one of its inputs from another tensor, row or column, or with a factor.
pub(super) fn other_input(subject: &Subject) -> Option<Observed> {
    let budget = budget();
    let targets = Target::all(subject, &budget);
    let mut inputs = Vec::new();
    for target in &targets {
        let (op, all) = (target.operands.op, &target.operands.inputs);
        for (index, values) in all.iter().enumerate() {
            let is_ids = op.input_precision(index, Precision::F16) != Precision::F16;
            let of_producer = target.place.and_then(|place| place.input(index)?.head_width());
            let head = of_producer
                .or(crate::ops::rules(op).head_width)
                .filter(|&head| head < values.ncols() && values.ncols().is_multiple_of(head));
            let name = input_name(target.place, index, all.len());
            // Attention's ids are positions, which other rows do not have.
            inputs.extend((!(is_ids && op.has_history())).then_some(Input {
                subject,
                target,
                index,
                values,
                name,
                head,
                is_ids,
            }));
        }
    }
    // The budget may run out, so the kinds with the fewest candidates come first.
    let kinds = [
        Input::swapped,
        Input::other_ids,
        Input::other_tensor,
        Input::scaled,
        Input::other_rows,
        Input::other_layout,
        Input::other_columns,
        Input::with_vector,
        Input::limited,
    ];
    kinds.into_iter().find_map(|kind| inputs.iter().find_map(kind))
}

impl Input<'_> {
    /// The finding, if reading the input with `read` explains the output. `what` says what the op did.
    fn explain(&self, read: Reader, what: impl FnOnce() -> String) -> Option<Observed> {
        let found = self.target.explain(self.target.operands.op, &[(self.index, read)], 2)?;
        Some(found.proven("other-input", self.target.did(&what())))
    }

    fn at(&self, row: &Row, column: usize) -> f32 {
        self.values[[row.index, column]]
    }

    fn swapped(&self) -> Option<Observed> {
        let operands = &self.target.operands;
        let is_value = |index: usize| operands.op.input_precision(index, Precision::F16) == Precision::F16;
        let mut others = operands.inputs.iter().enumerate().skip(self.index + 1);
        others.find_map(|(index, other)| {
            (other.dim() == self.values.dim() && !self.is_ids && is_value(index)).then_some(())?;
            let changed: [(usize, Reader); 2] = [
                (self.index, &|row, column| other[[row.index, column]]),
                (index, &|row, column| self.at(row, column)),
            ];
            let found = self.target.explain(operands.op, &changed, 1)?;
            let other = input_name(self.target.place, index, operands.inputs.len());
            Some(found.proven("other-input", self.target.did(&format!("swaps {} and {other}", self.name))))
        })
    }

    fn other_ids(&self) -> Option<Observed> {
        let experts = match self.target.operands.op {
            Op::ExpertMatmul(experts) if self.is_ids => experts.len(),
            _ => return None,
        };
        let half = experts.div_ceil(2);
        let rules: [(String, &dyn Fn(usize) -> usize); 6] = [
            ("expert e + 1 for expert e".to_owned(), &|id| (id + 1) % experts),
            ("expert e − 1 for expert e".to_owned(), &|id| (id + experts - 1) % experts),
            (format!("expert e modulo {half} for expert e"), &|id| id % half),
            ("expert e / 2 for expert e".to_owned(), &|id| id / 2),
            ("the experts in reverse order".to_owned(), &|id| experts - 1 - id.min(experts - 1)),
            ("the experts with neighbours swapped in pairs".to_owned(), &|id| (id ^ 1) % experts),
        ];
        rules.into_iter().find_map(|(words, rule)| {
            let read = |row: &Row, column: usize| {
                Some(self.at(row, column))
                    .filter(|id| id.is_finite())
                    .map_or(f32::NAN, |id| rule(id as usize) as f32)
            };
            self.explain(&read, || format!("uses {words}"))
        })
    }

    fn other_tensor(&self) -> Option<Observed> {
        let tensors = self
            .subject
            .context
            .tensors
            .iter()
            .filter(|tensor| matches!(tensor.role, Role::Input | Role::Other));
        let is_other = |values: &ArcArray2<f32>| {
            values.dim() == self.values.dim() && values.as_ptr() != self.values.as_ptr()
        };
        tensors.filter(|tensor| !self.is_ids && is_other(&tensor.values)).find_map(|tensor| {
            let other = |row: &Row, column: usize| tensor.values[[row.index, column]];
            let replaced =
                self.explain(&other, || format!("reads {} in place of {}", tensor.name, self.name));
            replaced.or_else(|| {
                self.explain(&|row, column| self.at(row, column) + other(row, column), || {
                    format!("adds {} to {}", tensor.name, self.name)
                })
            })
        })
    }

    fn scaled(&self) -> Option<Observed> {
        let sizes = self.head.into_iter().chain([self.values.ncols()]).map(|size| (size as f32).sqrt());
        let factors = [0.0, -1.0, 2.0, 0.5].into_iter().chain(sizes.flat_map(|root| [root, root.recip()]));
        let scaled = factors.filter(|_| !self.is_ids).find_map(|factor| {
            self.explain(&|row, column| factor * self.at(row, column), || {
                format!("multiplies {} by {}", self.name, number(factor.into()))
            })
        });
        scaled.or_else(|| {
            self.explain(&|_, _| 1.0, || format!("reads ones in place of {}", self.name))
                .filter(|_| !self.is_ids)
        })
    }

    fn other_rows(&self) -> Option<Observed> {
        row_rules(self.subject.context.run).into_iter().find_map(|rule| {
            let read = |row: &Row, column: usize| {
                rule.source(row).map_or(0.0, |source| self.values[[source, column]])
            };
            self.explain(&read, || format!("reads {} at {}", self.name, rule.words))
        })
    }

    fn other_layout(&self) -> Option<Observed> {
        let (run, width) = (self.subject.context.run, self.values.ncols());
        let mut layouts = mixed_axes(width, self.head);
        // The strides of a padded row, of the output, and of a tensor that this one may be a part of.
        let padded = (3..9).map(|power| (width + 1).next_multiple_of(1 << power));
        let of_others = self.subject.context.tensors.iter().map(|tensor| tensor.width());
        let strides = [width + 1, width - 1, 2 * width, width / 2]
            .into_iter()
            .chain(padded)
            .chain(of_others)
            .chain(self.head);
        let strides =
            std::collections::BTreeSet::from_iter(strides.filter(|&stride| stride != width && stride > 0));
        layouts.extend(strides.into_iter().map(|stride| StepLayout::strided(width, stride, 0)));
        let offsets = [1, 2, 4, 8, 16, 32].into_iter().filter(|&offset| offset < width as isize);
        layouts.extend(
            offsets
                .flat_map(|offset| [offset, -offset])
                .map(|offset| StepLayout::strided(width, width, offset)),
        );
        let steps = Vec::from_iter(run.iter().map(|row| step_of(run, row)));
        layouts.iter().find_map(|layout| {
            let read = |row: &Row, column: usize| {
                layout.source(&steps[row.index], row.index, column).map_or(0.0, |at| self.values[at])
            };
            self.explain(&read, || format!("takes {} in each step {}", self.name, layout.words))
        })
    }

    fn other_columns(&self) -> Option<Observed> {
        let or_weights = if self.target.operands.op.is_matmul() && !self.is_ids {
            "; or else its weights' columns are in the inverse order"
        } else {
            ""
        };
        column_orders(self.values.ncols(), self.head).into_iter().find_map(|sources| {
            let what = || {
                format!(
                    "reads {} with columns that are {}{or_weights}",
                    self.name,
                    order(&sources, self.head)
                )
            };
            self.explain(&|row, column| self.at(row, sources[column]), what)
        })
    }

    /// The input is held within a range, as a cast to a narrow type does it.
    fn limited(&self) -> Option<Observed> {
        type Way = (&'static str, fn(f32, f32) -> f32);
        let ways: [Way; 2] = [
            ("clamps {} to", |x, limit| x.clamp(-limit, limit)),
            ("wraps {} around at", |x, limit| (x + limit).rem_euclid(2.0 * limit) - limit),
        ];
        let (subject, first) = (self.subject, self.subject.area.rows[0]);
        let largest = self.values.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
        (!self.is_ids && largest.is_normal() && !self.target.operands.op.has_history()).then_some(())?;
        ways.into_iter().find_map(|(words, limited)| {
            let read =
                |limit: f64| move |row: &Row, column: usize| limited(self.at(row, column), limit as f32);
            let error = |limit: f64| {
                let output = (limit < largest.into() && 64.0 * limit > largest.into())
                    .then(|| self.target.output(&[(self.index, &read(limit))], &[subject.row(first)]));
                let each = |(column, y): (usize, &f64)| {
                    subject.weight((first, column)) * (y - subject.wrong.got[[first, column]]).powi(2)
                };
                output.flatten().map_or(f64::INFINITY, |output| output.iter().enumerate().map(each).sum())
            };
            let limit = best_parameter(error)?;
            self.explain(&read(limit), || format!("{} ±{}", words.replace("{}", &self.name), number(limit)))
        })
    }

    /// A norm's weights are folded into a product twice, or not at all.
    fn with_vector(&self) -> Option<Observed> {
        let vectors = self.subject.context.vectors();
        let mut vectors =
            vectors.iter().filter(|(_, vector)| vector.len() == self.values.ncols() && !self.is_ids).take(8);
        vectors.find_map(|(name, vector)| {
            let times = self.explain(&|row, column| self.at(row, column) * vector[column], || {
                format!("multiplies {} by {name}", self.name)
            });
            times.or_else(|| {
                self.explain(&|row, column| self.at(row, column) / vector[column], || {
                    format!("divides {} by {name}", self.name)
                })
            })
        })
    }
}
