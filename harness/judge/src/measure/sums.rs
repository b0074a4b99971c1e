//! Finds a result that is a sum of a few known terms, each times a factor: a bias twice, a residual left out, an output
//! that is added to the last step's.

use layerdiff_core::Op;
use layerdiff_report::Observed;
use layerdiff_report::wording::number;
use ndarray::{Array1, Array2, Axis};

use crate::measure::area::Element;
use crate::measure::context::{Role, bias_of};
use crate::measure::layouts::{RowRule, stale_rules};
use crate::measure::subject::{Subject, Value};
use crate::stats::{Cholesky, Fitted};

/// The elements that the factors are fitted to.
const EQUATIONS: usize = 1024;
/// The most terms that are tried. The likelier ones come first.
const MAX_TERMS: usize = 48;

struct Term<'a> {
    name: String,
    /// Whether it is the right result or an input, of which a sum of three terms must have one.
    is_own: bool,
    value: Box<dyn Fn(Element) -> Value + 'a>,
}

/// The result is the smallest sum that fits.
pub(super) fn sum_of_terms(subject: &Subject) -> Option<Observed> {
    let elements = subject.area.sample(EQUATIONS);
    let scales = Array1::from_iter(elements.iter().map(|&at| subject.weight(at).sqrt()));
    let got = Array1::from_iter(elements.iter().map(|&at| subject.wrong.got[at])) * &scales;
    let mut terms = terms(subject);
    terms.retain(|term| elements.iter().all(|&at| (term.value)(at).0.is_finite()));
    terms.truncate(MAX_TERMS);
    let table = Array2::from_shape_fn((terms.len(), elements.len()), |(term, at)| {
        (terms[term].value)(elements[at]).0 * scales[at]
    });
    let (gram, products, total) = (table.dot(&table.t()), table.dot(&got), got.dot(&got));
    let solve = |set: &[usize]| {
        Some((Cholesky::of(gram.select(Axis(0), set).select(Axis(1), set))?, products.select(Axis(0), set)))
    };

    let mut sets = vec![Vec::<usize>::new()];
    for size in 1..=3 {
        let longer = |set: &Vec<usize>| {
            let set = set.clone();
            (set.last().map_or(0, |last| last + 1)..terms.len()).map(move |term| [&set[..], &[term]].concat())
        };
        sets = sets.iter().filter(|set| size < 3 || terms[set[0]].is_own).flat_map(longer).collect();
        let left = |set: &Vec<usize>| {
            solve(set).map(|(matrix, target)| (total - matrix.solve(target.view()).dot(&target)).max(0.0))
        };
        let fits = Vec::from_iter(sets.iter().filter_map(|set| Some((left(set)?, set))));
        let least = fits.iter().map(|(left, _)| *left).fold(2.0 * elements.len() as f64, f64::min);
        let mut best = fits.iter().filter(|(left, _)| *left <= 1.05 * least + 1.0 + 1e-14 * total).take(4);
        let found = best.find_map(|(_, set)| {
            let (matrix, target) = solve(set)?;
            confirm(
                subject,
                &Vec::from_iter(set.iter().map(|&term| &terms[term]).zip(matrix.fit(target.view()))),
            )
        });
        if found.is_some() {
            return found;
        }
    }
    None
}

fn confirm(subject: &Subject, sum: &[(&Term, Fitted)]) -> Option<Observed> {
    sum.iter().all(|(_, factor)| factor.value.abs() > 5.0 * factor.error).then_some(())?;
    // Round factors are tried first. Terms that are much alike may need the fitted ones.
    [Fitted::rounded, |factor: Fitted| factor.value].into_iter().find_map(|choose: fn(Fitted) -> f64| {
        let factors = Vec::from_iter(sum.iter().map(|&(_, factor)| choose(factor)));
        let found = subject.explain(2 * sum.len(), |at| {
            sum.iter().zip(&factors).fold((0.0, 0.0), |(total, variance), ((term, _), factor)| {
                let (y, own) = (term.value)(at);
                (total + factor * y, variance + factor * factor * (own + subject.computed(y).1))
            })
        })?;
        let mut text = "the result is".to_owned();
        for (index, (&(term, fitted), &factor)) in sum.iter().zip(&factors).enumerate() {
            let (joint, size) = match (index, factor < 0.0) {
                (0, _) => ("", factor),
                (_, false) => (", plus", factor),
                (_, true) => (", minus", -factor),
            };
            let times = if size == 1.0 { String::new() } else { format!(" {} times", number(size)) };
            text += &if term.name.is_empty() {
                format!("{joint} {}", number(size))
            } else {
                format!("{joint}{times} {}", term.name)
            };
            if let Some((_, meaning)) =
                named_factor(subject, fitted).filter(|_| sum.len() == 1 && !term.name.is_empty())
            {
                text += &format!("; that factor is {meaning}");
            }
        }
        let is_whole = factors.iter().all(|factor| (2.0 * factor).fract() == 0.0);
        Some(if is_whole { found.proven("sum", text) } else { found.observed("sum", text) })
    })
}

