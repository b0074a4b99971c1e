//! Finds the tokens that two runs share, however each was cut into steps.

use std::collections::HashMap;

use layerdiff_trace::Trace;

/// A token that both runs computed after the same tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pair {
    /// Its row in the trusted run, and in the other.
    pub rows: [usize; 2],
    /// Its step in the other run.
    pub step: usize,
    pub position: usize,
}

pub(super) struct Alignment {
    /// In the order of the other run.
    pub pairs: Vec<Pair>,
    /// Whether both traces give the id of every shared token.
    pub is_certain: bool,
    /// Where the ids or the positions first differ, if that ends what the runs share.
    pub mismatch: Option<String>,
}

#[derive(Clone, Copy)]
struct Fed {
    step: usize,
    position: usize,
    id: Option<u32>,
}

fn fed(trace: &Trace) -> Vec<Fed> {
    let steps = trace.schedule().steps.iter().enumerate();
    let tokens = steps
        .flat_map(|(step, each)| each.positions().zip(&each.tokens).map(move |(at, &id)| (step, at, id)));
    let is_known = |row| row < trace.import_info().known_tokens;
    tokens
        .enumerate()
        .map(|(row, (step, position, id))| Fed { step, position, id: is_known(row).then_some(id) })
        .collect()
}

impl Alignment {
    pub fn new(traces: [&Trace; 2]) -> Self {
        let runs = traces.map(fed);
        let pair = |rows: [usize; 2]| {
            let position = runs[0][rows[0]].position.max(runs[1][rows[1]].position);
            Pair { rows, step: runs[1][rows[1]].step, position }
        };
        if traces.iter().any(|trace| !trace.import_info().has_positions) {
            let [first, second] = traces.map(|trace| trace.schedule().spans().map(|(_, rows)| rows.end - 1));
            let pairs = first.zip(second).map(|rows| pair(rows.into())).collect();
            return Self { pairs, is_certain: false, mismatch: None };
        }

        // Where one trace lacks an id, it is taken to be the other's.
        let stated: HashMap<usize, u32> =
            runs.iter().flatten().rev().filter_map(|fed| Some((fed.position, fed.id?))).collect();
        let mut known = HashMap::new();
        let [first, second] = runs.each_ref().map(|run| contexts(run, &stated, &mut known));
        let mut rows_of = HashMap::<usize, Vec<usize>>::new();
        first
            .iter()
            .enumerate()
            .rev()
            .for_each(|(row, &context)| rows_of.entry(context).or_default().push(row));
        // After a rollback a token may run twice. Its runs are paired in order, and the last serves again.
        let partner = |(row, context): (usize, &usize)| {
            let rows = rows_of.get_mut(context)?;
            Some(pair([if rows.len() > 1 { rows.pop()? } else { rows[0] }, row]))
        };
        let pairs: Vec<Pair> = second.iter().enumerate().filter_map(partner).collect();
        let is_certain = pairs.iter().all(|pair| (0..2).all(|side| runs[side][pair.rows[side]].id.is_some()));
        let shared = pairs.iter().map(|pair| pair.position + 1).max().unwrap_or(0);
        let mismatch = mismatch(&runs, shared).or_else(|| other_positions(&runs, &pairs));
        Self { pairs, is_certain, mismatch }
    }
}

/// For each row, a number that stands for its token and all the tokens that it can see.
fn contexts(
    run: &[Fed],
    stated: &HashMap<usize, u32>,
    known: &mut HashMap<(Option<usize>, usize, Option<u32>), usize>,
) -> Vec<usize> {
    let mut cache = HashMap::new();
    let context = |fed: &Fed| {
        let before = fed.position.checked_sub(1).and_then(|position| cache.get(&position).copied());
        let (key, fresh) =
            ((before, fed.position, fed.id.or(stated.get(&fed.position).copied())), known.len());
        let context = *known.entry(key).or_insert(fresh);
        cache.insert(fed.position, context);
        context
    };
    run.iter().map(context).collect()
}

fn mismatch(runs: &[Vec<Fed>; 2], position: usize) -> Option<String> {
    let from_there = |run: &Vec<Fed>| {
        Vec::from_iter(run.iter().skip_while(|fed| fed.position != position).map_while(|fed| fed.id))
    };
    let [a, b] = runs.each_ref().map(from_there);
    let (first, second) = a.first().zip(b.first()).filter(|(first, second)| first != second)?;
    let has_extra = |longer: &[u32], other: &[u32]| {
        longer.len() > 1 && longer[1..].iter().zip(other).all(|(a, b)| a == b)
    };
    let hint = match (has_extra(&a, &b), has_extra(&b, &a)) {
        (true, _) => ", and A has one token more there, such as a BOS",
        (_, true) => ", and B has one token more there, such as a BOS",
        _ => "",
    };
    Some(format!(
        "the token ids differ at position {position}: A has {first} and B has {second}{hint}; feed both the same ids"
    ))
}

/// Where both runs go on after their last shared token, and do so at different positions.
fn other_positions(runs: &[Vec<Fed>; 2], pairs: &[Pair]) -> Option<String> {
    let next = |side: usize| runs[side].get(pairs.iter().map(|pair| pair.rows[side]).max()? + 1);
    let (a, b) = (next(0)?.position, next(1)?.position);
    (a != b).then(|| format!("A goes on at position {a} and B at position {b}; feed both the same positions"))
}
