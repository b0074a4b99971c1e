//! Goes through the taps that two traces share, in graph order.

use std::collections::BTreeMap;

use layerdiff_core::Precision;
use layerdiff_trace::{Trace, graph_order, split_layer};

use super::align::Alignment;
use super::limits::{Doubt, Jump, Limits, Noise};
use super::measure::{Level, Measured, Sides, common};
use super::{Comparison, Diff, Divergence, TapDistance, layer_of, logits, noise};
use crate::verify::declared;
use crate::wording::{count, figure, grouped};
use crate::{Error, Verdict};

/// An error this large does not vanish before the end of its layer.
const CARRIED: f64 = 0.5;
/// However slowly it grew, a median error this large leaves room for any fault.
pub(super) const TOO_FAR: f64 = 0.3;

fn sides(traces: [&Trace; 2], name: &str) -> Sides {
    Sides(traces.map(|trace| {
        trace.slabs(name).into_iter().map(|slab| super::with_infinite_masks(name, slab)).collect()
    }))
}

impl Diff<'_> {
    pub(super) fn compare(&self, other: &Trace) -> Result<Comparison, Error> {
        let traces = [self.trusted, other];
        let alignment = self.align(other)?;
        let allow = declared(declared(self.allow, self.trusted)?, other)?;
        let precisions = traces.map(noise::precision);
        let positions = alignment.pairs.iter().map(|pair| pair.position + 1).max().unwrap_or(0);
        let floor = noise::floor(precisions[0].max(precisions[1]), allow, positions);
        let mut run = Comparison::new(other, precisions, allow);
        let twin = self.usable_twin(floor, positions, &mut run)?;
        let names = traces.iter().flat_map(|trace| trace.all_taps()).map(|(name, _)| name);
        let may_reroute = floor >= Precision::F16.unit_roundoff() && may_have_experts(&Vec::from_iter(names));
        let has_tokens = alignment.is_certain;
        let mut limits = Limits::new(Noise { floor, may_reroute, has_tokens, may_be_quantized: true });

        let (mut widths, mut nan) = (None, None);
        for (name, own) in shared_taps(traces, &mut run.unjudged) {
            let sides = sides(traces, name);
            if name == "model.embed_tokens" && sides.differ_by_root_of_width(&alignment.pairs) {
                run.warnings
                    .push(format!("only one run records {own} after Gemma's scale, so it was not compared"));
                run.unjudged.push(own.to_owned());
                continue;
            }
            let measured = sides.measure(&alignment.pairs).inspect_err(|[a, b]| {
                widths.get_or_insert(format!("{own} is {a} wide in A and {b} wide in B"));
            });
            let Ok(Some(measured)) = measured else {
                run.unjudged.push(own.to_owned());
                continue;
            };
            let twin = twin.as_ref().and_then(|(twin, alignment)| {
                self::sides([self.trusted, twin], name).measure(&alignment.pairs).ok().flatten()
            });
            let twin = twin.map(|twin| twin.level).filter(|level| level.worst.is_finite());
            let (limit, jump) = limits.judge(name, &measured, twin);
            run.detail.add(own, &sides, &measured, &alignment.pairs, jump.is_some() && run.faults.is_empty());
            nan = nan.or(measured.shares_nan.then_some(own));
            run.add(
                own,
                &measured,
                limit,
                twin,
                jump.and_then(|jump| divergence(own, &sides, &measured, jump)),
            );
            if name == "logits" {
                run.logits = logits::agreement(&sides, &alignment.pairs);
            }
        }
        if run.taps.is_empty() {
            let unshared =
                "they share no tap at any token; `layerdiff show` lists the taps, and --map renames them";
            let reason = widths.map_or(unshared.to_owned(), |widths| {
                format!("{widths}; check that both ran the same model")
            });
            return Err(self.incomparable(other, reason));
        }
        run.warnings.extend(widths);
        run.settle(&alignment, nan);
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
        run: &mut Comparison,
    ) -> Result<Option<(&Trace, Alignment)>, Error> {
        let Some(twin) = self.twin else { return Ok(None) };
        let alignment = self.align(twin)?;
        let precision = noise::precision(twin);
        let unfit = if noise::floor(precision, declared(Default::default(), twin)?, positions) < floor {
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
    // Chosen experts come in any order, and the router's own output is compared.
    let is_shared =
        |name: &str| first.contains_key(name) && second.contains_key(name) && !name.contains(".topk_");
    let (shared, rest): (Vec<_>, Vec<_>) =
        all.into_iter().map(|(&name, &own)| (name, own)).partition(|tap| is_shared(tap.0));
    unjudged.extend(rest.into_iter().map(|(_, own)| own.to_owned()));
    shared
}

pub(super) fn may_have_experts(names: &[&str]) -> bool {
    let has = |parts: &[&str]| names.iter().any(|name| parts.iter().any(|part| name.contains(part)));
    has(&["expert", "moe", "switch_mlp", "router", ".topk_"]) || !has(&["mlp.down_proj"])
}

fn divergence(tap: &str, sides: &Sides, measured: &Measured, jump: Jump) -> Option<Divergence> {
    let beyond = || measured.errors.iter().filter(|token| token.1 > jump.limit || token.1.is_infinite());
    let &(pair, error) = beyond().next()?;
    let gap = |&(_, expected, got): &(usize, f32, f32)| (got - expected).abs();
    let (column, expected, got) = common(&sides.rows(pair)?).max_by(|a, b| gap(a).total_cmp(&gap(b)))?;
    Some(Divergence {
        tap: tap.to_owned(),
        layer: layer_of(tap),
        step: pair.step,
        position: pair.position,
        error,
        limit: jump.limit,
        tokens: beyond().count(),
        column,
        got,
        expected,
        causes: Vec::new(),
        doubt: jump.doubt.map(Doubt::text),
    })
}

impl Comparison {
    fn add(
        &mut self,
        tap: &str,
        measured: &Measured,
        limit: f64,
        twin: Option<Level>,
        jump: Option<Divergence>,
    ) {
        self.judged += 1;
        self.tokens = self.tokens.max(measured.errors.len());
        self.values_compared += measured.compared;
        self.values += measured.of;
        self.taps.push(TapDistance::new(tap, measured, limit, twin, jump.is_some()));
        // Past a fault, everything inherits it.
        match jump.filter(|_| self.faults.is_empty()) {
            Some(jump) if jump.doubt.is_some() => self.doubts.push(jump),
            jump => self.faults.extend(jump),
        }
    }

    fn settle(&mut self, alignment: &Alignment, shared_nan: Option<&str>) {
        if let Some(fault) = self.faults.pop_if(|fault| is_not_carried(&fault.tap, &self.taps)) {
            self.doubts.push(Divergence { doubt: Some(Doubt::NotCarried.text()), ..fault });
        }
        let limits = || self.taps.iter().map(|tap| tap.limit);
        self.sensitivity = [limits().fold(f64::INFINITY, f64::min), limits().fold(0.0, f64::max)];
        let blunt = self.taps.iter().find(|tap| tap.median >= TOO_FAR);
        let reasons = [
            self.doubts
                .first()
                .map(|doubt| format!("the distance jumps at {}, which proves no fault", doubt.tap)),
            shared_nan.map(|tap| format!("both runs have NaN in {tap}")),
            blunt.map(|tap| {
                format!("the runs drift {} apart by {}, with no one jump", figure(tap.median), tap.tap)
            }),
            alignment.mismatch.clone(),
        ];
        let mut reasons = reasons.into_iter().flatten();
        if self.faults.is_empty() {
            self.reason = reasons.next();
            self.verdict = if self.reason.is_some() { Verdict::Inconclusive } else { Verdict::Pass };
            self.warnings.extend(reasons);
        } else {
            self.verdict = Verdict::Fail;
            self.warnings.extend(alignment.mismatch.clone());
        }
        if !alignment.is_certain {
            self.warnings.push(
                "a trace lacks token ids, so the runs were taken to have the same; give --tokens".to_owned(),
            );
        }
        if self.values_compared < self.values {
            self.warnings.push(format!(
                "text holds only corners and a sum: {} of {} were compared, and a fault in the others shows only \
                 where it spreads",
                grouped(self.values_compared),
                count(self.values, "value"),
            ));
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
