//! A case in words.

use std::fmt;

use layerdiff_core::{Matmul, Op};
use layerdiff_report::wording::{count, grouped};

use super::Case;

/// Such as `matmul in f16, 10 tokens of 544 in 2 steps, 35 by 544 weights (Q4_0)`.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = &self.schedule.steps[usize::from(self.cached > 0)..];
        let tokens = count(self.schedule.rows() - self.cached, "token");
        write!(f, "{} in {}, {tokens}", self.op_name(), self.precision())?;
        self.inputs.first().iter().try_for_each(|x| write!(f, " of {}", count(x.ncols(), "value")))?;
        if steps.len() > 1 {
            write!(f, " in {} steps", steps.len())?;
        }
        if steps[0].start > 0 {
            write!(f, " from position {}", grouped(steps[0].start))?;
        }
        match self
            .stages
            .iter()
            .map(|stage| &stage.op)
            .find(|op| matches!(op, Op::Matmul(_)))
            .unwrap_or(self.last_op())
        {
            Op::Embed(weight) | Op::Matmul(Matmul { weight, .. }) => {
                write!(
                    f,
                    ", {} by {} weights ({:?})",
                    grouped(weight.rows()),
                    grouped(weight.columns()),
                    weight.format()
                )
            }
            Op::ExpertMatmul(all) => {
                write!(
                    f,
                    ", {} of {} by {} ({:?})",
                    count(all.len(), "expert"),
                    all[0].rows(),
                    all[0].columns(),
                    all[0].format()
                )
            }
            Op::RmsNorm(op) => write!(f, ", in runs of {}, eps {:e}", op.weight.len(), op.eps),
            Op::Rope(op) => {
                write!(f, ", {} of each {} rotated, theta {}", op.rotary_dim, op.head_dim, op.theta)
            }
            Op::Attention(op) => {
                write!(f, ", {} query and {} KV heads of {}", op.heads, op.kv_heads, op.head_dim)?;
                op.window.iter().try_for_each(|window| write!(f, ", window {window}"))?;
                op.soft_cap.iter().try_for_each(|cap| write!(f, ", soft cap {cap}"))
            }
            Op::TopK(chosen) => write!(f, ", choosing {chosen}"),
            Op::Conv(op) => write!(f, ", {} taps", op.taps),
            Op::GatedDelta(op) => {
                write!(f, ", {} of {} by {}", count(op.heads(), "head"), op.value_dim, op.key_dim)
            }
            _ => Ok(()),
        }
    }
}
