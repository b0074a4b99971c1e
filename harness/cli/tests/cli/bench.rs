//! `bench`. No test holds a time to a limit.

use crate::program::{assert_refused, json, run};

const SHORT: [&str; 9] = ["bench", "--backend", "cpu", "--prefill", "4", "--decode", "2", "--runs", "1"];

#[test]
fn a_model_gets_a_speed_for_prefill_and_one_for_decode() {
    let timing = &json(&SHORT, 0)["timings"][0];
    assert_eq!((timing["engine"].as_str(), timing["prefill"].as_u64()), (Some("cpu"), Some(4)));
    assert!(["prefill", "decode"].iter().all(|kind| timing["speeds"][0][kind].as_f64().unwrap() > 0.0));
    assert!(run(&SHORT, 0).stdout.contains("tokens a second"));
}

#[test]
fn formats_are_timed_on_a_matrix_of_whole_blocks() {
    let speeds = |formats: &[&str]| {
        json(&[&SHORT, &["--side", "40"][..], formats].concat(), 0)["timings"][0]["speeds"].take()
    };
    let named = speeds(&["--formats", "f16,q4_k"]);
    assert_eq!((named[0]["weights"].as_u64(), named[1]["weights"].as_u64()), (Some(40 * 40), Some(40 * 256)));
    assert_eq!(
        speeds(&["--formats"]).as_array().unwrap().len(),
        layerdiff::suite::WeightFormat::all().count()
    );
}

#[test]
fn attention_is_timed_alone() {
    let speed = &json(&[&SHORT[..], &["--attention"]].concat(), 0)["timings"][0]["speeds"][0];
    assert_eq!(speed["name"], "attention");
    assert!(["prefill", "decode"].iter().all(|kind| speed[kind].as_f64().unwrap() > 0.0));
    assert_refused(
        &["bench", "--backend", "cpu", "--attention", "--prefill", "20000"],
        &["attention", "16384"],
    );
}

#[test]
fn no_work_and_too_much_are_refused() {
    assert_refused(&["bench", "--backend", "cpu", "--prefill", "0"], &["prefill", "from 1"]);
    assert_refused(&["bench", "--backend", "cpu", "--formats", "--side", "99999"], &["side", "32768"]);
}
