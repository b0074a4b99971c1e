//! Scans, delta rules and routers on their own: as transformers and mlx-lm compute them, and with mistakes written out here.

use std::path::Path;
use std::sync::Arc;

use layerdiff::ndarray::{Array1, Array2, ArrayView1, array, s};
use layerdiff::{
    Allow, Case, ChooseExperts, DeltaRule, ExpertScore, ExpertWeights, Fault, Op, OpRun, Precision, Schedule,
    SelectiveScan,
};
use layerdiff_model::TensorFile;

use crate::healthy::{TOKENS, random};
use crate::rounded_weights::judge;

/// A computation that makes the mistake with this id, or none. It gives the right op, its inputs and the result.
type Engine = fn(&str) -> (Op, Vec<Array2<f32>>, Array2<f32>);

/// The mistakes that no built-in family can make. `scan_traces.rs` has one more, which takes two ops.
pub const MISTAKES: [(&str, Engine); 26] = [
    ("scan-state-lost", scan),
    ("scan-state-not-reset", scan),
    ("scan-a-log", scan),
    ("scan-rate-per-head", scan),
    ("scan-no-bias", scan),
    ("scan-bias-twice", scan),
    ("scan-no-softplus", scan),
    ("scan-no-clamp", scan),
    ("scan-clamped", scan),
    ("scan-no-skip", scan),
    ("scan-b-c-swapped", scan),
    ("scan-groups-modulo", scan),
    ("scan-decay-after-write", scan),
    ("delta-not-normalised", delta),
    ("delta-beta-halved", delta),
    ("delta-decay-per-head", delta),
    ("delta-decay-by-value", delta),
    ("delta-decay-after-write", delta),
    ("router-no-bias", choice),
    ("router-bias-on-logits", choice),
    ("router-ranks-other-score", choice),
    ("router-no-groups", choice),
    ("router-group-score", choice),
    ("router-softmax", weights),
    ("router-no-factor", weights),
    ("router-factor-twice", weights),
];

/// Those that the older ops can make too.
const SHARED_MISTAKES: [(&str, Engine); 7] = [
    ("delta-state-lost", delta),
    ("delta-state-not-reset", delta),
    ("delta-no-decay", delta),
    ("delta-eps", delta),
    ("router-lowest", choice),
    ("router-not-renormalised", weights),
    ("router-raw-logits", weights),
];

/// Values that every type holds.
fn values(rows: usize, columns: usize, size: f32, seed: u64) -> Array2<f32> {
    random(rows, columns, size, Precision::Bf16, seed).mapv(|x| Precision::F16.round(x))
}

fn vector(length: usize, size: f32, seed: u64) -> Arc<[f32]> {
    values(1, length, size, seed).into_iter().collect()
}

/// The tokens in the order in which an engine takes them. The last one is a step of its own.
fn tokens(bug: &str) -> impl Iterator<Item = usize> {
    (0..if bug.ends_with("state-not-reset") { TOKENS - 1 } else { 0 }).chain(0..TOKENS)
}

fn is_cleared(bug: &str, token: usize) -> bool {
    bug.ends_with("state-lost") && token == TOKENS - 1
}

