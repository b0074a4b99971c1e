//! Works out a dump's steps and tokens, and gives its tensors one row a token.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;

use layerdiff_core::Schedule;

use super::dump::Dump;
use crate::import_info::NO_TOKEN_AXIS;
use crate::is_cache_or_state;
use crate::non_finite::in_values;
use crate::steps::with_parents;
use crate::tensor::{Tensor, Values, without_batch};
use crate::{MAX_TOKENS, Trace, TraceError, TraceProblem};

impl Dump {
    pub fn finish(mut self, path: &Path) -> Result<Trace, TraceError> {
        self.split_last_rows();
        let schedule = self.schedule().map_err(|problem| problem.at(path))?;
        self.shape_caches(&schedule);
        let mut trace = Trace::empty(path, schedule);
        for ((step, name), tensor) in self.tensors {
            let tokens = trace.spans[step].len();
            let values = tensor.values.clone();
            match if is_cache_or_state(&name) { Some(tensor) } else { by_token(tensor, tokens) } {
                Some(tensor) if let Some(whole) = tensor.values.stored(&tensor.shape) => {
                    trace.insert(step, &name, whole);
                }
                Some(printed) => drop(trace.printed.entry(name).or_default().insert(step, printed)),
                None => self.import_info.set_aside(NO_TOKEN_AXIS, &name, in_values(&values)),
            }
        }
        (trace.metadata, trace.import_info) = (self.metadata, self.import_info);
        trace.add_nodes(&self.nodes);
        trace.converted_run = self.converted_run.map(Into::into);
        if trace.all_taps().next().is_none() {
            return Err(TraceProblem::NothingUsable(trace.import_info.remarks().join("; ")).at(path));
        }
        Ok(trace)
    }

    /// Gives each step its own row of a tensor that has one row for each of the given steps, as the logits of a
    /// `generate` call do.
    fn split_last_rows(&mut self) {
        let Some(widths) = self.options.steps.as_ref().filter(|widths| widths.len() > 1) else { return };
        let is_stacked = |(step, _): &(usize, String), tensor: &mut Tensor| {
            let has_rows =
                matches!(*without_batch(&tensor.shape), [rows, _] | [rows, 1, _] if rows == widths.len());
            *step == 0 && has_rows && !tensor.values.is_printed()
        };
        if self.tensors.keys().any(|(step, _)| *step > 0) || widths[0] == widths.len() {
            return;
        }
        for ((_, name), tensor) in Vec::from_iter(self.tensors.extract_if(.., is_stacked)) {
            let Values::Whole(precision, bytes) = &tensor.values else { continue };
            let width = tensor.count() / widths.len();
            for (step, row) in bytes.chunks(width * precision.size()).enumerate() {
                let values = Values::Whole(*precision, bytes.slice_ref(row));
                self.tensors.insert((step, name.clone()), Tensor { shape: vec![1, width], values });
            }
        }
    }

    /// The steps. It notes how many of their tokens are known, and whether their positions are.
    fn schedule(&mut self) -> Result<Schedule, TraceProblem> {
        let seen = self.seen_widths();
        if seen.is_empty() && self.import_info.left_out.is_empty() {
            return Err(TraceProblem::Empty);
        } else if seen.is_empty() {
            let reasons = Vec::from_iter(self.import_info.left_out.keys().copied());
            return Err(TraceProblem::NothingUsable(reasons.join("; ")));
        }
        let (widths, has_positions) = self.widths(&seen);
        let rows = widths.iter().fold(0_usize, |rows, &width| rows.saturating_add(width));
        if rows > MAX_TOKENS {
            return Err(TraceProblem::ClaimedTokens(rows));
        }
        let mut tokens = self.tokens(&widths, rows)?;
        self.import_info.known_tokens = tokens.len().min(rows);
        self.import_info.has_positions = has_positions;
        tokens.resize(rows, 0);
        let mut rest = &tokens[..];
        let steps = widths.iter().filter_map(|&width| rest.split_off(..width)).enumerate();
        with_parents(steps.map(|(step, tokens)| (tokens, self.parents.get(&step))))
    }

