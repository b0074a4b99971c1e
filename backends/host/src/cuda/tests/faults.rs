use std::time::Duration;

use super::*;

#[test]
fn each_fault_is_named_with_its_place_and_the_runner_goes_on() {
    let mut subject = Subject::new("faults.cu", "faults");
    subject.runner.hang_after = Duration::from_millis(300);
    let expected = [
        (
            "crash",
            "thread [5, 0, 0] of group [1, 0, 0] touched byte 4512 of the buffer of argument 1, which has 512",
        ),
        ("writes-outside-buffer", "wrote byte -4 of the buffer of argument 1"),
        ("writes-outside-shared", "group [1, 0, 0] wrote byte 256 of `first`, which has 256 bytes"),
        ("writes-outside-shared", "wrote byte -4000 of `second`"),
        ("writes-outside-shared", "wrote byte 64 of dynamic shared block 0, which has 64 bytes"),
        ("crash", "faults.cu:19: a failed assertion: zero == 1, in thread [5, 0, 0] of group [1, 0, 0]"),
        ("crash", "faults.cu:20: a trap"),
        ("crash", "thread [5, 0, 0] of group [1, 0, 0] overflowed its stack"),
        ("crash", "faults.cu:22: a misaligned address"),
        ("hang", "thread [5, 0, 0] of group [1, 0, 0] was still running"),
        ("barrier", "thread [0, 0, 0] waits on line 25 and thread [32, 0, 0] on line 26"),
    ];
    for (choice, (cause, place)) in (0..).zip(expected) {
        match subject.run(choice, 2, 64) {
            Err(BackendError::Faulted { id, detail, .. }) if id == cause && detail.contains(place) => {}
            other => panic!("{choice}: {other:?}"),
        }
    }
    assert_eq!(subject.run(11, 2, 64).unwrap()[..3], [0, 7, 0]);

    let fits = subject.dispatch(11, 2, 64);
    for misfit in [
        Dispatch { grid: [64, 65_536, 1], ..fits.clone() },
        Dispatch { grid: [0, 1, 1], ..fits.clone() },
        Dispatch { grid: [65, 1, 1], ..fits.clone() },
        Dispatch { grid: [64, 32, 1], threads: [64, 32, 1], ..fits.clone() },
        Dispatch { shared: vec![228 << 10], ..fits.clone() },
        Dispatch { arguments: vec![Argument::Null, Argument::Bytes(vec![0; 8])], ..fits.clone() },
        Dispatch { arguments: vec![Argument::Null], ..fits.clone() },
        Dispatch { function: 1, ..fits.clone() },
    ] {
        let result = subject.launch(misfit.clone(), &[0; 128]);
        assert!(matches!(result, Err(BackendError::InvalidCall(_))), "{misfit:?}: {result:?}");
    }
}

#[test]
fn what_does_not_compile_is_an_error_with_its_line() {
    let error = |program| match Subject::with(Cuda::new().unwrap(), &program).err() {
        Some(BackendError::Kernel(text)) => text,
        other => panic!("{other:?}"),
    };
    let ptx = error(program("features.cu", "with_ptx"));
    assert!(ptx.contains("features.cu:5:") && ptx.contains("inline PTX cannot run on the host"), "{ptx}");
    let missing = error(program("faults.cu", "fault"));
    assert!(missing.contains("faults.cu: `fault` is not one kernel of this file"), "{missing}");
    let header = error(Program { prelude: "\n#include <mma.h>".into(), ..program("faults.cu", "faults") });
    assert!(header.contains("prelude:2:") && header.contains("mma.h"), "{header}");
}