fn scan(bug: &str) -> (Op, Vec<Array2<f32>>, Array2<f32>) {
    let (heads, head_dim, groups, state) = (4, 8, 2, 8);
    let [x, dt, b, c] =
        [(32, 1), (4, 2), (16, 3), (16, 4)].map(|(width, seed)| values(TOKENS, width, 1.0, seed));
    let rate: Arc<[f32]> = (0..heads * state).map(|at| 1.25 + (at % 5) as f32 / 4.0).collect();
    let (bias, skip) = ([-1.5, -1.0, -0.5, -2.0], vector(heads, 0.5, 5));
    let mut y = Array2::zeros(x.dim());
    for column in 0..heads * head_dim {
        let (head, mut kept) = (column / head_dim, vec![0.0; state]);
        let group = if bug == "scan-groups-modulo" { head % groups } else { head / 2 };
        for token in tokens(bug) {
            let biased = dt[[token, head]]
                + match bug {
                    "scan-no-bias" => 0.0,
                    "scan-bias-twice" => 2.0 * bias[head],
                    _ => bias[head],
                };
            let step = match bug {
                "scan-no-softplus" => biased.clamp(0.125, 0.5),
                "scan-no-clamp" => biased.exp().ln_1p(),
                "scan-clamped" => biased.exp().ln_1p().clamp(0.001, 100.0),
                _ => biased.exp().ln_1p().clamp(0.125, 0.5),
            };
            y[[token, column]] = if bug == "scan-no-skip" { 0.0 } else { skip[head] * x[[token, column]] };
            for (index, kept) in kept.iter_mut().enumerate() {
                let a = match bug {
                    "scan-a-log" => -rate[head * state + index].ln(),
                    "scan-rate-per-head" => -rate[head * state],
                    _ => -rate[head * state + index],
                };
                let [b, c] = if bug == "scan-b-c-swapped" { [&c, &b] } else { [&b, &c] };
                let (written, decay) =
                    (step * x[[token, column]] * b[[token, group * state + index]], (a * step).exp());
                let before = if is_cleared(bug, token) { 0.0 } else { *kept };
                *kept = if bug == "scan-decay-after-write" {
                    (before + written) * decay
                } else {
                    before * decay + written
                };
                y[[token, column]] += *kept * c[[token, group * state + index]];
            }
        }
    }
    let (dt_bias, dt_min, dt_max, skip) = (Some(bias.into()), Some(0.125), Some(0.5), Some(skip));
    let op =
        SelectiveScan { heads, head_dim, groups, state, rate, dt_bias, softplus: true, dt_min, dt_max, skip };
    (Op::SelectiveScan(op), vec![x, dt, b, c], y)
}

fn delta(bug: &str) -> (Op, Vec<Array2<f32>>, Array2<f32>) {
    const SIZE: usize = 16;
    let [q, k, v] = [1, 2, 3].map(|seed| values(TOKENS, 2 * SIZE, 0.125, seed));
    let (g, beta) =
        (-values(TOKENS, 2 * SIZE, 0.5, 4).abs(), values(TOKENS, 2, 2.0, 5).abs().clamp(0.0, 2.0));
    let unit = |x: ArrayView1<f32>| match bug {
        "delta-not-normalised" => x.to_owned(),
        "delta-eps" => &x / (x.dot(&x) + 1e-2).sqrt(),
        _ => &x / (x.dot(&x) + 1e-6).sqrt(),
    };
    let mut y = Array2::zeros(v.dim());
    for head in 0..2 {
        let mut state = Array2::<f32>::zeros((SIZE, SIZE));
        for token in tokens(bug) {
            let own = s![token, head * SIZE..(head + 1) * SIZE];
            let (q, k, g) = (unit(q.slice(own)), unit(k.slice(own)), g.slice(own));
            let decay = Array2::from_shape_fn((SIZE, SIZE), |(value, key)| match bug {
                "delta-no-decay" => 1.0,
                "delta-decay-per-head" => g[0].exp(),
                "delta-decay-by-value" => g[value].exp(),
                _ if is_cleared(bug, token) => 0.0,
                _ => g[key].exp(),
            });
            let (is_late, share) =
                (bug == "delta-decay-after-write", if bug == "delta-beta-halved" { 0.5 } else { 1.0 });
            state = if is_late { state } else { state * &decay };
            let correction = (&v.slice(own) - &state.dot(&k)) * (beta[[token, head]] * share);
            state += &Array2::from_shape_fn((SIZE, SIZE), |(value, key)| correction[value] * k[key]);
            state = if is_late { state * &decay } else { state };
            y.slice_mut(own).assign(&(state.dot(&q) / 4.0));
        }
    }
    (
        Op::DeltaRule(DeltaRule { heads: 2, key_dim: SIZE, value_dim: SIZE, normalise: true }),
        vec![q, k, v, g, beta],
        y,
    )
}

fn sigmoid(logits: Array1<f32>) -> Array1<f32> {
    1.0 / (1.0 + (-logits).exp())
}

fn softmax(logits: Array1<f32>) -> Array1<f32> {
    logits.exp() / logits.exp().sum()
}

fn best(count: usize, among: impl Iterator<Item = usize>, score: impl Fn(usize) -> f32) -> Vec<usize> {
    let mut all = Vec::from_iter(among);
    all.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
    all[..count].to_vec()
}

