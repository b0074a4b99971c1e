//! The ways in which engines take the wrong row, column or element of a tensor. They serve outputs and inputs alike.

use std::collections::BTreeSet;
use std::ops::Range;

use layerdiff_core::Row;

use crate::measure::area::Element;

type Source<'a> = Box<dyn Fn(&Row) -> Option<usize> + 'a>;

/// Which row of the run each row is taken from.
pub(super) struct RowRule<'a> {
    /// Such as `the row before`.
    pub words: String,
    source: Source<'a>,
    rows: usize,
}

impl<'a> RowRule<'a> {
    pub fn new(run: &[Row], words: impl Into<String>, source: impl Fn(&Row) -> Option<usize> + 'a) -> Self {
        Self { words: words.into(), source: Box::new(source), rows: run.len() }
    }

    /// Each row takes the one that lies `distance` rows later.
    pub fn shift(run: &[Row], distance: isize) -> Self {
        let side = if distance < 0 { "before" } else { "after" };
        let words = match distance.unsigned_abs() {
            1 => format!("the token {side}"),
            far => format!("the token {far} {side}"),
        };
        Self::new(run, words, move |row| row.index.checked_add_signed(distance))
    }

    /// `None` if the rule gives `row` no source.
    pub fn source(&self, row: &Row) -> Option<usize> {
        (self.source)(row).filter(|&source| source < self.rows)
    }
}

/// The rows of the run that are in the step of `row`.
pub(super) fn step_of(run: &[Row], row: &Row) -> Range<usize> {
    run.partition_point(|other| other.step < row.step)..run.partition_point(|other| other.step <= row.step)
}

/// The rules that take a row of an earlier step, as a buffer that is not written holds it.
pub(super) fn stale_rules(run: &[Row]) -> Vec<RowRule<'_>> {
    /// The steps that are searched for one that was wide enough.
    const REACH: usize = 64;
    let before = move |row: &Row| Some(step_of(run, &run[step_of(run, row).start.checked_sub(1)?]));
    let offset = move |row: &Row| row.index - step_of(run, row).start;
    vec![
        RowRule::new(run, "the step before, in the same row of that step", move |row| {
            before(row)?.nth(offset(row))
        }),
        RowRule::new(run, "the last token of the step before", move |row| before(row)?.last()),
        RowRule::new(run, "the latest earlier step that had a row in the same place", move |row| {
            let steps = std::iter::successors(before(row), |step| before(&run[step.start]));
            steps.take(REACH).find_map(|mut step| step.nth(offset(row)))
        }),
        RowRule::new(run, "the first token of the step before", move |row| Some(before(row)?.start)),
    ]
}

/// Every rule, with the likelier first.
pub(super) fn row_rules(run: &[Row]) -> Vec<RowRule<'_>> {
    let in_step = |words: &str, source: fn(usize, usize) -> Option<usize>| {
        RowRule::new(run, words, move |row| {
            let mut step = step_of(run, row);
            let offset = source(row.index - step.start, step.len())?;
            step.nth(offset)
        })
    };
    let mut rules = stale_rules(run);
    rules.extend([-1, 1].map(|distance| RowRule::shift(run, distance)));
    rules.extend([
        in_step("the first token of its step", |_, _| Some(0)),
        in_step("the last token of its step", |_, width| Some(width - 1)),
        in_step("the token before, within its step", |at, _| at.checked_sub(1)),
        in_step("the token after, within its step", |at, _| Some(at + 1)),
        in_step("the token before, wrapping around within its step", |at, width| {
            Some((at + width - 1) % width)
        }),
        in_step("the token after, wrapping around within its step", |at, width| Some((at + 1) % width)),
        in_step("its mirror image in the step, whose rows are reversed", |at, width| Some(width - 1 - at)),
        in_step("its neighbour, as rows are swapped in pairs", |at, _| Some(at ^ 1)),
        in_step("row 2i of its step, where it is row i", |at, _| Some(2 * at)),
        in_step("row i / 2 of its step, where it is row i", |at, _| Some(at / 2)),
        RowRule::new(run, "the first token of the run", |_| Some(0)),
        RowRule::new(run, "the token that it would be if its step began at position 0", |row| {
            Some(row.position - row.step_start)
        }),
    ]);
    for period in [64, 32, 16, 8, 4, 2] {
        rules.push(RowRule::new(
            run,
            format!("row i modulo {period} of its step, where it is row i"),
            move |row| {
                let start = step_of(run, row).start;
                Some(start + (row.index - start) % period)
            },
        ));
    }
    rules
}

