//! Finds the tokens that two runs share, however each was cut into steps.

use std::collections::HashMap;

use layerdiff_core::Timeline;

use crate::Trace;

/// A token that both runs computed after the same tokens.
#[derive(Clone, Copy, Debug)]
pub struct TokenPair {
    /// Its row in the trusted run, and in the other.
    pub rows: [usize; 2],
    /// Its step in the other run.
    pub step: usize,
    /// Its place in the sequence.
    pub position: usize,
}

/// Which rows of two traces can be compared.
pub struct Alignment {
    /// The shared tokens, in the order of the other run.
    pub pairs: Vec<TokenPair>,
    /// Whether both traces give the id of every shared token.
    pub has_ids: bool,
    /// Where the ids or the positions first differ, if that ends what the runs share.
    pub mismatch: Option<String>,
}

/// The rows of a trace, of which a dump may give only the first few ids.
struct TraceRows {
    timeline: Timeline,
    known_ids: usize,
}

impl TraceRows {
    fn id(&self, row: usize) -> Option<u32> {
        (row < self.known_ids).then(|| self.timeline.rows[row].token)
    }

    /// The known ids from the first row at `position` on.
    fn ids_from(&self, position: usize) -> Vec<u32> {
        let rows = self.timeline.rows.iter().skip_while(|row| row.position != position);
        rows.map_while(|row| self.id(row.index)).collect()
    }
}

impl Alignment {
    /// Pairs each row of the second trace with a row of the first that has the same token and the same history.
    pub fn new(traces: [&Trace; 2]) -> Self {
        let runs = traces.map(|trace| TraceRows {
            timeline: Timeline::new(trace.schedule()),
            known_ids: trace.import_info().known_tokens,
        });
        let pair = |rows: [usize; 2]| {
            let [trusted, other] = [0, 1].map(|side| runs[side].timeline.rows[rows[side]]);
            TokenPair { rows, step: other.step, position: trusted.position.max(other.position) }
        };
        if traces.iter().any(|trace| !trace.import_info().has_positions) {
            let [first, second] = traces.map(|trace| trace.schedule().spans().map(|(_, rows)| rows.end - 1));
            let pairs = first.zip(second).map(|rows| pair(rows.into())).collect();
            return Self { pairs, has_ids: false, mismatch: None };
        }

        let [first, second] = prefixes(&runs);
        let mut rows_of = HashMap::<usize, Vec<usize>>::new();
        for (row, &prefix) in first.iter().enumerate().rev() {
            rows_of.entry(prefix).or_default().push(row);
        }
        // After a rollback a token may run twice. Its runs are paired in order, and the last serves again.
        let partner = |(row, prefix): (usize, &usize)| {
            let rows = rows_of.get_mut(prefix)?;
            Some(pair([if rows.len() > 1 { rows.pop()? } else { rows[0] }, row]))
        };
        let pairs: Vec<TokenPair> = second.iter().enumerate().filter_map(partner).collect();
        let has_ids = pairs.iter().all(|pair| (0..2).all(|side| runs[side].id(pair.rows[side]).is_some()));
        let aligned = Self { pairs, has_ids, mismatch: None };
        let mismatch =
            other_ids(&runs, aligned.positions()).or_else(|| other_positions(&runs, &aligned.pairs));
        Self { mismatch, ..aligned }
    }

    /// One past the highest shared position.
    pub fn positions(&self) -> usize {
        self.pairs.iter().map(|pair| pair.position + 1).max().unwrap_or(0)
    }
}

/// For each row of each run, a number that is equal for rows that have the same token after the same tokens.
fn prefixes(runs: &[TraceRows; 2]) -> [Vec<usize>; 2] {
    // Where one trace lacks an id, it is taken to be the other's.
    let known_rows = runs.iter().flat_map(|run| run.timeline.rows.iter().take(run.known_ids));
    let stated: HashMap<usize, u32> = known_rows.rev().map(|row| (row.position, row.token)).collect();
    let mut numbers = HashMap::new();
    runs.each_ref().map(|run| {
        let mut own = Vec::new();
        for (row, parent) in run.timeline.rows.iter().zip(run.timeline.schedule.parents()) {
            let id = run.id(row.index).or(stated.get(&row.position).copied());
            let (key, fresh) = ((parent.map(|parent| own[parent]), row.position, id), numbers.len());
            own.push(*numbers.entry(key).or_insert(fresh));
        }
        own
    })
}

fn other_ids(runs: &[TraceRows; 2], position: usize) -> Option<String> {
    let [a, b] = runs.each_ref().map(|run| run.ids_from(position));
    let (first, second) = a.first().zip(b.first()).filter(|(first, second)| first != second)?;
    // Runs that are fed other tokens soon generate other ones too, so only the next few are compared.
    let has_extra = |longer: &[u32], other: &[u32]| {
        longer.len() > 1 && longer[1..].iter().zip(other).take(4).all(|(a, b)| a == b)
    };
    let start = runs[0].ids_from(0).first().copied();
    let extra = |name: &str, id: u32| match position {
        0 => format!(", and only {name} starts with {id}, as when one run lacks the BOS"),
        1 if start == Some(id) => {
            format!(", and {name} starts with {id} twice, as when a BOS is added twice")
        }
        _ => format!(", and {name} has one token more there"),
    };
    let hint = match (has_extra(&a, &b), has_extra(&b, &a)) {
        (true, _) => extra("A", *first),
        (_, true) => extra("B", *second),
        _ => String::new(),
    };
    Some(format!(
        "the token ids differ at position {position}: A has {first} and B has {second}{hint}; feed both the same ids"
    ))
}

/// Where both runs go on after their last shared token, and do so at different positions.
fn other_positions(runs: &[TraceRows; 2], pairs: &[TokenPair]) -> Option<String> {
    let next =
        |side: usize| runs[side].timeline.rows.get(pairs.iter().map(|pair| pair.rows[side]).max()? + 1);
    let (a, b) = (next(0)?.position, next(1)?.position);
    (a != b).then(|| format!("A goes on at position {a} and B at position {b}; feed both the same positions"))
}
