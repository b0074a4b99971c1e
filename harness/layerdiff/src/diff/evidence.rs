//! Compares two traces, and puts what was found into the words of a report.

use std::collections::BTreeMap;

use layerdiff_core::Allow;
use layerdiff_model::graph_order;
use layerdiff_report::wording::count;
use layerdiff_report::{Cause, Evidence, Fault, Gap, Picture, WorstElement};
use layerdiff_trace::Trace;
use layerdiff_trace::compare::{
    Activations, Alignment, Caveat, Differences, Divergence, DivergenceKind, Doubt, NoiseFloor, TapPair,
    TapToken, TokenPair, TwoEngines, activation_precision, gaps, is_embedding, may_have_experts,
};
use layerdiff_trace::logits::LOGITS;

use super::{Comparison, Diff, LogitsAgreement};
use crate::Error;

impl Diff<'_> {
    pub(super) fn compare(&self, other: &Trace) -> Result<(Evidence, Comparison), Error> {
        let (traces, alignment) = ([self.trusted, other], self.align(other)?);
        let allow = other.declared_roundings(self.trusted.declared_roundings(self.allow)?)?;
        let precisions = traces.map(activation_precision);
        let noise = NoiseFloor { precision: precisions[0].max(precisions[1]), allow };
        let engine = other.path().display().to_string();
        let mut evidence = Evidence { precision: Some(precisions[1]), allow, ..Evidence::new(engine) };
        evidence.coverage.all_steps = Some(other.schedule().steps.len());

        // Each tap's name in the run in question, or else in the trusted run.
        let own_names = BTreeMap::from_iter(traces.iter().flat_map(|trace| trace.all_taps()));
        let mut names = Vec::from_iter(own_names.keys().copied());
        let [first, second] = traces.map(|trace| BTreeMap::from_iter(trace.all_taps()));
        names.sort_by_cached_key(|name| (graph_order(name), !second.contains_key(name)));
        let has_experts = may_have_experts(&names);
        let unshared = names.extract_if(.., |name| !first.contains_key(name) || !second.contains_key(name));
        evidence.out_of_scope.extend(unshared.map(|name| own_names[name].to_owned()));

        let runs = traces.map(|trace| Activations::of_trace(trace, &names));
        let twin = self.usable_twin(noise, alignment.positions(), &mut evidence)?;
        let twin = twin.map(|(twin, alignment)| (Activations::of_trace(twin, &names), alignment));
        let engines = TwoEngines { alignment: &alignment, twin: twin.as_ref(), has_experts };
        let (runs, own) = (runs.each_ref(), |name: &str| own_names[name]);
        let mut found = Differences::of_two_engines(runs, engines, noise);
        if found.taps.is_empty() {
            return Err(self.incomparable(other, why_nothing_was_compared(&found, own)));
        }

        add_coverage(&mut evidence, &found, &alignment.pairs);
        for divergence in &found.divergences {
            let fault = fault(divergence, own(&divergence.at.tap), &TapPair::new(runs, &divergence.at.tap));
            evidence.faults.push(Fault { precision: noise.precision, ..fault });
        }
        found.caveats.iter().for_each(|(name, caveat)| add_caveat(&mut evidence, own(name), caveat));
        evidence.gaps.extend(gaps(traces, &alignment.pairs, &found.compared));
        evidence.gaps.extend(alignment.mismatch.map(Gap::new));
        if !alignment.has_ids {
            let note = "a trace lacks token ids, so the runs were taken to have the same; give --tokens";
            evidence.warnings.push(note.to_owned());
        }

        let logits = found.taps.iter().any(|tap| tap.tap == LOGITS).then(|| TapPair::new(runs, LOGITS));
        found.taps.iter_mut().for_each(|tap| tap.tap = own(&tap.tap).to_owned());
        let limits = || found.taps.iter().map(|tap| tap.limit);
        let figures = Comparison {
            precisions,
            tokens: found.taps.iter().map(|tap| tap.tokens).max().unwrap_or(0),
            values_compared: found.values_compared,
            values: found.values,
            sensitivity: [limits().fold(f64::INFINITY, f64::min), limits().fold(0.0, f64::max)],
            taps: found.taps,
            logits: logits.and_then(|logits| LogitsAgreement::of(&logits, &alignment.pairs)),
            places: alignment.pairs.iter().map(|pair| (pair.step, pair.position)).collect(),
        };
        Ok((evidence, figures))
    }

    fn align(&self, other: &Trace) -> Result<Alignment, Error> {
        let alignment = Alignment::new([self.trusted, other]);
        if alignment.pairs.is_empty() {
            let unshared = || "they share no token; feed both the same ids from position 0".to_owned();
            return Err(self.incomparable(other, alignment.mismatch.unwrap_or_else(unshared)));
        }
        Ok(alignment)
    }

    fn incomparable(&self, other: &Trace, reason: String) -> Error {
        Error::Incomparable { first: self.trusted.path().to_owned(), second: other.path().to_owned(), reason }
    }

    /// The twin, if it is fit to set the limits. One that rounds less than the run in question would make every op
    /// look wrong.
    fn usable_twin(
        &self,
        noise: NoiseFloor,
        positions: usize,
        evidence: &mut Evidence,
    ) -> Result<Option<(&Trace, Alignment)>, Error> {
        let Some(twin) = self.twin else { return Ok(None) };
        let alignment = self.align(twin)?;
        let own = NoiseFloor {
            precision: activation_precision(twin),
            allow: twin.declared_roundings(Allow::default())?,
        };
        let unfit = if own.error(positions) < noise.error(positions) {
            format!("it runs in {}, and rounds less than A or B does", own.precision)
        } else if alignment.positions() < positions {
            "it lacks some of the tokens".to_owned()
        } else {
            return Ok(Some((twin, alignment)));
        };
        evidence.warnings.push(format!("the twin was not used: {unfit}"));
        Ok(None)
    }
}