/// Which element of a step's tensor each element is taken from, if the tensor is read in another way than it was written.
pub(super) struct StepLayout {
    /// It follows the name of the tensor, such as `with its token and head axes mixed up`.
    pub words: String,
    /// From an index into the step's values and the step's tokens, the index that is read.
    index: Box<dyn Fn(usize, usize) -> Option<usize>>,
    width: usize,
}

impl StepLayout {
    /// Rows that start `stride` values apart, from `offset` on.
    pub fn strided(width: usize, stride: usize, offset: isize) -> Self {
        let of_stride =
            (stride != width).then(|| format!("with a row stride of {stride} values, not {width}"));
        let of_offset = (offset != 0).then(|| format!("at an offset of {offset} value(s)"));
        let words = format!("read {}", Vec::from_iter(of_stride.into_iter().chain(of_offset)).join(", and "));
        Self {
            words,
            width,
            index: Box::new(move |at, _| (at / width * stride + at % width).checked_add_signed(offset)),
        }
    }

    /// The element that is read for `column` of `row`, unless it lies outside the step.
    pub fn source(&self, step: &Range<usize>, row: usize, column: usize) -> Option<Element> {
        let at = (self.index)((row - step.start) * self.width + column, step.len())?;
        (at < step.len() * self.width).then(|| (step.start + at / self.width, at % self.width))
    }
}

/// The sizes above 1 that divide `width` into several parts, with that of a `head` first.
pub(super) fn parts(width: usize, head: Option<usize>) -> Vec<usize> {
    let others = (2..=width / 2).filter(|&size| width.is_multiple_of(size) && Some(size) != head);
    head.into_iter().chain(others).collect()
}

/// The layouts in which a reshape stands where a transpose should.
pub(super) fn mixed_axes(width: usize, head: Option<usize>) -> Vec<StepLayout> {
    let mut layouts = Vec::new();
    for size in parts(width, head).into_iter().chain([1]) {
        let heads = width / size;
        let (axis, [by_head, by_token]) = match size {
            1 => ("column", [format!("[{width}, tokens]"), format!("[tokens, {width}]")]),
            _ => ("head", [format!("[{heads}, tokens, {size}]"), format!("[tokens, {heads}, {size}]")]),
        };
        let words = |is: &str, as_if: &str| {
            format!("with its token and {axis} axes mixed up: it is laid out as {is}, and read as {as_if}")
        };
        let head_major = move |at: usize, tokens: usize| {
            Some((at / size % tokens * heads + at / size / tokens) * size + at % size)
        };
        let token_major = move |at: usize, tokens: usize| {
            Some((at / size % heads * tokens + at / width) * size + at % size)
        };
        layouts.push(StepLayout { words: words(&by_head, &by_token), index: Box::new(head_major), width });
        layouts.push(StepLayout { words: words(&by_token, &by_head), index: Box::new(token_major), width });
    }
    layouts
}

/// Orders of columns that come from a wrong reshape, unpacking or index. Column `i` is taken from `order[i]`.
pub(super) fn column_orders(width: usize, head: Option<usize>) -> Vec<Vec<usize>> {
    let powers = (1..9).map(|power| 1 << power).filter(|&size| width.is_multiple_of(size));
    let of_values = [width].into_iter().chain(head).chain(powers).map(|block| (block, 1));
    let of_heads = head.map(|head| (width / head, head));
    let (mut seen, mut orders) = (BTreeSet::from([Vec::from_iter(0..width)]), Vec::new());
    for (count, unit) in of_heads.into_iter().chain(of_values) {
        let mut add = |within: &dyn Fn(usize) -> usize| {
            let source =
                |at: usize| (at / unit / count * count + within(at / unit % count)) * unit + at % unit;
            let order = Vec::from_iter((0..width).map(source));
            orders.extend(seen.insert(order.clone()).then_some(order));
        };
        add(&|at| (at + count / 2) % count);
        add(&|at| count - 1 - at);
        if count * unit == width || Some(count) == head {
            add(&|at| (at + 1) % count);
            add(&|at| (at + count - 1) % count);
            add(&|at| at % count.div_ceil(2));
            add(&|at| at / 2);
            add(&|_| 0);
            [4, 8, 16, 32, 64, 128].into_iter().for_each(|tile| add(&|at| at % tile));
        }
        let is_usual =
            |rows: &usize| unit > 1 || [2, 4, 8].iter().any(|small| [*rows, count / rows].contains(small));
        for rows in parts(count, None)
            .into_iter()
            .filter(is_usual)
            .chain(head.filter(|_| count == width).into_iter().flat_map(|head| [head, width / head]))
        {
            add(&|at| at % rows * (count / rows) + at / rows);
        }
    }
    orders
}
