//! Puts a list of columns in words.

/// Runs of consecutive columns that are spelled out before an ellipsis.
const SHOWN: usize = 6;

/// `columns` as a phrase that can follow "are columns", such as `576-767` or `0, 32, 1, 33, 2, 34, … of each head`.
///
/// If the same order repeats in every head, or in every block of some other length, only the first is given.
pub(crate) fn describe(columns: &[usize], head_width: Option<usize>) -> String {
    let repeats_after = |&length: &usize| {
        let mut all = columns.iter().enumerate();
        columns.len().is_multiple_of(length)
            && columns[..length].iter().all(|&column| column < length)
            && all.all(|(at, &column)| column == columns[at % length] + at / length * length)
    };
    let is_in_order = columns.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    let mut lengths = head_width.into_iter().chain(2..columns.len()).filter(|&length| length < columns.len());
    match lengths.find(repeats_after).filter(|_| !is_in_order) {
        Some(length) if Some(length) == head_width => format!("{} of each head", runs(&columns[..length])),
        Some(length) => format!("{} of each block of {length}", runs(&columns[..length])),
        None => runs(columns),
    }
}

fn runs(columns: &[usize]) -> String {
    let runs = Vec::from_iter(columns.chunk_by(|a, b| a + 1 == *b));
    let shown = runs.iter().take(SHOWN).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(shown.chain((runs.len() > SHOWN).then(|| "…".to_owned()))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn an_order_that_repeats_is_given_once() {
        let paired = Vec::from_iter((0..32).map(|at| at / 16 * 16 + at % 16 / 2 + at % 2 * 8));
        assert_eq!(describe(&paired, Some(16)), "0, 8, 1, 9, 2, 10, … of each head");
        assert_eq!(describe(&[1, 0, 3, 2], None), "1, 0 of each block of 2");
        assert_eq!(describe(&Vec::from_iter(64..96), Some(16)), "64-95");
        assert_eq!(describe(&[4, 5, 6, 7, 0, 1, 2, 3], Some(4)), "4-7, 0-3");
    }
}
