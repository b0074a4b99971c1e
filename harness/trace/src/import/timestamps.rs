//! Takes the timestamps out of a text dump that went through a logger.

use super::text::{COUNT_OF_IDS, MARKERS};

/// llama.cpp's own stamp, as in `0.01.234.567 E `, with a 0 for each digit and a `?` for the level. Builds that log a
/// tensor value by value put it in the middle of lines too.
const LLAMA_STAMP: &[u8] = b"0.00.000.000 ? ";

/// The text of a log without the times, levels and names that start its lines, as CI, `ts` or Docker add them.
///
/// What stands before a line that we know shows the form of that prefix, so no format of time is listed here.
pub(super) fn plain_text(bytes: &[u8]) -> String {
    let text = without_llama_stamps(&String::from_utf8_lossy(bytes));
    let prefix_of =
        |line| MARKERS.iter().chain([&COUNT_OF_IDS]).find_map(|known| str::split_once(line, known));
    let prefix = text.lines().rev().find_map(prefix_of).map_or("", |(prefix, _)| prefix);
    // The marker ends a function's name.
    let prefix = prefix.trim_end_matches(|each: char| each.is_ascii_alphanumeric() || each == '_');
    if prefix.trim().is_empty() {
        return text;
    }
    text.split_inclusive('\n').map(|line| after_prefix(line, prefix).unwrap_or(line)).collect()
}

/// The rest of `line`, if it starts like `prefix` apart from the numbers and the spaces.
fn after_prefix<'a>(mut line: &'a str, mut prefix: &str) -> Option<&'a str> {
    let is_digit = |each: char| each.is_ascii_digit();
    while let Some(next) = prefix.trim_start().chars().next() {
        (line, prefix) = (line.trim_start_matches([' ', '\t']), prefix.trim_start());
        (line, prefix) = if is_digit(next) {
            (line.strip_prefix(is_digit)?.trim_start_matches(is_digit), prefix.trim_start_matches(is_digit))
        } else {
            (line.strip_prefix(next)?, &prefix[next.len_utf8()..])
        };
    }
    Some(line)
}

fn without_llama_stamps(text: &str) -> String {
    let fits = |(&found, &expected): (&u8, &u8)| match expected {
        b'0' => found.is_ascii_digit(),
        b'?' => found.is_ascii_uppercase(),
        _ => found == expected,
    };
    let (mut plain, mut kept_from) = (String::new(), 0);
    for (start, window) in text.as_bytes().windows(LLAMA_STAMP.len()).enumerate() {
        if start >= kept_from && window.iter().zip(LLAMA_STAMP).all(fits) {
            // After ten minutes a stamp has more digits, which only the start of a line tells from a value's.
            let before = &text[kept_from..start];
            let trimmed = before.trim_end_matches(|each: char| each.is_ascii_digit());
            plain += if trimmed.is_empty() || trimmed.ends_with('\n') { trimmed } else { before };
            kept_from = start + LLAMA_STAMP.len();
        }
    }
    plain + &text[kept_from..]
}

#[cfg(test)]
mod tests {
    use super::plain_text;

    #[test]
    fn any_form_of_stamp_is_taken_out() {
        let lines =
            ["  504", "common_debug_cb_eval: embd = (f32)", "[", "[ 0.1108, -0.25 ],", "]", "sum = -7.8"];
        let stamps: [fn(usize) -> String; 6] = [
            |line| format!("2026-03-0{line}T10:59:5{line}.1234567Z "),
            |line| format!("[{:8.3}] ", 3.3 * line as f64),
            |line| format!("Mar 02 10:59:5{line} host run[71]: "),
            |line| format!("{}.00.123.45{line} I ", 8 + line),
            |line| format!("{}\t", 1_772_000_000 + line),
            |_| "engine-1  | ".to_owned(),
        ];
        for stamp in stamps {
            let log: String =
                lines.iter().enumerate().map(|(index, line)| stamp(index) + line + "\n").collect();
            assert_eq!(
                Vec::from_iter(plain_text(log.as_bytes()).lines().map(str::trim)),
                lines.map(str::trim),
                "{log}"
            );
        }
        let value_by_value = "0.00.123.456 E [0.00.123.457 E  0.11080.00.123.458 E , 0.00.123.459 E -0.25 ],";
        assert_eq!(plain_text(value_by_value.as_bytes()), "[ 0.1108, -0.25 ],");
    }
}
