//! Goes through the taps of two runs in the order in which they ran, and notes where the runs part.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_model::layer_of;

use super::limits::{Conditions, Jump, Limits, UNRELATED};
use super::magnified::is_magnified;
use super::measure::TapErrors;
use super::names::{is_by_expert, is_layer_output};
use super::noise::is_coarse;
use super::{
    Activations, Alignment, Caveat, Differences, Divergence, DivergenceKind, Doubt, NoiseFloor, TapDistance,
    TapPair, TapToken, TokenPair, routing,
};
use crate::Level;
use crate::format::IDS_SUFFIX;
use crate::logits::LOGITS;

/// Among fewer tokens, near ties between experts may happen to move most.
const MIN_FOR_MAJORITY: usize = 8;

/// What a comparison needs to know if its runs come from two engines.
///
/// Those may have other weights, and record other things under one name. Two runs of one engine may not.
#[derive(Clone, Copy)]
pub struct TwoEngines<'a> {
    /// The tokens that the runs share.
    pub alignment: &'a Alignment,
    /// A second run of the trusted engine that rounds as the run in question does, and the tokens that it shares
    /// with the first.
    pub twin: Option<&'a (Activations, Alignment)>,
    /// Whether the model may have experts.
    pub has_experts: bool,
}

impl Differences {
    /// Compares the runs of two engines.
    pub fn of_two_engines(runs: [&Activations; 2], engines: TwoEngines, noise: NoiseFloor) -> Self {
        let Alignment { pairs, has_ids, .. } = engines.alignment;
        let floor = noise.error(engines.alignment.positions());
        let may_reroute = engines.has_experts && is_coarse(floor);
        let conditions = Conditions { floor, may_reroute, has_ids: *has_ids, may_be_quantized: true };
        let mut found = TapWalk::run(runs, &runs[1].names(), pairs, conditions, Some(engines));
        if found.divergences.last().is_some_and(|last| found.is_not_carried(&last.at.tap))
            && let Some(last) = found.divergences.last_mut()
        {
            last.doubt.get_or_insert(Doubt::NotCarried);
        }
        found
    }

    /// Compares two runs of one engine at `positions`. In both, a token's row is its position.
    pub fn of_one_engine(runs: [&Activations; 2], positions: Range<usize>, noise: NoiseFloor) -> Self {
        let (mut names, pairs) = (with_ids_after_scores(runs[1]), pairs_at(runs[1], &positions));
        let is_whole = |tap: TapPair| pairs.iter().all(|&pair| tap.tensors(pair).is_some());
        let shows_experts =
            names.iter().any(|name| name.ends_with(IDS_SUFFIX) && is_whole(TapPair::new(runs, name)));
        let may_reroute = noise.may_reroute(runs[1]) && !shows_experts;
        let floor = noise.error(positions.end);
        let conditions = Conditions { floor, may_reroute, has_ids: true, may_be_quantized: false };
        let mut left_out = Vec::new();
        loop {
            let mut found = TapWalk::run(runs, &names, &pairs, conditions, None);
            found.caveats.splice(..0, left_out);
            // One path may only lay an inner tensor out differently. That must not widen the later limits, so the
            // walk starts again without it.
            let tap = found.main_divergence().map(|main| main.at.tap.clone());
            let Some(tap) = tap.filter(|tap| found.is_not_carried(tap)) else { return found };
            left_out = found.caveats;
            left_out.retain(|(_, caveat)| matches!(caveat, Caveat::OtherWidths(_) | Caveat::OtherLayout));
            left_out.push((tap, Caveat::OtherLayout));
            names.retain(|name| left_out.iter().all(|(tap, _)| tap != name));
        }
    }
}

/// The names of a run's taps. An engine may list the ids of experts after what the experts gave, and they are needed
/// before that.
fn with_ids_after_scores(run: &Activations) -> Vec<&str> {
    let names = run.names();
    let order = |name: &&str| {
        let router = name.strip_suffix(IDS_SUFFIX).filter(|router| !run.tensors(router).is_empty());
        (names.iter().position(|other| *other == router.unwrap_or(name)), router.is_some())
    };
    let mut ordered = names.clone();
    if names.iter().any(|name| name.ends_with(IDS_SUFFIX)) {
        ordered.sort_by_cached_key(order);
    }
    ordered
}

