//! Solves a product for what it did with its input: a factor for each block of its sums, or the whole input.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Row, expert_index};
use layerdiff_cpu::fast::dequantize;
use layerdiff_report::wording::number;
use layerdiff_report::{MapAxis, Observed, ValueMap};
use ndarray::{Array1, Array2, Axis, s};

use crate::columns::{order, some_of, sources};
use crate::measure::gains::Levels;
use crate::measure::subject::Subject;
use crate::measure::variants::{Target, budget};
use crate::stats::{Cholesky, roughly};

/// The most factors that are solved for at once.
const MAX_FACTORS: usize = 640;
/// The equations that are taken for each factor.
const EQUATIONS_PER_FACTOR: usize = 4;

/// Each term of the sums has a factor, which is shared by a block of terms or by a place in each block.
pub(super) fn gains_of_terms(subject: &Subject) -> Option<Observed> {
    let length = subject.op().matrices().first().filter(|_| subject.op().is_matmul())?.columns();
    let coarse = length.div_ceil(MAX_FACTORS / 4).next_power_of_two();
    // A group is a term's index over the first number, modulo the second.
    let groupings =
        [(coarse.max(32), length), (coarse.max(8), length), (1, 32), (16, 16), (1, length), (1, 256)];
    let mut tried = BTreeSet::new();
    groupings.into_iter().find_map(|(size, period)| {
        let count = length.div_ceil(size).min(period);
        // With a factor for nearly every input of the wrong rows, any other input would fit.
        (4 * count <= length * subject.area.rows.len()
            && (2..=MAX_FACTORS).contains(&count)
            && tried.insert((size, count)))
        .then_some(())?;
        with_groups(subject, length, count, &|term| term / size % period)
    })
}

fn with_groups(
    subject: &Subject,
    length: usize,
    count: usize,
    group: &dyn Fn(usize) -> usize,
) -> Option<Observed> {
    let (wrong, matrices) = (subject.wrong, subject.op().matrices());
    let elements = subject.area.sample(EQUATIONS_PER_FACTOR * count + 128);
    (elements.len() >= 2 * count).then_some(())?;
    let (mut table, mut errors) =
        (Array2::<f64>::zeros((elements.len(), count)), Array1::zeros(elements.len()));
    let (mut decoded, groups) = (BTreeMap::new(), Vec::from_iter((0..length).map(group)));
    for (index, &at @ (row, column)) in elements.iter().enumerate() {
        let (slot, x, scale) =
            (column / matrices[0].rows(), &wrong.piece.inputs[0], subject.weight(at).sqrt());
        let matrix = wrong
            .piece
            .inputs
            .get(1)
            .map_or(Some(0), |ids| expert_index(ids[[row, slot]], matrices.len()))?;
        let output = column % matrices[0].rows();
        let weights = decoded
            .entry((matrix, output))
            .or_insert_with(|| dequantize(&matrices[matrix].row_range(output, 1)));
        let start = slot * length % x.ncols();
        for ((x, &w), &group) in x.slice(s![row, start..start + length]).iter().zip(&*weights).zip(&groups) {
            table[[index, group]] += scale * x * f64::from(w);
        }
        errors[index] = scale * (wrong.got[at] - wrong.right[at]);
    }
    let (matrix, products) = (Cholesky::with_ridge(table.t().dot(&table))?, table.t().dot(&errors));
    let left = (&errors - table.dot(&matrix.solve(products.view()))).pow2().sum();
    (left < 2.0 * elements.len() as f64).then_some(())?;
    let mut fits = matrix.fit(products.view());
    fits.iter_mut().for_each(|fit| fit.value += 1.0);

    let budget = budget();
    let target = Target::all(subject, &budget).into_iter().next()?;
    let explain = |gains: &[f64], free: usize, share: f64| {
        let read = |row: &Row, column: usize| {
            target.operands.inputs[0][[row.index, column]] * gains[groups[column % length]] as f32
        };
        target.explain_within(subject.op(), &[(0, &read)], free, share)
    };
    let gains = Vec::from_iter(fits.iter().map(|fit| fit.value));
    let head = target
        .place
        .and_then(|place| place.input(0)?.head_width())
        .filter(|&head| length.is_multiple_of(head));
    let in_levels = Levels::of(&fits, 1.0).and_then(|levels| {
        // Parts of a sum that are scaled on their own are rounded on their own too.
        let found = explain(&levels.values, levels.free(), 0.0)
            .or_else(|| explain(&levels.values, levels.free(), 0.5))?;
        let parts = levels.sets.iter().map(|(gain, set)| {
            let terms = some_of(
                "input column",
                &(0..length).filter(|&term| set.contains(&groups[term])).collect(),
                length,
                head,
            );
            match *gain {
                0.0 => format!("the terms of {terms} are left out"),
                2.0 => format!("the terms of {terms} count twice"),
                gain => format!("the terms of {terms} are multiplied by {}", number(gain)),
            }
        });
        let text = format!("in each sum over {length} inputs, {}", Vec::from_iter(parts).join(", and "));
        let is_whole = levels.sets.iter().all(|(gain, _)| gain.fract() == 0.0);
        Some(if is_whole { found.proven("term-gains", text) } else { found.observed("term-gains", text) })
    });
    let observed = in_levels.or_else(|| {
        let found = explain(&gains, count, 0.5 + 3.0 * count as f64 / elements.len() as f64)?;
        let changed = Vec::from_iter((0..count).filter(|&index| !fits[index].may_be(1.0)));
        let [least, most] = [f64::min, f64::max].map(|pick| changed.iter().map(|&index| gains[index]).reduce(pick));
        let alike = some_of("input column", &(0..length).filter(|&term| groups[term] == groups[0]).collect(), length, None);
        let text = format!(
            "the terms of each sum are multiplied by factors from {} to {}, as with wrong scales along the input: {} of \
             {count} groups have one, and the first group is {alike}",
            roughly(least?), roughly(most?), changed.len()
        );
        Some(found.observed("term-gains", text))
    })?;
    let terms = (0..length).step_by(length.div_ceil(ValueMap::MAX_COLUMNS));
    Some(observed.with_map(ValueMap {
        title: "The factor of each term of the sums".to_owned(),
        rows: MapAxis::new("output", ["all"]),
        columns: MapAxis::new("input column", terms.clone()),
        unit: "factor".to_owned(),
        values: vec![terms.map(|term| gains[groups[term]] as f32).collect()],
        right: 1.0,
    }))
}