/// It gives the ids in their own order, and not in that of their scores.
fn choice(bug: &str) -> (Op, Vec<Array2<f32>>, Array2<f32>) {
    let (logits, bias) = (values(TOKENS, 32, 2.0, 1), Array1::from_iter(vector(32, 0.25, 2).iter().copied()));
    let mut ids = Array2::zeros((TOKENS, 4));
    for (mut ids, logits) in ids.outer_iter_mut().zip(logits.outer_iter()) {
        let scores = match (bug, logits.to_owned()) {
            ("router-no-bias", logits) => sigmoid(logits),
            ("router-bias-on-logits", logits) => sigmoid(logits + &bias),
            ("router-ranks-other-score", logits) => softmax(logits) + &bias,
            ("router-lowest", logits) => sigmoid(-logits) + &bias,
            (_, logits) => sigmoid(logits) + &bias,
        };
        let (top, kept) =
            (if bug == "router-group-score" { 1 } else { 2 }, if bug == "router-no-groups" { 4 } else { 2 });
        let of_group = |group: usize| {
            best(top, 8 * group..8 * group + 8, |id| scores[id]).iter().map(|&id| scores[id]).sum()
        };
        let groups = best(kept, 0..4, of_group);
        let mut chosen = best(4, (0..32).filter(|id| groups.contains(&(id / 8))), |id| scores[id]);
        chosen.sort_unstable();
        ids.assign(&Array1::from_iter(chosen.into_iter().map(|id| id as f32)));
    }
    let bias = Some(bias.into_iter().collect());
    let op = ChooseExperts {
        count: 4,
        score: ExpertScore::Sigmoid,
        bias,
        groups: 4,
        kept_groups: 2,
        group_top: 2,
    };
    (Op::ChooseExperts(op), vec![logits], ids)
}

fn weights(bug: &str) -> (Op, Vec<Array2<f32>>, Array2<f32>) {
    let (_, mut inputs, ids) = choice("");
    let mut y = ids.clone();
    for (mut y, logits) in y.outer_iter_mut().zip(inputs[0].outer_iter()) {
        let scores = match bug {
            "router-softmax" => softmax(logits.to_owned()),
            "router-raw-logits" => logits.to_owned(),
            _ => sigmoid(logits.to_owned()),
        };
        y.mapv_inplace(|id| scores[id as usize]);
        y *= match bug {
            "router-not-renormalised" | "router-raw-logits" => 2.5,
            "router-no-factor" => 1.0 / y.sum(),
            "router-factor-twice" => 6.25 / y.sum(),
            _ => 2.5 / y.sum(),
        };
    }
    inputs.push(ids);
    (
        Op::ExpertWeights(ExpertWeights { score: ExpertScore::Sigmoid, renormalise: true, factor: 2.5 }),
        inputs,
        y,
    )
}

fn fault_of(engine: Engine, bug: &str, precision: Precision) -> Option<Fault> {
    let (op, inputs, y) = engine(bug);
    judge(&op, &Vec::from_iter(&inputs), &y, precision, &[])
}

#[test]
fn each_mistake_is_named_and_its_engine_is_right_without_it() {
    for precision in Precision::ALL {
        for engine in [scan, delta, choice, weights] {
            let fault = fault_of(engine, "", precision);
            assert!(fault.is_none(), "{fault:#?}");
        }
        for (id, engine) in MISTAKES.into_iter().chain(SHARED_MISTAKES) {
            let fault =
                fault_of(engine, id, precision).unwrap_or_else(|| panic!("{id} passes in {precision}"));
            assert!(
                fault.causes.iter().any(|cause| cause.id == id),
                "{id} in {precision}: {:#?}",
                fault.causes
            );
        }
    }
}

