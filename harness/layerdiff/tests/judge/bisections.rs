//! Each planted fault of an engine is found and named.

use layerdiff::bisect::Agreement;
use layerdiff::report::Symptom;
use layerdiff::{
    Bisect, BisectReport, Fault, Lifecycle, Model, Move, Precision, Speculation, StepPath, Verdict, Widths,
};

use crate::faulty_engine::{Plant, Planted};

const ATTENTION: &str = "model.layers.0.self_attn.o_proj:in";

fn model(name: &str) -> Model {
    Model::open(&format!("{}/../../fixtures/models/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn width(bisect: &Bisect, model: &Model, plant: Plant, precision: Precision) -> BisectReport {
    let widths = Widths { widths: vec![2, 3, 8], ..Widths::default() };
    bisect.width(&mut Planted::new(model, plant, precision).unwrap(), widths).unwrap()
}

fn speculative(model: &Model, plant: Plant, precision: Precision) -> BisectReport {
    Bisect::default()
        .speculative(&mut Planted::new(model, plant, precision).unwrap(), Speculation::default())
        .unwrap()
}

fn lifecycle(plant: Plant) -> BisectReport {
    let model = model("qwen3");
    Bisect::default().lifecycle(|| Planted::new(&model, plant, Precision::F32), Lifecycle::default()).unwrap()
}

/// The first fault, which must have this stage, cause and symptom.
#[track_caller]
fn first<'a>(report: &'a BisectReport, stage: &str, cause: &str, symptom: Symptom) -> &'a Fault {
    assert_eq!(report.verdict, Verdict::Fail, "\n{report}");
    assert!(report.to_string().lines().all(|line| line.chars().count() <= 100), "\n{report}");
    let fault = &report.runs[0].faults[0];
    assert_eq!(
        (fault.stage.map(|stage| stage.to_string()), fault.causes[0].id.as_str(), fault.symptom),
        (Some(stage.to_owned()), cause, Some(symptom)),
        "\n{report}"
    );
    fault
}

#[test]
fn one_ulp_is_rounding_and_fails_only_an_exact_check() {
    let (model, tap) = (model("qwen3"), "model.layers.1.mlp.down_proj");
    let report = width(&Bisect::default(), &model, Plant::Ulp, Precision::F32);
    report.assert_passed();
    let case = |name: &str| report.runs[0].cases.iter().find(|case| case.name == name).unwrap();
    assert_eq!(case("verify, width 1").agreement, Agreement::SameBits);
    assert_eq!(case("verify, width 2").agreement, Agreement::WithinRounding);
    assert_eq!(case("verify, width 2").kernel_change.as_deref(), Some(tap));
    assert_eq!(case("verify, width 3").kernel_change, None);

    let report = width(&Bisect::default().exact(), &model, Plant::Ulp, Precision::F32);
    let fault = first(&report, "verify", "kernel-change", Symptom::Bits);
    assert_eq!(
        (fault.case.as_deref().unwrap(), fault.tap.as_str(), fault.op.as_str()),
        ("verify, width 2", tap, "matmul")
    );
}

#[test]
fn a_verify_path_is_wrong_at_width_1() {
    let model = model("qwen3");
    for precision in Precision::ALL {
        let report = width(&Bisect::default(), &model, Plant::VerifyPath, precision);
        let fault = first(&report, "verify", "verify-path", Symptom::Mismatch);
        assert_eq!(
            (fault.case.as_deref().unwrap(), fault.op.as_str()),
            ("verify, width 1", "rope"),
            "\n{report}"
        );
        first(&speculative(&model, Plant::VerifyPath, precision), "verify", "verify-path", Symptom::Mismatch);
    }
}

#[test]
fn a_mask_or_a_nan_shows_only_in_wide_steps_past_position_0() {
    let model = model("qwen3");
    for (plant, symptom) in [(Plant::Mask, Symptom::Mismatch), (Plant::Nan, Symptom::Nan)] {
        for precision in Precision::ALL {
            let report = width(&Bisect::default(), &model, plant, precision);
            let fault = first(&report, "verify", "wide-step-past-start", symptom);
            let position = if plant == Plant::Nan { 34 } else { 33 };
            assert_eq!(
                (fault.case.as_deref().unwrap(), fault.tap.as_str(), fault.position),
                ("verify, width 2", ATTENTION, position)
            );
            assert_eq!(report.runs[0].faults[1].causes[0].id, "chunked-prefill");

            let report = speculative(&model, plant, precision);
            assert_eq!(first(&report, "verify", "wide-step-past-start", symptom).tap, ATTENTION);
        }
    }
}

