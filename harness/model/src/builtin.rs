//! A small 4-bit Qwen3 made from a seed.
//!
//! Snapshots depend on its bytes. So the generator is our own, and every value is a small integer over a
//! power of two, which f16 holds exactly.

use std::path::Path;

use layerdiff_core::Precision;
use safetensors::Dtype;
use serde_json::json;

use crate::checkpoint::{Checkpoint, Quantization};
use crate::config::Config;
use crate::{Graph, Result, StoredTensor, family};

pub const NAME: &str = "built-in";

const SEED: u64 = 0x6C61_7965_7264_6966;
/// A prime, so that no kernel's tile divides it.
const VOCABULARY: usize = 389;
const HIDDEN: usize = 128;
const INTERMEDIATE: usize = 320;
const LAYER_TYPES: [&str; 4] = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"];
const HEADS: usize = 6;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 32;
const BITS: usize = 4;
const GROUP: usize = 64;

/// Scales are 16 to 47 over this, which leaves a projection's output about as large as its input.
const PROJECTION_DIVISOR: f32 = 2048.0;
/// Embeddings of about 0.3: small enough for the first norm's epsilon to show.
const EMBEDDING_DIVISOR: f32 = 512.0;

pub fn graph() -> Result<Graph> {
    let config = json!({
        "model_type": "qwen3",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYER_TYPES.len(),
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "attention_bias": true,
        "use_sliding_window": true,
        "sliding_window": 16,
        "layer_types": LAYER_TYPES,
        "rms_norm_eps": 1e-3,
        "rope_theta": 5000,
        "quantization": {"bits": BITS, "group_size": GROUP},
    });
    let origin = Path::new(NAME);
    let config = Config::of(origin, "", config.as_object().cloned().expect("it is an object"));
    let mut checkpoint = Checkpoint::new(origin, Quantization::read(&config)?);
    for (name, tensor) in tensors() {
        checkpoint.insert(origin, name, tensor)?;
    }
    Ok(family::read(&config)?.graph(checkpoint)?.0)
}

fn tensors() -> Vec<(String, StoredTensor)> {
    let mut weights = Generator { state: SEED, tensors: Vec::new() };
    weights.matrix("model.embed_tokens", VOCABULARY, HIDDEN, EMBEDDING_DIVISOR);
    for layer in 0..LAYER_TYPES.len() {
        let path = |module: &str| format!("model.layers.{layer}.{module}");
        let (q, kv) = (HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM);
        for (side, rows, columns) in
            [("q", q, HIDDEN), ("k", kv, HIDDEN), ("v", kv, HIDDEN), ("o", HIDDEN, q)]
        {
            let module = path(&format!("self_attn.{side}_proj"));
            weights.matrix(&module, rows, columns, PROJECTION_DIVISOR);
            weights.vector(format!("{module}.bias"), rows, -32, 32);
        }
        weights.matrix(&path("mlp.gate_proj"), INTERMEDIATE, HIDDEN, PROJECTION_DIVISOR);
        weights.matrix(&path("mlp.up_proj"), INTERMEDIATE, HIDDEN, PROJECTION_DIVISOR);
        weights.matrix(&path("mlp.down_proj"), HIDDEN, INTERMEDIATE, PROJECTION_DIVISOR);
        weights.vector(path("input_layernorm.weight"), HIDDEN, 64, 192);
        weights.vector(path("post_attention_layernorm.weight"), HIDDEN, 64, 192);
        // Above 1, so that attention picks out some keys and is no plain mean.
        weights.vector(path("self_attn.q_norm.weight"), HEAD_DIM, 96, 224);
        weights.vector(path("self_attn.k_norm.weight"), HEAD_DIM, 96, 224);
    }
    weights.vector("model.norm.weight".to_owned(), HIDDEN, 64, 192);
    weights.matrix("lm_head", VOCABULARY, HIDDEN, PROJECTION_DIVISOR / 2.0);
    weights.tensors
}

struct Generator {
    state: u64,
    tensors: Vec<(String, StoredTensor)>,
}

impl Generator {
    /// SplitMix64.
    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// A whole number from `least` to `most`.
    fn between(&mut self, least: i16, most: i16) -> f32 {
        f32::from(least + (self.next() % (u64::from(least.abs_diff(most)) + 1)) as i16)
    }

    /// Values from `least / 128` to `most / 128`.
    fn vector(&mut self, name: String, length: usize, least: i16, most: i16) {
        let values: Vec<f32> = (0..length).map(|_| self.between(least, most) / 128.0).collect();
        self.push(name, Dtype::F16, &[length], Precision::F16.encode(&values));
    }

    fn matrix(&mut self, module: &str, rows: usize, columns: usize, divisor: f32) {
        let words = columns * BITS / 32;
        let codes = (0..rows * words).flat_map(|_| (self.next() as u32).to_le_bytes()).collect();
        self.push(format!("{module}.weight"), Dtype::U32, &[rows, words], codes);

        let groups = columns / GROUP;
        let (scales, biases): (Vec<f32>, Vec<f32>) = (0..rows * groups)
            .map(|_| {
                let sign = if self.next().is_multiple_of(2) { 1.0 } else { -1.0 };
                let scale = sign * self.between(16, 47) / divisor;
                // The code that decodes to zero lies between 7 and 8, in the middle of the range.
                (scale, -scale * self.between(28, 32) / 4.0)
            })
            .unzip();
        self.push(format!("{module}.scales"), Dtype::F16, &[rows, groups], Precision::F16.encode(&scales));
        self.push(format!("{module}.biases"), Dtype::F16, &[rows, groups], Precision::F16.encode(&biases));
    }

    fn push(&mut self, name: String, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) {
        self.tensors.push((name, StoredTensor { dtype, shape: shape.to_vec(), bytes: bytes.into() }));
    }
}
