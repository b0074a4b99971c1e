use layerdiff_gpu::runner::ParameterKind::{Pointer, Value};
use layerdiff_gpu::runner::Scalar::*;

use super::*;

fn threads_work_together(cuda: Cuda) {
    let program =
        Program { defines: vec![("TWO".into(), "2".into())], ..program("features.cu", "features<int, 64>") };
    let mut subject = Subject::with(cuda, &program).unwrap();
    let cube = Dispatch { grid: [4, 9, 8], threads: [2, 3, 4], ..subject.dispatch(0, 1, 1) };
    let expected = Vec::from_iter((0..288).map(|at| at / 24 * 100 + ((at % 24) ^ 1)));
    assert_eq!(subject.launch(cube, &[0; 288]).unwrap(), expected);

    let mut check = |choice, formula: fn(i32) -> i32| {
        let expected = Vec::from_iter((0..128).map(|at| formula(at % 64)));
        assert_eq!(subject.run(choice, 2, 64).unwrap(), expected, "case {choice}");
    };
    check(1, |t| if t < 40 { 2000 + 39 - t } else { 0 });
    check(2, |_| -1);
    check(4, |t| t / 8 * 8 + 3);
    check(5, |t| if t % 16 >= 3 { t - 3 } else { t });
    check(6, |t| if t % 16 < 13 { t + 3 } else { t });
    check(7, |t| 16 + (0..16).map(|odd| t / 32 * 32 + 2 * odd + 1).sum::<i32>());
    check(8, |t| 7 + if t < 32 { 16 } else { 8 });
    check(9, |t| 0xF << (t % 32 / 4 * 4));
    check(11, |t| if t == 0 { 0 } else { 100 / t + ((1 << 40) % i64::from(t)) as i32 });
    check(12, |t| 2 * t);
    assert_eq!(subject.run(10, 2, 1024).unwrap()[..4], [2048 * 30, 1023, 5, 0]);

    // A missing barrier shows in one of any two groups, and with some inputs in a grid of one group.
    assert!(subject.run(3, 2, 64).unwrap().contains(&-1));
    let mut alone = |input| subject.launch(subject.dispatch(3, 1, 64), &[input; 64]).unwrap();
    assert!((0..16).any(|input| alone(input).contains(&-1)));
    // The lanes of one warp see what the first of them wrote, as they do in lockstep.
    assert_eq!(subject.run(3, 2, 32).unwrap(), [1; 64]);
}

#[test]
fn threads_work_together_with_the_default_compiler() {
    threads_work_together(Cuda::new().unwrap());
}

#[test]
fn threads_work_together_with_clang() {
    // The suite reports a missing clang, since Metal needs it.
    let Ok(cuda) = Cuda::with_compiler("clang++".into()) else { return };
    threads_work_together(cuda);
}

#[test]
fn a_signature_has_the_type_and_offset_of_each_number() {
    let sizes = vec![(0, Bool), (8, I16), (10, I16), (16, F64), (32, F16), (40, F32), (44, F32), (48, U8)];
    let expected = [
        Pointer { element: Some(Bf16), is_writable: false },
        Pointer { element: Some(F32), is_writable: true },
        Pointer { element: None, is_writable: true },
        Value { fields: sizes, bytes: 64 },
        Value { fields: Vec::new(), bytes: 16 },
        Value { fields: vec![(0, U64)], bytes: 8 },
    ];
    let parameters = Subject::new("features.cu", "typed").signature.parameters;
    assert_eq!(Vec::from_iter(parameters.into_iter().map(|parameter| parameter.kind)), expected);
}