#[test]
fn the_narrowest_wrong_width_is_found_between_those_that_are_listed() {
    let model = model("qwen3");
    let mut engine = Planted::new(&model, Plant::WideNan, Precision::F32).unwrap();
    let report = Bisect::default().width(&mut engine, Widths::default()).unwrap();
    assert_eq!(
        first(&report, "verify", "wide-step-past-start", Symptom::Nan).case.as_deref().unwrap(),
        "verify, width 12"
    );
}

#[test]
fn the_judge_names_the_mistake_if_it_has_the_model() {
    let model = model("qwen3");
    let report = width(&Bisect::default().model(&model), &model, Plant::VerifyPath, Precision::Bf16);
    let fault = first(&report, "verify", "verify-path", Symptom::Mismatch);
    assert!(fault.causes[1].id.starts_with("rope-position"), "\n{report}");
}

#[test]
fn the_judge_finds_a_fault_that_bf16_rounding_hides_from_the_limits() {
    let model = model("qwen3");
    let blunt = width(&Bisect::default(), &model, Plant::Scaled, Precision::Bf16);
    assert!(blunt.verdict == Verdict::Pass && blunt.runs[0].warnings[0].contains("MODEL"), "\n{blunt}");

    let sharp = Bisect::default().model(&model);
    let mut engine = Planted::new(&model, Plant::Scaled, Precision::Bf16).unwrap();
    let speculation = sharp.speculative(&mut engine, Speculation::default()).unwrap();
    for report in [width(&sharp, &model, Plant::Scaled, Precision::Bf16), speculation] {
        let fault = first(&report, "verify", "wide-step-past-start", Symptom::Mismatch);
        assert_eq!(
            (fault.tap.as_str(), fault.causes[1].id.as_str()),
            ("model.layers.1.mlp.down_proj", "scaled")
        );
    }
}

#[test]
fn a_rollback_leaves_recurrent_state() {
    let model = model("qwen3_5");
    for precision in Precision::ALL {
        let by_width = width(&Bisect::default(), &model, Plant::Recurrent, precision);
        for report in [by_width, speculative(&model, Plant::Recurrent, precision)] {
            let fault = first(&report, "rollback", "rollback", Symptom::Mismatch);
            assert_eq!(
                (fault.tap.as_str(), report.runs[0].faults.len()),
                ("model.layers.0.linear_attn.conv1d", 1)
            );
        }
    }
    let step = |tokens: &[u32]| Move::Step(StepPath::Verify, tokens.to_vec());
    let mut engine = Planted::new(&model, Plant::Recurrent, Precision::F32).unwrap();
    let moves = [step(&[1, 2]), Move::Snapshot, step(&[3, 4]), Move::Rollback(3)];
    assert_eq!(Bisect::default().history(&mut engine, &moves).unwrap().verdict, Verdict::Fail);
}

#[test]
fn a_race_is_not_blamed_on_a_width() {
    let report = width(&Bisect::default(), &model("qwen3"), Plant::Race, Precision::F32);
    assert_eq!(
        first(&report, "reset", "not-repeatable", Symptom::Mismatch).tap,
        "model.layers.1.mlp.down_proj"
    );
    assert_eq!(report.runs[0].faults.len(), 1);

    let (model, plant) = (model("qwen3"), Plant::Race);
    let report = speculative(&model, plant, Precision::F32);
    first(&report, "reset", "not-repeatable", Symptom::Mismatch);
    assert_eq!(report.runs[0].faults.len(), 1);
    assert_eq!(lifecycle(plant).runs[0].faults[0].causes[0].id, "not-repeatable");
}

#[test]
fn the_verify_path_is_not_blamed_for_decode_or_for_a_snapshot() {
    let model = model("qwen3");
    for (plant, stage, cause) in
        [(Plant::DecodePath, "decode", "decode-path"), (Plant::Snapshot, "snapshot", "snapshot")]
    {
        for bisect in [Bisect::default(), Bisect::default().model(&model)] {
            first(&width(&bisect, &model, plant, Precision::F32), stage, cause, Symptom::Mismatch);
        }
        first(&speculative(&model, plant, Precision::F32), stage, cause, Symptom::Mismatch);
    }
    let report = width(&Bisect::default(), &model, Plant::DecodePath, Precision::F32);
    assert_eq!(report.runs[0].faults[1].causes[0].id, "decode-or-prefill");
}

#[test]
fn a_finite_mask_does_not_hide_wrong_logits() {
    let report = speculative(&model("qwen3"), Plant::MaskedLogits, Precision::F32);
    assert_eq!(first(&report, "verify", "verify-path", Symptom::Mismatch).tap, "logits");
}

