//! Drift is the distance from the cpu backend's run in f32, whether that is one of the runs or is made for the purpose.

use layerdiff::{AnyBackend, Check, Cpu, Input, Model, Op, Precision, Run};

use crate::planted::{Launch, planted};

fn drifts(run: &Run) -> Vec<f64> {
    run.layers.iter().map(|layer| layer.drift.unwrap()).collect()
}

fn short_check(model: &Model) -> Check<'_> {
    let input = Input { steps: Some("12,1".parse().unwrap()), ..Input::default() };
    Check::new(model).schedule(input.schedule(model).unwrap())
}

#[test]
fn the_order_of_the_backends_does_not_change_a_drift() {
    fn large_embedding(launch: &mut Launch) {
        launch.run_and(|launch, _, y| if matches!(launch.op, Op::Embed(_)) { 1.25 * y } else { y });
    }
    let model = Model::builtin();
    let (wrong, cpu) = (|| AnyBackend::new(planted(large_embedding)), || AnyBackend::new(Cpu));
    let [cpu_first, cpu_last] = [vec![cpu(), wrong()], vec![wrong(), cpu()]]
        .map(|all| short_check(&model).run_all(all).unwrap().runs);
    assert!((drifts(&cpu_first[1])[0] - 0.25).abs() < 1e-6);
    for (one, other) in cpu_first.iter().zip(cpu_last.iter().rev()) {
        assert!(drifts(one).iter().zip(drifts(other)).all(|(a, b)| (a - b).abs() < 1e-5));
    }
}

#[test]
fn the_cpu_backend_drifts_in_16_bits_and_with_a_planted_fault() {
    let model = Model::builtin();
    let of_logits = |check: Check| *drifts(&check.run(Cpu).unwrap().runs[0]).last().unwrap();
    assert_eq!(of_logits(short_check(&model)), 0.0);
    assert!(of_logits(short_check(&model).activations(Precision::Bf16)) > 1e-3);
    assert!(of_logits(short_check(&model).inject("rope-adjacent-pairs@1".parse().unwrap())) > 1e-3);
}
