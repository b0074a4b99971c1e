//! Lets a kernel divide an integer by zero.
//!
//! A GPU gives an unspecified value and goes on, so a kernel that does not use the result is right. Arm does the same,
//! but x86 traps.

use std::ffi::c_void;

/// Steps over the `div` or `idiv` that trapped, and sets every bit of its results, as NVIDIA's GPUs do.
///
/// # Safety
///
/// `context` must be the one that a handler of `SIGFPE` was given.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub(super) unsafe fn skip_division(context: *mut c_void) -> bool {
    // SAFETY: the caller vouches for the context. Only bytes of the instruction that trapped are read.
    unsafe {
        let registers = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let code = std::ptr::with_exposed_provenance::<u8>(registers[libc::REG_RIP as usize] as usize);
        let (mut at, mut bits) = (0, 32);
        loop {
            match *code.add(at) {
                0x66 => bits = 16,
                0x48..=0x4F => bits = 64,
                // The other prefixes, which do not change the size of the operands.
                0x40..=0x47 | 0x26 | 0x2E | 0x36 | 0x3E | 0x64 | 0x65 | 0x67 => {}
                0xF6 | 0xF7 => break,
                _ => return false,
            }
            at += 1;
        }
        // The opcode is followed by a ModRM byte, perhaps an SIB byte, and perhaps a displacement.
        let (mode, operand) = (*code.add(at + 1) >> 6, *code.add(at + 1) & 7);
        let has_sib = mode != 3 && operand == 4;
        let base = if has_sib { *code.add(at + 2) & 7 } else { operand };
        let displacement = match (mode, base) {
            (0, 5) | (2, _) => 4,
            (1, _) => 1,
            _ => 0,
        };
        registers[libc::REG_RIP as usize] += (at + 2 + usize::from(has_sib) + displacement) as i64;
        // A division of bytes leaves both its results in AX.
        let results: &[_] =
            if *code.add(at) == 0xF6 { &[libc::REG_RAX] } else { &[libc::REG_RAX, libc::REG_RDX] };
        for &register in results {
            let old = registers[register as usize];
            registers[register as usize] = match (*code.add(at), bits) {
                (0xF6, _) | (_, 16) => old | 0xFFFF,
                (_, 32) => u32::MAX.into(),
                _ => -1,
            };
        }
        true
    }
}

/// # Safety
///
/// This does nothing.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
pub(super) unsafe fn skip_division(_context: *mut c_void) -> bool {
    false
}