fn why_nothing_was_compared<'a>(found: &Differences, own: impl Fn(&str) -> &'a str) -> String {
    for (name, caveat) in &found.caveats {
        if let Caveat::OtherWidths([a, b]) = caveat {
            let tap = own(name);
            return format!("{tap} is {a} wide in A and {b} wide in B; check that both ran the same model");
        }
    }
    "they share no tap at any token; `layerdiff show` lists the taps, and --map renames them".to_owned()
}

fn add_coverage(evidence: &mut Evidence, found: &Differences, pairs: &[TokenPair]) {
    evidence.judged = found.compared.len();
    found.compared.iter().for_each(|name| evidence.coverage.add_tap(name));
    for tap in found.taps.iter().filter(|tap| !is_embedding(&tap.tap)) {
        let compared = pairs.iter().zip(&tap.by_token).filter(|(_, error)| !error.is_nan());
        evidence.coverage.steps.extend(compared.map(|(pair, _)| pair.step));
    }
}

fn add_caveat(evidence: &mut Evidence, tap: &str, caveat: &Caveat) {
    let reason = match caveat {
        Caveat::Tie { has_scores: true, .. } => return,
        Caveat::NoSharedValues => return evidence.out_of_scope.push(tap.to_owned()),
        Caveat::Magnified(_) => {
            let note = "at some tokens attention is right in both runs and magnifies the rounding of its inputs, so \
                        from there on only a larger error could show in those";
            return evidence
                .warnings
                .extend((!evidence.warnings.iter().any(|it| it == note)).then(|| note.to_owned()));
        }
        Caveat::ScaledEmbedding => {
            let note = format!("only one run records {tap} after Gemma's scale, so it was not compared");
            evidence.warnings.push(note);
            return evidence.out_of_scope.push(tap.to_owned());
        }
        Caveat::OtherWidths([a, b]) => {
            &format!("it is {a} wide in A and {b} wide in B; record it alike in both")
        }
        Caveat::OtherLayout => "it has another layout in each run; record it alike in both",
        Caveat::UnknownExpertOrder => {
            "its columns follow the order of the chosen experts; record topk_ids in both"
        }
        Caveat::Tie { has_scores: false, .. } => {
            "the runs choose other experts, which is right only near a tie; record the router's scores in both"
        }
    };
    evidence.gaps.push(Gap::at(tap, reason));
}

