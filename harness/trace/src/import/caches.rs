//! KV caches that are stored as bare f32, `[heads, positions, head]`, after each step.

use layerdiff_core::{Bytes, Schedule};

use super::dump::Dump;
use crate::tensor::{Tensor, Values};

const F32: usize = size_of::<f32>();

/// The tap and step of a key such as `kv_cache_step_1/layer_0_key`.
pub(super) fn parse_key(key: &str) -> Option<(String, usize)> {
    let (step, rest) = key.rsplit_once("kv_cache_step_")?.1.split_once("/layer_")?;
    let (layer, side) = rest.split_once('_')?;
    let side = [("key", 'k'), ("value", 'v')].iter().find(|known| known.0 == side)?.1;
    let layer: usize = layer.parse().ok()?;
    Some((format!("model.layers.{layer}.self_attn.{side}_cache"), step.parse().ok()?))
}

impl Dump {
    /// Makes each cache `[positions, width]`. Its newest rows also stand for the op that made them.
    pub(super) fn shape_caches(&mut self, schedule: &Schedule) {
        let has_v_norm = self.tensors.keys().any(|(_, name)| name.ends_with(".v_norm"));
        for ((name, step), bytes) in self.caches.clone() {
            let new = schedule.steps[step].start()..schedule.steps[step].end();
            let Some(head) = self.options.head_dim.or_else(|| self.head_dim(&name, schedule)) else {
                self.leave_out("one step of a bare KV cache does not show its heads; give --head-dim", &name);
                continue;
            };
            let head_bytes = head.saturating_mul(new.end).saturating_mul(F32);
            if bytes.is_empty() || !bytes.len().is_multiple_of(head_bytes) {
                self.leave_out("the size is not that of whole heads at every position", &name);
                continue;
            }
            let heads = bytes.len() / head_bytes;
            let mut cache = Tensor::f32(vec![new.end, heads * head], bytes);
            cache.values = cache.values.swapped(heads, new.end, head);
            let producer = name
                .replace("k_cache", "k_rope")
                .replace("v_cache", if has_v_norm { "v_norm" } else { "v_proj" });
            let is_whole = |held: &Tensor| !held.values.is_printed();
            if let Values::Whole(_, bytes) = &cache.values
                && !self.tensors.get(&(step, producer.clone())).is_some_and(is_whole)
            {
                let newest =
                    Tensor::f32(vec![new.len(), heads * head], bytes.slice(new.start * heads * head * F32..));
                self.tensors.insert((step, producer), newest);
            }
            self.tensors.insert((step, name), cache);
        }
    }

    /// Two steps' caches agree up to the end of the earlier one's first head, and no further.
    fn head_dim(&self, name: &str, schedule: &Schedule) -> Option<usize> {
        let mut steps = self.caches.iter().filter(|((tap, _), _)| tap == name);
        let (((_, step), earlier), (_, later)): ((_, &Bytes), (_, &Bytes)) = (steps.next()?, steps.next()?);
        let common = earlier.chunks(F32).zip(later.chunks(F32)).take_while(|(a, b)| a == b).count();
        let positions = schedule.steps[*step].end();
        (common > 0 && common.is_multiple_of(positions)).then_some(common / positions)
    }
}
