//! What the HTML page says, and the case in it. The recorders' tests look at pages in a browser.

use std::fs;

use safetensors::SafeTensors;
use tempfile::{TempDir, tempdir};

use crate::program::{assert_refused, command, json, path_in, run};

const CHECK: [&str; 5] = ["check", "--backend", "cpu", "--steps", "9,1"];
const FAULT: [&str; 2] = ["--inject", "rope-adjacent-pairs@2"];

/// Runs the command in `folder`, and gives the text of the page `a.html` that it writes there.
#[track_caller]
fn page_in(folder: &TempDir, arguments: &[&str], code: i32) -> String {
    let output = command(arguments).args(["--html", "a.html"]).current_dir(folder).output().unwrap();
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    let html = fs::read_to_string(folder.path().join("a.html")).unwrap();
    let main = &html[html.find("<main>").unwrap()..html.find("</main>").unwrap()];
    let main = main.replace("</td>", "|").replace("</th>", "|").replace("</dt>", ": ");
    let text = String::from_iter(main.split('<').filter_map(|part| Some(part.split_once('>')?.1)));
    text.replace("&quot;", "\"").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

#[track_caller]
fn page(arguments: &[&str], code: i32) -> String {
    page_in(&tempdir().unwrap(), arguments, code)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{text}\nlacks {part:?}");
    }
}

/// Records `healthy` and `faulty` in a new folder.
fn two_traces(steps: &str) -> TempDir {
    let folder = tempdir().unwrap();
    run(&["record", "--steps", steps, "-o", &path_in(&folder, "healthy")], 0);
    run(&["record", "--steps", steps, "-o", &path_in(&folder, "faulty"), FAULT[0], FAULT[1]], 0);
    folder
}

#[test]
fn the_page_alone_reproduces_the_fault() {
    let folder = two_traces("9,1");
    let (check, html) = ([&CHECK[..], &FAULT].concat(), path_in(&folder, "a.html"));
    let ops = ["ops", "rope", "--backend", "cpu", "--inject", "rope-adjacent-pairs"];
    for arguments in [&check[..], &["verify", "builtin", "faulty"], &ops] {
        let text = page_in(&folder, arguments, 1);
        assert_has(&text, &["layerdiff ops --replay a.html", "holds its ops' weights, inputs and output"]);
        fs::remove_dir_all(folder.path().join("layerdiff-cases")).unwrap();
        let replayed = json(&["ops", "--replay", &html], 1);
        assert_eq!(replayed["runs"][0]["faults"][0]["causes"][0]["id"], "rope-adjacent-pairs");
        run(&["ops", "--replay", &html, "--backend", "cpu"], 0);
    }
    let whole = fs::read_to_string(&html).unwrap();
    let middle = whole.find(";base64,").unwrap() + 20;
    for damaged in
        [whole[..middle].to_owned(), whole.replace(";base64,", ";base64,?"), whole.replace("AAAA", "AABA")]
    {
        fs::write(&html, damaged).unwrap();
        assert_refused(&["ops", "--replay", &html], &[&html, "is damaged"]);
    }
    assert!(!page_in(&folder, &[&check[..], &["--no-save"]].concat(), 1).contains("--replay"));
    assert_refused(&["ops", "--replay", &html], &[&html, "holds no case"]);
}

#[test]
fn a_large_case_stays_out_of_the_page() {
    let folder = tempdir().unwrap();
    let trace = path_in(&folder, "long");
    // A token takes 1,536 bytes of this case.
    run(&["record", "--steps", "2800", "--inject", "rope-adjacent-pairs@0", "-o", &trace], 0);
    let text = page_in(&folder, &["verify", "builtin", &trace, "--layers", "0..1", "--no-drift"], 1);
    assert_has(
        &text,
        &["is over 4 MiB, so it is not in this page", "on the machine that ran this: layerdiff ops"],
    );
    assert!(fs::metadata(folder.path().join("a.html")).unwrap().len() < 1 << 20);
}

#[test]
fn the_page_has_the_command_and_says_that_the_fault_was_planted() {
    let text = page(&[&CHECK[..], &FAULT, &["--json", "--allow=tf32,f16-cache"]].concat(), 1);
    let command =
        "layerdiff check --backend cpu --steps 9,1 --inject rope-adjacent-pairs@2 --allow tf32,f16-cache\n";
    assert_has(
        &text.replace('"', ""),
        &[command, "--inject rope-adjacent-pairs@2 plants a fault on purpose"],
    );
    assert_has(&text, &["1 op is wrong in f32, in 2 of 2 steps", "worst element at position "]);
}

