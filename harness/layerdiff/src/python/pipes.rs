//! Messages to and from Python. Each is a line of JSON, and then the bytes of the tensors that the line lists.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufWriter, Read, Write};

use layerdiff_core::BackendError;
use layerdiff_model::{StoredTensor, TensorFile};
use layerdiff_trace::Dtype;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::case::fields::no_fields;

/// The line of a message. Its `settings` and `tensors` have the keys of a saved case.
#[derive(Serialize, Deserialize)]
struct Header<T> {
    body: T,
    settings: BTreeMap<String, String>,
    /// Each tensor's key, type, shape and length in bytes.
    tensors: Vec<(String, Dtype, Vec<usize>, u64)>,
}

pub(super) struct Pipes {
    input: Box<dyn BufRead>,
    output: BufWriter<Box<dyn Write>>,
}

impl Pipes {
    pub fn new(input: impl BufRead + 'static, output: impl Write + 'static) -> Self {
        Self { input: Box::new(input), output: BufWriter::new(Box::new(output)) }
    }

    /// Queues a message. It leaves when an answer is awaited, at the latest.
    pub fn send(&mut self, body: impl Serialize, fields: &TensorFile) -> Result<(), BackendError> {
        let listed = |(key, tensor): (&String, &StoredTensor)| {
            (key.clone(), tensor.dtype, tensor.shape.clone(), tensor.bytes.len() as u64)
        };
        let tensors = fields.tensors.iter().map(listed).collect();
        let header = Header { body, settings: fields.metadata.clone(), tensors };
        serde_json::to_writer(&mut self.output, &header).map_err(broken)?;
        self.output.write_all(b"\n").map_err(broken)?;
        fields.tensors.values().try_for_each(|tensor| self.output.write_all(&tensor.bytes)).map_err(broken)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, TensorFile), BackendError> {
        self.output.flush().map_err(broken)?;
        let mut line = String::new();
        self.input.read_line(&mut line).map_err(broken)?;
        let Header { body, settings, tensors } = serde_json::from_str(&line).map_err(broken)?;
        let mut fields = TensorFile { metadata: settings, ..no_fields() };
        for (key, dtype, shape, length) in tensors {
            let mut bytes = Vec::new();
            if self.input.by_ref().take(length).read_to_end(&mut bytes).map_err(broken)? as u64 != length {
                return Err(broken(io::ErrorKind::UnexpectedEof));
            }
            fields.tensors.insert(key, StoredTensor { dtype, shape, bytes: bytes.into() });
        }
        Ok((body, fields))
    }
}

pub(super) fn broken(cause: impl std::fmt::Display) -> BackendError {
    BackendError::Unavailable(format!(
        "Python gave no valid answer ({cause}); call this through layerdiff.check_op, from a package of the program's version"
    ))
}
