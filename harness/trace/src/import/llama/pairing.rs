//! Tells from a dump's own values how its RoPE pairs the elements of a head.
//!
//! Where llama.cpp rotates adjacent pairs and transformers pairs `i` with `i + head / 2`, the converter
//! permutes the rows of q and k to match. A dump names neither the architecture nor the kind of RoPE.

use super::graph::GgmlNode;

/// Heads to look at. A text dump prints few, and a long one that is whole has millions.
const MAX_HEADS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RopePairing {
    Adjacent,
    Halves,
}

/// A rotation keeps the length of a pair, up to one factor for all. At position 0 it shows nothing.
pub(super) fn of(graph: &[GgmlNode]) -> Option<RopePairing> {
    graph.iter().filter(|node| node.op == "ROPE").find_map(|node| {
        let input = graph.get(node.sources.first()?.node?)?;
        let (before, after) = (input.values.as_ref()?, node.values.as_ref()?);
        let [head, heads, tokens, _] = node.ne;
        let pair = |at: usize| {
            let point = |values: &crate::Values| Some([values.get(at)?, values.get(at + 1)?].map(f64::from));
            point(before).zip(point(after)).filter(|(a, b)| (a[0] + a[1] + b[0] + b[1]).is_finite())
        };
        let pairs = Vec::from_iter((0..(heads * tokens).min(MAX_HEADS)).filter_map(|row| pair(row * head)));
        let sum =
            |term: &dyn Fn([f64; 2], [f64; 2]) -> f64| pairs.iter().map(|&(a, b)| term(a, b)).sum::<f64>();
        let length = |[x, y]: [f64; 2]| x.hypot(y);
        let size = sum(&|a, _| length(a).powi(2));
        let factor = sum(&|a, b| length(a) * length(b)) / size;
        let stretched = sum(&|a, b| (length(b) - factor * length(a)).powi(2));
        let moved = sum(&|a, b| length([b[0] - factor * a[0], b[1] - factor * a[1]]).powi(2));
        let pairing = if stretched < 1e-3 * moved { RopePairing::Adjacent } else { RopePairing::Halves };
        (pairs.len() > 1 && moved > 1e-3 * size).then_some(pairing)
    })
}
