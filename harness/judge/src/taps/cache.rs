//! A recorded KV cache, read as copies of the keys or values that went into it.

use layerdiff_core::{Allow, Precision, Rounding, Timeline};
use layerdiff_model::{Graph, NodeId, StoredTensor};
use layerdiff_trace::{Recorded, Trace};
use ndarray::ArcArray2;

use crate::arrays::flat_mut;
use crate::taps::mismatch::{CopyKind, Mismatch, is_cast};
use crate::taps::naming::owner;

/// The key cache or the value cache of one attention op.
#[derive(Debug)]
pub(crate) struct CacheTap<'a> {
    /// The canonical name.
    pub tap: &'a str,
    pub name: &'a str,
    pub attention: NodeId,
    /// The node whose output it holds.
    pub source: NodeId,
    width: usize,
    /// The type that the engine declares for it. `None` if it is quantized, so that it is no copy.
    precision: Option<Precision>,
    by_step: Vec<(usize, &'a StoredTensor)>,
}

impl<'a> CacheTap<'a> {
    /// The caches that `trace` holds.
    pub fn all(graph: &Graph, trace: &'a Trace, allow: Allow) -> Vec<Self> {
        let precision = allow.iter().try_fold(Precision::F32, |precision, rounding| match rounding {
            Rounding::F16Cache => Some(precision.max(Precision::F16)),
            Rounding::Bf16Cache => Some(Precision::Bf16),
            Rounding::Int8Cache | Rounding::Int4Cache | Rounding::Fp8Cache => None,
            _ => Some(precision),
        });
        let find = |(tap, name): (&'a str, &'a str)| {
            let (module, side) = tap.rsplit_once('.')?;
            let input = ["k_cache", "v_cache"].iter().position(|&known| known == side)? + 1;
            // An indexer lies inside an attention module, and has a key cache of its own.
            let indexer = || owner(graph, module, |op| op.cache_width().is_some()).filter(|_| input == 1);
            let attention = owner(graph, module, |op| op.as_attention().is_some()).or_else(indexer)?;
            let source = graph.nodes[attention].inputs[input];
            let by_step = trace.stored(tap).collect();
            Some(Self { tap, name, attention, source, width: graph.nodes[source].width, precision, by_step })
        };
        trace.taps().filter_map(find).collect()
    }

    /// The rows of the run that a step's tensor holds, and whether those are all that the step could see.
    ///
    /// A longer tensor has spare room at its end. A shorter one is taken to hold the latest positions.
    fn held<'t>(
        &self,
        step: usize,
        tensor: &StoredTensor,
        timeline: &'t Timeline,
    ) -> Option<(&'t [usize], bool)> {
        let (history, count) = (timeline.history_after(step)?, tensor.shape.iter().product::<usize>());
        let (length, outermost) = (count / self.width, tensor.shape.iter().find(|&&length| length != 1));
        let has_rows = length > 0 && count % self.width == 0 && (length == 1 || outermost == Some(&length));
        let is_readable = has_rows && tensor.precision().is_some() && self.precision.is_some();
        is_readable.then(|| (&history[history.len().saturating_sub(length)..], length >= history.len()))
    }

    fn blank(&self, timeline: &Timeline) -> Recorded {
        let (rows, precision) = (timeline.rows.len(), self.precision.unwrap_or_default());
        let values = ArcArray2::from_elem((rows, self.width), f32::NAN);
        Recorded { name: self.name.to_owned(), precision, values, present: vec![false; rows] }
    }

    /// Copies the `rows` that `tensor` holds, and that `into` lacks.
    fn fill(&self, into: &mut Recorded, tensor: &StoredTensor, rows: &[usize]) {
        let stored = tensor.precision().unwrap_or_default();
        into.precision = into.precision.max(stored);
        for (&row, bytes) in rows.iter().zip(tensor.bytes.chunks(self.width * stored.size())) {
            if !std::mem::replace(&mut into.present[row], true) {
                stored.decode_into(bytes, flat_mut(into.values.row_mut(row)));
            }
        }
    }

    /// Each row as the cache first held it, which can stand in for the source's own tap.
    pub fn first_written(&self, timeline: &Timeline) -> Recorded {
        let mut recorded = self.blank(timeline);
        for &(step, tensor) in &self.by_step {
            if let Some((rows, true)) = self.held(step, tensor, timeline) {
                self.fill(&mut recorded, tensor, rows);
            }
        }
        recorded
    }

    /// The first step after which the cache is not `written`, and whether every row could be compared.
    pub fn check(&self, written: Option<&Recorded>, timeline: &Timeline) -> (Option<Mismatch>, bool) {
        let mut is_complete = true;
        for &(step, tensor) in &self.by_step {
            let (Some(written), Some((rows, is_whole))) = (written, self.held(step, tensor, timeline)) else {
                is_complete = false;
                continue;
            };
            let mut copy = self.blank(timeline);
            self.fill(&mut copy, tensor, rows);
            let agrees = is_cast(written, &copy);
            if !agrees && is_whole {
                let kind = CopyKind::Cache { step };
                return (Some(Mismatch { original: written.clone(), copy, kind }), true);
            }
            // A short cache that disagrees may be a ring, whose order we do not know.
            is_complete &= agrees && rows.iter().all(|&row| written.present[row]);
        }
        (None, is_complete)
    }
}
