//! Solves for what a wrong attention op did: which keys each query saw, what the cache held, what became of the scores,
//! and how parts of the softmax were merged.

mod cache;
mod key_sets;
mod merging;
mod rotation;
mod scores;
mod slots;
mod terms;
mod visibility;

use layerdiff_core::GeneralAttention;
use layerdiff_report::Observed;

use crate::ops::attention::measure::terms::Replayer;
use crate::ops::shared::WrongOp;
use crate::ops::shared::by_head::Search;
use crate::replay::spread;

/// The most multiply-adds, roughly, that each measurement may take.
const WORK: usize = 150_000_000;
/// The most that one replay of all measured rows may take, unless those would be fewer than [`MIN_ROWS`].
const WORK_OF_ROWS: usize = 30_000_000;
const MIN_ROWS: usize = 4;

/// What `op` did, if that can be found. Where a known mistake says it, this only adds the keys that each query saw.
pub(super) fn measure(op: &GeneralAttention, wrong: &WrongOp) -> Option<Observed> {
    let of_head = wrong.piece.history.len().max(1) * (op.head_dim + op.value_dim);
    let fewer = with_fewer_rows(wrong, (WORK_OF_ROWS / (of_head * op.heads)).max(MIN_ROWS));
    let search = Search::new(fewer.as_ref().unwrap_or(wrong), op.value_dim)?;
    let replayer = Replayer::new(op, &search);
    let run = |measurement: fn(&Replayer)| {
        // A model that holds must be able to replay every head, a few times over.
        search.allow_replays((WORK / of_head).max(4 * MIN_ROWS * op.heads));
        measurement(&replayer);
    };
    if wrong.has_cause {
        run(visibility::offer_example);
    } else {
        // Of two findings that say the same, the earlier is kept.
        [slots::offer, visibility::offer, scores::offer, merging::offer_rules, rotation::offer, cache::offer]
            .into_iter()
            .for_each(run);
        if !search.has_finding() {
            run(merging::offer_free_weights);
        }
    }
    drop(replayer);
    search.finish()
}

/// `wrong` on about `most` of its rows, if it has more: its earliest wrong ones, some later ones, and a few right ones.
fn with_fewer_rows<'a>(wrong: &WrongOp<'a>, most: usize) -> Option<WrongOp<'a>> {
    (wrong.is_wrong.len() > most).then_some(())?;
    let (mut rows, right): (Vec<usize>, Vec<usize>) =
        (0..wrong.is_wrong.len()).partition(|&row| wrong.is_wrong[row]);
    for mut others in [rows.split_off(rows.len().min(most / 2)), right] {
        others.reverse();
        rows.extend(spread(&others, most / 4));
    }
    rows.sort_unstable();
    Some(wrong.on_rows(&rows))
}