/// The fault at a divergence in `tap`, which the run in question calls `name`.
fn fault(Divergence { at, kind, doubt }: &Divergence, name: &str, tap: &TapPair) -> Fault {
    let doubt = doubt.map(|doubt| remedy(doubt).to_owned());
    let fault = Fault { step: at.step, position: at.position, doubt, ..Fault::at(name) };
    match kind {
        DivergenceKind::OtherVocabulary => fault,
        DivergenceKind::OtherExperts => {
            let cause = Cause::new("other-experts", "B chooses other experts, where the scores show no tie");
            Fault { op: "top_k".to_owned(), causes: vec![cause], ..fault }
        }
        DivergenceKind::Jump { limit, errors, .. } => {
            let beyond =
                Vec::from_iter(errors.iter().filter(|token| token.1 > *limit || token.1.is_infinite()));
            let worst = beyond.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1));
            let element = worst.and_then(|token| worst_element(tap, token.0));
            Fault {
                steps: beyond.chunk_by(|a, b| a.0.step == b.0.step).count(),
                error: worst.map(|token| token.1),
                limit: Some(*limit),
                pattern: format!("{} of {}", beyond.len(), count(errors.len(), "token")),
                picture: Some(Box::new(picture(tap, errors, at, element.as_ref()))),
                worst: element,
                ..fault
            }
        }
    }
}

fn remedy(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::Small => "rounding seldom grows this fast, but it can; give --twin, or use `verify`",
        Doubt::Far => {
            "the runs are far apart with no one jump, which may be rounding or a fault; record every op, give --twin, \
             or use `verify`"
        }
        Doubt::FirstOfKind => {
            "no such op agreed before, so quantized weights or an undeclared rounding may explain it; \
             give --allow or --twin, or use `verify`"
        }
        Doubt::Routing => "a near tie between experts can do this to a token; use `verify`, or record in f32",
        Doubt::UnknownTokens => "the runs may have had other tokens; give their ids with --tokens",
        Doubt::NotCarried => {
            "the layer's output agrees, so the engines may only record different things here"
        }
    }
}

fn worst_element(tap: &TapPair, pair: TokenPair) -> Option<WorstElement> {
    let ([trusted, other], TokenPair { step, position, .. }) = (tap.rows(pair)?, pair);
    let difference = |&(_, expected, got): &(usize, f32, f32)| (got - expected).abs();
    let (column, expected, got) =
        trusted.zip(&other).max_by(|a, b| difference(a).total_cmp(&difference(b)))?;
    Some(WorstElement { step, position, column, got, expected: expected.into(), ratio: f64::NAN })
}

/// A picture of the `first` wrong token, of the worst in each part of the run, and of the values around `element`.
fn picture(
    tap: &TapPair,
    errors: &[(TokenPair, f64)],
    first: &TapToken,
    element: Option<&WorstElement>,
) -> Picture {
    let first =
        errors.iter().position(|(pair, _)| (pair.step, pair.position) == (first.step, first.position));
    let chosen = Picture::choose(errors.len(), first, |a, b| errors[a].1.total_cmp(&errors[b].1));
    let worst = chosen.iter().map(|&index| errors[index].0);
    let width = worst.clone().filter_map(|pair| Some(tap.tensors(pair)?[0].width)).max();
    let mut picture = Picture { width: width.unwrap_or(0), ..Picture::default() };
    let mut around = None;
    for (pair, [trusted, other]) in worst.filter_map(|pair| Some((pair, tap.rows(pair)?))) {
        let size = trusted.mean_square().sqrt();
        let elements = trusted.zip(&other).map(|(column, expected, got)| (column, got, expected, size));
        let elements = Vec::from_iter(elements);
        picture.add(pair.position, &elements);
        if let Some(element) = element.filter(|it| (it.step, it.position) == (pair.step, pair.position)) {
            around =
                elements.iter().position(|it| it.0 == element.column).map(|at| (pair.position, at, elements));
        }
    }
    if let Some((position, index, elements)) = around {
        picture.show_around(position, index, &elements);
    }
    picture
}
