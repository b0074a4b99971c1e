//! Finds wrong values that are right values of another place: another tensor, row, column or layout.

use std::collections::BTreeSet;

use layerdiff_report::Observed;
use layerdiff_report::wording::numbered;
use ndarray::{Array2, Axis};

use crate::columns::{order, progressions, sequence, sources};
use crate::measure::area::Element;
use crate::measure::context::{Role, Tensor, bias_of};
use crate::measure::layouts::{
    RowRule, StepLayout, column_orders, mixed_axes, row_rules, stale_rules, step_of,
};
use crate::measure::subject::{Subject, Value};
use crate::replay::spread;

/// The columns of a row that are compared in a search. The finding is then held against all of them.
const COMPARED: usize = 64;

/// The result is another tensor, such as the op's own input.
pub(super) fn other_tensor(subject: &Subject) -> Option<Observed> {
    subject.alike().filter(|tensor| !matches!(tensor.role, Role::Right | Role::Record)).find_map(|tensor| {
        let found = subject.explain(1, |(row, column)| tensor.at(subject.row(row).index, column))?;
        let skipped = if tensor.role == Role::Input { ", unchanged" } else { "" };
        Some(found.proven("other-tensor", format!("the result is {}{skipped}", tensor.name)))
    })
}

/// Each wrong row is another row of one tensor, or zero.
pub(super) fn other_rows(subject: &Subject) -> Option<Observed> {
    // Of the rules that fit all rows, one about a stale buffer says most, and that needs the engine's own result.
    let mut best: Option<(usize, Observed)> = None;
    for tensor in subject.alike() {
        let Some((rank, observed)) = rows_of(subject, tensor) else { continue };
        best = best.into_iter().chain([(rank, observed)]).min_by_key(|(rank, _)| *rank);
    }
    best.map(|(_, observed)| observed)
}

/// The finding for one `tensor`, after a rank that is lower for a simpler rule.
fn rows_of(subject: &Subject, tensor: &Tensor) -> Option<(usize, Observed)> {
    let run = subject.context.run;
    // For each wrong row, the rows that it may be. There are several if a token repeats, and none if it is zero.
    let mut sources: Vec<(usize, Vec<usize>)> = Vec::new();
    for &row in subject.area.rows.iter().filter(|&&row| !subject.area.in_row(row).is_empty()) {
        let all = subject.area.in_row(row);
        let elements = spread(all, COMPARED);
        let own = subject.row(row).index;
        let end = if tensor.role == Role::Record { own } else { run.len() };
        let is_zero = elements.iter().all(|&at| subject.wrong.got[at] == 0.0);
        let found =
            Vec::from_iter((0..end).filter(|&source| {
                !is_zero && subject.fits(&elements, |(_, column)| tensor.at(source, column))
            }));
        (is_zero || !found.is_empty()).then_some(())?;
        sources.push((row, found));
    }
    let (zeros, sources): (Vec<_>, Vec<_>) = sources.into_iter().partition(|(_, found)| found.is_empty());
    let (first, candidates) = sources.get(sources.len() / 2)?;
    let mut rules = row_rules(run);
    for &source in candidates.iter().take(8) {
        rules.push(RowRule::new(run, format!("position {}", run[source].position), move |_| Some(source)));
        let distance = source as isize - subject.row(*first).index as isize;
        rules.extend((distance != 0).then(|| RowRule::shift(run, distance)));
    }
    let follows = |rule: &RowRule, (row, found): &(usize, Vec<usize>)| {
        rule.source(&subject.row(*row)).filter(|source| found.contains(source))
    };
    let misses = |rule: &RowRule| sources.iter().filter(|each| follows(rule, each).is_none()).count();
    let (index, rule) = rules.iter().enumerate().min_by_key(|(_, rule)| misses(rule))?;
    let rule = Some(rule).filter(|rule| 3 * misses(rule) <= sources.len());

    let (mut taken, mut exceptions) = (vec![None; subject.wrong.got.nrows()], Vec::new());
    for (row, slot) in taken.iter_mut().enumerate() {
        *slot = rule.and_then(|rule| rule.source(&subject.row(row))).or(Some(subject.row(row).index));
    }
    zeros.iter().for_each(|(row, _)| taken[*row] = None);
    for each @ (row, found) in
        sources.iter().filter(|each| rule.is_none_or(|rule| follows(rule, each).is_none()))
    {
        let own = subject.row(*row);
        let nearest = *found.iter().min_by_key(|source| source.abs_diff(own.index))?;
        taken[each.0] = Some(nearest);
        exceptions.push((own.position, run[nearest].position));
    }
    let value = |(row, column): Element| match taken[row] {
        // A row is no evidence for itself.
        Some(source) if tensor.role == Role::Record && source >= subject.row(row).index => (f64::NAN, 0.0),
        Some(source) => tensor.at(source, column),
        None => (0.0, 0.0),
    };
    let found = subject.explain(1 + exceptions.len(), value)?;

    let (targets, origins): (Vec<_>, Vec<_>) = exceptions.iter().copied().unzip();
    let listed = format!("positions {} hold that of positions {}", sequence(&targets), sequence(&origins));
    let mut text = match rule {
        Some(rule) if exceptions.is_empty() => format!("the values are {} for {}", tensor.name, rule.words),
        Some(rule) => format!("the values are {} for {}, except that {listed}", tensor.name, rule.words),
        None => format!("the values are {} for other tokens: {listed}", tensor.name),
    };
    if !zeros.is_empty() {
        let positions = zeros.iter().map(|(row, _)| subject.row(*row).position);
        text += &format!(", and zero at {}", numbered("position", positions.collect()));
    }
    // The engine's own result says more only where a buffer still holds it.
    let is_indirect = tensor.role == Role::Record && index >= stale_rules(run).len();
    Some((
        (exceptions.len() + usize::from(is_indirect)) * rules.len() + index,
        found.proven("other-rows", text),
    ))
}

