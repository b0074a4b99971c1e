//! A prompt at once, against the same prompt in chunks and token by token.

use layerdiff_report::Cause;

use super::Agreement;
use super::blame::each;
use super::examiner::{Attempt, Examiner};
use crate::engine::{Move, Session, StepPath};

/// The last tokens of a prompt that are decoded one at a time, against its prefill.
const DECODED_TAIL: usize = 32;

impl Examiner<'_> {
    /// Each way to feed the prompt ends with `decode`, which reads the cache that it has left.
    pub fn chunks(&mut self, session: &mut Session, prompt: &[u32], decode: &Move) -> Attempt {
        let length = prompt.len();
        if length < 2 {
            self.skip("chunked prefill: the prompt has one token".to_owned());
            return Ok(());
        }
        let prefill = |tokens: &[u32]| Move::Step(StepPath::Prefill, tokens.to_vec());
        let whole = session.run(&[prefill(prompt), decode.clone()])?;
        if !self.add_reference("prefill", "prefill", &whole, length - 1) {
            return Ok(());
        }
        let split = |at: usize| {
            (format!("prefill, {at} + {}", length - at), vec![prefill(&prompt[..at]), prefill(&prompt[at..])])
        };
        let (head, tail) = prompt.split_at(length.saturating_sub(DECODED_TAIL).max(1));
        let decoded = [prefill(head)].into_iter().chain(each(StepPath::Decode, tail)).collect();
        let mut ways = vec![split(1), split(length / 2), split(length - 1)];
        ways.dedup();
        ways.push((format!("prefill, {} + 1x{}", head.len(), tail.len()), decoded));

        let mut blamed = Agreement::Reference;
        for (name, mut script) in ways {
            let found = match script.last() {
                Some(Move::Step(StepPath::Decode, _)) => Cause::new(
                    "decode-or-prefill",
                    "a prompt that is decoded token by token gives other values than its prefill",
                ),
                _ => Cause::new("chunked-prefill", "a prompt in chunks gives other values than at once"),
            };
            script.push(decode.clone());
            let got = session.run(&script)?;
            let mut finding = self.compare(session, &whole, &got, 0);
            self.settle(session, &mut finding, [&whole, &got])?;
            self.add_case(&name, &finding, &got, length - 1);
            if self.fails(&finding) && finding.agreement > blamed {
                self.blame(&name, "prefill", &finding, found);
                blamed = finding.agreement.max(Agreement::Unclear);
            }
        }
        Ok(())
    }
}
