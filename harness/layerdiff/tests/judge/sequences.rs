//! Traces whose rows have parents.

use layerdiff::{Append, Check, Cpu, Model, Precision, ScheduleBuilder, Trace, Verdict, Verify};
use layerdiff_model::StoredTensor;
use layerdiff_trace::Dtype;

use crate::edited::Edited;

/// transformers' trace, whose third step has this parent. The steps before it have 13 tokens and one.
fn with_parent(parent: i32) -> Edited {
    let mut trace = Edited::open("llama", Precision::F32);
    trace.file.metadata.insert("layerdiff_version".to_owned(), "2".to_owned());
    let bytes = parent.to_le_bytes().to_vec().into();
    trace
        .file
        .tensors
        .insert("2/parents".to_owned(), StoredTensor { dtype: Dtype::I32, shape: vec![1], bytes });
    trace
}

#[test]
fn parents_that_say_what_the_positions_do_change_nothing() {
    assert_eq!(with_parent(13).run().judged, Edited::open("llama", Precision::F32).run().judged);
}

#[test]
fn a_parent_that_cannot_be_is_refused_with_its_row() {
    for (parent, words) in [
        (14, "row 14, in step 2, has the parent 14, which does not come before it"),
        (16, "row 14, in step 2, has the parent 16, which does not come before it"),
        (5, "row 14, in step 2, has position 14, and its parent has 5"),
        (-7, "\"2/parents\" must hold 1 integers"),
    ] {
        let message = with_parent(parent).verify_with(|verify| verify).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn in_version_1_the_later_lists_are_taps() {
    let mut trace = with_parent(16);
    trace
        .file
        .metadata
        .extend([("layerdiff_version", "1"), ("rank", "0")].map(|(key, value)| (key.into(), value.into())));
    assert_eq!(trace.run().verdict, Verdict::Pass);
}

#[test]
fn a_rope_offset_in_the_midst_of_a_sequence_is_refused() {
    let mut trace = with_parent(13);
    trace.file.tensors.insert("2/rope_offsets".to_owned(), trace.file.tensors["2/parents"].clone());
    let message = trace.verify_with(|verify| verify).unwrap_err().to_string();
    assert!(message.contains("row 14, in step 2, has the RoPE offset 13"), "{message}");
}

#[test]
fn a_row_without_its_history_cannot_pass() {
    assert_eq!(with_parent(-1).run().verdict, Verdict::Inconclusive);
}

#[test]
fn a_recorded_tree_keeps_its_parents_and_a_fault_names_its_sequence() {
    let (model, folder, mut builder) =
        (Model::builtin(), tempfile::tempdir().unwrap(), ScheduleBuilder::default());
    builder.step(&[5, 6, 7], &[Append::to(0, 0, 1), Append::to(1, 0, 2)]);
    builder.step(&[8, 9, 10], &[Append::to(1, 2, 2), Append { from: Some(1), ..Append::to(2, 3, 1) }]);
    let (schedule, path) = (builder.finish(), folder.path().join("tree.safetensors"));
    let check = Check::new(&model).schedule(schedule.clone());
    check.inject("rope-reversed@1".parse().unwrap()).record(Cpu, &path).unwrap();
    let trace = Trace::open(&path).unwrap();
    assert_eq!(trace.schedule(), &schedule);
    // RoPE does nothing at position 0, which is all that the first sequence has.
    let fault = Verify::new(&model).run(&trace).unwrap().runs.remove(0).faults.remove(0);
    assert_eq!((fault.sequence, fault.position, fault.causes[0].id.as_str()), (Some(1), 1, "rope-reversed"));
}