fn terms<'a>(subject: &'a Subject) -> Vec<Term<'a>> {
    let (run, mut terms) = (subject.context.run, Vec::new());
    let mut add = |name: String, is_own, value: Box<dyn Fn(Element) -> Value + 'a>| {
        terms.push(Term { name, is_own, value })
    };
    let (own, others): (Vec<_>, Vec<_>) = subject
        .alike()
        .filter(|tensor| tensor.role != Role::Record)
        .partition(|tensor| matches!(tensor.role, Role::Right | Role::Input));
    // A sum is best told by its own terms.
    for tensor in
        own.iter().copied().cycle().skip(usize::from(matches!(subject.op(), Op::Add))).take(own.len())
    {
        add(
            tensor.name.clone(),
            true,
            Box::new(move |(row, column)| tensor.at(subject.row(row).index, column)),
        );
    }
    add(String::new(), false, Box::new(|_| (1.0, 0.0)));
    if bias_of(subject.op()).is_some() {
        add("its bias".to_owned(), false, Box::new(|(_, column)| (subject.bias(column), 0.0)));
    }
    let (inputs, width) = (&subject.wrong.piece.inputs, subject.width());
    if let Op::Matmul(_) = subject.op() {
        let sums = inputs[0].sum_axis(Axis(1));
        add(
            "the sum of its input, as if that factor were added to every weight".to_owned(),
            false,
            Box::new(move |(row, _)| (sums[row], 0.0)),
        );
    }
    if let Op::WeightedSum = subject.op() {
        for slot in 0..inputs[1].ncols().min(8) {
            let share = move |(row, column): Element| {
                (inputs[1][[row, slot]] * inputs[0][[row, slot * width + column]], 0.0)
            };
            add(
                format!("the weighted result of each token's expert number {}", slot + 1),
                true,
                Box::new(share),
            );
        }
    }
    for tensor in subject.context.tensors[..2].iter().rev() {
        let later = (tensor.role == Role::Right).then(|| RowRule::shift(run, 1));
        for rule in stale_rules(run).into_iter().chain([RowRule::shift(run, -1)]).chain(later) {
            let sources = Vec::from_iter(subject.wrong.piece.rows.iter().map(|row| rule.source(row)));
            let value = move |(row, column): Element| {
                sources[row].map_or((0.0, 0.0), |source| tensor.at(source, column))
            };
            add(format!("{} for {}", tensor.name, rule.words), false, Box::new(value));
        }
    }
    for tensor in others {
        add(
            tensor.name.clone(),
            false,
            Box::new(move |(row, column)| tensor.at(subject.row(row).index, column)),
        );
    }
    terms
}

/// The constant of the model that `factor` is, with its meaning in words.
fn named_factor(subject: &Subject, factor: Fitted) -> Option<(f64, String)> {
    // An engine may round the constant to its own type.
    let factor = Fitted { error: factor.error.max(subject.roundoff() * factor.value.abs() / 3.0), ..factor };
    let mut known = Vec::new();
    if let Op::RmsNorm(op) = subject.op() {
        let n = op.weight.len();
        let padded = (3..11).map(|power| n.next_multiple_of(1 << power));
        for divisor in [1, n / 2, n / 4, 2 * n, subject.width()]
            .into_iter()
            .chain(padded)
            .filter(|&divisor| divisor != n)
        {
            let meaning = format!("what dividing the sum of squares by {divisor} gives, where {n} is right");
            known.push(((divisor as f64 / n as f64).sqrt(), meaning));
        }
    }
    let of_input = subject.wrong.piece.inputs.first().map(|x| x.ncols());
    let sizes = [
        ("the width of a head", subject.context.head),
        ("the result's width", Some(subject.width())),
        ("the input's width", of_input),
    ];
    for (noun, size) in
        sizes.into_iter().filter_map(|(noun, size)| Some((noun, size.filter(|&size| size > 4)?)))
    {
        let value = size as f64;
        let forms = [(value.sqrt(), "√"), (value.sqrt().recip(), "1/√"), (value, ""), (value.recip(), "1/")];
        known.extend(forms.map(|(value, form)| (value, format!("{form}{size}, where {size} is {noun}"))));
    }
    use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};
    known.extend(
        [(SQRT_2, "√2"), (FRAC_1_SQRT_2, "1/√2"), (LN_2, "ln 2"), (LOG2_E, "1/ln 2")]
            .map(|(value, name)| (value, name.to_owned())),
    );
    known.into_iter().find(|(value, _)| factor.may_be(*value) && !factor.may_be(1.0))
}

/// What the factor on the whole result equals, where a known mistake has already given its value.
pub(super) fn meaning_of_factor(subject: &Subject) -> Option<Observed> {
    let (wrong, (mut product, mut square)) = (subject.wrong, (0.0, 0.0));
    for at in subject.area.sample(EQUATIONS) {
        let weighted = subject.weight(at) * wrong.right[at];
        (product, square) = (product + weighted * wrong.got[at], square + weighted * wrong.right[at]);
    }
    let factor = product / square;
    let (_, meaning) = named_factor(subject, Fitted { value: factor, error: square.sqrt().recip() })?;
    let found = subject.explain(1, |at| {
        (factor * wrong.right[at], factor * factor * wrong.variance[at] + subject.computed(wrong.got[at]).1)
    })?;
    Some(found.observed("factor", format!("the factor is {meaning}")))
}
