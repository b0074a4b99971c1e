//! Finds the function that was applied to each element: another activation, a clamp, a constant, a coarse grid.

use std::collections::BTreeSet;

use layerdiff_core::{Activation, Op, Unary};
use layerdiff_cpu::reference::activation;
use layerdiff_report::Observed;
use layerdiff_report::wording::number;
use ndarray::{Array2, ArrayView1};

use crate::measure::area::Element;
use crate::measure::context::Role;
use crate::measure::layouts::step_of;
use crate::measure::subject::Subject;
use crate::stats::{roughly, with_digits};

/// A formula in `x`, with `{}` where its positive parameter goes if it has one.
type Formula = (&'static str, fn(f64, f64) -> f64);

fn sigmoid(x: f64) -> f64 {
    Unary::Sigmoid.apply(x)
}

const FORMULAS: &[Formula] = &[
    ("x", |x, _| x),
    ("SiLU(x)", |x, _| activation(Activation::Silu, x)),
    ("GELU(x)", |x, _| activation(Activation::Gelu, x)),
    ("GELU(x) by tanh", |x, _| activation(Activation::GeluTanh, x)),
    ("ReLU(x)", |x, _| x.max(0.0)),
    ("ReLU(x)²", |x, _| x.max(0.0).powi(2)),
    ("σ(x)", |x, _| sigmoid(x)),
    ("x · σ(−x)", |x, _| x * sigmoid(-x)),
    ("σ(−x)", |x, _| sigmoid(-x)),
    ("tanh(x)", |x, _| x.tanh()),
    ("x · tanh(x)", |x, _| x * x.tanh()),
    ("softplus(x)", |x, _| Unary::Softplus.apply(x)),
    ("Mish(x)", |x, _| x * Unary::Softplus.apply(x).tanh()),
    ("hard-swish(x)", |x, _| x * (x + 3.0).clamp(0.0, 6.0) / 6.0),
    ("ELU(x)", |x, _| if x > 0.0 { x } else { x.exp_m1() }),
    ("x + 1", |x, _| x + 1.0),
    ("x − 1", |x, _| x - 1.0),
    ("|x|", |x, _| x.abs()),
    ("x²", |x, _| x * x),
    ("√x", |x, _| x.sqrt()),
    ("1 / x", |x, _| x.recip()),
    ("exp(x)", |x, _| x.exp()),
    ("log(x)", |x, _| x.ln()),
    ("min(x, {})", f64::min),
    ("max(x, −{})", |x, limit| x.max(-limit)),
    ("x clamped to ±{}", |x, limit| x.max(-limit).min(limit)),
    ("{} · tanh(x / {})", |x, cap| cap * (x / cap).tanh()),
    ("x · σ({} x)", |x, slope| x * sigmoid(slope * x)),
    ("σ({} x)", |x, slope| sigmoid(slope * x)),
    ("x · Φ({} x)", |x, slope| activation(Activation::Gelu, slope * x) / slope),
    ("x / 2 · (1 + tanh({} x))", |x, slope| x * sigmoid(2.0 * slope * x)),
    ("GELU(x) by tanh, with {} for the 0.044715 before x³", |x, cubic| {
        x * sigmoid(1.595_769_121_605_731 * (x + cubic * x.powi(3)))
    }),
    ("GELU(x) by tanh, with {} for √(2/π)", |x, factor| {
        x * sigmoid(2.0 * factor * (x + 0.044_715 * x.powi(3)))
    }),
    ("leaky ReLU(x), of slope {}", |x, slope| x.max(slope * x)),
    ("SiLU(min(x, {}))", |x, limit| activation(Activation::Silu, x.min(limit))),
    ("SiLU(x clamped to ±{})", |x, limit| activation(Activation::Silu, x.max(-limit).min(limit))),
    ("SiLU({} x)", |x, slope| activation(Activation::Silu, slope * x)),
];

/// What a formula may have been applied to, and what its result was then multiplied by.
struct Argument {
    name: String,
    values: Array2<f64>,
    factor: Option<(String, Array2<f64>)>,
}

impl Argument {
    fn times(&self, at: Element) -> f64 {
        self.factor.as_ref().map_or(1.0, |(_, values)| values[at])
    }
}

/// The inputs of an element-wise op, the gate before a product, and the right result.
fn arguments(subject: &Subject) -> Vec<Argument> {
    let (piece, context) = (&subject.wrong.piece, subject.context);
    let inputs = Vec::from_iter(
        subject
            .alike()
            .filter(|tensor| tensor.role == Role::Input)
            .map(|tensor| (tensor.name.clone(), piece.rows_of(&tensor.values))),
    );
    let argument = |(name, values): &(String, Array2<f64>), factor: Option<&(String, Array2<f64>)>| {
        Argument { name: name.clone(), values: values.clone(), factor: factor.cloned() }
    };
    let mut all = Vec::new();
    match (subject.op(), &inputs[..]) {
        (Op::Mul, [a, b]) => {
            for (index, other) in [b, a].into_iter().enumerate() {
                let producer = context.place.and_then(|place| place.input(index));
                let gate = producer
                    .filter(|place| matches!(place.get().op, Op::Activation(_) | Op::Unary(_)))
                    .and_then(|place| place.input(0));
                let gate = gate
                    .and_then(|gate| subject.alike().find(|tensor| gate.get().names.contains(&tensor.name)));
                if let Some(gate) = gate.map(|tensor| (tensor.name.clone(), piece.rows_of(&tensor.values))) {
                    all.extend([argument(&gate, Some(other)), argument(other, Some(&gate))]);
                }
            }
            all.extend([argument(a, Some(b)), argument(b, Some(a))]);
        }
        (op, [x]) if is_unary(op) => all.push(argument(x, None)),
        _ => {}
    }
    all.push(argument(&("the right result".to_owned(), subject.wrong.right.clone()), None));
    all
}

fn is_unary(op: &Op) -> bool {
    matches!(op, Op::Activation(_) | Op::Unary(_) | Op::SoftCap(_) | Op::Scale(_))
}

/// The result is a known formula of the input or of the right result.
pub(super) fn formula(subject: &Subject) -> Option<Observed> {
    let (arguments, elements) = (arguments(subject), subject.area.sample(128));
    let weights = Vec::from_iter(elements.iter().map(|&at| subject.weight(at)));
    let mut all = Vec::new();
    for (&(text, function), argument) in
        FORMULAS.iter().flat_map(|it| arguments.iter().map(move |argument| (it, argument)))
    {
        let error = |parameter: f64| {
            let each = |(&at, weight): (&Element, &f64)| {
                weight
                    * (argument.times(at) * function(argument.values[at], parameter) - subject.wrong.got[at])
                        .powi(2)
            };
            elements.iter().zip(&weights).map(each).sum::<f64>()
        };
        // A formula with a parameter can imitate others, so it must fit clearly better.
        let (parameter, cost) =
            if text.contains("{}") { (best_parameter(error), 2.0) } else { (Some(0.0), 1.0) };
        all.extend(
            parameter.map(|it| {
                (cost * (error(it) + 4.0), text.replace("{}", &number(it)), function, it, argument)
            }),
        );
    }
    all.sort_by(|a, b| a.0.abs().total_cmp(&b.0.abs()));
    all.into_iter().take(4).find_map(|(_, text, function, parameter, argument)| {
        let found = subject.explain(2, |at| {
            let (x, factor) = (argument.values[at], argument.times(at));
            let (y, variance) = subject.computed(factor * function(x, parameter));
            let noise = if argument.factor.is_none() && !is_unary(subject.op()) {
                subject.wrong.variance[at].sqrt()
            } else {
                subject.roundoff() * x
            };
            (y, 2.0 * variance + (factor * function(x + noise, parameter) - y).powi(2))
        })?;
        let times = argument.factor.as_ref().map_or(String::new(), |(name, _)| format!(" times {name}"));
        Some(found.observed("function", format!("the result is {text}{times}, where x is {}", argument.name)))
    })
}

/// The roundest positive number at which `error` is about as small as it gets.
pub(super) fn best_parameter(error: impl Fn(f64) -> f64) -> Option<f64> {
    let (mut best, mut ratio) = (1.0, 2.0_f64);
    for reach in [18, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4] {
        let tried = (-reach..=reach).map(|power| best * ratio.powi(power)).map(|value| (error(value), value));
        best = tried.filter(|(error, _)| error.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0))?.1;
        ratio = ratio.powf(0.25);
    }
    let limit = 1.02 * error(best) + 9.0;
    (1..7).map(|digits| with_digits(best, digits)).find(|&value| error(value) <= limit).or(Some(best))
}

