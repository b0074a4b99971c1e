//! Goes through the taps that two traces share, in graph order.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::Precision;
use layerdiff_model::{graph_order, layer_of, split_layer};
use layerdiff_report::wording::count;
use layerdiff_report::{Cause, Evidence, Fault, Gap, WorstElement};
use layerdiff_trace::Trace;
use layerdiff_trace::logits::LOGITS;

use super::align::{Alignment, Pair};
use super::limits::{Doubt, Jump, Limits, Noise};
use super::measure::{Measured, Sides, common};
use super::routing::{self, IDS, Routing};
use super::{Comparison, Diff, TapDistance, detail, gaps, logits, noise};
use crate::Error;

/// An error this large does not vanish before the end of its layer.
const CARRIED: f64 = 0.5;

/// What two traces have shown so far.
pub(super) struct Compared {
    pub evidence: Evidence,
    pub figures: Comparison,
}

fn sides(traces: [&Trace; 2], name: &str) -> Sides {
    Sides(traces.map(|trace| {
        trace
            .tensors(name)
            .into_iter()
            .map(|tensor| layerdiff_trace::logits::with_infinite_masks(name, tensor))
            .collect()
    }))
}

impl Diff<'_> {
    pub(super) fn compare(&self, other: &Trace) -> Result<Compared, Error> {
        let traces = [self.trusted, other];
        let alignment = self.align(other)?;
        let allow = other.declared_roundings(self.trusted.declared_roundings(self.allow)?)?;
        let precisions = traces.map(noise::precision);
        let positions = alignment.pairs.iter().map(|pair| pair.position + 1).max().unwrap_or(0);
        let floor = noise::floor(precisions[0].max(precisions[1]), allow, positions);
        let mut evidence = Evidence {
            precision: Some(precisions[1]),
            allow,
            ..Evidence::new(other.path().display().to_string())
        };
        evidence.coverage.all_steps = Some(other.schedule().steps.len());
        let twin = self.usable_twin(floor, positions, &mut evidence)?;
        let mut run = Compared { evidence, figures: Comparison { precisions, ..Comparison::default() } };
        let names = traces.iter().flat_map(|trace| trace.all_taps()).map(|(name, _)| name);
        let has_experts = may_have_experts(&Vec::from_iter(names));
        let may_reroute = has_experts && floor >= Precision::F16.unit_roundoff();
        let has_tokens = alignment.is_certain;
        let mut limits = Limits::new(Noise { floor, may_reroute, has_tokens, may_be_quantized: true });

        let (mut widths, mut compared, mut alike_rows) = (None, Vec::new(), None);
        for (name, own) in shared_taps(traces, &mut run.evidence.out_of_scope) {
            let (sides, mut pairs) = (sides(traces, name), alignment.pairs.clone());
            if let Some(router) = name.strip_suffix(IDS) {
                let scores = self::sides(traces, router);
                let routing = routing::compare(&sides, &scores, &pairs, floor);
                routing.tipped.iter().for_each(|_| limits.expect_rerouting());
                run.add_routing(own, &routing, &scores);
                compared.push(name);
                pairs.retain(|&pair| {
                    sides.tensors(pair).is_some() && routing.unlike.binary_search(&pair.rows[1]).is_err()
                });
                alike_rows = Some((layer_of(name), Vec::from_iter(pairs.iter().map(|pair| pair.rows[1]))));
                continue;
            }
            if routing::is_by_expert(name) {
                // Such a tap is in the order of its token's ids, which engines are free to choose.
                let rows = alike_rows.as_ref().filter(|(layer, _)| *layer == layer_of(name));
                let Some((_, rows)) = rows else {
                    let reason =
                        "its columns follow the order of the chosen experts; record topk_ids in both";
                    run.evidence.gaps.push(Gap::at(own, reason));
                    continue;
                };
                pairs.retain(|pair| rows.binary_search(&pair.rows[1]).is_ok());
            }
            if name.starts_with("model.embed_tokens")
                && sides.differ_by_root_of_width(&pairs, name.ends_with("per_layer"))
            {
                let note = format!("only one run records {own} after Gemma's scale, so it was not compared");
                run.evidence.warnings.push(note);
                pairs.clear();
            }
            let measured = match sides.measure(&pairs) {
                Ok(Some(measured)) => measured,
                Ok(None) => {
                    run.evidence.out_of_scope.push(own.to_owned());
                    continue;
                }
                Err([a, b]) => {
                    let reason = format!("it is {a} wide in A and {b} wide in B; record it alike in both");
                    widths.get_or_insert(format!("{own} is {a} wide in A and {b} wide in B"));
                    run.evidence.gaps.push(Gap::at(own, reason));
                    continue;
                }
            };
            let twin = twin.as_ref().and_then(|(twin, alignment)| {
                self::sides([self.trusted, twin], name).measure(&alignment.pairs).ok().flatten()
            });
            let twin = twin.filter(|twin| twin.level.worst.is_finite());
            let (limit, jump) = limits.judge(name, &measured, twin.as_ref());
            // A run may round more coarsely than its values show.
            if has_experts && measured.level.median >= Precision::F16.unit_roundoff() {
                limits.expect_rerouting();
            }
            run.figures.detail.add(own, &measured, &alignment.pairs);
            run.figures.taps.push(TapDistance::new(
                own,
                &measured,
                limit,
                twin.map(|twin| twin.level),
                jump.is_some(),
            ));
            run.add(name, &measured);
            // Past a fault, everything inherits it.
            let jump = jump.filter(|_| run.evidence.proven().next().is_none());
            run.evidence.faults.extend(jump.and_then(|jump| divergence(own, &sides, &measured, jump)));
            compared.push(name);
            if name == LOGITS {
                run.figures.logits = logits::agreement(&sides, &pairs);
            }
        }
        if run.figures.taps.is_empty() {
            let unshared =
                "they share no tap at any token; `layerdiff show` lists the taps, and --map renames them";
            let reason = widths.map_or(unshared.to_owned(), |widths| {
                format!("{widths}; check that both ran the same model")
            });
            return Err(self.incomparable(other, reason));
        }
        run.evidence.gaps.extend(gaps::find(traces, &alignment.pairs, &compared));
        run.finish(&alignment);
        Ok(run)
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

    /// A twin that rounds less than the run in question would make every op look wrong.
    fn usable_twin(
        &self,
        floor: f64,
        positions: usize,
        run: &mut Evidence,
    ) -> Result<Option<(&Trace, Alignment)>, Error> {
        let Some(twin) = self.twin else { return Ok(None) };
        let alignment = self.align(twin)?;
        let precision = noise::precision(twin);
        let unfit =
            if noise::floor(precision, twin.declared_roundings(Default::default())?, positions) < floor {
                format!("it runs in {precision}, and rounds less than A or B does")
            } else if alignment.pairs.iter().all(|pair| pair.position + 1 < positions) {
                "it lacks some of the tokens".to_owned()
            } else {
                return Ok(Some((twin, alignment)));
            };
        run.warnings.push(format!("the twin was not used: {unfit}"));
        Ok(None)
    }
}

