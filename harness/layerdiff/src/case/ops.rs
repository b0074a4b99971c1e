//! An op's settings and constants in a case's file.

use layerdiff_core::{
    Activation, Attention, Conv, Factors, GatedDelta, Matmul, Op, RmsNorm, Rope, RopeScaling,
};
use layerdiff_trace::Dtype;

use super::fields::{Problem, Reader, Writer};
use super::weights;

pub(super) fn write(out: &mut Writer, op: &Op) {
    match op {
        Op::Embed(table) => weights::write(&mut out.within("weight"), table),
        Op::Matmul(op) => {
            weights::write(&mut out.within("weight"), &op.weight);
            op.bias.iter().for_each(|bias| out.vector("bias", bias));
        }
        Op::RmsNorm(op) => {
            out.vector("weight", &op.weight);
            out.set("eps", op.eps);
        }
        Op::Rope(op) => write_rope(out, op),
        Op::Attention(op) => {
            out.set("heads", op.heads);
            out.set("kv_heads", op.kv_heads);
            out.set("head_dim", op.head_dim);
            out.set("scale", op.scale);
            op.window.iter().for_each(|window| out.set("window", window));
            op.soft_cap.iter().for_each(|cap| out.set("soft_cap", cap));
        }
        Op::Scale(factor) => out.set("factor", factor),
        Op::Rescale(Factors::Columns(factors)) => out.vector("column_factors", factors),
        Op::Rescale(Factors::Experts(factors)) => out.vector("expert_factors", factors),
        Op::Rescale(Factors::Positions { beta, period }) => {
            out.set("beta", beta);
            out.set("period", period);
        }
        Op::SoftCap(cap) => out.set("cap", cap),
        Op::Select(columns) => out.integers("columns", columns.iter().copied()),
        Op::TopK(count) => out.set("count", count),
        Op::RouterWeights { renormalise } => out.set("renormalise", renormalise),
        Op::ExpertMatmul(experts) => {
            out.set("experts", experts.len());
            for (index, expert) in experts.iter().enumerate() {
                weights::write(&mut out.within(&format!("expert.{index}")), expert);
            }
        }
        Op::Conv(op) => out.floats("weight", &[op.taps, op.channels()], &op.weight),
        Op::GatedDelta(op) => {
            out.set("key_heads", op.key_heads);
            out.set("key_dim", op.key_dim);
            out.set("value_dim", op.value_dim);
            out.vector("rate", &op.rate);
            out.vector("bias", &op.bias);
        }
        Op::Input { .. } | Op::Activation(_) | Op::Mul | Op::Add | Op::Softmax | Op::WeightedSum => {}
    }
}

pub(super) fn read(from: &Reader, name: &str) -> Result<Op, Problem> {
    Ok(match name {
        "embed" => Op::Embed(weights::read(&from.within("weight"))?),
        "matmul" => Op::Matmul(Matmul {
            weight: weights::read(&from.within("weight"))?,
            bias: from.has("bias").then(|| from.floats("bias")).transpose()?.map(Into::into),
        }),
        "rms_norm" => Op::RmsNorm(RmsNorm { weight: from.floats("weight")?.into(), eps: from.get("eps")? }),
        "rope" => Op::Rope(read_rope(from)?),
        "attention" => Op::Attention(Attention {
            heads: from.get("heads")?,
            kv_heads: from.get("kv_heads")?,
            head_dim: from.get("head_dim")?,
            scale: from.get("scale")?,
            window: from.optional("window")?,
            soft_cap: from.optional("soft_cap")?,
        }),
        "silu" => Op::Activation(Activation::Silu),
        "gelu" => Op::Activation(Activation::Gelu),
        "gelu_tanh" => Op::Activation(Activation::GeluTanh),
        "sigmoid" => Op::Activation(Activation::Sigmoid),
        "mul" => Op::Mul,
        "add" => Op::Add,
        "scale" => Op::Scale(from.get("factor")?),
        "rescale" => Op::Rescale(if from.has("column_factors") {
            Factors::Columns(from.floats("column_factors")?.into())
        } else if from.has("expert_factors") {
            Factors::Experts(from.floats("expert_factors")?.into())
        } else {
            Factors::Positions { beta: from.get("beta")?, period: from.get("period")? }
        }),
        "softmax" => Op::Softmax,
        "soft_cap" => Op::SoftCap(from.get("cap")?),
        "select" => Op::Select(from.integers("columns")?.into()),
        "top_k" => Op::TopK(from.get("count")?),
        "router_weights" => Op::RouterWeights { renormalise: from.get("renormalise")? },
        "expert_matmul" => {
            let experts = (0..from.get("experts")?)
                .map(|index: usize| weights::read(&from.within(&format!("expert.{index}"))));
            Op::ExpertMatmul(experts.collect::<Result<Vec<_>, _>>()?.into())
        }
        "weighted_sum" => Op::WeightedSum,
        "conv" => {
            Op::Conv(Conv { taps: from.matrix("weight")?.nrows(), weight: from.floats("weight")?.into() })
        }
        "gated_delta" => Op::GatedDelta(GatedDelta {
            key_heads: from.get("key_heads")?,
            key_dim: from.get("key_dim")?,
            value_dim: from.get("value_dim")?,
            rate: from.floats("rate")?.into(),
            bias: from.floats("bias")?.into(),
        }),
        _ => return Err(format!("it has an unknown op, {name:?}")),
    })
}

