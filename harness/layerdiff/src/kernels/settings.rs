//! An op's settings and weights under the names that a launch file uses, and whether the file accounts for all of them.
//!
//! A kernel that is never told of a window or a bias is not wrong to leave it out. So a case with an option that the file
//! does not mention is declined, and a file that does not mention what every case has is refused.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Field, Fused, Op, Precision};
use layerdiff_model::StoredTensor;

use super::expression::Value;
use super::launch::{Description, Stop};
use crate::case::fields::{FieldWriter, no_fields};
use crate::weight_format::WeightFormat;

/// Settings and weights that many kernels do without. A RoPE has more: all but `head_dim` and `theta`.
const OPTIONS: &str = "bias window soft_cap scale kv_heads value_dim chunk sinks slopes distances chosen_keys two_way \
    skip dt_bias dt_min dt_max groups kept_groups group_top zero_points group_indices layout rows_above skipped";
/// Names that only some cases of an op have. In the others they are 0.
const OCCASIONAL: &str = "factor factors pairs low_freq_factor high_freq_factor original_context beta_slow beta_fast \
    truncate beta period column_factors expert_factors weight.zero_points weight.group_indices position_bias key_ids ids";
/// What the op's name and format already say of a matrix, and its sizes, which [`Settings::sizes`] asks for.
const IMPLIED: &str = "format bits rows columns";

fn has_word(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|each| each == word)
}

/// The fields of one op, or of a fused run of ops.
pub(super) struct Settings {
    /// The op itself, or the last of the run.
    pub op: Op,
    pub values: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The options that this op does not have.
    unset: BTreeSet<String>,
    /// The keys of its matrices, such as `weight`.
    matrices: Vec<String>,
}

/// The ops of a fused run that have fields, each with the start of its keys.
pub(super) fn parts_of(fused: &Fused) -> Option<Vec<(&'static str, Op)>> {
    Some(match fused.clone() {
        Fused::AddNorm(norm) => vec![("", Op::RmsNorm(norm))],
        Fused::Gate(activation) => vec![("", Op::Activation(activation))],
        Fused::NormMatmul { norm, matmul } => vec![("norm.", Op::RmsNorm(norm)), ("", Op::Matmul(matmul))],
        Fused::GatedMatmul { gate, up, activation } => {
            vec![("gate.", Op::Matmul(gate)), ("up.", Op::Matmul(up)), ("", Op::Activation(activation))]
        }
        _ => return None,
    })
}

impl Settings {
    /// `parts` are ops, each with the start of its keys. It is `None` if a matrix is not in the file's format.
    pub fn new(file: &Description, parts: &[(&str, Op)], last: Op, precision: Precision) -> Option<Self> {
        let is_in_format = |weight| match (WeightFormat::of(weight), file.format) {
            (WeightFormat::Dense(_), None) => true,
            (format, wanted) => Some(format) == wanted,
        };
        parts.iter().flat_map(|(_, op)| op.matrices()).all(is_in_format).then_some(())?;
        let (values, tensors, unset) = Default::default();
        let mut settings = Self { op: last, values, tensors, unset, matrices: Vec::new() };
        parts.iter().for_each(|(prefix, op)| settings.add(prefix, op));
        if parts.len() == 1 && parts[0].1.name() == file.op.value {
            settings.values.remove("activation");
        }
        let (_, text) = file.types.iter().find(|(each, _)| *each == precision)?;
        settings.values.insert("T".to_owned(), Value::Text(text.clone()));
        settings.values.insert("T.bytes".to_owned(), Value::Number(precision.size() as f64));
        Some(settings)
    }

