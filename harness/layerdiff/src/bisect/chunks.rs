//! A prompt at once, against the same prompt in chunks and token by token.

use layerdiff_report::{BisectStage, Cause};

use super::checker::EngineResult;
use super::moves::{decoding, prefill};
use super::sweep::Sweep;
use crate::engine::Move;

/// The last tokens of a prompt that are decoded one at a time, against its prefill.
const DECODED_TAIL: usize = 32;

impl Sweep<'_> {
    /// Each way to feed the prompt ends with `decode`, which reads the cache that it has left.
    pub fn chunks(&mut self, prompt: &[u32], decode: &Move) -> EngineResult {
        let length = prompt.len();
        if length < 2 {
            self.checker.skip("chunked prefill: the prompt has one token");
            return Ok(());
        }
        let whole = self.session.run(&[prefill(prompt), decode.clone()])?;
        if !self.set_reference("prefill", BisectStage::Prefill, whole, length - 1) {
            return Ok(());
        }
        let chunked = Cause::new("chunked-prefill", "a prompt in chunks gives other values than at once");
        let split = |at: usize| {
            let script = vec![prefill(&prompt[..at]), prefill(&prompt[at..])];
            (format!("prefill, {at} + {}", length - at), script, &chunked)
        };
        let mut ways = vec![split(1), split(length / 2), split(length - 1)];
        ways.dedup();
        let (head, tail) = prompt.split_at(length.saturating_sub(DECODED_TAIL).max(1));
        let text = "a prompt that is decoded token by token gives other values than its prefill";
        let decoded = Cause::new("decode-or-prefill", text);
        ways.push((format!("prefill, {} + 1x{}", head.len(), tail.len()), decoding(head, tail), &decoded));

        for (name, mut script, cause) in ways {
            script.push(decode.clone());
            let result = self.run(&script, 0).and_then(|result| self.ask_judge(result))?;
            self.checker.add_case(&name, &result, length - 1);
            if self.is_new_fault(&result) {
                let why = self.chance_cause(&result, 0)?.unwrap_or((BisectStage::Prefill, cause.clone()));
                self.add_new_fault(&name, &result, why);
            }
        }
        Ok(())
    }
}