/// The right result is held between two limits.
pub(super) fn clamp(subject: &Subject) -> Option<Observed> {
    let (got, right) = (&subject.wrong.got, &subject.wrong.right);
    let limit = |is_cut: fn(f64, f64) -> bool| {
        subject.area.support.iter().find(|&&at| is_cut(got[at], right[at])).map(|&at| got[at])
    };
    let (low, high) = (limit(|got, right| got > right), limit(|got, right| got < right));
    let text = match (low, high) {
        (Some(low), Some(high)) if low < high => format!("to between {} and {}", number(low), number(high)),
        (Some(low), None) => format!("to at least {}", number(low)),
        (None, Some(high)) => format!("to at most {}", number(high)),
        _ => return None,
    };
    let found = subject.explain(2, |at| {
        (right[at].max(low.unwrap_or(f64::NEG_INFINITY)).min(high.unwrap_or(f64::INFINITY)), 0.0)
    })?;
    Some(found.observed("clamp", format!("the right result is clamped {text}")))
}

/// The wrong elements all hold one value. If they are those past a threshold, it says so.
pub(super) fn constant(subject: &Subject) -> Option<Observed> {
    /// With fewer elements on either side, a threshold may divide them by chance.
    const MIN_ELEMENTS: usize = 6;
    let (wrong, support) = (subject.wrong, &subject.area.support);
    let value = wrong.got[*support.first()?];
    let is_value = |y: f64| y == value || !y.is_finite() && !value.is_finite();
    support.iter().all(|&at| is_value(wrong.got[at])).then_some(())?;
    let words = if value.is_finite() { number(value) } else { "not finite".to_owned() };
    let held = |at: Element| (if is_value(wrong.got[at]) { wrong.got[at] } else { value }, 0.0);

    type Key = (&'static str, fn(f64) -> f64, f64);
    let keys: [Key; 4] = [
        ("at least", |x| x, 1.0),
        ("at most", |x| -x, -1.0),
        ("of a size of at least", f64::abs, 1.0),
        ("of a size of at most", |x| -x.abs(), -1.0),
    ];
    let can_tell =
        support.len() >= MIN_ELEMENTS && wrong.got.iter().filter(|&&y| !is_value(y)).count() >= MIN_ELEMENTS;
    for argument in arguments(subject).iter().filter(|_| can_tell) {
        for (side, key, sign) in keys {
            let threshold = support.iter().map(|&at| key(argument.values[at])).fold(f64::INFINITY, f64::min);
            let found = subject.explain(2, |at| {
                if key(argument.values[at]) >= threshold { held(at) } else { (wrong.right[at], 0.0) }
            });
            if let Some(found) = found.filter(|found| found.region.is_empty()) {
                let text = format!(
                    "the result is {words} wherever {} is {side} {}",
                    argument.name,
                    roughly(sign * threshold)
                );
                return Some(found.observed("threshold", text));
            }
        }
    }
    // The fault's pattern already says where a NaN is.
    let found = subject.explain(1, held).filter(|_| value.is_finite())?;
    let text = if value == 0.0 {
        "the result is zero, as if it were never written".to_owned()
    } else {
        format!("the result is {words} throughout")
    };
    Some(found.observed("constant", text))
}

/// The right result is rounded to fewer bits, or to the multiples of a step.
pub(super) fn grid(subject: &Subject) -> Option<Observed> {
    let (wrong, width) = (subject.wrong, subject.width());
    type Mode = (&'static str, fn(f64) -> f64);
    let modes: [Mode; 3] = [
        ("rounded", f64::round_ties_even),
        ("cut off towards zero", f64::trunc),
        ("rounded down", f64::floor),
    ];
    let on_grid = |words: &str, round: &dyn Fn(Element, f64, fn(f64) -> f64) -> f64| {
        modes.into_iter().find_map(|(verb, mode)| {
            // Near a tie, the engine's own rounding decides the side.
            let found = subject.explain(2, |at| {
                let reach = 2.0 * wrong.variance[at].sqrt();
                let [low, high] = [-reach, reach].map(|by| round(at, wrong.right[at] + by, mode));
                subject.computed(if (low - wrong.got[at]).abs() < (high - wrong.got[at]).abs() {
                    low
                } else {
                    high
                })
            })?;
            Some(found.observed("grid", format!("the right result is {verb} to {words}")))
        })
    };
    let float = |y: f64, bits: i32, tiny: f64, mode: fn(f64) -> f64| {
        let step = y.abs().max(tiny).log2().floor().exp2() * 0.5_f64.powi(bits);
        mode(y / step) * step
    };
    let is_coarse = |bits: &i32| 0.5_f64.powi(*bits) > 8.0 * subject.roundoff();
    let named = [
        ("fp8 (E4M3)".to_owned(), 3, 0.015_625, 448.0),
        ("fp8 (E5M2)".to_owned(), 2, 0.5_f64.powi(14), 57_344.0),
    ];
    let plain =
        (1..20).filter(is_coarse).map(|bits| (format!("{bits} bit(s) of fraction"), bits, 1e-38, f64::MAX));
    let of_floats = named.into_iter().chain(plain).find_map(|(words, bits, tiny, top)| {
        on_grid(&words, &|_, y, mode| float(y, bits, tiny, mode).clamp(-top, top))
    });

    let of_step = || {
        let step = subject
            .area
            .support
            .iter()
            .map(|&at| wrong.got[at].abs())
            .filter(|&size| size > 0.0)
            .reduce(f64::min)?;
        on_grid(&format!("multiples of {}", roughly(step)), &|_, y, mode| mode(y / step) * step)
    };
    // A quantizer maps the largest size in each row, block or step to its largest code.
    let of_scaled = || {
        let blocks = [width]
            .into_iter()
            .chain(subject.context.head)
            .chain([128, 64, 32, 16])
            .filter(|&size| width.is_multiple_of(size));
        blocks.map(Some).chain([None]).find_map(|block| {
            let steps =
                Vec::from_iter(wrong.piece.rows.iter().map(|row| step_of(subject.context.run, row).start));
            let group = |(row, column): Element| {
                block.map_or_else(
                    || steps.partition_point(|&step| step < steps[row]),
                    |size| (row * width + column) / size,
                )
            };
            let mut largest = vec![0.0_f64; 1 + group((wrong.got.nrows() - 1, width - 1))];
            wrong.got.indexed_iter().for_each(|(at, y)| largest[group(at)] = largest[group(at)].max(y.abs()));
            let scope = match block {
                Some(size) if size < width => format!("with a scale for each {size} columns"),
                Some(_) => "with a scale for each row".to_owned(),
                None => "with a scale for each step".to_owned(),
            };
            let of_integers =
                [(127.0, 8), (7.0, 4), (8.0, 4), (31.0, 6), (15.0, 5)].into_iter().find_map(|(top, bits)| {
                    on_grid(&format!("integers of {bits} bits, {scope}"), &|at, y, mode| {
                        mode(y * top / largest[group(at)]) * largest[group(at)] / top
                    })
                });
            of_integers.or_else(|| {
                on_grid(&format!("fp8 (E4M3), {scope}"), &|at, y, mode| {
                    float(y * 448.0 / largest[group(at)], 3, 0.015_625, mode) * largest[group(at)] / 448.0
                })
            })
        })
    };
    of_floats.or_else(of_step).or_else(of_scaled)
}

/// An element-wise op gives some smooth function of its input. Each value is predicted from those of the two nearest
/// other inputs, so nothing is checked on what it was fitted to.
pub(super) fn any_function(subject: &Subject) -> Option<Observed> {
    const MIN_POINTS: usize = 200;
    let (wrong, x) = (subject.wrong, subject.wrong.piece.inputs.first().filter(|_| is_unary(subject.op()))?);
    let (mut seen, width) = (BTreeSet::new(), subject.width());
    let elements = subject.area.rows.iter().flat_map(|&row| (0..width).map(move |column| (row, column)));
    let mut points = Vec::from_iter(
        elements.filter(|&at| seen.insert(x[at].to_bits())).map(|at| (x[at], wrong.got[at], wrong.right[at])),
    );
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    let rough: f64 = points
        .windows(3)
        .map(|near| ((near[0].1 - near[0].2 + near[2].1 - near[2].2) / 2.0 - near[1].1 + near[1].2).powi(2))
        .sum();
    let moved: f64 = points.iter().map(|(_, got, right)| (got - right).powi(2)).sum();
    (points.len() >= MIN_POINTS && rough < 0.01 * moved).then_some(())?;
    let found = subject.explain(2, |at| {
        let next = points.partition_point(|point| point.0 < x[at]).clamp(1, points.len() - 2);
        let ((x0, y0, _), (x1, y1, _)) = (points[next - 1], points[next + 1]);
        let (y, variance) = subject.computed(y0 + (y1 - y0) * (x[at] - x0) / (x1 - x0));
        (y, variance + (y1 - y0).powi(2))
    })?;
    let shown =
        [0.02, 0.15, 0.35, 0.65, 0.85, 0.98].map(|share| points[(share * points.len() as f64) as usize]);
    let shown =
        shown.map(|(x, got, right)| format!("{} gives {} for {}", roughly(x), roughly(got), roughly(right)));
    Some(found.observed(
        "function",
        format!("the result is another function of the input alone: {}", shown.join(", ")),
    ))
}

/// The rows that are not finite are those with the largest inputs.
pub(super) fn overflow(subject: &Subject) -> Option<Observed> {
    /// With fewer rows on either side, a threshold may divide them by chance.
    const MIN_ROWS: usize = 4;
    let wrong = subject.wrong;
    let x = wrong.piece.inputs.first().filter(|_| !subject.op().looks_back_at(0))?;
    let (broken, sound): (Vec<usize>, Vec<usize>) =
        (0..x.nrows()).partition(|&row| wrong.got.row(row).iter().any(|y| !y.is_finite()));
    (broken.len().min(sound.len()) >= MIN_ROWS && broken == subject.area.rows).then_some(())?;
    type Size = (&'static str, fn(ArrayView1<f64>) -> f64);
    let sizes: [Size; 2] =
        [("largest size", |x| x.fold(0.0, |most, x| most.max(x.abs()))), ("sum of squares", |x| x.dot(&x))];
    sizes.into_iter().find_map(|(noun, size)| {
        let least = broken.iter().map(|&row| size(x.row(row))).reduce(f64::min)?;
        let most = sound.iter().map(|&row| size(x.row(row))).reduce(f64::max).filter(|&most| most < least)?;
        let text = format!(
            "the rows that are not finite are those whose input has a {noun} of {} or more, and those up to {} are right, \
             as when something overflows",
            roughly(least),
            roughly(most)
        );
        Some(Observed::new("overflow", text))
    })
}