    fn add(&mut self, prefix: &str, op: &Op) {
        let mut fields = no_fields();
        let mut writer = FieldWriter { file: &mut fields, prefix: prefix.to_owned() };
        match op {
            // The experts' matrices lie one after the other, under the names of one.
            Op::ExpertMatmul(experts) => {
                writer.set("experts", experts.len());
                let part = |weight: &layerdiff_core::Weight| {
                    let mut own = no_fields();
                    FieldWriter { file: &mut own, prefix: String::new() }.op(&Op::Embed(weight.clone()));
                    own
                };
                let all = Vec::from_iter(experts.iter().map(part));
                fields.metadata.extend(all[0].metadata.clone());
                for (key, first) in &all[0].tensors {
                    let bytes =
                        Vec::from_iter(all.iter().filter_map(|each| Some(&each.tensors.get(key)?.bytes[..])));
                    let shape = [&[all.len()], &first.shape[..]].concat();
                    fields
                        .tensors
                        .insert(key.clone(), StoredTensor { shape, bytes: bytes.concat().into(), ..*first });
                }
            }
            Op::Activation(_) => writer.set("activation", op.name()),
            _ => writer.op(op),
        }
        self.values.extend(fields.metadata.into_iter().map(|(key, text)| {
            let number = text.parse().ok().or(text.parse().ok().map(|flag: bool| f64::from(flag)));
            (key, number.map_or(Value::Text(text), Value::Number))
        }));
        // A matrix that is one tensor has no need of a name for that part.
        let shortened = |key: String| {
            let whole = [".values", ".blocks"].iter().find_map(|part| key.strip_suffix(part));
            whole.map_or(key.clone(), str::to_owned)
        };
        self.tensors.extend(fields.tensors.into_iter().map(|(key, tensor)| (shortened(key), tensor)));
        let unset = op.fields().into_iter().filter(|(_, field)| matches!(field, Field::Unset));
        self.unset.extend(unset.map(|(key, _)| format!("{prefix}{key}")));
        self.matrices.extend(op.matrices().first().map(|_| format!("{prefix}weight")));
    }

    /// The sizes that are no field, and yet known before a step.
    pub fn sizes(&self, file: &Description) -> Vec<(&'static str, usize)> {
        let number = |key: String| self.number(&key).unwrap_or_default() as usize;
        let run = self.norm_run();
        if let Some(matrix) = self.matrices.first() {
            let [rows, columns] = ["rows", "columns"].map(|part| number(format!("{matrix}.{part}")));
            let width =
                (!matches!(self.op, Op::ExpertMatmul(_) | Op::Lookup(_))).then_some(("width", columns));
            [("outputs", rows), ("inputs", columns)].into_iter().chain(width).collect()
        } else if let Op::Conv(_) = self.op {
            Vec::from_iter(self.tensors.get("weight").map(|weight| ("taps", weight.shape[0])))
        } else if let Some(op) = self.op.as_attention() {
            vec![("group", op.heads / op.kv_heads.max(1)), ("width", op.heads * op.head_dim)]
        } else {
            let width = run.filter(|_| !file.uses("heads")).map(|run| ("width", run));
            run.map(|run| ("head_dim", run)).into_iter().chain(width).collect()
        }
    }

    /// The number of values that a norm takes together, if the op is one or ends in one.
    pub fn norm_run(&self) -> Option<usize> {
        let is_norm = matches!(self.op, Op::RmsNorm(_) | Op::LayerNorm(_) | Op::Concat);
        self.tensors.get("weight").filter(|_| is_norm).map(|weight| weight.shape[0])
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        if let Some(Value::Number(number)) = self.values.get(key) { Some(*number) } else { None }
    }

    /// Whether `name` is an option that this case does not have.
    pub fn lacks(&self, name: &str) -> bool {
        let is_present = self.values.contains_key(name) || self.tensors.contains_key(name);
        let may_occur =
            self.op.as_rope().is_some() || matches!(self.op, Op::Rescale(_) | Op::GeneralAttention(_));
        let is_occasional = has_word(OCCASIONAL, name) && (may_occur || name.starts_with("weight."));
        !is_present && (self.unset.contains(name) || is_occasional)
    }

    /// Whether `key` is a matrix or one of its parts.
    pub fn is_of_matrix(&self, key: &str) -> bool {
        self.matrices.iter().any(|matrix| key.starts_with(matrix))
    }

