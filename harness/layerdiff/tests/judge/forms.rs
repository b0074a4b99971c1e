//! transformers' traces under other names and in other forms, as an engine that is written differently records them.

use layerdiff::{Precision, Run, Verdict};

use crate::edited::{Edited, taps, tensor};

const HEAD: usize = 16;

/// One tap for each op of a Qwen3, with no copies.
fn plain(precision: Precision) -> Edited {
    let is_copy = |tap: &str| {
        tap.ends_with(":in")
            && !["o_proj:in", "down_proj:in", "post_attention_layernorm:in"]
                .iter()
                .any(|end| tap.ends_with(end))
            || [".mlp", ".self_attn", "lm_head"].iter().any(|end| tap.ends_with(end))
    };
    Edited::open("qwen3", precision).keep(|tap| !is_copy(tap))
}

impl Edited {
    fn keys(&self, ends: &[&str]) -> Vec<String> {
        self.file.tensors.keys().filter(|key| ends.iter().any(|end| key.ends_with(end))).cloned().collect()
    }

    fn change_all(self, ends: &[&str], change: impl Fn(&mut Vec<f32>)) -> Self {
        self.keys(ends).iter().fold(self, |trace, key| trace.change(key, &change))
    }

    /// Each tap gets a name that says only its layer, such as `x1_qwe`.
    fn nameless(mut self) -> Self {
        let rename = |key: String| match key.split_once('/').unwrap() {
            (_, "tokens" | "positions") => key,
            (step, tap) => format!("{step}/{}", alias(tap)),
        };
        self.file.tensors =
            self.file.tensors.into_iter().map(|(key, tensor)| (rename(key), tensor)).collect();
        self
    }

    /// The taps that end in `parts` are replaced by one with their columns side by side, and `padding` zeros after those.
    fn fused(mut self, parts: &[&str], name: &str, padding: usize) -> Self {
        for key in self.keys(&parts[..1]) {
            let start = key.strip_suffix(parts[0]).unwrap();
            let (rows, precision) =
                (self.file.tensors[&key].shape[0], self.file.tensors[&key].precision().unwrap());
            let all = Vec::from_iter(parts.iter().map(|part| self.values(&format!("{start}{part}"))));
            let row = |row| {
                all.iter()
                    .flat_map(move |x| x.chunks(x.len() / rows).nth(row).unwrap().to_vec())
                    .chain(vec![0.0; padding])
            };
            let values = Vec::from_iter((0..rows).flat_map(row));
            parts.iter().for_each(|part| drop(self.file.tensors.remove(&format!("{start}{part}"))));
            self.file
                .tensors
                .insert(format!("{start}{name}"), tensor(&values, values.len() / rows, precision));
        }
        self
    }
}

fn alias(tap: &str) -> String {
    let (digits, letters): (String, String) = tap.chars().partition(char::is_ascii_digit);
    let code = letters.bytes().fold(7_u32, |code, byte| code.wrapping_mul(31).wrapping_add(byte.into()));
    format!(
        "x{digits}_{}",
        String::from_iter((0..5).map(|at| char::from(b'a' + (code >> (4 * at) & 15) as u8)))
    )
}

fn interleave(values: &mut Vec<f32>) {
    *values =
        values.chunks(HEAD).flat_map(|head| (0..HEAD).map(|at| head[at / 2 + at % 2 * HEAD / 2])).collect();
}

#[track_caller]
fn assert_passes(run: &Run, form: &str) {
    assert_eq!(
        (run.verdict, &run.unjudged[..]),
        (Verdict::Pass, &[][..]),
        "{:?} {:?}",
        run.reason,
        run.faults
    );
    assert!(run.forms.iter().any(|found| found.text.contains(form)), "{:?}", run.forms);
}

#[test]
fn names_are_found_and_every_op_is_judged_as_with_the_usual_ones() {
    for precision in [Precision::F32, Precision::Bf16] {
        let (usual, run) = (plain(precision).run(), plain(precision).nameless().run());
        assert_eq!((run.verdict, run.judged, usual.names.len()), (Verdict::Pass, usual.judged, 0));
        let map = format!(
            "{}=model.layers.{{N}}.mlp.up_proj",
            alias("model.layers.0.mlp.up_proj").replace('0', "{N}")
        );
        assert!(run.names.contains(&map), "{:?}", run.names);
    }
}

#[test]
fn a_fault_has_the_dumps_name_with_ours_beside_it() {
    let tap = "model.layers.1.mlp.up_proj";
    let run =
        plain(Precision::F32).change_all(&[tap], |y| y.iter_mut().for_each(|y| *y *= 1.01)).nameless().run();
    assert_eq!((taps(&run)[0], run.faults[0].known_as.as_deref()), (&*alias(tap), Some(tap)));
}