/// Each by its canonical name and the second trace's own. The rest go to `unjudged`.
fn shared_taps<'a>(traces: [&'a Trace; 2], unjudged: &mut Vec<String>) -> Vec<(&'a str, &'a str)> {
    let [first, second] = traces.map(|trace| BTreeMap::from_iter(trace.all_taps()));
    let mut all =
        Vec::from_iter(second.iter().chain(first.iter().filter(|(name, _)| !second.contains_key(*name))));
    all.sort_by_cached_key(|(name, _)| graph_order(name));
    let is_shared = |name: &str| first.contains_key(name) && second.contains_key(name);
    let (shared, rest): (Vec<_>, Vec<_>) =
        all.into_iter().map(|(&name, &own)| (name, own)).partition(|tap| is_shared(tap.0));
    unjudged.extend(rest.into_iter().map(|(_, own)| own.to_owned()));
    shared
}

/// A model is known to have none only if each of its recorded layers shows a dense MLP.
pub(super) fn may_have_experts(names: &[&str]) -> bool {
    const OF_EXPERTS: [&str; 5] = ["expert", "moe", "switch_mlp", "router", ".topk_"];
    let dense = names.iter().filter(|name| name.contains("mlp.down_proj"));
    let dense = BTreeSet::from_iter(dense.map(|name| layer_of(name)));
    let may_be_sparse = |name: &&str| {
        OF_EXPERTS.iter().any(|part| name.contains(part))
            || layer_of(name).is_some_and(|layer| !dense.contains(&Some(layer)))
    };
    dense.is_empty() || names.iter().any(may_be_sparse)
}

