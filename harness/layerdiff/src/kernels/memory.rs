//! The buffers of a run, with guards that show what a kernel touches besides its operands.

use std::ops::Range;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Argument, Scalar};
use layerdiff_report::wording::count;

use crate::case::{CHANGES_INPUT, WRITES_OUTSIDE};

/// Repeated, this is NaN in every type of float, so reading it spoils a result.
pub(super) const NAN_BYTE: u8 = 0xFF;
/// Surrounds what a kernel writes. It is no NaN, which a stray write may well be.
const SENTINEL_BYTE: u8 = 0xC6;
/// The guard before a tensor, which keeps it as aligned as any device asks.
const BYTES_BEFORE: usize = 256;
/// The guard after a tensor, which has room for the rest of a group of 1,024 threads.
const BYTES_AFTER: usize = 16 << 10;

/// Where the `[rows, heads, head_dim]` values of a tensor lie, counted in values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrangement {
    pub rows: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub offset: usize,
    /// From one row to the next.
    pub stride: usize,
    /// From one head to the next.
    pub head_stride: usize,
}

impl Arrangement {
    /// That of `length` values with no gaps.
    pub fn flat(length: usize) -> Self {
        Self { rows: 1, heads: 1, head_dim: length, offset: 0, stride: length, head_stride: length }
    }

    /// The bytes of each head of each row, in that order, if a value takes `size`.
    fn runs(self, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (0..self.rows * self.heads).map(move |index| {
            let first =
                self.offset + index / self.heads * self.stride + index % self.heads * self.head_stride;
            BYTES_BEFORE + first * size..BYTES_BEFORE + (first + self.head_dim) * size
        })
    }
}

/// A tensor in one of the buffers.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    pub name: String,
    pub element: Scalar,
    /// Whether it is a packed weight, which a kernel may read in units of its own.
    pub is_packed: bool,
    pub is_written: bool,
    pub arrangement: Arrangement,
}

/// The buffers of one run on a device.
pub(super) struct Memory {
    /// Fills what a kernel must not read.
    padding: u8,
    pub buffers: Vec<Vec<u8>>,
    pub tensors: Vec<Placed>,
}

impl Memory {
    pub fn new(padding: u8) -> Self {
        Self { padding, buffers: Vec::new(), tensors: Vec::new() }
    }

    /// Puts a tensor in a buffer of its own, and gives the index of that. `bytes` has its rows with no gaps.
    pub fn add(&mut self, tensor: Placed, bytes: &[u8]) -> usize {
        let runs = || tensor.arrangement.runs(tensor.element.bytes());
        let length = runs().next_back().map_or(BYTES_BEFORE, |last| last.end) + BYTES_AFTER;
        let guard = if tensor.is_written { SENTINEL_BYTE } else { self.padding };
        let (mut buffer, mut rest) = (vec![guard; length.next_multiple_of(16)], bytes);
        for run in runs() {
            let own;
            (own, rest) = rest.split_at(run.len());
            buffer[run].copy_from_slice(own);
        }
        self.buffers.push(buffer);
        self.tensors.push(tensor);
        self.buffers.len() - 1
    }

    /// What a kernel is given for the tensor in a buffer.
    pub fn argument(&self, index: usize) -> Argument {
        let Placed { element, arrangement, .. } = &self.tensors[index];
        let end = arrangement.runs(element.bytes()).next_back().map_or(BYTES_BEFORE, |last| last.end);
        Argument::Buffer { index, offset: BYTES_BEFORE, bytes: end - BYTES_BEFORE }
    }

    /// The rows of the tensor in a buffer, with no gaps.
    pub fn read(&self, index: usize) -> Vec<u8> {
        let Placed { element, arrangement, .. } = &self.tensors[index];
        Vec::from_iter(arrangement.runs(element.bytes()).map(|run| &self.buffers[index][run])).concat()
    }

    /// Calls `work` on the buffers, and says if it changed an input or a guard.
    pub fn run(
        &mut self,
        work: impl FnOnce(&mut [Vec<u8>]) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        let mut before = self.buffers.clone();
        work(&mut self.buffers)?;
        for ((tensor, before), after) in self.tensors.iter().zip(&mut before).zip(&self.buffers) {
            let size = tensor.element.bytes();
            for run in tensor.arrangement.runs(size).filter(|_| tensor.is_written) {
                before[run.clone()].copy_from_slice(&after[run]);
            }
            if before != after {
                let first = before.iter().zip(after).position(|(a, b)| a != b).unwrap_or_default();
                return Err(tensor.fault(first));
            }
        }
        Ok(())
    }
}

impl Placed {
    /// The fault of having changed this byte of the buffer.
    fn fault(&self, byte: usize) -> BackendError {
        let (name, size) = (&self.name, self.element.bytes());
        let runs = Vec::from_iter(self.arrangement.runs(size));
        if runs.iter().any(|run| run.contains(&byte)) {
            let detail = format!("value {} of `{name}` changed", (byte - BYTES_BEFORE) / size);
            let (id, text) = CHANGES_INPUT;
            return BackendError::Faulted { id, text, detail };
        }
        let place =
            match runs.iter().enumerate().filter(|(_, run)| run.end <= byte).max_by_key(|(_, run)| run.end) {
                Some((index, run)) => {
                    let row = index / self.arrangement.heads;
                    format!("{} past the end of row {row}", count((byte - run.end) / size + 1, "value"))
                }
                None => "before the first row".to_owned(),
            };
        let (id, text) = WRITES_OUTSIDE;
        BackendError::Faulted { id, text, detail: format!("its first stray write is {place} of `{name}`") }
    }
}