    /// Refuses a file that leaves out what every case has, and declines a case with an option that the file leaves out.
    pub fn check_mentioned(&self, file: &Description) -> Result<(), Stop> {
        let is_mentioned = |names: &[&str]| names.iter().any(|name| file.uses(name));
        let refuse = |name: &str| {
            file.op
                .misfit(format!("the file never uses `{name}`; pass it to the kernel, or test it in `where`"))
        };
        if let Some(names) = self.needed_sizes(file).into_iter().find(|names| !is_mentioned(names)) {
            return Err(refuse(names[0]));
        }
        let mut declined = Ok(());
        for key in self.values.keys().chain(self.tensors.keys()).map(String::as_str) {
            let last = key.rsplit('.').next().unwrap_or(key);
            let is_implied =
                matches!(key, "T" | "T.bytes") || self.is_of_matrix(key) && has_word(IMPLIED, last);
            if is_implied || file.uses(key) || is_mentioned(self.stand_ins(key)) || self.is_neutral(key, last)
            {
                continue;
            } else if !has_word(OPTIONS, last)
                && (self.op.as_rope().is_none() || matches!(key, "head_dim" | "theta"))
            {
                return Err(refuse(key));
            }
            declined = Err(Stop::Declined(format!("the file never uses `{key}`")));
        }
        declined
    }

    /// For each size or position that a kernel cannot do without, the names that tell it.
    fn needed_sizes(&self, file: &Description) -> Vec<&'static [&'static str]> {
        let mut needed: Vec<&[&str]> = match &self.op {
            _ if !self.matrices.is_empty() => vec![&["inputs", "width", "weight.columns", "x.width"]],
            Op::Rope(_) | Op::GeneralRope(_) => {
                vec![&["heads", "width", "x.width", "y.width"], &["start", "positions", "cos", "sin"]]
            }
            op if op.cache_width().is_some() => vec![&["keys", "start", "positions"]],
            op if op.is_recurrent() => vec![&["state"]],
            _ if self.norm_run().is_some() && file.uses("heads") => vec![&["head_dim", "width"]],
            _ => vec![&["width", "head_dim", "x.width", "y.width"]],
        };
        match self.op {
            Op::Embed(_) => needed.push(&["token_ids"]),
            Op::PositionEmbed { .. } => needed.push(&["start", "positions"]),
            Op::Conv(_) => needed.extend([&["taps"][..], &["width", "x.width"]]),
            Op::Lookup(_) => {}
            _ if !self.matrices.is_empty() => needed.push(&["outputs", "weight.rows", "y.width"]),
            _ => {}
        }
        needed
    }

    /// The names that hold all that `key` would tell a kernel.
    fn stand_ins(&self, key: &str) -> &'static [&'static str] {
        match key {
            "kv_heads" => &["group"],
            _ if self.op.as_rope().is_none() => &[],
            "head_dim" | "rotary_dim" | "adjacent" | "first" => &[],
            "frequencies" => &["theta", "cos", "sin"],
            "amplitude" | "offset" | "long_factors" | "long_from" | "long_by_row" => &["cos", "sin"],
            _ => &["frequencies", "cos", "sin"],
        }
    }

    /// Whether an option has the value that a kernel without it assumes.
    fn is_neutral(&self, key: &str, last: &str) -> bool {
        let (value, head_dim) = (self.number(key), self.number("head_dim"));
        let is_text = |text: &str| self.values.get(key) == Some(&Value::Text(text.to_owned()));
        match last {
            "rotary_dim" | "value_dim" => value == head_dim && head_dim.is_some(),
            "kv_heads" => value == self.number("heads"),
            "scale" => {
                value.zip(head_dim).is_some_and(|(scale, size)| scale as f32 == size.powf(-0.5) as f32)
            }
            "amplitude" | "groups" | "kept_groups" => value == Some(1.0),
            "adjacent" | "first" | "offset" | "rows_above" | "skipped" | "divides" => value == Some(0.0),
            "scaling" => is_text("default"),
            "layout" => !is_text("gptq_v2"),
            _ => false,
        }
    }
}