#[test]
fn no_prompt_engine_command_or_new_absolute_path_is_in_the_page() {
    let folder = two_traces("2");
    let text = page_in(&folder, &["verify", "builtin", &path_in(&folder, "faulty")], 1);
    assert_has(
        &text,
        &["faulty, a run of built-in", "layerdiff verify builtin faulty\n", "folders of absolute paths"],
    );
    assert!(!text.contains(folder.path().to_str().unwrap()), "{text}");

    let text = page(&["check", "--prompt", "my secret"], 2)
        + &page(&["check", "--engine", "exit 7 # secret", "builtin"], 2);
    assert_has(&text, &["--prompt TEXT", "--engine COMMAND", "leaves out the value of --prompt"]);
    assert!(!text.contains("secret"), "{text}");

    let check = ["check", "--backend", "cpu", "--tokens", "77,31,77,58", "--steps", "4", FAULT[0], FAULT[1]];
    let text = page(&check, 1);
    assert!(text.contains("--tokens IDS") && !text.contains("77,31"), "{text}");
    let report = json(&[&check[..], &["--save", &path_in(&folder, "cases")]].concat(), 1);
    let case = fs::read(report["runs"][0]["faults"][0]["case"].as_str().unwrap()).unwrap();
    let tokens = SafeTensors::deserialize(&case).unwrap().tensor("tokens").unwrap().data().to_vec();
    assert_eq!(tokens, [0_u32, 1, 0, 2].map(u32::to_le_bytes).concat());
}

#[cfg(unix)]
#[test]
fn a_shell_reads_the_command_back_word_for_word() {
    let folder = two_traces("2");
    let (name, pattern) = ("it's $(touch x) `y` <b>&\"; *", "-a b");
    fs::rename(folder.path().join("healthy"), folder.path().join(name)).unwrap();
    let ignore = format!("--ignore={pattern}");
    let words = ["verify", "builtin", name, &ignore, "--ignore", "", "--map", "/a/{N}=b.{N}"];
    let text = page_in(&folder, &words, 0);
    let shown = text.lines().find_map(|line| line.strip_prefix("layerdiff verify")).unwrap();
    let script = format!("printf '%s\\n' verify{shown}");
    let read = std::process::Command::new("sh").args(["-c", &script]).current_dir(&folder).output().unwrap();
    assert_eq!(String::from_utf8(read.stdout).unwrap(), words.join("\n") + "\n");
}

#[test]
fn a_pass_says_what_it_covers() {
    let text = page(&CHECK, 0);
    assert_has(
        &text,
        &["which is no GPU", "widths of steps: 1, 9", "types: f32", "matmul (affine4)", "steps: all 2"],
    );
    assert_has(&page(&["ops", "add", "--backend", "cpu"], 0), &["add|PASS|", "types: f32, f16, bf16"]);
}

#[test]
fn diff_says_which_token_each_error_and_limit_is_of_and_draws_the_first_wrong_one() {
    let text = page_in(&two_traces("128"), &["diff", "healthy", "faulty"], 1);
    assert_has(&text, &["in the worst token, where a single token's limit is", "limit of the median"]);
    assert_has(&text, &["from position 1", "position 1position "]);
    let (_, worst) = text.split_once("worst element at ").unwrap();
    assert_has(&text, &[&format!("by column, at {}\n", worst.split(',').next().unwrap())]);
}

#[test]
fn the_map_of_an_op_has_its_first_wrong_token() {
    let text = page(&["check", "--backend", "cpu", "--steps", "128", FAULT[0], FAULT[1]], 1);
    assert_has(&text, &["from position 1", "position 1position "]);
}

#[test]
fn a_layer_that_gives_nan_has_no_healthy_error() {
    let folder = two_traces("3");
    let mut trace = fs::read(path_in(&folder, "healthy")).unwrap();
    let tap = SafeTensors::deserialize(&trace).unwrap().tensor("0/model.layers.1.mlp.down_proj").unwrap();
    let start = tap.data().as_ptr().addr() - trace.as_ptr().addr();
    trace[start..start + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(path_in(&folder, "nan"), trace).unwrap();
    assert_has(&page_in(&folder, &["verify", "builtin", "nan"], 1), &["model.layers.1 wrong|NaN or Inf|"]);
}

#[test]
fn bisect_names_the_first_tap_to_differ() {
    let bisect = ["bisect", "width", "--backend", "cpu", "--widths", "1,16", "--exact"];
    let report = json(&bisect, 1);
    let mut cases = report["runs"][0]["cases"].as_array().unwrap().iter();
    let tap = cases.find_map(|case| case["first_difference"].as_str()).unwrap();
    assert_has(
        &page(&bisect, 1),
        &["first tap to differ", &format!("|OTHER BITS|{tap}|"), "column 0 is the first"],
    );
}

#[test]
fn the_page_explains_the_terms_that_it_uses_and_no_others() {
    let text = page_in(&two_traces("3"), &["diff", "healthy", "faulty"], 1);
    assert_has(&text, &["\ntap: The recorded output", "\n:in: After a module's name", "A column is a place"]);
    // The entry for a tap speaks of ops.
    assert_has(&text, &["\nop: One operation"]);
    assert!(!text.contains("llvmpipe") && !text.contains("\ndrift: "), "{text}");
}
