//! Imitations of bugs that were reported in public engines, each of which the default op suite must catch.

use layerdiff::{Cpu, Encoding, Ggml, Mistake, Op, PAGE, Precision, Suite, Verdict, Weight};

use crate::planted::{Bug, Launch, planted, planted_in_batches};

/// The report, the trial that shows it, and the known mistake that it is.
const KNOWN: [(&str, &str, &str); 18] = [
    ("llama.cpp#13260", "rope", "rope-adjacent-pairs"),
    ("pie#603", "rope", "rope-head-frequencies"),
    ("pie#603", "rope", "rope-whole-head"),
    ("vllm#29111", "rope", "rope-scaling-ignored"),
    ("vllm#29111", "rope", "rope-theta"),
    ("candle#3520", "rope", "rope-angles-bf16"),
    ("mlx-vlm#1556", "rms_norm", "norm-one-plus-weight"),
    ("LeetCUDA#335", "rms_norm", "norm-f16-overflow"),
    ("imp#567", "matmul::mxfp4", "dequant-adjacent-nibbles"),
    ("jax-js#180", "attention", "attention-gqa-modulo"),
    ("vllm-metal#665", "attention", "attention-soft-cap-ignored"),
    ("llama.cpp#18980", "router_weights", "router-sigmoid"),
    ("mlc-llm#1505", "gelu_tanh", "activation-tanh-overflow"),
    ("mlx-swift-lm#224", "gated_delta", "delta-state-bf16"),
    ("mlx#3762", "matmul::mlx_mxfp4", "dequant-raw-scale"),
    ("sglang#35160", "router_weights", "router-raw-logits"),
    ("transformers#40163", "attention", "attention-window"),
    ("mistral.rs#2094", "attention", "attention-window-ignored"),
];

