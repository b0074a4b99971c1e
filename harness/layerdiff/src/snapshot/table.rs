//! A layer's output as a small table of text, and when two such tables agree.

use std::fmt::Write;

use layerdiff_core::Schedule;
use layerdiff_report::wording::{count, shortened};
use ndarray::{ArcArray2, ArrayView1};

use crate::random::splitmix;

/// Values of each token that are printed as they are.
const SHOWN: usize = 3;
/// Weighted sums of each token's values. With weights of at least 1, each moves by as much as any one value.
const PROJECTIONS: u64 = 3;
/// How far a number may move, as a share of its token's RMS. f32 backends differ by under a hundredth of
/// this, and a change of 1% in any one element is over twice this.
const TOLERANCE: f64 = 4e-3;

pub(super) fn render(schedule: &Schedule, values: &ArcArray2<f32>) -> String {
    let mut text = format!("{} values a token\n", values.ncols());
    text += &format!("position  token | {:>11} | {:^35} | {:^35}", "rms", "first values", "projections");
    text.truncate(text.trim_end().len());
    let tokens = schedule.steps.iter().flat_map(|step| step.positions().zip(&step.tokens));
    for ((position, token), row) in tokens.zip(values.outer_iter()) {
        let rms = (row.fold(0.0, |sum, &x| sum + f64::from(x).powi(2)) / row.len() as f64).sqrt();
        let shown = row.iter().take(SHOWN).map(|&x| f64::from(x));
        let projections = (1..=PROJECTIONS).map(|seed| project(row, seed));
        // Enough decimals that printing moves a number by far less than the tolerance.
        let decimals =
            if rms.is_normal() { (4.0 - rms.log10().floor()).clamp(0.0, 45.0) as usize } else { 4 };
        let cells = |numbers: Vec<f64>| {
            Vec::from_iter(numbers.iter().map(|x| format!("{x:>11.decimals$}"))).join(" ")
        };
        let columns = [vec![rms], shown.collect(), projections.collect()].map(cells).join(" | ");
        write!(text, "\n{position:>8} {token:>6} | {columns}").expect("a string takes any text");
    }
    text
}

/// The sum of the values, each times a seeded weight between 1 and 2 of either sign.
fn project(row: ArrayView1<f32>, seed: u64) -> f64 {
    let weight =
        |bits: u64| (1.0 + (bits >> 40) as f64 / f64::from(1 << 24)) * if bits & 1 == 0 { 1.0 } else { -1.0 };
    row.iter().enumerate().map(|(column, &x)| f64::from(x) * weight(splitmix(seed, column))).sum()
}

/// The tokens of a table: a line for each, under two of heading.
pub(super) fn tokens_in(table: &str) -> usize {
    table.lines().skip(2).count()
}

pub(super) fn is_close(stored: &str, fresh: &str) -> bool {
    first_change(stored, fresh).is_none()
}

/// The first way in which two tables differ, in words. Their headings must be equal, and NaN is close to nothing,
/// itself included.
pub(super) fn first_change(stored: &str, fresh: &str) -> Option<String> {
    if !stored.lines().take(2).eq(fresh.lines().take(2)) {
        let [stored, fresh] =
            [stored, fresh].map(|table| shortened(table.lines().next().unwrap_or_default()));
        return Some(format!("the snapshot's heading differs: it has {stored}, and the run has {fresh}"));
    }
    let (before, now) = (tokens_in(stored), tokens_in(fresh));
    if before != now {
        return Some(format!("the snapshot has {}, and the run has {now}", count(before, "token")));
    }
    let change = |(stored, fresh): (&str, &str)| {
        let position = fresh.split_whitespace().next().unwrap_or_default();
        let change = match (parse_row(stored), parse_row(fresh)) {
            (Some((token, stored)), Some((fresh_token, fresh)))
                if token == fresh_token && stored.len() == fresh.len() =>
            {
                moved(&stored, &fresh)?
            }
            _ => "the snapshot has another token, or is damaged".to_owned(),
        };
        Some(format!("at position {position}, {change}"))
    };
    let changes = Vec::from_iter(stored.lines().zip(fresh.lines()).skip(2).filter_map(change));
    Some(format!("{} of {now} tokens changed; first, {}", changes.len(), changes.first()?))
}

/// How the numbers of one token have moved, if that is past the tolerance.
fn moved(stored: &[f64], fresh: &[f64]) -> Option<String> {
    if !stored.iter().chain(fresh).all(|x| x.is_finite()) {
        return Some("a value is NaN or infinite".to_owned());
    }
    let largest = stored.iter().zip(fresh).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    (largest > TOLERANCE * stored.first()?).then(|| {
        let [share, limit] = [largest / stored[0], TOLERANCE].map(|share| 100.0 * share);
        format!("a number of its row moved by {share:.1}% of the token's RMS, where {limit}% is allowed")
    })
}

/// A row's position and token, and its numbers, of which the first is the RMS.
fn parse_row(line: &str) -> Option<(&str, Vec<f64>)> {
    let (token, numbers) = line.split_once('|')?;
    let numbers = numbers.split(['|', ' ']).filter(|cell| !cell.is_empty()).map(|cell| cell.parse().ok());
    Some((token, numbers.collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Schedule;
    use ndarray::ArcArray2;

    use super::{is_close, render, splitmix};

    fn sample(size: f32) -> (Schedule, ArcArray2<f32>) {
        let value = |(row, column)| ((splitmix(row as u64 + 9, column) % 2001) as f32 / 1000.0 - 1.0) * size;
        (Schedule::consecutive([&[5, 6][..], &[7]]), ArcArray2::from_shape_fn((3, 300), value))
    }

    #[test]
    fn one_percent_in_any_element_shows_at_any_size() {
        for size in [1e-12, 0.03, 1.0, 7e4, 1e12] {
            let (schedule, values) = sample(size);
            let stored = render(&schedule, &values);
            for ((row, column), _) in values.indexed_iter() {
                let mut moved = values.clone();
                moved[[row, column]] += 0.01 * values.row(row).pow2().mean().unwrap().sqrt();
                assert!(!is_close(&stored, &render(&schedule, &moved)), "[{row}, {column}] at size {size}");
            }
            assert!(is_close(&stored, &render(&schedule, &(&values * 1.000_01).into_shared())));
        }
    }

    #[test]
    fn swapped_elements_other_tokens_and_nan_show() {
        let (schedule, values) = sample(1.0);
        let stored = render(&schedule, &values);
        let mut swapped = values.clone();
        swapped.swap([1, 100], [1, 200]);
        assert!(!is_close(&stored, &render(&schedule, &swapped)));
        assert!(!is_close(&stored, &render(&Schedule::consecutive([&[5, 6, 8][..]]), &values)));
        swapped[[2, 250]] = f32::NAN;
        assert!(!is_close(&render(&schedule, &swapped), &render(&schedule, &swapped)));
    }
}
