//! Holds the tokens of an engine's own loop against its plain decode steps.

use layerdiff_report::wording::{count, number};
use layerdiff_report::{BisectStage, Cause, Symptom};
use layerdiff_trace::compare::{Differences, TapToken};
use layerdiff_trace::logits::LOGITS;

use super::Agreement;
use super::case_diff::CaseDiff;
use super::checker::EngineResult;
use super::explain::not_repeatable;
use super::moves::decoding;
use super::sweep::Sweep;
use crate::EngineError;
use crate::engine::{Outcome, offered};

const NAME: &str = "the engine's loop";
/// A gap of more than a tie, and up to this many, proves nothing: the loop may take paths that were not measured.
const UNCLEAR_TIES: f64 = 3.0;

/// A generated token that is not the best.
struct Miss {
    agreement: Agreement,
    /// The position whose logits chose it.
    position: usize,
    text: String,
}

impl Sweep<'_> {
    /// Each generated token must be the best after those before it, or nearly tie with the best.
    pub fn generation(&mut self, prompt: &[u32], wanted: usize) -> EngineResult {
        self.session.reset()?;
        let Some(mut tokens) = offered(self.session.engine.generate(prompt, wanted))? else { return Ok(()) };
        tokens.truncate(wanted);
        if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= self.session.info.vocabulary) {
            return Err(EngineError::Failed("it generated no token, or one past its vocabulary".to_owned()));
        } else if tokens.len() < wanted {
            self.checker.note(format!("{NAME} stopped after {}", count(tokens.len(), "token")));
        }
        if self.plain.tokens[prompt.len()..].starts_with(&tokens) {
            let result = CaseDiff { agreement: Agreement::SameTokens, ..CaseDiff::default() };
            self.checker.add_case(NAME, &result, 0);
            return Ok(());
        }

        let (forced, last) = (self.run(&decoding(prompt, &tokens), 0)?, prompt.len() - 1);
        if forced.got.non_finite.is_some() {
            self.set_reference(NAME, BisectStage::Decode, forced.got, last);
            return Ok(());
        } else if forced.fails() {
            self.checker.check_case(NAME, &forced, last, not_repeatable(BisectStage::Reset));
            return Ok(());
        }
        let misses = self.misses(&forced.got, prompt.len());
        let wrong = misses.iter().filter(|miss| miss.agreement == Agreement::Wrong).count();
        let Some(Miss { mut agreement, position, text }) =
            misses.into_iter().rev().max_by_key(|miss| miss.agreement)
        else {
            // Each token is the best this time, so rounding differs from run to run and has tipped a tie.
            self.checker.add_case(NAME, &forced, last);
            self.checker.note("rounding differs from run to run, and tips a near tie");
            return Ok(());
        };

        // The loop shows no routing, and other experts move a token's logits far more than rounding does.
        if self.session.noise_floor().may_reroute(&forced.got.taps) && 4 * wrong <= tokens.len() {
            agreement = agreement.min(Agreement::Unclear);
        }
        let at = TapToken { tap: "tokens".to_owned(), step: position + 1 - prompt.len(), position };
        let differences = Differences { first_other_bits: Some(at), ..Differences::default() };
        let remedy = "the gap is more than rounding was seen to cause, but may still be its work; run in f32";
        let (got, is_exact) = (forced.got, self.checker.bisect.exact);
        let result = CaseDiff { got, agreement, differences, remedy, is_exact, ..CaseDiff::default() };
        let tie = if result.symptom() == Some(Symptom::Bits) { ", which is a near tie" } else { "" };
        let why = (BisectStage::Generate, Cause::new("generate", format!("{NAME} {text}{tie}")));
        if self.checker.check_case(NAME, &result, position, why) && agreement == Agreement::WithinRounding {
            self.checker.note(format!("{NAME} {text}: rounding tips a near tie"));
        }
        Ok(())
    }

    /// The tokens of `forced`, from the position `first` on, that were not the best after those before them.
    fn misses(&self, forced: &Outcome, first: usize) -> Vec<Miss> {
        let healthy =
            self.checker.run.cases.iter().filter(|case| case.agreement == Agreement::WithinRounding);
        let moved = f64::from(healthy.filter_map(|case| case.logit_difference).fold(0.0, f32::max));
        let floor = self.session.noise_floor().error(forced.tokens.len());
        let miss = |(position, &token): (usize, &u32)| {
            let best = forced.top(position, self.session.info.vocabulary).filter(|&best| best != token)?;
            let logits = forced.taps.row(LOGITS, position)?;
            let gap =
                f64::from(logits[best as usize] - logits.get(token as usize).unwrap_or(&f32::NEG_INFINITY));
            let finite = logits.iter().filter(|logit| logit.is_finite());
            let largest = finite.fold(0.0, |most, logit| logit.abs().max(most));
            // Either logit may move.
            let tie = 2.0 * moved.max(floor * f64::from(largest));
            let agreement = match gap / tie {
                ties if ties > UNCLEAR_TIES => Agreement::Wrong,
                ties if ties > 1.0 => Agreement::Unclear,
                _ => Agreement::WithinRounding,
            };
            let text = format!(
                "gives token {token} after position {position}, {} below the best, {best}",
                number(gap)
            );
            Some(Miss { agreement, position, text })
        };
        (first - 1..).zip(&forced.tokens[first..]).filter_map(miss).collect()
    }
}