#[test]
fn a_tensor_that_matches_nothing_stays_unjudged() {
    let mut trace = plain(Precision::F32).nameless();
    let values = Vec::from_iter((0..13 * 40).map(|at| (at as f32).sin()));
    trace.file.tensors.insert("0/x1_stray".to_owned(), tensor(&values, 40, Precision::F32));
    let run = trace.run();
    assert_eq!((run.verdict, run.unjudged), (Verdict::Inconclusive, vec!["x1_stray".to_owned()]));
}

#[test]
fn a_form_is_right_if_its_readers_undo_it() {
    for precision in [Precision::F32, Precision::Bf16] {
        let pairs = ["q_proj", "k_proj", "q_norm", "k_norm", "q_rope", "k_rope"];
        assert_passes(&plain(precision).change_all(&pairs, interleave).run(), "permuted within each head");
        let scale = |q: &mut Vec<f32>| q.iter_mut().for_each(|q| *q /= 4.0);
        assert_passes(&plain(precision).change_all(&["q_norm", "q_rope"], scale).run(), "multiplied by 0.25");
        let fused = plain(precision).fused(&["q_proj", "k_proj", "v_proj"], "qkv", 0);
        assert_passes(
            &fused.fused(&["gate_proj", "up_proj"], "gate_up", 0).run(),
            "lies in columns 64-127 of 128",
        );
        assert_passes(
            &plain(precision).fused(&["logits"], "logits", 64).run(),
            "lies in columns 0-319 of 384",
        );
    }
}

#[test]
fn a_form_that_no_reader_shows_does_not_pass() {
    let start = |tap: &str| {
        tap.contains("embed") || tap.ends_with("0.input_layernorm") || tap.ends_with("0.self_attn.v_proj")
    };
    let run = plain(Precision::F32).keep(start).change_all(&["v_proj"], interleave).run();
    assert_eq!(
        (run.verdict, &run.gaps[0].taps[..]),
        (Verdict::Inconclusive, &["model.layers.0.self_attn.v_proj".to_owned()][..])
    );
    // Nothing reads the logits, so no other order of them is right.
    assert_eq!(taps(&plain(Precision::F32).change_all(&["logits"], interleave).run()), ["logits"]);
}

#[test]
fn an_error_within_a_form_is_still_a_fault() {
    let scale = |q: &mut Vec<f32>| q.iter_mut().for_each(|q| *q /= 4.0);
    let styled = plain(Precision::F32).change_all(&["q_norm", "q_rope"], scale);
    let run = styled.change("0/model.layers.1.self_attn.q_rope", |q| q[70] += 0.01).run();
    assert_eq!(taps(&run)[0], "model.layers.1.self_attn.q_rope");

    let fused = plain(Precision::F32).fused(&["gate_proj", "up_proj"], "gate_up", 8);
    let run = fused.change("0/model.layers.1.mlp.gate_up", |y| y[130] = f32::NAN).run();
    assert_eq!(run.verdict, Verdict::Inconclusive);
}

#[test]
fn a_hidden_state_is_an_activation_and_half_of_a_tensor_is_no_copy() {
    let mut trace = plain(Precision::F32);
    for key in trace.keys(&["model.norm"]) {
        let normed = trace.file.tensors.remove(&key).unwrap();
        trace.file.tensors.insert(key.replace("model.norm", "last_hidden_state"), normed);
    }
    assert_eq!(trace.run().names, ["last_hidden_state=model.norm"]);

    let mut trace = plain(Precision::F32);
    for key in trace.keys(&["logits"]) {
        let mut values = trace.values(&key);
        values.chunks_mut(320).for_each(|row| row[160..].fill(0.0));
        trace.file.tensors.insert(key.replace("logits", "downloaded"), tensor(&values, 320, Precision::F32));
    }
    assert_eq!(trace.run().unjudged, ["downloaded"]);
}

#[test]
fn padding_must_not_change_which_token_is_chosen() {
    let padded = |change: fn(&mut [f32])| {
        let trace = plain(Precision::F32).fused(&["logits"], "logits", 64);
        trace.change_all(&["logits"], |all| all.chunks_mut(384).for_each(change)).run()
    };
    assert_eq!(padded(|row| row[320..].fill(f32::NEG_INFINITY)).verdict, Verdict::Pass);
    for change in [|row: &mut [f32]| row.rotate_right(32), |row: &mut [f32]| row[320..].fill(100.0)] {
        let run = padded(change);
        assert_eq!((run.verdict, run.unjudged), (Verdict::Inconclusive, vec!["logits".to_owned()]));
    }
}

#[test]
fn a_form_that_other_layers_have_and_nothing_reads_is_no_fault() {
    let trace = plain(Precision::F32).keep(|tap| tap.ends_with("up_proj") || tap.ends_with("down_proj:in"));
    let scale = |all: &mut Vec<f32>| {
        all.iter_mut().zip([0.3, 1.7, 2.9, 0.6].iter().cycle()).for_each(|(x, by)| *x *= by)
    };
    assert_eq!(trace.change_all(&["up_proj", "down_proj:in"], scale).run().verdict, Verdict::Inconclusive);
}