fn write_rope(out: &mut Writer, op: &Rope) {
    out.set("head_dim", op.head_dim);
    out.set("rotary_dim", op.rotary_dim);
    out.set("theta", op.theta);
    // These two follow from the rest, and spare a program the formulas of each scaling.
    out.set("amplitude", op.amplitude());
    let frequencies = Vec::from_iter(op.frequencies().into_iter().flat_map(f64::to_le_bytes));
    out.tensor("frequencies", Dtype::F64, &[op.rotary_dim / 2], frequencies);
    let (scaling, settings) = match op.scaling {
        RopeScaling::Default => ("default", vec![]),
        RopeScaling::Linear { factor } => ("linear", vec![("factor", factor)]),
        RopeScaling::Proportional { factor, pairs } => {
            ("proportional", vec![("factor", factor), ("pairs", pairs as f64)])
        }
        RopeScaling::Llama3 {
            factor,
            low_freq_factor: low,
            high_freq_factor: high,
            original_context: context,
        } => (
            "llama3",
            vec![
                ("factor", factor),
                ("low_freq_factor", low),
                ("high_freq_factor", high),
                ("original_context", context),
            ],
        ),
        RopeScaling::Divided(ref factors) => {
            out.vector("factors", factors);
            ("divided", vec![])
        }
        RopeScaling::Yarn { factor, beta_slow, beta_fast, original_context: context, truncate, .. } => {
            out.set("truncate", truncate);
            (
                "yarn",
                vec![
                    ("factor", factor),
                    ("beta_slow", beta_slow),
                    ("beta_fast", beta_fast),
                    ("original_context", context),
                ],
            )
        }
    };
    out.set("scaling", scaling);
    settings.into_iter().for_each(|(key, value)| out.set(key, value));
}

fn read_rope(from: &Reader) -> Result<Rope, Problem> {
    let scaling = match from.get::<String>("scaling")?.as_str() {
        "default" => RopeScaling::Default,
        "linear" => RopeScaling::Linear { factor: from.get("factor")? },
        "proportional" => {
            RopeScaling::Proportional { factor: from.get("factor")?, pairs: from.get("pairs")? }
        }
        "llama3" => RopeScaling::Llama3 {
            factor: from.get("factor")?,
            low_freq_factor: from.get("low_freq_factor")?,
            high_freq_factor: from.get("high_freq_factor")?,
            original_context: from.get("original_context")?,
        },
        "divided" => RopeScaling::Divided(from.floats("factors")?.into()),
        "yarn" => RopeScaling::Yarn {
            factor: from.get("factor")?,
            beta_slow: from.get("beta_slow")?,
            beta_fast: from.get("beta_fast")?,
            original_context: from.get("original_context")?,
            truncate: from.get("truncate")?,
            attention_factor: from.get("amplitude")?,
        },
        _ => return Err(from.unfit("scaling")),
    };
    Ok(Rope {
        head_dim: from.get("head_dim")?,
        rotary_dim: from.get("rotary_dim")?,
        theta: from.get("theta")?,
        scaling,
    })
}