/// The result is the right matrix times some other input. A matrix with far more outputs than inputs, such as the
/// head's, gives few of all possible rows, so this proves that the matrix is right and the input is not.
pub(super) fn solved_input(subject: &Subject) -> Option<Observed> {
    const MAX_INPUTS: usize = 2048;
    /// An input that is nearer than this to the recorded one may only be rounded.
    const NEAR: f64 = 0.1;
    let (Op::Matmul(op), wrong) = (subject.op(), subject.wrong) else { return None };
    let (outputs, length) = (op.weight.rows(), op.weight.columns());
    (outputs >= 2 * length && length <= MAX_INPUTS).then_some(())?;
    let chosen = Vec::from_iter((0..outputs).step_by((outputs / (EQUATIONS_PER_FACTOR * length)).max(1)));
    let weights = dequantize(&op.weight.gather(&chosen)).mapv(f64::from);
    let matrix = Cholesky::of(weights.t().dot(&weights))?;
    let mut solved = BTreeMap::new();
    for &row in &subject.area.rows {
        let got =
            Array1::from_iter(chosen.iter().map(|&column| wrong.got[[row, column]] - subject.bias(column)));
        solved.insert(subject.row(row).index, matrix.solve(got.dot(&weights).view()));
    }
    let budget = budget();
    let target = Target::all(subject, &budget).into_iter().next()?;
    let recorded = &target.operands.inputs[0];
    let read = |row: &Row, column: usize| {
        solved.get(&row.index).map_or(recorded[[row.index, column]], |x| x[column] as f32)
    };
    let found = target.explain_within(
        subject.op(),
        &[(0, &read)],
        length * solved.len(),
        2.0 * length as f64 / chosen.len() as f64,
    )?;

    let start = "the result is what the right weights give for another input, which was solved for";
    if wrong.is_in_span {
        return Some(found.observed("solved-input", format!("{start}, so the fault lies before this op")));
    }
    let (rows, all) = (
        Vec::from_iter(solved.keys().copied()),
        Vec::from_iter(solved.values().flatten().map(|&x| x as f32)),
    );
    let (used, own) =
        (Array2::from_shape_vec((rows.len(), length), all).ok()?, recorded.select(Axis(0), &rows));
    let moved = sources(used.view(), own.view()).filter(|sources| rows.len() >= 4 && !sources.is_sorted());
    let as_moved = moved.and_then(|sources| {
        let found = target.explain(subject.op(), &[(0, &|row, column| recorded[[row.index, sources[column]]])], length)?;
        let text = format!("the op reads its input with columns that are {}; or else its weights' columns are in the inverse order", order(&sources, None));
        Some(found.proven("other-input", text))
    });
    let errors = (&used - &own).pow2().sum_axis(Axis(0));
    let differing = BTreeSet::from_iter(
        (0..length).filter(|&column| 100.0 * errors[column] > errors.sum() / length as f32),
    );
    if as_moved.is_some() {
        return as_moved;
    } else if 4 * differing.len() < 3 * length {
        let columns = some_of("column", &differing, length, None);
        return Some(found.observed(
            "solved-input",
            format!("{start}, and differs from the recorded one only in {columns}"),
        ));
    }
    let distance = |x: &Array1<f64>, row: usize| {
        ((recorded.row(row).mapv(f64::from) - x).pow2().sum() / x.dot(x)).sqrt()
    };
    let own = solved.iter().map(|(&row, x)| distance(x, row)).fold(0.0, f64::max);
    let nearest = solved
        .values()
        .flat_map(|x| (0..recorded.len_of(Axis(0))).map(move |row| distance(x, row)))
        .fold(f64::INFINITY, f64::min);
    if nearest < NEAR {
        return Some(found.observed(
            "solved-input",
            format!("{start}, and differs from the recorded one by up to {}%", roughly(100.0 * own)),
        ));
    }
    let norm = target.place.and_then(|place| place.input(0)).map(|place| place.get());
    let is_normed = |weight: &[f32]| {
        let mean_square = |x: &Array1<f64>| {
            x.iter().zip(weight.iter().cycle()).map(|(x, &w)| (x / f64::from(w)).powi(2)).sum::<f64>()
                / length as f64
        };
        solved.values().all(|x| (mean_square(x) - 1.0).abs() < 0.03)
    };
    let origin = match norm {
        Some(node @ layerdiff_model::Node { op: Op::RmsNorm(op), .. }) if is_normed(&op.weight) => {
            format!(
                "; it has the size that {} gives, as the state of a token that was not recorded would, such as padding",
                node.name()
            )
        }
        _ => String::new(),
    };
    // With many rows, another input for each may be what other weights amount to.
    (rows.len() < 8 || !origin.is_empty()).then_some(())?;
    Some(found.proven(
        "solved-input",
        format!(
            "{start}. No recorded row has that input: the nearest is {:.0}% away{origin}",
            100.0 * nearest
        ),
    ))
}