#[test]
fn a_tie_that_tips_from_run_to_run_is_no_fault_of_the_loop() {
    let report = speculative(&model("qwen3"), Plant::Tie, Precision::F32);
    report.assert_passed();
    assert_eq!(report.runs[0].cases.last().unwrap().agreement, Agreement::WithinRounding);
}

#[test]
fn an_engines_own_loop_is_held_against_its_decode_steps() {
    let model = model("qwen3");
    let healthy = speculative(&model, Plant::Nothing, Precision::F32);
    healthy.assert_passed();
    assert_eq!(healthy.runs[0].cases.last().unwrap().agreement, Agreement::SameTokens);
    let report = speculative(&model, Plant::Generate, Precision::F32);
    assert_eq!(first(&report, "generate", "generate", Symptom::Mismatch).position, report.runs[0].prompt + 2);
}

#[test]
fn a_missing_rollback_is_said() {
    let model = model("qwen3");
    let report = width(&Bisect::default(), &model, Plant::NoRollback, Precision::F32);
    report.assert_passed();
    assert!(report.runs[0].unjudged[0].starts_with("rollback"), "\n{report}");
    assert_eq!(speculative(&model, Plant::NoRollback, Precision::F32).verdict, Verdict::Inconclusive);
}

#[test]
fn set_up_faults_shrink_to_the_steps_that_matter() {
    lifecycle(Plant::Nothing).assert_passed();
    let report = lifecycle(Plant::DirtyCache);
    let fault = first(&report, "set-up", "dirty-cache", Symptom::Mismatch);
    assert_eq!((fault.case.as_deref().unwrap(), &fault.set_up[..]), ("warm-up", &["warm-up".to_owned()][..]));

    let report = lifecycle(Plant::TwoSteps);
    let fault = first(&report, "set-up", "steps-together", Symptom::Collapse);
    assert_eq!(
        (fault.case.as_deref().unwrap(), fault.set_up.join(" "), fault.tap.as_str()),
        ("tune", "pack tune".into(), "logits")
    );
}

#[test]
fn a_step_that_is_meant_to_change_the_output_may_not_leave_a_dirty_cache() {
    let model = model("qwen3");
    for steps in [&["load", "warm-up"][..], &["warm-up", "tune"]] {
        let options = Lifecycle {
            steps: steps.iter().map(|&step| step.into()).collect(),
            changing: vec!["warm-up".into()],
        };
        let open = || Planted::new(&model, Plant::DirtyCache, Precision::F32);
        let report = Bisect::default().lifecycle(open, options).unwrap();
        assert_eq!(first(&report, "set-up", "dirty-cache", Symptom::Mismatch).set_up, ["warm-up"]);
    }
}

#[test]
fn steps_that_an_engine_needs_are_not_blamed() {
    let report = lifecycle(Plant::NeedsTwo);
    let fault = first(&report, "set-up", "set-up-step", Symptom::Collapse);
    assert_eq!((fault.case.as_deref().unwrap(), fault.set_up.join(" ")), ("tune", "load pack tune".into()));
}

fn batch(bisect: &Bisect, model: &Model, plant: Plant) -> BisectReport {
    bisect.batch(&mut Planted::new(model, plant, Precision::F32).unwrap()).unwrap()
}

#[test]
fn each_fault_of_serving_is_named_by_the_case_that_shows_it() {
    let model = model("qwen3");
    for (plant, cause) in [
        (Plant::Slot, "in-another-slot"),
        (Plant::Beside, "beside-others"),
        (Plant::Fork, "prefix-shared"),
        (Plant::Freed, "pages-used-again"),
    ] {
        let report = batch(&Bisect::default(), &model, plant);
        let fault = first(&report, "batch", cause, Symptom::Mismatch);
        assert_eq!(fault.tap, "model.layers.0.self_attn.q_rope", "\n{report}");
    }
    first(&speculative(&model, Plant::Fork, Precision::F32), "verify", "tree", Symptom::Mismatch);
}

#[test]
fn bits_that_depend_on_the_neighbours_are_rounding_and_fail_only_an_exact_check() {
    let model = model("qwen3");
    let report = batch(&Bisect::default(), &model, Plant::Ulp);
    report.assert_passed();
    let agreement =
        |name: &str| report.runs[0].cases.iter().find(|case| case.name == name).unwrap().agreement;
    assert_eq!(
        ["in another slot", "beside others"].map(agreement),
        [Agreement::SameBits, Agreement::WithinRounding]
    );
    first(&batch(&Bisect::default().exact(), &model, Plant::Ulp), "batch", "beside-others", Symptom::Bits);
    batch(&Bisect::default().prompt(vec![5]), &model, Plant::Nothing).assert_passed();
}