/// The result of each step is laid out with its axes mixed up, or with a wrong stride or offset.
pub(super) fn other_layout(subject: &Subject) -> Option<Observed> {
    let (run, right) = (subject.context.run, &subject.context.tensors[0]);
    let steps = Vec::from_iter(subject.wrong.piece.rows.iter().map(|row| step_of(run, row)));
    let source = |layout: &StepLayout, (row, column): Element| {
        layout.source(&steps[row], subject.row(row).index, column)
    };
    let mut layouts = mixed_axes(subject.width(), subject.context.head);
    layouts.extend(measured_strides(subject));
    layouts.iter().find_map(|layout| {
        // What lies past the end of a buffer is not known, so each such value is a free one.
        let outside = subject.area.support.iter().filter(|&&at| source(layout, at).is_none()).count();
        let value = |at: Element| {
            source(layout, at).map_or((subject.wrong.got[at], 0.0), |(row, column)| right.at(row, column))
        };
        let found = subject.explain(1 + outside, value)?;
        Some(
            found
                .proven("other-layout", format!("the result of each step is the right one {}", layout.words)),
        )
    })
}

/// The strides and offsets at which the first two wrong rows of a step begin in that step's right values.
fn measured_strides(subject: &Subject) -> Vec<StepLayout> {
    let (run, right, width) = (subject.context.run, &subject.context.tensors[0], subject.width());
    let start_of = |row: usize| {
        let (step, elements) = (step_of(run, &subject.row(row)), subject.area.in_row(row));
        let elements = &elements[elements.len() / 4..][..COMPARED.min(elements.len() / 2)];
        let (first, length) = (elements.first()?.1, step.len() * width);
        let value = |at: usize| -> Value {
            if at < length { right.at(step.start + at / width, at % width) } else { (f64::NAN, 0.0) }
        };
        let found =
            (0..length).find(|start| subject.fits(elements, |(_, column)| value(start + column - first)))?;
        Some(((subject.row(row).index - step.start) as isize, found as isize - first as isize))
    };
    let starts = Vec::from_iter(subject.area.rows.iter().take(2).filter_map(|&row| start_of(row)));
    let Some(&(row, start)) = starts.first() else { return Vec::new() };
    let through_both =
        starts.get(1).and_then(|(later, its_start)| (its_start - start).checked_div(later - row));
    let strides = [Some(width as isize), start.checked_div(row), through_both].into_iter().flatten();
    let strides = strides.filter(|&stride| stride > 0 && (stride, start) != (width as isize, row * stride));
    strides.map(|stride| StepLayout::strided(width, stride as usize, start - row * stride)).collect()
}

/// Each column is a column of the right result or of another tensor, or zero.
pub(super) fn other_columns(subject: &Subject) -> Option<Observed> {
    let (right, head) = (&subject.context.tensors[0], subject.context.head);
    let of_own = column_orders(subject.width(), head).into_iter().find_map(|sources| {
        let found = subject.explain(1, |(row, column)| right.at(subject.row(row).index, sources[column]))?;
        Some(found.proven("other-columns", format!("the result's columns are {}", order(&sources, head))))
    });
    of_own.or_else(|| searched_columns(subject)).or_else(|| other_rows_of_weights(subject))
}

