//! Reads an engine's precision off its values.

use layerdiff_core::Precision;
use layerdiff_trace::Trace;

/// The type that an engine gave its `computed` taps in. Many dumps widen their values, so this reads it off them.
///
/// It is the coarsest type that holds a quarter of the computed tensors exactly. An op that alone
/// passes through a coarser type is a fault, and an engine that mixes types is held to the coarser.
pub fn precision_of<'a>(trace: &Trace, computed: impl IntoIterator<Item = &'a str>) -> Precision {
    /// Enough values that they do not all fit a coarser type by chance.
    const SAMPLE: usize = 2048;
    let tensors = computed.into_iter().filter_map(|tap| Some(trace.stored(tap).next()?.1));
    let mut found: Vec<Precision> = tensors
        .filter_map(|tensor| {
            let stored = tensor.precision()?;
            let mut sample =
                stored.decode(&tensor.bytes[tensor.bytes.len().saturating_sub(SAMPLE * stored.size())..]);
            sample.retain(|value| value.is_normal());
            let holds = |precision: &Precision| sample.iter().all(|&value| precision.round(value) == value);
            let widened = || Precision::ALL.into_iter().rev().find(holds).filter(|_| sample.len() >= 8);
            if stored == Precision::F32 { widened() } else { Some(stored) }
        })
        .collect();
    found.sort_unstable();
    found.get(found.len() * 3 / 4).copied().unwrap_or_default()
}
