//! What a launch file calls the inputs and outputs of each op.

/// The names of an op's tensors. Those of its settings and weights are the keys of a saved case.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpSignature {
    /// In the order of the op's inputs.
    pub inputs: &'static [&'static str],
    /// They lie side by side in the op's result.
    pub outputs: &'static [&'static str],
}

/// The inputs that an op has only with some of its settings.
pub(super) const OPTIONAL_INPUTS: [(&str, &str); 3] =
    [("general_attention", "position_bias"), ("general_attention", "key_ids"), ("rescale", "ids")];

impl OpSignature {
    /// That of an op or of a fused run of ops, as the op suite names them.
    pub fn of(op: &str) -> Option<Self> {
        let inputs: &[&str] = match op {
            "embed" | "position_embed" => &[],
            "matmul" | "rms_norm" | "layer_norm" | "rope" | "general_rope" | "conv" | "reduce" | "select" => {
                &["x"]
            }
            "silu" | "gelu" | "gelu_tanh" | "sigmoid" | "scale" | "soft_cap" | "unary" => &["x"],
            "softmax" | "fused::norm_matmul" | "fused::gated_matmul" => &["x"],
            "add" | "mul" | "binary" => &["a", "b"],
            "where" => &["condition", "a", "b"],
            "attention" => &["q", "k", "v"],
            "general_attention" => &["q", "k", "v", "position_bias", "key_ids"],
            "choose_keys" => &["q", "k", "weights"],
            "top_k" | "choose_experts" => &["logits"],
            "router_weights" | "expert_weights" => &["logits", "ids"],
            "expert_matmul" | "gather" | "rescale" => &["x", "ids"],
            "lookup" => &["ids"],
            "scatter" => &["x", "ids", "values"],
            "weighted_sum" => &["x", "weights"],
            "gated_delta" => &["qkv", "b", "a"],
            "delta_rule" => &["q", "k", "v", "g", "beta"],
            "selective_scan" => &["x", "dt", "B", "C"],
            "fused::gate" => &["gate", "up"],
            "fused::add_norm" => return Some(Self { inputs: &["x", "residual"], outputs: &["sum", "y"] }),
            _ => return None,
        };
        Some(Self { inputs, outputs: &["y"] })
    }

    /// Its inputs, and then its outputs.
    pub fn operands(self) -> impl Iterator<Item = &'static str> {
        self.inputs.iter().chain(self.outputs).copied()
    }
}