/// Each column is another column of the right product, plus its own bias.
fn other_rows_of_weights(subject: &Subject) -> Option<Observed> {
    let (wrong, head) = (subject.wrong, subject.context.head);
    bias_of(subject.op()).filter(|_| subject.op().is_matmul())?;
    let unbiased = |values: &Array2<f64>| {
        let values = Array2::from_shape_fn(values.dim(), |at| (values[at] - subject.bias(at.1)) as f32);
        values.select(Axis(0), &subject.area.rows)
    };
    let sources = sources(unbiased(&wrong.got).view(), unbiased(&wrong.right).view())?;
    let found = subject.explain(2 * progressions(&sources).len(), |(row, column)| {
        let source = (row, sources[column]);
        (wrong.right[source] - subject.bias(source.1) + subject.bias(column), wrong.variance[source])
    })?;
    Some(found.proven(
        "other-columns",
        format!("the bias is in place, and the rows of the weights are {}", order(&sources, head)),
    ))
}

/// Searches all tensors, side by side, for each column.
fn searched_columns(subject: &Subject) -> Option<Observed> {
    /// The search takes a time that grows with the square of the width.
    const MAX_WIDTH: usize = 1 << 15;
    let (width, head) = (subject.width(), subject.context.head);
    let tensors = Vec::from_iter(subject.context.tensors.iter().filter(|tensor| tensor.role != Role::Record));
    let pool = Vec::from_iter(
        tensors
            .iter()
            .enumerate()
            .flat_map(|(index, tensor)| (0..tensor.width()).map(move |column| (index, column))),
    );
    (width <= MAX_WIDTH).then_some(())?;
    let value = |row: usize, source: usize| {
        pool.get(source)
            .map_or((0.0, 0.0), |&(index, column)| tensors[index].at(subject.row(row).index, column))
    };
    let rows = spread(&subject.area.rows, 16);
    let misfit = |column: usize, source: usize| {
        let each = rows.iter().map(|&row| subject.misfit((row, column), value(row, source)));
        each.into_iter()
            .try_fold(0.0, |sum, z2| Some(sum + z2).filter(|&sum| sum <= 12.0 + 2.0 * rows.len() as f64))
    };
    // The index after the pool's last stands for zero.
    let mut sources: Vec<usize> = Vec::new();
    for column in 0..width {
        let continued = match sources[..] {
            [.., before, last] => (2 * last).checked_sub(before).filter(|&next| next <= pool.len()),
            _ => None,
        };
        let is_zero = rows.iter().all(|&row| subject.wrong.got[[row, column]] == 0.0);
        let likely = [continued, Some(column), is_zero.then_some(pool.len())].into_iter().flatten();
        let best_of = |sources: std::ops::Range<usize>| {
            let all = sources.filter_map(|source| Some((misfit(column, source)?, source)));
            all.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, source)| source)
        };
        let found = likely.into_iter().find(|&source| misfit(column, source).is_some());
        sources.push(found.or_else(|| best_of(0..width)).or_else(|| best_of(width..pool.len()))?);
    }
    let tensor_of = |source: &usize| pool.get(*source).map(|&(index, _)| index);
    let runs = Vec::from_iter(sources.chunk_by(|a, b| tensor_of(a) == tensor_of(b)));
    // With few rows a column matches some other one by chance, so each break in the order costs two values.
    let free = 2 * runs.iter().map(|run| progressions(run).len()).sum::<usize>();
    let found = subject.explain(free, |(row, column)| value(row, sources[column]))?;

    let moved = BTreeSet::from_iter((0..width).filter(|&column| sources[column] != column));
    let text = if runs.len() == 1 && sources[0] < width && 2 * moved.len() > width {
        format!("the result's columns are {}", order(&sources, head))
    } else {
        let mut parts = Vec::new();
        let origins = BTreeSet::from_iter(moved.iter().map(|&column| tensor_of(&sources[column])));
        for origin in origins.into_iter().take(4) {
            // A column that stays in its place belongs to the run that passes through it.
            let is_part = |&column: &usize| {
                tensor_of(&sources[column]) == origin && (moved.contains(&column) || 2 * moved.len() > width)
            };
            let targets = Vec::from_iter((0..width).filter(is_part));
            parts.push(match origin {
                None => format!("columns {} are zero", sequence(&targets)),
                Some(index) => {
                    let columns = Vec::from_iter(targets.iter().map(|&column| pool[sources[column]].1));
                    format!(
                        "columns {} hold columns {} of {}",
                        sequence(&targets),
                        sequence(&columns),
                        tensors[index].name
                    )
                }
            });
        }
        parts.join("; ")
    };
    Some(found.proven("other-columns", text))
}
