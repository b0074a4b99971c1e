//! Judges each rank's part of a sum before the ranks add those up.

use layerdiff_core::{Matmul, Op};
use layerdiff_judge::{OpRun, PlainRows};
use layerdiff_model::{NodeId, canonical_path};
use layerdiff_report::{Cause, Evidence, Fault, Gap, Observed};
use layerdiff_trace::{Recorded, Shard, Trace};
use ndarray::{Array2, s};

use super::ranks::Split;
use crate::Error;

/// Ends the name of a tap that holds a module's output before its reduction.
pub(super) const PARTIAL: &str = ":partial";

/// A tap that holds each rank's part of the output of `node`.
pub(super) struct PartialSum<'a> {
    pub split: &'a Split<'a>,
    /// The ranks' other taps, joined.
    pub whole: &'a Trace,
    pub name: &'a str,
    pub node: Option<NodeId>,
}

impl PartialSum<'_> {
    /// Adds to the `evidence` of the joined trace, which has judged the sums after their reduction.
    pub fn add_to(&self, evidence: &mut Evidence) -> Result<(), Error> {
        let names = self.node.map_or(&[][..], |node| &self.split.graph.nodes[node].names);
        let is_own = |tap: &String| names.contains(&canonical_path(tap));
        let is_about = |fault: &Fault| is_own(&fault.tap) || fault.missing_taps.iter().any(is_own);
        let Some(Parts { faults, biases, with_bias_added }) = self.judge(evidence)? else {
            self.leave_out(evidence, names);
            return Ok(());
        };
        if !faults.is_empty() {
            // The reduced sum is wrong only because its parts are.
            evidence.faults.retain(|fault| !is_own(&fault.tap));
            evidence.faults.extend(faults);
            return Ok(());
        }
        let reduced = evidence.faults.iter().position(is_about);
        let is_unreduced = |&at: &usize| {
            !self.name.ends_with(PARTIAL)
                && self.split.is_far_apart(&canonical_path(&evidence.faults[at].tap))
        };
        if let Some(at) = reduced.filter(is_unreduced) {
            let text = format!("the ranks' partial sums in {} were never added up; reduce them", self.name);
            evidence.faults[at].causes = vec![Cause::new("no-reduction", text)];
        } else if biases > 1.5 {
            let text = format!(
                "{biases} ranks add the bias, so their sum has it {biases} times; add it on one rank, or after the reduction"
            );
            let at = reduced.unwrap_or_else(|| {
                evidence.faults.extend(with_bias_added);
                evidence.faults.len() - 1
            });
            evidence.faults[at].causes = vec![Cause::new("bias-on-every-rank", text)];
        } else if let Some(at) = reduced {
            let text = format!(
                "each rank's partial sum in {} is right, so the fault lies in their reduction or after it",
                self.name
            );
            evidence.faults[at].observed.push(Observed::new("partial-sums-right", text));
        }
        Ok(())
    }

    /// Parts that cannot be judged are no gap if their sum was recorded, and so judged.
    fn leave_out(&self, evidence: &mut Evidence, names: &[String]) {
        let non_finite = self.split.ranks.all().iter().flat_map(|trace| trace.non_finite(self.name));
        if let Some(gap) = Gap::non_finite(self.name, non_finite) {
            evidence.gaps.push(gap);
        } else if names.iter().any(|name| self.whole.stored(name).next().is_some()) {
            evidence.out_of_scope.push(self.name.to_owned());
        } else {
            let reason = "the ranks hold partial sums; record it after the reduction, or for a projection record its input too";
            evidence.gaps.push(Gap::at(self.name, reason));
        }
    }

    /// `None` unless the node is a matmul whose input was recorded in shards, on ranks that each have their part.
    fn judge(&self, evidence: &mut Evidence) -> Result<Option<Parts>, Error> {
        let Some(node) = self.node.map(|id| &self.split.graph.nodes[id]) else { return Ok(None) };
        let Op::Matmul(op) = &node.op else { return Ok(None) };
        let is_split = |tap: &&str| self.split.copies[tap][0].len() > 1;
        let Some(tap) = self.split.taps_of(node.inputs[0]).find(is_split) else { return Ok(None) };
        let Some(input) = self.whole.read(tap, op.weight.columns())? else { return Ok(None) };
        let (shards, mut parts) = (&self.split.copies[tap][0], Parts::default());
        for shard in shards {
            let Some(output) = self.split.ranks.all()[shard.rank].read(self.name, node.width)? else {
                return Ok(None);
            };
            // The rows of an input that were not recorded hold NaN too.
            let is_known = |row: usize| input.values.row(row).iter().all(|value| value.is_finite());
            if (0..output.present.len()).any(|row| output.present[row] && !is_known(row)) {
                return Ok(None);
            }
            evidence.judged += self.whole.schedule().steps.len();
            let with_bias = |share: f32| self.fault(op, share, shard, [&input, &output], evidence);
            let Some(fault) = with_bias(0.0) else { continue };
            // An engine may add the bias on one rank, or a share of it on each.
            match [1.0, 1.0 / shards.len() as f32]
                .into_iter()
                .find(|&it| op.bias.is_some() && with_bias(it).is_none())
            {
                Some(share) => (parts.biases, parts.with_bias_added) = (parts.biases + share, Some(fault)),
                None => parts.faults.push(fault),
            }
        }
        Ok(Some(parts))
    }

    /// What is wrong with one rank's part, if that is to have this `share` of the bias.
    fn fault(
        &self,
        op: &Matmul,
        share: f32,
        shard: &Shard,
        [input, output]: [&Recorded; 2],
        evidence: &Evidence,
    ) -> Option<Fault> {
        let bias = op
            .bias
            .as_ref()
            .filter(|_| share > 0.0)
            .map(|bias| bias.iter().map(|value| share * value).collect());
        let (op, columns) = (Op::Matmul(Matmul { bias, ..op.clone() }), s![.., shard.columns.clone()]);
        let mut own = Array2::zeros(input.values.dim());
        own.slice_mut(columns).assign(&input.values.slice(columns));
        let (schedule, precision) = (self.whole.schedule(), evidence.precision.unwrap_or_default());
        let run = OpRun { op: &op, schedule, inputs: &[own.into_shared()], precision };
        let fault = run
            .judge_rows(&output.values, &output.present, evidence.allow, PlainRows::OnlyFailures)
            .ok()?
            .fault?;
        let pattern = format!("on rank {}: {}", shard.rank, fault.pattern);
        Some(Fault {
            tap: output.name.clone(),
            layer: Fault::at(self.name).layer,
            pattern,
            reproducer: None,
            ..fault
        })
    }
}

/// What the ranks' parts of one sum show.
#[derive(Default)]
struct Parts {
    faults: Vec<Fault>,
    /// How many times the bias is in them all.
    biases: f32,
    /// How the last part with a bias differs from one without.
    with_bias_added: Option<Fault>,
}
