//! Allocations that make a stray access visible.

use std::cell::Cell;

use layerdiff_core::BackendError;

use crate::abi::POISON;

/// Bytes before and after each allocation.
const GUARD: usize = 256;
const ALIGNMENT: usize = 256;

/// Poisoned bytes between two poisoned guards.
pub struct Memory {
    cells: Vec<Cell<u8>>,
    start: usize,
    length: usize,
}

impl Memory {
    pub(crate) fn new(length: usize) -> Self {
        let cells = vec![Cell::new(POISON); GUARD + ALIGNMENT + length + GUARD];
        let base = cells.as_ptr().addr();
        Self { start: (base + GUARD).next_multiple_of(ALIGNMENT) - base, length, cells }
    }

    pub(crate) fn address(&self) -> u64 {
        (self.cells.as_ptr().expose_provenance() + self.start) as u64
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        self.cells[self.start..].iter().zip(bytes).for_each(|(cell, byte)| cell.set(*byte));
    }

    /// Copies the bytes out, unless a guard was written.
    pub(crate) fn read(&self, out: &mut [u8]) -> Result<(), BackendError> {
        let (before, rest) = self.cells.split_at(self.start);
        let (inside, after) = rest.split_at(self.length);
        if before.iter().chain(after).any(|cell| cell.get() != POISON) {
            return Err(BackendError::Kernel(format!("it wrote outside a buffer of {} bytes", self.length)));
        }
        out.iter_mut().zip(inside).for_each(|(byte, cell)| *byte = cell.get());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Memory;

    #[test]
    fn a_write_past_the_end_is_an_error() {
        let (memory, mut out) = (Memory::new(3), [0; 3]);
        memory.write(&[1, 2]);
        memory.read(&mut out).unwrap();
        assert_eq!(out, [1, 2, 0xFF]);
        memory.write(&[1, 2, 3, 4]);
        assert!(memory.read(&mut out).unwrap_err().to_string().contains("outside a buffer of 3 bytes"));
    }
}