/// Bugs that show only under their report's own conditions, which each imitation keeps.
const CONDITIONAL: [(&str, &str, Bug); 22] = [
    ("llama.cpp#2373", "rms_norm", |at| {
        let Op::RmsNorm(op) = &mut at.op else { panic!() };
        op.eps = 1e-6;
        at.run();
    }),
    // A term that is multiplied by zero, and overflows first.
    ("candle#3477", "rms_norm", |at| {
        at.run_and(|at, (row, _), y| y + 0.0 * at.row(0, row).iter().map(|x| x * x).sum::<f32>().powi(2));
    }),
    ("aprender#2115", "matmul::q3_k", |at| {
        with_blocks(at, |block| block[104..108].fill(0xAA));
        at.run();
    }),
    ("mlx#3762", "matmul::mlx_mxfp4", |at| {
        at.run_and(|at, _, y| if at.output.1.columns < 8 { 120.0 * y } else { y })
    }),
    ("mlx#3006", "matmul::affine6", |at| {
        let kept = at.columns() * 6 / 32 * (32 / 6);
        at.run_on(|_, (_, column), x| if column < kept { x } else { 0.0 });
    }),
    ("mlx#3912", "matmul::mlx_nvfp4", |at| {
        let (buffer, layout) = &at.inputs[0];
        let past = if layout.columns % 32 == 16 && layout.columns > 1000 && layout.rows >= 50 {
            buffer[layout.end()]
        } else {
            0.0
        };
        at.run_and(|_, _, y| y + 0.0 * past);
    }),
    ("mlx#3631", "matmul::affine4", |at| {
        at.run_and(|at, (_, column), y| {
            let to_edge = (at.output.1.columns - column) as i16;
            if (10..32).contains(&at.tokens.len()) && to_edge < 0 { 0.0 } else { y }
        });
    }),
    ("mlx#3361", "attention", |at| {
        let Op::Attention(op) = &mut at.op else { panic!() };
        op.window = op.window.or(Some(32_768));
        let start = at.start;
        // Keys past the 32,768th are masked as if they lay before the start.
        at.run_on(|input, (row, _), x| if input == 2 && start + row >= 32_768 { 0.0 } else { x });
    }),
    ("mistral.rs#2094", "attention", |at| {
        let Op::Attention(op) = &mut at.op else { panic!() };
        op.window = op.window.filter(|_| at.tokens.len() > 1);
        at.run();
    }),
    ("flashinfer#4401", "attention", |at| {
        at.run_and(|at, (row, _), y| {
            let Op::Attention(op) = &at.op else { panic!() };
            let score: f32 =
                at.row(0, row).iter().zip(at.row(1, row)).take(op.head_dim).map(|(q, k)| q * k).sum();
            if score * (op.scale as f32) < -5e4 { 0.0 } else { y }
        });
    }),
    // A rollback after the window has wrapped leaves the rejected rows in place.
    ("mlx-swift-lm#584", "attention", |at| {
        let Op::Attention(op) = &at.op else { panic!() };
        let (has_wrapped, width, start) =
            (op.window.is_some_and(|window| at.start > window), op.kv_width(), at.start);
        let old = at.state[1].clone();
        at.run_on(|input, (row, column), x| match old[(start + row) * width + column % width] {
            stale if input == 2 && has_wrapped && !stale.is_nan() => stale,
            _ => x,
        });
    }),
    ("flash-attention#1745", "attention", |at| at.run_and(|at, _, y| y + 0.0 * after_values(at))),
    ("vllm#53856", "attention", |at| {
        at.run_and(
            |at, _, y| if at.start + at.tokens.len() == 4090 { y + 0.0 * after_values(at) } else { y },
        );
    }),
    ("mlx#1577", "matmul::affine4", |at| {
        let Op::Matmul(op) = &at.op else { panic!() };
        let Encoding::Affine(affine) = op.weight.encoding() else { panic!() };
        // SAFETY: the suite's weights are a slice of a longer allocation, which is what this tests.
        let past = unsafe { std::slice::from_raw_parts(affine.scales.as_ptr_range().end, 4) };
        let scale = affine.precision.decode(past)[0];
        at.run_and(|_, _, y| y + 0.0 * scale);
    }),
    ("llama.cpp#13294", "expert_matmul::q4_0", |at| {
        at.run_and(|at, place, y| if at.calls % 7 == 6 && place == (0, 0) { y + 1.0 } else { y });
    }),
    // The search for the largest logit starts from zero.
    ("vllm#37605", "top_k", |at| at.run_on(|_, _, logit| logit.max(0.0))),
    ("burn#520", "soft_cap", |at| {
        at.run_and(|at, (row, column), y| {
            let Op::SoftCap(cap) = at.op else { panic!() };
            if (43.67..44.36).contains(&(f64::from(at.row(0, row)[column]) / cap)) { 0.0 } else { y }
        });
    }),
    ("llama.cpp#26223", "expert_matmul::q4_k", |at| {
        let is_wide = at.tokens.len() >= 32;
        at.run_on(|_, _, x| if is_wide && x.abs() > 65_504.0 { Precision::F16.round(x) } else { x });
    }),
    // The sum over keys passes f16 before it is divided.
    ("llama.cpp#13975", "attention", |at| {
        at.run_and(|at, (row, _), y| {
            if y * (at.start + row + 1) as f32 > 65_504.0 && at.start > 32_000 { f32::INFINITY } else { y }
        });
    }),
    ("candle#3599", "attention", |at| {
        at.inputs[0].1.offset /= 4;
        at.run();
    }),
    // A first step of one token is taken for a later one, in buffers that were used before.
    ("vllm#32118", "conv", |at| {
        at.start = at.start.max(usize::from(at.tokens.len() == 1 && !at.state[0][0].is_nan()));
        at.run();
    }),
    // Longer queries and keys make the eps under the root vanish, as a floor does.
    ("llama.cpp#28068", "gated_delta", |at| {
        let Op::GatedDelta(op) = &at.op else { panic!() };
        let keys = 2 * op.key_heads * op.key_dim;
        at.run_on(|input, (_, column), x| if input == 0 && column < keys { 1024.0 * x } else { x });
    }),
];

/// The first value after the filled part of the cache of values.
fn after_values(at: &Launch) -> f32 {
    at.state[1][(at.start + at.tokens.len()) * at.inputs[2].1.columns]
}

