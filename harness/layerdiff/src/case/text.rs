//! A case in words.

use std::fmt;

use layerdiff_core::{Field, Op, Weight};
use layerdiff_report::wording::{count, grouped};

use super::Case;

/// Such as `matmul in f16, 10 tokens of 544 values in 2 steps, 35 by 544 weights (Q4_0)`. The op's settings
/// have the keys that they have in a saved case.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = &self.schedule.steps[usize::from(self.cached > 0)..];
        let tokens = count(self.schedule.rows() - self.cached, "token");
        write!(f, "{} in {}, {tokens}", self.op_name(), self.precision)?;
        self.inputs.first().iter().try_for_each(|x| write!(f, " of {}", count(x.ncols(), "value")))?;
        if steps.len() > 1 {
            write!(f, " in {} steps", steps.len())?;
        }
        if self.schedule.has_several_sequences() {
            write!(f, " of {} sequences", layerdiff_core::Timeline::new(&self.schedule).histories.len())?;
        } else if steps[0].start() > 0 {
            write!(f, " from position {}", grouped(steps[0].start()))?;
        }
        // Of a run of ops, the first matmul says the most, and a concat that only joins two results says nothing.
        let mut ops = self.stages.iter().map(|stage| &stage.op);
        let main =
            ops.clone().find(|op| op.is_matmul()).or_else(|| ops.rfind(|op| !matches!(op, Op::Concat)));
        for (key, field) in main.unwrap_or(self.last_op()).fields() {
            match field {
                Field::Unset | Field::Derived(_) => {}
                Field::Count(count) => write!(f, ", {key} {}", grouped(count))?,
                Field::Number(number) => {
                    write!(f, ", {key} {}", format!("{:?}", number as f32).trim_end_matches(".0"))?
                }
                Field::Flag(flag) => write!(f, ", {key} {flag}")?,
                Field::Word(word) => write!(f, ", {key} {word}")?,
                Field::Text(text) => write!(f, ", {key} {text:?}")?,
                Field::Floats { shape, .. } => write!(f, ", {key} of shape {shape:?}")?,
                Field::Indices(indices) => write!(f, ", {key} of shape [{}]", indices.len())?,
                Field::Matrix(weight) => write!(f, ", {}", matrix(&weight))?,
                Field::Matrices(all) => write!(f, ", each {}", matrix(&all[0]))?,
            }
        }
        Ok(())
    }
}

fn matrix(weight: &Weight) -> String {
    format!("{} by {} weights ({:?})", grouped(weight.rows()), grouped(weight.columns()), weight.format())
}