/// Each of `positions` paired with itself, with the step in which `run` computed it.
fn pairs_at(run: &Activations, positions: &Range<usize>) -> Vec<TokenPair> {
    let pair = |position| TokenPair { rows: [position; 2], step: 0, position };
    let mut pairs = Vec::from_iter(positions.clone().map(pair));
    for tensor in run.names().into_iter().flat_map(|name| run.tensors(name)) {
        for position in tensor.rows.start.max(positions.start)..tensor.rows.end.min(positions.end) {
            pairs[position - positions.start].step = tensor.step;
        }
    }
    pairs
}

/// A comparison in progress.
struct TapWalk<'a> {
    runs: [&'a Activations; 2],
    /// Nothing if one engine made both runs.
    engines: Option<TwoEngines<'a>>,
    pairs: &'a [TokenPair],
    /// How many of the pairs are still compared.
    kept: usize,
    limits: Limits,
    /// The latest tap of chosen experts, and the other run's rows that do not have the trusted run's ids in it.
    routed: Option<(&'a str, Vec<usize>)>,
    /// The other run's rows at which attention has magnified rounding, each with the error that it left.
    magnified: BTreeMap<usize, f64>,
    found: Differences,
}

impl<'a> TapWalk<'a> {
    /// Compares the taps that have these `names`, at the tokens in `pairs`.
    fn run(
        runs: [&'a Activations; 2],
        names: &[&'a str],
        pairs: &'a [TokenPair],
        conditions: Conditions,
        engines: Option<TwoEngines<'a>>,
    ) -> Differences {
        let (limits, found) = (Limits::new(conditions), Differences::default());
        let mut walk = Self {
            runs,
            engines,
            pairs,
            kept: pairs.len(),
            limits,
            routed: None,
            magnified: BTreeMap::new(),
            found,
        };
        for &name in names {
            let caveat = match name.strip_suffix(IDS_SUFFIX) {
                Some(router) => walk.compare_experts(name, router),
                None => walk.compare_values(name).err(),
            };
            walk.found.caveats.extend(caveat.map(|caveat| (name.to_owned(), caveat)));
        }
        walk.found
    }

    /// Notes a divergence, unless a fault is proven already. Says whether it did.
    fn diverge(&mut self, name: &str, pair: TokenPair, kind: DivergenceKind, doubt: Option<Doubt>) -> bool {
        let is_new = self.found.divergences.last().is_none_or(|last| last.doubt.is_some());
        if is_new {
            self.found.divergences.push(Divergence { at: TapToken::new(name, pair), kind, doubt });
        }
        is_new
    }

    fn compare_experts(&mut self, name: &'a str, router: &str) -> Option<Caveat> {
        let [ids, scores] = [name, router].map(|name| TapPair::new(self.runs, name));
        let routing = routing::compare(&ids, &scores, &self.pairs[..self.kept], self.limits.conditions.floor);
        let (tie, mut wrong) = (routing.tie, routing.wrong);
        self.routed = Some((name, routing.other_ids));
        self.found.compared.push(name.to_owned());
        if self.engines.is_some() {
            self.limits.conditions.may_reroute |= tie.is_some();
        } else {
            // After a near tie, the later tokens of the two runs have other histories.
            wrong = wrong.filter(|wrong| tie.is_none_or(|tie| wrong.position < tie.position));
            self.note_other_bits(name, || wrong.or(tie));
        }
        if wrong.is_some_and(|pair| self.diverge(name, pair, DivergenceKind::OtherExperts, None)) {
            return None;
        }
        // Two engines go on with wider limits. One engine keeps its limits, and drops the tokens from the tie on.
        let tie = tie.filter(|_| self.engines.is_some() || self.found.divergences.is_empty())?;
        if self.engines.is_none() {
            self.kept = self.pairs.partition_point(|pair| pair.position < tie.position);
        }
        Some(Caveat::Tie { position: tie.position, has_scores: scores.tensors(tie).is_some() })
    }

    fn compare_values(&mut self, name: &str) -> Result<(), Caveat> {
        let (tap, pairs) = (TapPair::new(self.runs, name), self.comparable_pairs(name)?);
        if self.engines.is_some()
            && name.starts_with("model.embed_tokens")
            && tap.differ_by_root_of_width(&pairs, name.ends_with("per_layer"))
        {
            return Err(Caveat::ScaledEmbedding);
        }
        let measured = tap.measure(&pairs);
        if measured.is_err()
            && self.engines.is_none()
            && name == LOGITS
            && let Some(&first) = pairs.iter().find(|&&pair| tap.tensors(pair).is_some())
        {
            self.diverge(name, first, DivergenceKind::OtherVocabulary, None);
            return Ok(());
        }
        let measured = measured.map_err(Caveat::OtherWidths)?.ok_or(Caveat::NoSharedValues)?;
        let twin = self.engines.and_then(|engines| engines.twin).and_then(|(twin, alignment)| {
            let errors = TapPair::new([self.runs[0], twin], name).measure(&alignment.pairs).ok()??;
            errors.level.worst.is_finite().then_some(errors)
        });
        let held = if twin.is_none() { self.without_magnified(name, &measured) } else { measured.clone() };
        let (limit, jump) = self.limits.next_tap(name, &held, twin.as_ref());
        match self.engines {
            // A run may round more coarsely than its values show.
            Some(engines) => {
                self.limits.conditions.may_reroute |= engines.has_experts && is_coarse(measured.level.median)
            }
            None => self.note_other_bits(name, || pairs.into_iter().find(|&pair| tap.has_other_bits(pair))),
        }

        let mut by_token = vec![f32::NAN; self.pairs.len()];
        for &(pair, error) in &measured.errors {
            by_token[self.pairs.partition_point(|other| other.rows[1] < pair.rows[1])] = error as f32;
        }
        self.found.taps.push(TapDistance {
            tap: name.to_owned(),
            tokens: measured.errors.len(),
            median: measured.level.median,
            worst: measured.level.worst,
            limit,
            twin: twin.map(|twin| twin.level.median),
            jumps: jump.is_some(),
            by_token,
        });
        self.found.compared.push(name.to_owned());
        self.found.values_compared += measured.values_compared;
        self.found.values += measured.values;
        if let Some(jump) = jump {
            self.note_jump(name, held, jump);
        }
        Ok(())
    }

    /// `measured`, where a token counts as a usual one if attention has explained about as much of an error in it.
    fn without_magnified(&mut self, name: &str, measured: &TapErrors) -> TapErrors {
        /// A layer's output, and a tensor inside a layer, may have this many times as much of such an error.
        const GROWTH: [f64; 2] = [2.0, 4.0];
        /// More tokens than this in one tap are no chance, and smaller errors than this raise no doubt.
        const OUTLIERS: (usize, f64) = (16, 0.1);
        let median = measured.level.median;
        let outliers =
            measured.errors.iter().filter(|token| token.1.is_finite() && token.1 > OUTLIERS.1.max(median));
        for &(pair, error) in outliers.take(OUTLIERS.0).filter(|_| self.engines.is_some()) {
            if is_magnified(self.runs, name, self.pairs, (pair, error)) == Some(true) {
                let most = self.magnified.entry(pair.rows[1]).or_default();
                *most = most.max(error);
                self.found.caveats.push((name.to_owned(), Caveat::Magnified(pair.position)));
            }
        }
        let (mut held, is_inner) = (measured.clone(), layer_of(name).is_some() && !is_layer_output(name));
        let (explained, others): (Vec<_>, Vec<_>) = held.errors.iter_mut().partition(|(pair, error)| {
            let most = self.magnified.get(&pair.rows[1]);
            most.is_some_and(|most| *error <= GROWTH[usize::from(is_inner)] * most)
        });
        // The other tokens are the evidence on the later ops, so they must be the most.
        if explained.len() < others.len() {
            let usual = Level::of(others.iter().map(|token| token.1)).median;
            explained.into_iter().for_each(|token| token.1 = token.1.min(usual));
        }
        TapErrors { level: Level::of(held.errors.iter().map(|token| token.1)), ..held }
    }

    /// The tokens at which a tap's values should agree. A tap with a part for each chosen expert is in the order of
    /// its token's ids, which an engine is free to choose.
    fn comparable_pairs(&self, name: &str) -> Result<Vec<TokenPair>, Caveat> {
        let mut pairs = self.pairs[..self.kept].to_vec();
        if !is_by_expert(name) {
            return Ok(pairs);
        }
        if let Some((_, other_ids)) = &self.routed {
            pairs.retain(|pair| other_ids.binary_search(&pair.rows[1]).is_err());
        }
        if self.engines.is_some() {
            let routed = self.routed.as_ref().filter(|(ids, _)| layer_of(ids) == layer_of(name));
            let ids = TapPair::new(self.runs, routed.ok_or(Caveat::UnknownExpertOrder)?.0);
            pairs.retain(|&pair| ids.tensors(pair).is_some());
        }
        Ok(pairs)
    }

    fn note_other_bits(&mut self, name: &str, find: impl FnOnce() -> Option<TokenPair>) {
        if self.found.first_other_bits.is_none() {
            self.found.first_other_bits = find().map(|pair| TapToken::new(name, pair));
        }
    }

    /// One engine has no other weights or tokens, so in a model with experts a near tie is its likeliest doubt.
    fn note_jump(&mut self, name: &str, measured: TapErrors, jump: Jump) {
        let (TapErrors { errors, level, .. }, Jump { mut doubt, limit }) = (measured, jump);
        let may_be_ties = errors.len() < MIN_FOR_MAJORITY && level.worst < UNRELATED;
        if self.engines.is_none() && self.limits.conditions.may_reroute && (doubt.is_some() || may_be_ties) {
            doubt = Some(Doubt::Routing);
        }
        if let Some(&(pair, error)) = errors.iter().find(|token| token.1 > limit || token.1.is_infinite()) {
            self.diverge(name, pair, DivergenceKind::Jump { error, limit, errors }, doubt);
        }
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Allow, Precision};

    use super::{Activations, Alignment, Caveat, Differences, Doubt, NoiseFloor, TwoEngines, pairs_at};
    use crate::{StepTensor, Values};

    /// One step of 4 tokens, in which each tap is the same ramp times its factor.
    fn run(taps: &[(&str, f32)]) -> Activations {
        let tensor = |factor: f32| {
            let values = Vec::from_iter((1..=4 * 32).map(|value| value as f32 * factor));
            let values = Values::Whole(Precision::F32, Precision::F32.encode(&values).into());
            StepTensor { step: 0, rows: 0..4, width: 32, values }
        };
        let mut run = Activations::default();
        run.add_step(taps.iter().map(|&(name, factor)| (name, tensor(factor))));
        run
    }

    /// As one engine's runs, and as two engines'.
    fn compare(layer: &str, [inner, output]: [f32; 2]) -> [Differences; 2] {
        let name = format!("{layer}.self_attn.q_rope");
        let runs = [run(&[(&name, 1.0), (layer, 1.0)]), run(&[(&name, inner), (layer, output)])];
        let alignment = &Alignment { pairs: pairs_at(&runs[1], &(0..4)), has_ids: true, mismatch: None };
        let engines = TwoEngines { alignment, twin: None, has_experts: false };
        let noise = NoiseFloor { precision: Precision::F32, allow: Allow::default() };
        [
            Differences::of_one_engine(runs.each_ref(), 0..4, noise),
            Differences::of_two_engines(runs.each_ref(), engines, noise),
        ]
    }

    #[test]
    fn a_large_difference_is_a_fault_only_if_it_reaches_the_output_of_its_layer() {
        for layer in ["model.layers.0", "transformer.h.0"] {
            for found in compare(layer, [3.0, 1.5]) {
                let divergence = found.main_divergence().unwrap();
                assert_eq!((&divergence.at.tap, divergence.doubt), (&found.taps[0].tap, None));
                assert_eq!([found.taps[0].median, found.taps[1].median], [2.0, 0.5]);
            }
            let [one, two] = compare(layer, [3.0, 1.0]);
            assert!(one.divergences.is_empty() && matches!(one.caveats[..], [(_, Caveat::OtherLayout)]));
            assert_eq!(two.main_divergence().unwrap().doubt, Some(Doubt::NotCarried));
        }
    }
}