/// `fixtures/scripts/scan_cases.py` writes these.
#[test]
fn transformers_and_mlx_pass_and_small_faults_in_their_results_do_not() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/scans");
    let paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert_eq!(paths.len(), 34);
    for path in paths {
        let (case, file) = (Case::open(&path).unwrap(), TensorFile::open(&path).unwrap());
        let (run, output) = (case.as_run().unwrap(), &file.tensors["output"]);
        let y =
            Array2::from_shape_vec((output.shape[0], output.shape[1]), Precision::F32.decode(&output.bytes))
                .unwrap();
        let judged = |y: &Array2<f32>| run.judge(&y.to_shared(), Allow::default()).unwrap();
        assert!(judged(&y).is_none(), "{path:?}: {:#?}", judged(&y));
        let wrong = match run.op {
            Op::ChooseExperts(_) => y.mapv(|id| (id + 1.0) % 32.0),
            _ => y * if run.precision == Precision::F32 { 1.0001 } else { 1.03 },
        };
        assert!(judged(&wrong).is_some(), "{path:?}");
    }
}

/// Whether `ids` are right for one token of three groups of two experts, of which one group is kept.
fn is_right(logits: [f32; 6], bias: f32, ids: [f32; 2], precision: Precision) -> bool {
    let (score, bias) = (ExpertScore::Identity, Some([bias; 6].into()));
    let op =
        &Op::ChooseExperts(ChooseExperts { count: 2, score, bias, groups: 3, kept_groups: 1, group_top: 2 });
    let (schedule, inputs) =
        (&Schedule::consecutive([&[0][..]]), &[Array2::from(vec![logits]).into_shared()]);
    let ids = array![[ids[0], ids[1]]].into_shared();
    OpRun { op, schedule, inputs, precision }.judge(&ids, Allow::default()).unwrap().is_none()
}

#[test]
fn either_group_is_right_at_a_near_tie_but_not_experts_of_both() {
    let logits = [3.0, 1.0, 2.0, 1.992_187_5, 3.5, 0.0];
    for precision in [Precision::F32, Precision::Bf16] {
        assert!(is_right(logits, 0.0, [1.0, 0.0], precision));
        assert_eq!(is_right(logits, 0.0, [2.0, 3.0], precision), precision == Precision::Bf16);
        for wrong in [[0.0, 2.0], [4.0, 5.0], [0.0, 4.0], [0.0, 0.0]] {
            assert!(!is_right(logits, 0.0, wrong, precision), "{wrong:?} in {precision}");
        }
    }
}

/// With a bias of −2, the kept group has the scores 1 and −1, and the others have 0 in an engine that masks with that.
#[test]
fn an_expert_of_a_dropped_group_is_right_only_in_place_of_a_negative_score() {
    let logits = [3.0, 1.0, 1.0, 1.0, 0.5, 0.0];
    for (ids, is_healthy) in
        [([0.0, 1.0], true), ([0.0, 5.0], true), ([2.0, 5.0], false), ([1.0, 5.0], false)]
    {
        assert_eq!(is_right(logits, -2.0, ids, Precision::F32), is_healthy, "{ids:?}");
    }
    assert!(!is_right(logits, 0.0, [0.0, 5.0], Precision::F32));
}

#[test]
fn settings_that_do_not_fit_are_refused() {
    let (Op::SelectiveScan(scan), Op::ChooseExperts(choice)) = (scan("").0, choice("").0) else { panic!() };
    let scans = [
        SelectiveScan { groups: 0, ..scan.clone() },
        SelectiveScan { heads: usize::MAX, ..scan.clone() },
        SelectiveScan { rate: [1.0; 5].into(), ..scan.clone() },
        SelectiveScan { skip: Some([1.0].into()), ..scan.clone() },
        SelectiveScan { dt_min: Some(1.0), ..scan.clone() },
        SelectiveScan { dt_max: Some(f64::NAN), ..scan },
    ];
    for op in scans {
        assert_eq!(Op::SelectiveScan(op.clone()).output_width(&[32, 4, 16, 16]), None, "{op:?}");
    }
    let choices = [
        ChooseExperts { groups: 0, ..choice.clone() },
        ChooseExperts { groups: 5, ..choice.clone() },
        ChooseExperts { kept_groups: usize::MAX, ..choice.clone() },
        ChooseExperts { group_top: 9, ..choice.clone() },
        ChooseExperts { count: 17, ..choice.clone() },
        ChooseExperts { bias: Some([0.0].into()), ..choice },
    ];
    for op in choices {
        assert_eq!(Op::ChooseExperts(op.clone()).output_width(&[32]), None, "{op:?}");
    }
    assert_eq!(delta("").0.output_width(&[32, 32, 32, 16, 2]), None);
}
