//! Runs the small kernels of this folder. Without clang, every test fails and says so.

use layerdiff_gpu::runner::{Argument, Scalar};

use super::*;

fn program(file: &str, entry: &str, constants: &[(&str, f64)]) -> Program {
    let path = format!("{}/src/metal/tests/{file}", env!("CARGO_MANIFEST_DIR")).into();
    let constants = constants.iter().map(|&(name, value)| (name.into(), value)).collect();
    Program { path, entry: entry.into(), constants, ..Program::default() }
}

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
}

/// Runs one group of a kernel that checks itself with `check.h`.
fn passes_its_checks(file: &str, threads: u32) {
    let mut runner = metal_runner().unwrap();
    let (function, _) = runner.compile(&program(file, "checks", &[])).unwrap();
    let mut buffers = [vec![0xFF; (8 * threads as usize).next_multiple_of(16)]];
    let arguments = vec![Argument::Buffer { index: 0, offset: 0, bytes: 0 }];
    let dispatch = Dispatch {
        function,
        arguments,
        grid: [threads.into(), 1, 1],
        threads: [threads, 1, 1],
        shared: vec![],
    };
    runner.run(&mut buffers, &[dispatch]).unwrap();
    for (thread, report) in words(&buffers[0]).chunks(2).take(threads as usize).enumerate() {
        assert_eq!(report, [0, 0], "thread {thread} fails on {file}:{}, or does not finish", report[0]);
    }
}

#[test]
fn types_and_functions_are_as_specified() {
    passes_its_checks("types.metal", 1);
}

#[test]
fn lanes_work_together_as_on_a_gpu() {
    passes_its_checks("lanes.metal", 64);
}

#[test]
fn address_spaces_choose_overloads_and_storage() {
    passes_its_checks("spaces.metal", 2);
}

#[test]
fn parameters_go_by_their_indices_and_constants() {
    let mut runner = metal_runner().unwrap();
    assert!(!runner.is_gpu());
    let program = program("entries.metal", "scale_two", &[("has_bias", 0.0), ("factor", 3.0)]);
    let (function, signature) = runner.compile(&program).unwrap();
    let value = |fields: &[_], bytes| ParameterKind::Value { fields: fields.to_vec(), bytes };
    let expected = [
        ("sizes", value(&[(0, Scalar::U16), (8, Scalar::U32), (12, Scalar::U32)], 16)),
        ("other", value(&[(0, Scalar::F32)], 4)),
        ("y", ParameterKind::Pointer { element: Some(Scalar::F32), is_writable: true }),
    ];
    assert_eq!(
        Vec::from_iter(signature.parameters.iter().map(|found| (&*found.name, found.kind.clone()))),
        expected
    );
    assert_eq!(signature.shared, Some(2));
    assert_eq!(metal_references(&program).unwrap(), ["sizes", "other"]);

    let arguments = vec![
        Argument::Bytes(3u128.to_le_bytes().into()),
        Argument::Bytes(0.5f32.to_le_bytes().into()),
        Argument::Buffer { index: 0, offset: 0, bytes: 0 },
    ];
    let mut buffers = [vec![0; 48]];
    let dispatch = Dispatch { function, arguments, grid: [3, 3, 1], threads: [2, 2, 1], shared: vec![4, 16] };
    runner.run(&mut buffers, &[dispatch]).unwrap();
    // The last groups on each axis have one thread there.
    let expected = [226.5, 226.5, 216.5, 226.5, 226.5, 216.5, 126.5, 126.5, 116.5, 0.0, 0.0, 0.0];
    assert_eq!(words(&buffers[0]), expected.map(f32::to_bits));
}

#[test]
fn an_entry_point_is_a_host_name_or_an_instance() {
    let mut runner = metal_runner().unwrap();
    for (entry, element) in [("scale_one", Scalar::F32), ("scale<half, 4>", Scalar::F16)] {
        let (_, signature) =
            runner.compile(&program("entries.metal", entry, &[("has_bias", 1.0), ("factor", 1.0)])).unwrap();
        let pointers = [(element, true), (Scalar::F16, false)]
            .map(|(element, is_writable)| ParameterKind::Pointer { element: Some(element), is_writable });
        assert_eq!(
            Vec::from_iter(signature.parameters.into_iter().skip(1).map(|found| found.kind)),
            pointers
        );
    }
}

#[test]
fn what_cannot_run_is_an_error_that_says_why() {
    let mut runner = metal_runner().unwrap();
    let cases: [(_, &[_], _); 7] = [
        ("scale_too", &[], "no entry point `scale_too`; the nearest of its 6 are `scale_two`, "),
        ("scale_one", &[("has_bais", 1.0)], "no function constant `has_bais`; it has `has_bias`, "),
        ("scale_one", &[("has_bias", 1.0)], "reads the function constant `factor`, which was given no value"),
        ("scale_one", &[("has_bias", 1.0), ("factor", 1e5)], "`factor` has a type that cannot hold 100000"),
        ("broken", &[], "entries.metal:32: error: use of undeclared identifier 'undeclared'"),
        ("sample", &[], "entries.metal:35: metal-on-host has no textures"),
        ("swizzle", &[], "entries.metal:38: error: "),
    ];
    for (entry, constants, expected) in cases {
        let result = runner.compile(&program("entries.metal", entry, constants));
        assert!(matches!(&result, Err(BackendError::Kernel(text)) if text.contains(expected)), "{result:?}");
    }
}

#[test]
fn damaged_source_never_causes_a_panic() {
    let source =
        concat!(include_str!("entries.metal"), include_str!("spaces.metal"), include_str!("lanes.metal"));
    let whole = tokens::read(source).unwrap();
    let program = program("", "scale_one", &[]);
    let mut translated = 0;
    for left_out in (0..tokens::flatten(&whole).len()).step_by(7) {
        let mut damaged = whole.clone();
        remove(&mut damaged, &mut { left_out });
        let all = declarations::of_file(&damaged);
        for entry in ["scale_one", "checks"].map(|entry| Program { entry: entry.into(), ..program.clone() }) {
            if let Ok(found) = entry::find(&all, &entry) {
                found.parameters.iter().for_each(|tokens| drop(Binding::of(tokens)));
                translated += usize::from(as_cpp(&all, found.pointer, &program).is_ok());
            }
        }
    }
    assert!(translated > 100);
    assert_eq!(tokens::read("# 7 \"k\"\nf(]").unwrap_err(), "k:7: this `]` closes no bracket of its kind");
    assert!(tokens::read(&"(".repeat(999)).unwrap_err().contains("nested"));
}

/// Removes the token that has `before` others before it.
fn remove(tokens: &mut Vec<Token>, before: &mut usize) {
    for at in 0..tokens.len() {
        *before = before.wrapping_sub(1);
        if *before == usize::MAX {
            tokens.remove(at);
            return;
        }
        remove(&mut tokens[at].inner, before);
    }
}