fn divergence(tap: &str, sides: &Sides, measured: &Measured, jump: Jump) -> Option<Fault> {
    let beyond =
        Vec::from_iter(measured.errors.iter().filter(|token| token.1 > jump.limit || token.1.is_infinite()));
    let (first, &&(pair, error)) =
        (beyond.first()?.0, beyond.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1))?);
    let gap = |&(_, expected, got): &(usize, f32, f32)| (got - expected).abs();
    let (column, expected, got) = common(&sides.rows(pair)?).max_by(|a, b| gap(a).total_cmp(&gap(b)))?;
    let Pair { step, position, .. } = pair;
    Some(Fault {
        step: first.step,
        position: first.position,
        steps: beyond.chunk_by(|a, b| a.0.step == b.0.step).count(),
        worst: Some(WorstElement { step, position, column, got, expected: expected.into(), ratio: f64::NAN }),
        error: Some(error),
        limit: Some(jump.limit),
        pattern: format!("{} of {}", beyond.len(), count(measured.errors.len(), "token")),
        doubt: jump.doubt.map(|doubt| doubt.text().to_owned()),
        picture: Some(Box::new(detail::picture(sides, measured))),
        ..Fault::at(tap)
    })
}

impl Compared {
    /// Counts a tap that was compared.
    fn add(&mut self, name: &str, measured: &Measured) {
        let Self { evidence, figures } = self;
        evidence.judged += 1;
        evidence.coverage.add_tap(name);
        if !gaps::is_embedding(name) {
            evidence.coverage.steps.extend(measured.errors.iter().map(|(pair, _)| pair.step));
        }
        figures.tokens = figures.tokens.max(measured.errors.len());
        figures.values_compared += measured.compared;
        figures.values += measured.of;
    }

    fn add_routing(&mut self, tap: &str, routing: &Routing, scores: &Sides) {
        let evidence = &mut self.evidence;
        evidence.judged += 1;
        evidence.coverage.add_tap(tap);
        if let Some(Pair { step, position, .. }) =
            routing.wrong.filter(|_| evidence.proven().next().is_none())
        {
            let causes =
                vec![Cause::new("other-experts", "B chooses other experts, where the scores show no tie")];
            evidence.faults.push(Fault { op: "top_k".to_owned(), step, position, causes, ..Fault::at(tap) });
        } else if routing.tipped.is_some_and(|pair| scores.rows(pair).is_none()) {
            let reason = "the runs choose other experts, which is right only near a tie; record the router's scores in both";
            evidence.gaps.push(Gap::at(tap, reason));
        }
    }

    fn finish(&mut self, alignment: &Alignment) {
        let Self { evidence, figures } = self;
        for fault in &mut evidence.faults {
            fault.precision = figures.precisions[0].max(figures.precisions[1]);
            if fault.doubt.is_none() && is_not_carried(&fault.tap, &figures.taps) {
                fault.doubt = Some(Doubt::NotCarried.text().to_owned());
            }
        }
        let limits = || figures.taps.iter().map(|tap| tap.limit);
        figures.sensitivity = [limits().fold(f64::INFINITY, f64::min), limits().fold(0.0, f64::max)];
        evidence.gaps.extend(alignment.mismatch.clone().map(Gap::new));
        if !alignment.is_certain {
            let note = "a trace lacks token ids, so the runs were taken to have the same; give --tokens";
            evidence.warnings.push(note.to_owned());
        }
    }
}

/// Engines order and scale some inner tensors differently. A real error of that size reaches the layer's output.
pub(super) fn is_not_carried(jumped: &str, taps: &[TapDistance]) -> bool {
    let is_layer = |tap: &&TapDistance| {
        split_layer(&tap.tap)
            .is_some_and(|(before, _, after)| before.ends_with("layers.") && after.is_empty())
    };
    let (earlier, from_there) = taps.split_at(taps.iter().take_while(|tap| tap.tap != jumped).count());
    let Some(own) = from_there.first() else { return false };
    let before = earlier.iter().map(|tap| tap.worst).fold(0.0, f64::max);
    let is_quiet = |output: &TapDistance| output.worst < own.limit.max(before).min(own.median / 16.0);
    (CARRIED..f64::INFINITY).contains(&own.median) && from_there.iter().find(is_layer).is_some_and(is_quiet)
}
