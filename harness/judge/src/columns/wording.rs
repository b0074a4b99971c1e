//! Puts sets and orders of columns in words.

use std::collections::BTreeSet;

use layerdiff_report::wording::numbered;

/// Some of `width` things called `noun`, by heads or by their place in a block where that is shorter.
pub(crate) fn some_of(noun: &str, set: &BTreeSet<usize>, width: usize, head: Option<usize>) -> String {
    let runs = |set: &BTreeSet<usize>| set.iter().filter(|&&at| at == 0 || !set.contains(&(at - 1))).count();
    if let Some(head) = head {
        let heads = BTreeSet::from_iter(set.iter().map(|at| at / head));
        if heads.len() * head == set.len() {
            return format!("{} ({})", numbered("head", heads), numbered(noun, set.clone()));
        }
    }
    let repeats =
        |&period: &usize| (period..width).all(|at| set.contains(&at) == set.contains(&(at % period)));
    let mut periods = head.into_iter().chain((1..11).map(|power| 1 << power));
    match periods.find(|period| runs(set) > 1 && 2 * period <= width && repeats(period)) {
        Some(period) => {
            format!(
                "{} of each {}",
                numbered(noun, set.range(..period).copied().collect()),
                block(period, head)
            )
        }
        None => numbered(noun, set.clone()),
    }
}

/// The longest runs of `numbers`, from the left, in which each is the one before plus one step.
pub(crate) fn progressions(numbers: &[usize]) -> Vec<&[usize]> {
    let (mut runs, mut rest) = (Vec::new(), numbers);
    while !rest.is_empty() {
        let step = |pair: &[usize]| pair[1].wrapping_sub(pair[0]);
        let length = 1 + rest.windows(2).take_while(|pair| step(pair) == step(rest)).count();
        let (run, later) = rest.split_at(if length == 2 && step(rest) != 1 { 1 } else { length });
        runs.push(run);
        rest = later;
    }
    runs
}

/// Such as `0, 2, …, 14, 1, 3, …, 15`, cut short if there are many runs.
pub(crate) fn sequence(numbers: &[usize]) -> String {
    const SHOWN: usize = 8;
    let runs = progressions(numbers);
    let words = runs.iter().take(SHOWN).map(|run| match run {
        [first, second, .., last] if first + 1 == *second => format!("{first}-{last}"),
        [first, second, _, .., last] => format!("{first}, {second}, …, {last}"),
        few => Vec::from_iter(few.iter().map(usize::to_string)).join(", "),
    });
    Vec::from_iter(words).join(", ") + if runs.len() > SHOWN { " and so on" } else { "" }
}

/// Where columns are rearranged, and into which order.
///
/// If the same order repeats in every head, or in every block of some other length, only the first is given.
fn in_order(sources: &[usize], head: Option<usize>) -> String {
    let width = sources.len();
    let moves_whole =
        |&head: &usize| (0..width).all(|at| sources[at] == sources[at - at % head] / head * head + at % head);
    if let Some(head) = head.filter(moves_whole) {
        let heads = Vec::from_iter(sources.iter().step_by(head).map(|source| source / head));
        return format!("by whole heads, in the order {}", sequence(&heads));
    }
    let repeats = |&period: &usize| {
        width.is_multiple_of(period)
            && (0..width).all(|at| {
                sources[at % period] < period && sources[at] == at - at % period + sources[at % period]
            })
    };
    match (2..=width / 2).find(repeats) {
        Some(period) => {
            format!("within each {}, in the order {}", block(period, head), sequence(&sources[..period]))
        }
        None => format!("across the row, in the order {}", sequence(sources)),
    }
}

/// Says how columns are rearranged if column `i` holds column `sources[i]`. It completes `its columns are …`.
pub(crate) fn order(sources: &[usize], head: Option<usize>) -> String {
    let is_permutation = BTreeSet::from_iter(sources).len() == sources.len();
    format!(
        "{} {}",
        if is_permutation { "permuted" } else { "repeated or left out" },
        in_order(sources, head)
    )
}

fn block(length: usize, head: Option<usize>) -> String {
    if Some(length) == head { "head".to_owned() } else { format!("block of {length}") }
}

#[cfg(test)]
mod tests {
    use super::{order, sequence, some_of};

    #[test]
    fn orders_and_sets_are_told_by_their_period() {
        let pairs = Vec::from_iter((0..16).map(|at| at / 8 * 8 + at % 4 * 2 + at % 8 / 4));
        assert_eq!(order(&pairs, Some(8)), "permuted within each head, in the order 0, 2, …, 6, 1, 3, …, 7");
        assert_eq!(order(&[2, 3, 0, 1], Some(2)), "permuted by whole heads, in the order 1, 0");
        assert_eq!(order(&[1, 0, 3, 2], None), "permuted within each block of 2, in the order 1, 0");
        assert_eq!(sequence(&[4, 5, 6, 7, 0, 1, 2, 3]), "4-7, 0-3");
        let late = (0..512).filter(|at| at % 256 >= 128).collect();
        assert_eq!(some_of("column", &late, 512, None), "columns 128-255 of each block of 256");
    }
}
