//! Holds the tokens of an engine's own loop against its plain decode steps.

use layerdiff_report::wording::{count, number};
use layerdiff_report::{BisectStage, Cause};
use layerdiff_trace::compare::{Differences, TapToken};
use layerdiff_trace::logits::LOGITS;

use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult};
use super::explain::not_repeatable;
use super::moves::decoding;
use super::{Agreement, Symptom};
use crate::EngineError;
use crate::engine::{Outcome, Session, offered};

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

impl Checker<'_> {
    /// Each generated token must be the best after those before it, or nearly tie with the best.
    pub fn generation(
        &mut self,
        session: &mut Session,
        prompt: &[u32],
        wanted: usize,
        plain: &Outcome,
    ) -> EngineResult {
        session.reset()?;
        let Some(mut tokens) = offered(session.engine.generate(prompt, wanted))? else { return Ok(()) };
        tokens.truncate(wanted);
        if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= session.info.vocabulary) {
            return Err(EngineError::Failed("it generated no token, or one past its vocabulary".to_owned()));
        } else if tokens.len() < wanted {
            self.evidence.warnings.push(format!("{NAME} stopped after {}", count(tokens.len(), "token")));
        }
        if plain.tokens[prompt.len()..].starts_with(&tokens) {
            let result = CaseDiff { agreement: Agreement::SameTokens, ..CaseDiff::default() };
            self.add_case(NAME, &result, &Outcome::default(), 0);
            return Ok(());
        }

        let forced = session.run(&decoding(prompt, &tokens))?;
        if forced.non_finite.is_some() {
            self.add_reference(NAME, BisectStage::Decode, &forced, prompt.len() - 1);
            return Ok(());
        }
        let again = self.compare(session, plain, &forced, 0);
        if again.fails() {
            self.add_case(NAME, &again, &forced, prompt.len() - 1);
            self.add_fault(NAME, &again, not_repeatable(BisectStage::Reset));
            return Ok(());
        }
        let misses = self.misses(session, &forced, prompt.len());
        let wrong = misses.iter().filter(|miss| miss.agreement == Agreement::Wrong).count();
        let Some(Miss { mut agreement, position, text }) =
            misses.into_iter().rev().max_by_key(|miss| miss.agreement)
        else {
            // Each token is the best this time, so rounding differs from run to run and has tipped a tie.
            self.add_case(NAME, &again, &forced, prompt.len() - 1);
            self.evidence.warnings.push("rounding differs from run to run, and tips a near tie".to_owned());
            return Ok(());
        };

        // The loop shows no routing, and other experts move a token's logits far more than rounding does.
        if self.noise_floor(session).may_reroute(&forced.taps) && 4 * wrong <= tokens.len() {
            agreement = agreement.min(Agreement::Unclear);
        }
        let at = TapToken { tap: "tokens".to_owned(), step: position + 1 - prompt.len(), position };
        let differences = Differences { first_other_bits: Some(at), ..Differences::default() };
        let remedy = "the gap is more than rounding was seen to cause, but may still be its work; run in f32";
        let result =
            CaseDiff { agreement, differences, remedy, is_exact: self.bisect.exact, ..CaseDiff::default() };
        self.add_case(NAME, &result, &forced, position);
        if let Some(symptom) = result.symptom() {
            let tie = if symptom == Symptom::Bits { ", which is a near tie" } else { "" };
            let cause = Cause::new("generate", format!("{NAME} {text}{tie}"));
            self.add_fault(NAME, &result, (BisectStage::Generate, cause));
        } else if agreement == Agreement::WithinRounding {
            self.evidence.warnings.push(format!("{NAME} {text}: rounding tips a near tie"));
        }
        Ok(())
    }

    /// The tokens of `forced`, from the position `first` on, that were not the best after those before them.
    fn misses(&self, session: &Session, forced: &Outcome, first: usize) -> Vec<Miss> {
        let healthy = self.cases.iter().filter(|case| case.agreement == Agreement::WithinRounding);
        let moved = f64::from(healthy.filter_map(|case| case.logit_difference).fold(0.0, f32::max));
        let floor = self.noise_floor(session).error(forced.tokens.len());
        let miss = |(position, &token): (usize, &u32)| {
            let best = forced.top(position, session.info.vocabulary).filter(|&best| best != token)?;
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