fn with_blocks(at: &mut Launch, change: fn(&mut [u8])) {
    let Op::Matmul(op) = &mut at.op else { panic!() };
    let Encoding::Ggml(format @ Ggml::Q3_K, blocks) = op.weight.encoding() else { panic!() };
    let mut blocks = blocks.to_vec();
    blocks.chunks_mut(format.kind().block_bytes).for_each(change);
    op.weight =
        Weight::new("", op.weight.rows(), op.weight.columns(), Encoding::Ggml(*format, blocks.into()))
            .unwrap();
}

/// Without random cases, so that no bug is caught by luck.
/// Bugs that need several sequences in a step. A step with one leaves each of these kernels right.
const IN_BATCHES: [(&str, &str, Bug); 6] = [
    // The grid of the path for single tokens has no axis for the batch, so only the first sequence is turned.
    ("mlx#3498", "rope::batched", |at| {
        let is_decoding = at.segments.len() > 1 && at.segments.iter().all(|segment| segment.rows.len() == 1);
        at.run_and(|at, (row, column), y| if is_decoding && row > 0 { at.row(0, row)[column] } else { y });
    }),
    // A sequence's past is taken as its length less the widest segment's, which wraps around for a shorter prompt.
    ("onnxruntime#29002", "attention::paged", |at| {
        let widest = at.segments.iter().map(|segment| segment.rows.len()).max().unwrap_or(0);
        at.run_and(|at, (row, _), y| {
            let own = at.segments.iter().find(|segment| segment.rows.contains(&row));
            if own.is_some_and(|own| own.positions().end < widest) { 0.0 } else { y }
        });
    }),
    // The softmax of a query that sees no key subtracts minus infinity from itself.
    ("burn#4697", "general_attention::chosen_keys::paged", |at| {
        let keys = at.inputs.len() - 1;
        at.run_and(
            |at, (row, _), y| if at.row(keys, row).iter().all(|&key| key < 0.0) { f32::NAN } else { y },
        );
    }),
    ("pages taken to follow each other", "attention::paged", |at| {
        for segment in &mut at.segments {
            segment.pages.sort_unstable();
        }
        at.run();
    }),
    ("a fork's last page is not copied", "attention::paged", |at| {
        at.segments.iter_mut().for_each(|segment| segment.copied = None);
        at.run();
    }),
    ("the whole last page is read, and masked by multiplying", "attention::paged", |at| {
        at.run_and(|at, (row, _), y| {
            let Op::Attention(op) = &at.op else { panic!() };
            let Some(own) = at.segments.iter().find(|segment| segment.rows.contains(&row)) else { return y };
            let last = own.cache_row(own.positions().end - 1) / PAGE * PAGE + PAGE - 1;
            y + 0.0 * at.state[1][last * op.kv_width()]
        });
    }),
];

#[test]
fn each_imitation_that_needs_a_batch_is_caught() {
    for (report, trial, bug) in IN_BATCHES {
        listed(trial).run(planted_in_batches(|at| at.run())).unwrap().assert_passed();
        let found = listed(trial).run(planted_in_batches(bug)).unwrap();
        assert_eq!(found.verdict, Verdict::Fail, "{report}");
        assert!(found.runs[0].faults[0].causes.iter().all(|cause| cause.id != "panic"), "{report}\n{found}");
    }
}

fn listed(trial: &str) -> Suite {
    Suite::default().only(trial).random_cases(0).fail_fast()
}

#[test]
fn each_known_mistake_is_caught_and_named() {
    for (report, trial, id) in KNOWN {
        let found = listed(trial).inject(Mistake::named(id).unwrap()).run(Cpu).unwrap();
        assert!(found.runs[0].faults[0].causes.iter().any(|cause| cause.id == id), "{report}\n{found}");
    }
}

#[test]
fn each_imitation_is_caught() {
    for (report, trial, bug) in CONDITIONAL {
        let found = listed(trial).run(planted(bug)).unwrap();
        assert_eq!(found.verdict, Verdict::Fail, "{report}");
        assert!(found.runs[0].faults[0].causes.iter().all(|cause| cause.id != "panic"), "{report}\n{found}");
    }
}
