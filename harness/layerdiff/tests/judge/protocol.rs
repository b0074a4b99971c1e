//! The parser of an engine's replies, on replies of version 1 and on ones past its limits.

use std::io::{BufReader, Read, repeat};

use layerdiff::protocol::{ProtocolError, read_hello, read_reply};
use layerdiff::{Precision, Rounding};

const HELLO: &[u8] =
    br#"{"protocol": 1, "name": "port", "vocabulary": 2, "precision": "bf16", "window": 8, "allow": ["tf32"]}"#;
const STEP: &[u8] = b"{\"taps\": [{\"name\": \"model.norm\", \"dtype\": \"bf16\", \"shape\": [2, 1]}, \
    {\"name\": \"logits\", \"dtype\": \"f32\", \"shape\": [1, 2]}]}\n\x80\x3f\x00\xc0\0\0\0\x3f\0\0\x40\x40";

#[test]
fn replies_of_version_1_are_read() {
    let bytes = [b"Loading\n[1]\n{\"level\": \"info\"}\n\xff\n", HELLO, b"\r\n", STEP, b"{}\n"].concat();
    let mut input = &bytes[..];
    let info = read_hello(&mut input).unwrap();
    assert_eq!((info.name.as_str(), info.precision, info.window), ("port", Precision::Bf16, Some(8)));
    assert!(info.allow.has(Rounding::Tf32));
    let taps = read_reply(&mut input).unwrap().taps;
    let read = Vec::from_iter(taps.iter().map(|tap| (tap.name(), tap.rows(), tap.values())));
    assert_eq!(read, [("model.norm", 2, vec![1.0, -2.0]), ("logits", 1, vec![0.5, 3.0])]);
    assert!(read_reply(&mut input).unwrap().taps.is_empty());
    assert!(matches!(read_reply(&mut input), Err(ProtocolError::Closed)));
}

#[test]
fn sizes_are_refused_before_anything_is_read() {
    for shape in ["[65536, 65536]", "[18446744073709551615, 18446744073709551615]"] {
        let line = format!("{{\"taps\": [{{\"name\": \"x\", \"dtype\": \"f32\", \"shape\": {shape}}}]}}\n");
        let mut endless = BufReader::new(line.as_bytes().chain(repeat(0)));
        assert!(matches!(read_reply(&mut endless), Err(ProtocolError::TooLarge)));
    }
    assert!(matches!(read_reply(&mut BufReader::new(repeat(b'{'))), Err(ProtocolError::Flood)));
    assert!(matches!(read_hello(&mut BufReader::new(repeat(b'x'))), Err(ProtocolError::Flood)));
    assert!(matches!(read_hello(&mut &b"{\"protocol\": 2}\n"[..]), Err(ProtocolError::Version(2))));
}
