//! Accounts for every tensor of a trace that the judge did not take, so that none passes unseen.

use std::collections::BTreeMap;

use layerdiff_core::Precision;
use layerdiff_model::graph_order;
use layerdiff_report::{Evidence, Gap};
use layerdiff_trace::{Dtype, Origin, Slab, Trace};

/// Makes a gap of each recorded activation that is not among the `judged` and is no copy of one that is.
///
/// `reason` says why a tap was not judged, given its canonical name. It gives nothing for one that was not asked about.
pub(crate) fn account_for(
    trace: &Trace,
    judged: &[&str],
    reason: impl Fn(&str) -> Option<&'static str>,
    evidence: &mut Evidence,
) {
    let mut rest = BTreeMap::from_iter(trace.all_taps());
    judged.iter().for_each(|name| _ = rest.remove(name));
    let mut rest = Vec::from_iter(rest);
    rest.sort_by_cached_key(|(name, _)| graph_order(name));
    let mut originals = BTreeMap::<(usize, usize), Vec<Slab>>::new();
    for slab in judged.iter().filter(|_| !rest.is_empty()).flat_map(|name| trace.slabs(name)) {
        originals.entry((slab.step, slab.width)).or_default().push(slab);
    }
    let is_copy = |slab: &Slab| {
        originals
            .get(&(slab.step, slab.width))
            .is_some_and(|all| all.iter().any(|other| has_rows_of(slab, other)))
    };
    for (name, own) in rest {
        let (Some(reason), slabs) = (reason(name), trace.slabs(name)) else { continue };
        if let Some(gap) = Gap::non_finite(own, trace.non_finite(name)) {
            evidence.gaps.push(gap);
        } else if trace.origin().inner_nodes.contains(name) || holds_no_activations(trace, name) {
            evidence.out_of_scope.push(own.to_owned());
        } else if slabs.iter().any(|slab| slab.values.is_printed()) {
            evidence
                .gaps
                .push(Gap::at(own, "text has too few values to replay an op from; compare it with `diff`"));
        } else if slabs.len() < trace.stored(name).count() || !slabs.iter().all(is_copy) {
            evidence.gaps.push(Gap::at(own, reason));
        }
    }
    evidence.gaps.extend(unread(trace));
    evidence.warnings.extend(trace.origin().notes.iter().cloned());
}

/// The tensors that the importer could not read.
pub(crate) fn unread(trace: &Trace) -> impl Iterator<Item = Gap> {
    let Origin { left_out, non_finite, .. } = trace.origin();
    let gap = |reason: &str, name: &String| {
        Gap::non_finite(name, non_finite.get(name).copied()).unwrap_or_else(|| Gap::at(name, reason))
    };
    left_out.iter().flat_map(move |(reason, names)| names.iter().map(move |name| gap(reason, name)))
}

/// Positions, masks, RoPE's complex tables and empty tensors. The chosen experts are integers too, but a result.
pub(crate) fn holds_no_activations(trace: &Trace, name: &str) -> bool {
    const TYPES: [Dtype; 6] = [Dtype::BOOL, Dtype::I32, Dtype::I64, Dtype::U32, Dtype::U64, Dtype::C64];
    let mut tensors = trace.stored(name).peekable();
    tensors.peek().is_some()
        && tensors.all(|(_, tensor)| TYPES.contains(&tensor.dtype) || tensor.bytes.is_empty())
        && !name.ends_with("topk_ids")
}

/// Whether `copy` has rows of `original`, as they are or in another type.
fn has_rows_of(copy: &Slab, original: &Slab) -> bool {
    let is_same = |a: f32, b: f32| Precision::ALL.iter().any(|to| to.round(a) == b || to.round(b) == a);
    let first = |slab: &Slab| slab.values.get((copy.rows.start - slab.rows.start) * slab.width);
    original.rows.start <= copy.rows.start
        && !original.values.is_printed()
        && first(original).zip(first(copy)).is_some_and(|(a, b)| is_same(a, b))
        && copy.rows.clone().all(|row| {
            original.row(row).values.into_iter().zip(copy.row(row).values).all(|(a, b)| is_same(a, b))
        })
}