    /// For each step, the tokens that its tensors show. Many engines keep only the last token's logits,
    /// so one row of those shows nothing.
    fn seen_widths(&self) -> Vec<Option<usize>> {
        let steps = self.tensors.keys().map(|key| key.0).chain(self.caches.keys().map(|key| key.1));
        let steps = steps.chain(self.widths.keys().copied());
        let mut votes = vec![BTreeMap::<usize, usize>::new(); steps.max().map_or(0, |last| last + 1)];
        for ((step, name), tensor) in &self.tensors {
            let may_be_last_only =
                ["logits", "lm_head", "model.norm"].iter().any(|head| name.starts_with(head));
            match without_batch(&tensor.shape) {
                _ if name.ends_with("_cache") || name.ends_with("state") => {}
                [1, _] if may_be_last_only => {}
                &[rows, _] => *votes[*step].entry(rows).or_default() += 1,
                _ => {}
            }
        }
        let winner = |votes: &BTreeMap<usize, usize>| {
            votes.iter().max_by_key(|&(&rows, &count)| (rows > 1, count)).map(|(&rows, _)| rows)
        };
        let width = |(step, votes)| self.widths.get(&step).copied().or_else(|| winner(votes));
        votes.iter().enumerate().map(width).collect()
    }

    fn widths(&mut self, seen: &[Option<usize>]) -> (Vec<usize>, bool) {
        if let Some(given) = &self.options.steps {
            let fits =
                |(seen, given): (&Option<usize>, &usize)| seen.is_none_or(|rows| rows == 1 || rows == *given);
            if given.len() >= seen.len() && seen.iter().zip(given).all(fits) && !given.contains(&0) {
                return (given.clone(), true);
            }
            self.note("--steps does not fit the shapes of its tensors, which were followed");
        }
        let mut widths: Vec<usize> = seen.iter().map(|width| width.unwrap_or(1)).collect();
        let has_embedding =
            self.tensors.contains_key(&(0, "model.embed_tokens".to_owned())) || self.widths.contains_key(&0);
        let is_last_row = seen == [Some(1)] && !has_embedding;
        if seen[0].is_none() || is_last_row {
            let later = if self.prompt.is_empty() { widths.len() - 1 } else { 0 };
            let Some(tokens) = self.known_tokens() else { return (widths, is_last_row) };
            widths[0] = tokens.saturating_sub(later).max(1);
        }
        (widths, true)
    }

    /// The ids of the first tokens, as far as they are known.
    fn tokens(&self, widths: &[usize], rows: usize) -> Result<Vec<u32>, TraceProblem> {
        let unfit = |ids: &[u32]| TraceProblem::TokenCount { ids: ids.len(), rows };
        let mut ends = widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + width) + width));
        if !self.prompt.is_empty() && !ends.any(|end| end == self.prompt.len()) {
            return Err(unfit(&self.prompt));
        }
        let mut own = self.prompt.clone();
        if !own.is_empty() {
            own.extend((1..).map_while(|step| self.later_ids.get(&step)).flatten());
        }
        let Some(given) = &self.options.tokens else { return Ok(own) };
        if own.iter().zip(given).any(|(own, given)| own != given) {
            return Err(TraceProblem::OtherTokens);
        }
        match given.len().cmp(&rows) {
            _ if own.len() >= rows => Ok(own),
            Ordering::Equal => Ok(given.clone()),
            _ => Err(unfit(given)),
        }
    }
}

/// `[tokens, width]`, or `[1, width]` for the last token alone.
fn by_token(tensor: Tensor, tokens: usize) -> Option<Tensor> {
    match *without_batch(&tensor.shape) {
        _ if tokens == 1 => Some(tensor.with_rows(1)),
        [] | [_] | [1, _] => Some(tensor.with_rows(1)),
        // With as many heads as tokens, nothing tells which come first.
        [first, second, _] if first == second => None,
        [first, ..] if first == tokens => Some(tensor.with_rows(tokens)),
        [heads, second, width] if second == tokens => {
            Some(Tensor { values: tensor.values.swapped(heads, tokens, width), ..tensor }.with_rows(tokens))
        }
        _ => None,
    }
}
