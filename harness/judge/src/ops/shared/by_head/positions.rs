//! Puts into words the positions at which tokens were found to be rotated.

use std::collections::BTreeMap;

use layerdiff_core::Row;
use layerdiff_report::wording::number;

use crate::ops::shared::by_head::first_few;

/// A way in which an engine may number its tokens.
pub(crate) struct PositionRule {
    pub text: String,
    /// How many values it takes from the data.
    pub free: usize,
    pub position: Box<dyn Fn(&Row) -> f64>,
}

/// Rules that may give `found`, which are wrong rows in the order of the run, each with the position that it got. The
/// caller must test them. The last one is a plain list.
pub(crate) fn position_rules(found: &[(Row, f64)]) -> Vec<PositionRule> {
    let (Some(&(first, at_first)), Some(&(last, at_last))) = (found.first(), found.last()) else {
        return Vec::new();
    };
    let mut rules = Vec::new();
    let mut add = |free, text: String, position: Box<dyn Fn(&Row) -> f64>| {
        rules.push(PositionRule { text, free, position });
    };
    let within = |row: &Row| row.position - row.step_start;

    type Base = (&'static str, &'static str, fn(&Row) -> usize);
    let bases: [Base; 10] = [
        ("position p is rotated as p", "p", |row| row.position),
        ("each step starts again at position 0", "its index in its step", |row| {
            row.position - row.step_start
        }),
        ("every token of a step gets the position of its first", "its step's first position", |row| {
            row.step_start
        }),
        ("every token of a step gets the position of its last", "its step's last position", |row| {
            row.step_end() - 1
        }),
        ("the length of the cache is added to each position twice", "p + the cached length", |row| {
            row.position + row.step_start
        }),
        (
            "a step's positions start at its end, as if the cache had grown first",
            "p + its step's width",
            |row| row.position + row.own_width,
        ),
        ("a step's positions are in reverse order", "its mirror image in its step", |row| {
            row.step_start + row.step_end() - 1 - row.position
        }),
        ("positions go on counting after a rollback", "its row in the run", |row| row.index),
        (
            "a step's positions start at the number of the step",
            "its index in its step + the step's number",
            |row| row.step + row.position - row.step_start,
        ),
        ("position p is rotated as 2p", "2p", |row| 2 * row.position),
    ];
    for (text, noun, base) in bases {
        let offset = (at_last - base(&last) as f64).round();
        let text = if offset == 0.0 {
            text.to_owned()
        } else {
            format!("position p is rotated as {noun}{}", signed(offset))
        };
        add(1 + usize::from(offset != 0.0), text, Box::new(move |row| base(row) as f64 + offset));
    }

    let (constant, period) = (at_first.round(), (first.position as f64 - at_first).round().max(1.0));
    let text = format!("positions past {constant} are rotated as {constant}");
    add(2, text, Box::new(move |row| constant.min(row.position as f64)));
    add(2, format!("every token is rotated as position {constant}"), Box::new(move |_| constant));
    let text = format!("positions wrap at {period}: p is rotated as p modulo {period}");
    add(2, text, Box::new(move |row| row.position as f64 % period));
    let start = constant - within(&first) as f64;
    let text = format!("a step's positions start at {start} at the most, however long the cache is");
    add(2, text, Box::new(move |row| start.min(row.step_start as f64) + within(row) as f64));
    let text = format!("a step's positions start at the length of the cache modulo {period}");
    add(2, text, Box::new(move |row| row.step_start as f64 % period + within(row) as f64));
    for by in [2.0, 3.0, 4.0, 8.0] {
        let text = format!("position p is rotated as p / {by}, rounded down");
        add(2, text, Box::new(move |row| (row.position as f64 / by).floor()));
    }
    let span = last.position as f64 - first.position as f64;
    for (free, slope) in [(2, at_last / last.position as f64), (3, (at_last - at_first) / span)] {
        // A factor is most often a whole number or one over it.
        for slope in [slope.round(), slope.recip().round().recip(), slope] {
            let offset = if free == 2 {
                0.0
            } else {
                ((at_last - slope * last.position as f64) * 16.0).round() / 16.0
            };
            let text = format!(
                "position p is rotated as {}p{}",
                number((slope * 1e3).round() / 1e3),
                signed(offset)
            );
            if slope.is_normal() && span != 0.0 {
                add(free, text, Box::new(move |row| slope * row.position as f64 + offset));
            }
        }
    }

    let by_step =
        BTreeMap::from_iter(found.iter().map(|(row, at)| (row.step, at.round() - row.position as f64)));
    let each = Vec::from_iter(by_step.iter().map(|(step, by)| format!("{by:+} in step {step}")));
    let text = format!("positions are off by {}", first_few(&each, ", "));
    add(
        2 + by_step.len(),
        text,
        Box::new(move |row| row.position as f64 + by_step.get(&row.step).unwrap_or(&0.0)),
    );

    let each = Vec::from_iter(
        found.iter().map(|(row, at)| format!("{} as {}", row.position, (at * 10.0).round() / 10.0)),
    );
    let by_row = BTreeMap::from_iter(found.iter().map(|(row, at)| (row.index, *at)));
    let text = format!("tokens are rotated at other positions: {}", first_few(&each, ", "));
    add(
        2 + found.len(),
        text,
        Box::new(move |row| by_row.get(&row.index).copied().unwrap_or(row.position as f64)),
    );
    rules
}

/// ` + 3`, ` - 3` or nothing.
fn signed(offset: f64) -> String {
    match offset {
        0.0 => String::new(),
        _ => format!(" {} {}", if offset > 0.0 { '+' } else { '-' }, offset.abs()),
    }
}
