//! Traces that hold the KV cache after each step.

use layerdiff::{Precision, Rounding, Verdict};

use crate::edited::{Edited, causes, is_layer_output, taps, tensor};

const ATTENTION: &str = "model.layers.1.self_attn";

/// `edit` gets a cache's values and its width.
fn with_caches(edit: impl Fn(&mut Vec<f32>, usize)) -> Edited {
    let mut trace = Edited::open("llama", Precision::F32);
    for (source, cache) in [("k_rope", "k_cache"), ("v_proj", "v_cache")] {
        let mut values = Vec::new();
        for step in 0..4 {
            let key = format!("{step}/{ATTENTION}.{source}");
            values.extend(trace.values(&key));
            let (mut values, width) = (values.clone(), trace.file.tensors[&key].shape[1]);
            edit(&mut values, width);
            trace
                .file
                .tensors
                .insert(format!("{step}/{ATTENTION}.{cache}"), tensor(&values, width, Precision::F32));
        }
    }
    trace
}

#[test]
fn whole_padded_and_windowed_caches_pass() {
    let padded = |values: &mut Vec<f32>, width: usize| values.resize(32 * width, f32::NAN);
    let latest = |values: &mut Vec<f32>, width: usize| drop(values.drain(..values.len() - 5 * width));
    for run in [with_caches(|_, _| {}).run(), with_caches(padded).run(), with_caches(latest).run()] {
        assert_eq!((run.verdict, run.unjudged), (Verdict::Pass, vec![]));
    }
}

#[test]
fn a_ring_is_listed_and_not_blamed() {
    let ring = |values: &mut Vec<f32>, width: usize| {
        values.drain(..values.len() - 5 * width);
        values.rotate_left(width);
    };
    let run = with_caches(ring).run();
    assert_eq!((run.verdict, run.unjudged.len()), (Verdict::Inconclusive, 2));
}

#[test]
fn a_row_that_changes_later_is_found_at_that_step() {
    let run =
        with_caches(|_, _| {}).change(&format!("2/{ATTENTION}.v_cache"), |values| values[3] = 0.0).run();
    assert_eq!((taps(&run), causes(&run)), (vec![&*format!("{ATTENTION}.v_cache")], vec!["cache-changed"]));
    assert_eq!((run.faults[0].step, run.faults[0].position), (2, 0));
}

#[test]
fn a_cache_stands_in_for_keys_that_were_not_recorded() {
    let is_kept = |tap: &str| is_layer_output(tap) || tap.ends_with("_cache");
    assert_eq!(with_caches(|_, _| {}).keep(is_kept).run().verdict, Verdict::Pass);
    let run = with_caches(|values, _| values.iter_mut().for_each(|value| *value *= 1.01)).keep(is_kept).run();
    assert_eq!(taps(&run)[..2], [format!("{ATTENTION}.v_cache"), format!("{ATTENTION}.k_cache")]);
}

#[test]
fn a_widened_f16_cache_needs_declaring() {
    let narrowed =
        || with_caches(|values, _| values.iter_mut().for_each(|value| *value = Precision::F16.round(*value)));
    assert_eq!(causes(&narrowed().run()), ["undeclared-f16-cache"]);
    narrowed().verify_with(|verify| verify.allow(Rounding::F16Cache)).unwrap().assert_passed();
}
