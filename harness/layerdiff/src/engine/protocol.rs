//! The replies of an engine in another process: a line of JSON, then the bytes of the taps that it lists.
//!
//! ```
//! use layerdiff::protocol::read_reply;
//!
//! let mut bytes: &[u8] = b"{\"taps\": [{\"name\": \"logits\", \"dtype\": \"f16\", \"shape\": [1, 2]}]}\n\0\x3c\0\x40";
//! assert_eq!(read_reply(&mut bytes)?.taps[0].values(), [1.0, 2.0]);
//! # Ok::<(), layerdiff::protocol::ProtocolError>(())
//! ```

use std::io::{self, BufRead, Read};

use layerdiff_core::{Allow, Bytes, Precision};
use layerdiff_report::wording::{escaped, shortened};
use serde::Deserialize;

use super::{EngineInfo, Tap};

/// The version that this build speaks.
pub const VERSION: u32 = 1;
/// The most bytes in a reply's line of JSON, and in all the lines that are skipped before the first reply.
pub const MAX_LINE: usize = 8 << 20;
/// The most bytes in the taps of one reply.
pub const MAX_BODY: u64 = 8 << 30;
/// The largest vocabulary.
pub const MAX_VOCABULARY: usize = 1 << 24;

/// Why some bytes are not a reply.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each variant and field is")]
pub enum ProtocolError {
    #[error("closed its stdout")]
    Closed,
    #[error("printed {0:?} where its first reply was due, and closed its stdout")]
    OnlyChatter(String),
    #[error("could not be read ({0})")]
    Io(#[from] io::Error),
    #[error("printed over {} MiB that are no reply", MAX_LINE >> 20)]
    Flood,
    #[error("printed {line:?}, which is no reply ({cause}); keep everything else off its stdout")]
    Garbage { line: String, cause: String },
    #[error("announced over {} GiB of taps; have it send fewer", MAX_BODY >> 30)]
    TooLarge,
    #[error("speaks version {0} of the protocol, and this build speaks {VERSION}; update the older one")]
    Version(u32),
    #[error("gave an invalid reply: {0}")]
    Invalid(String),
}

/// What an engine answered. A request has a use for only some of the fields.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// Why it failed.
    pub error: Option<String>,
    /// It does not offer the operation.
    pub unsupported: bool,
    /// It cannot step before more of its set-up has run.
    pub not_ready: bool,
    /// The tokens that are left after a rollback.
    pub position: Option<usize>,
    /// The memory in use.
    pub bytes: Option<u64>,
    /// Drafted or generated tokens.
    pub tokens: Option<Vec<u32>>,
    /// A step's results.
    #[serde(skip)]
    pub taps: Vec<Tap>,
    #[serde(rename = "taps")]
    listed: Vec<Listed>,
}

#[derive(Debug, Deserialize)]
struct Listed {
    name: String,
    dtype: String,
    shape: [u64; 2],
}

#[derive(Deserialize)]
struct Greeting {
    protocol: u32,
}

#[derive(Deserialize)]
struct Hello {
    name: String,
    vocabulary: usize,
    precision: String,
    window: Option<usize>,
    #[serde(default)]
    slots: u16,
    #[serde(default)]
    allow: Vec<String>,
    #[serde(default)]
    actions: Vec<String>,
}

/// Reads the reply to `hello`. Lines before it are skipped, since libraries print as they load.
pub fn read_hello(input: &mut impl BufRead) -> Result<EngineInfo, ProtocolError> {
    let (mut input, mut chatter) = (input.take(MAX_LINE as u64), None);
    loop {
        let line = match read_line(&mut input) {
            Err(ProtocolError::Closed) if input.limit() == 0 => return Err(ProtocolError::Flood),
            Err(ProtocolError::Closed) => {
                return Err(chatter.map_or(ProtocolError::Closed, ProtocolError::OnlyChatter));
            }
            line => line?,
        };
        match serde_json::from_slice(&line) {
            Ok(Greeting { protocol: VERSION }) if is_object(&line) => {
                return parse::<Hello>(&line)?.checked();
            }
            Ok(Greeting { protocol }) if is_object(&line) => return Err(ProtocolError::Version(protocol)),
            _ if line.trim_ascii().is_empty() => {}
            _ => chatter = Some(quoted(&line)),
        }
    }
}

/// Reads any other reply. Sizes are checked first, and memory grows only with the bytes that arrive.
pub fn read_reply(input: &mut impl BufRead) -> Result<Reply, ProtocolError> {
    let mut reply: Reply = parse(&read_line(input)?)?;
    let (mut sized, mut total) = (Vec::new(), 0_u64);
    for Listed { name, dtype, shape: [rows, width] } in std::mem::take(&mut reply.listed) {
        if rows == 0 || width == 0 {
            return Err(invalid(&format!("the tap {name} is empty")));
        }
        let (precision, first) = (precision(&dtype)?, total);
        total = total.saturating_add(rows.saturating_mul(width).saturating_mul(precision.size() as u64));
        if total > MAX_BODY {
            return Err(ProtocolError::TooLarge);
        }
        sized.push((name, rows as usize, precision, first as usize..total as usize));
    }
    let mut body = Vec::new();
    if input.take(total).read_to_end(&mut body)? as u64 != total {
        return Err(ProtocolError::Closed);
    }
    body.shrink_to_fit();
    let body = Bytes::from(body);
    let tap = |(name, rows, precision, span)| Tap { name, rows, precision, bytes: body.slice(span) };
    reply.taps = sized.into_iter().map(tap).collect();
    Ok(reply)
}

impl Hello {
    fn checked(self) -> Result<EngineInfo, ProtocolError> {
        if !(1..=MAX_VOCABULARY).contains(&self.vocabulary) {
            return Err(invalid(&format!("its vocabulary must be from 1 to {MAX_VOCABULARY}")));
        }
        let allow: Result<Allow, _> = self.allow.iter().map(|name| shortened(name).parse()).collect();
        Ok(EngineInfo {
            name: shortened(&self.name),
            vocabulary: self.vocabulary,
            precision: precision(&self.precision)?,
            allow: allow.map_err(|cause| ProtocolError::Invalid(cause.to_string()))?,
            window: self.window.filter(|&window| window > 0),
            slots: self.slots.into(),
            actions: self.actions,
            ..EngineInfo::default()
        })
    }
}

/// The last line need not end.
fn read_line(input: &mut impl BufRead) -> Result<Vec<u8>, ProtocolError> {
    let mut line = Vec::new();
    match input.take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line)? {
        0 => Err(ProtocolError::Closed),
        length if length > MAX_LINE => Err(ProtocolError::Flood),
        _ => Ok(line),
    }
}

/// serde would also take a list for a struct.
fn is_object(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"{")
}

fn parse<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T, ProtocolError> {
    let parsed = if is_object(line) {
        serde_json::from_slice(line).map_err(|cause| escaped(&shortened(&cause.to_string())))
    } else {
        Err("a reply is a JSON object".to_owned())
    };
    parsed.map_err(|cause| ProtocolError::Garbage { line: quoted(line), cause })
}

fn precision(name: &str) -> Result<Precision, ProtocolError> {
    name.parse().map_err(|remedy| invalid(&format!("{name:?} is not a type; {remedy}")))
}

fn invalid(problem: &str) -> ProtocolError {
    ProtocolError::Invalid(escaped(&shortened(problem)))
}

fn quoted(line: &[u8]) -> String {
    shortened(String::from_utf8_lossy(line).trim())
}
