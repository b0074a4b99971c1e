//! A prompt at once, against the same prompt in chunks and token by token.

use layerdiff_report::{BisectStage, Cause};

use super::Agreement;
use super::checker::{Checker, EngineResult};
use super::moves::{decoding, prefill};
use crate::engine::{Move, Session, StepPath};

/// The last tokens of a prompt that are decoded one at a time, against its prefill.
const DECODED_TAIL: usize = 32;

impl Checker<'_> {
    /// Each way to feed the prompt ends with `decode`, which reads the cache that it has left.
    pub fn chunks(&mut self, session: &mut Session, prompt: &[u32], decode: &Move) -> EngineResult {
        let length = prompt.len();
        if length < 2 {
            self.skip("chunked prefill: the prompt has one token");
            return Ok(());
        }
        let whole = session.run(&[prefill(prompt), decode.clone()])?;
        if !self.add_reference("prefill", BisectStage::Prefill, &whole, length - 1) {
            return Ok(());
        }
        let split = |at: usize| {
            (format!("prefill, {at} + {}", length - at), vec![prefill(&prompt[..at]), prefill(&prompt[at..])])
        };
        let (head, tail) = prompt.split_at(length.saturating_sub(DECODED_TAIL).max(1));
        let mut ways = vec![split(1), split(length / 2), split(length - 1)];
        ways.dedup();
        ways.push((format!("prefill, {} + 1x{}", head.len(), tail.len()), decoding(head, tail)));

        let mut explained = Agreement::Reference;
        for (name, mut script) in ways {
            let cause = match script.last() {
                Some(Move::Step(StepPath::Decode, _)) => Cause::new(
                    "decode-or-prefill",
                    "a prompt that is decoded token by token gives other values than its prefill",
                ),
                _ => Cause::new("chunked-prefill", "a prompt in chunks gives other values than at once"),
            };
            script.push(decode.clone());
            let got = session.run(&script)?;
            let result = self.compare_and_judge(session, [&whole, &got], 0)?;
            self.add_case(&name, &result, &got, length - 1);
            if result.fails() && result.agreement > explained {
                self.add_fault(&name, &result, (BisectStage::Prefill, cause));
                explained = result.agreement.max(Agreement::Unclear);
            }
        }
        Ok(())
    }
}
