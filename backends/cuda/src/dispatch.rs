//! Checks a dispatch before it reaches a device, or the host that stands in for one.

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Argument, Dispatch, ParameterKind, Signature};

/// The largest launch that a kind of device takes.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The groups of a grid, on each axis.
    pub groups: [u32; 3],
    /// The threads of a group, on each axis.
    pub threads: [u32; 3],
    /// The threads of a group, in all.
    pub group_threads: u32,
    /// The bytes of shared memory that get their size at the launch, in all.
    pub shared_bytes: usize,
    /// Whether the last groups of a grid may be smaller than the others.
    pub has_partial_groups: bool,
}

impl Limits {
    /// CUDA's, with as much shared memory as an H100 gives a kernel that asks for it.
    pub const CUDA: Self = Self {
        groups: [(1 << 31) - 1, 65_535, 65_535],
        threads: [1024, 1024, 64],
        group_threads: 1024,
        shared_bytes: 227 << 10,
        has_partial_groups: false,
    };

    /// Refuses a dispatch that is empty or past these limits.
    pub fn check(&self, dispatch: &Dispatch) -> Result<(), BackendError> {
        let Dispatch { grid, threads, shared, .. } = dispatch;
        let refuse = |why: String| Err(BackendError::InvalidCall(why));
        if (0..3).any(|axis| !(1..=self.threads[axis]).contains(&threads[axis]))
            || threads.iter().map(|&size| u64::from(size)).product::<u64>() > self.group_threads.into()
        {
            return refuse(format!(
                "a group cannot have {threads:?} threads; it has from 1 to {} in all, and at most {:?}",
                self.group_threads, self.threads
            ));
        }
        if !self.has_partial_groups && (0..3).any(|axis| grid[axis] % u64::from(threads[axis]) != 0) {
            return refuse(format!("a grid of {grid:?} threads is no whole number of groups of {threads:?}"));
        }
        let groups = [0, 1, 2].map(|axis| grid[axis].div_ceil(threads[axis].into()));
        if (0..3).any(|axis| !(1..=self.groups[axis].into()).contains(&groups[axis]))
            || groups.into_iter().try_fold(1, u64::checked_mul).is_none()
        {
            return refuse(format!(
                "a grid cannot have {groups:?} groups; it has from 1 to {:?}",
                self.groups
            ));
        }
        let bytes = shared.iter().copied().fold(0, usize::saturating_add);
        if bytes > self.shared_bytes {
            return refuse(format!(
                "a group cannot have {bytes} bytes of shared memory, only {}",
                self.shared_bytes
            ));
        }
        Ok(())
    }
}

/// Refuses arguments that a kernel with this signature cannot be called with. `None` is a kernel that does not exist.
pub fn check_arguments(
    dispatch: &Dispatch,
    signature: Option<&Signature>,
    buffers: &[Vec<u8>],
) -> Result<(), BackendError> {
    let refuse = |why: String| Err(BackendError::InvalidCall(why));
    let Some(signature) = signature else {
        return refuse(format!("no function {} was compiled", dispatch.function));
    };
    let (given, taken) = (dispatch.arguments.len(), signature.parameters.len());
    if given != taken {
        return refuse(format!("the kernel takes {taken} arguments, not {given}"));
    }
    let blocks = dispatch.shared.len();
    if signature.shared.map_or(blocks > 1, |taken| blocks != taken) {
        let taken = signature.shared.unwrap_or(1);
        return refuse(format!("the kernel takes {taken} blocks of shared memory, not {blocks}"));
    }
    let misfit = dispatch.arguments.iter().zip(&signature.parameters).position(
        |(argument, parameter)| !match (argument, &parameter.kind) {
            (Argument::Buffer { index, offset, .. }, ParameterKind::Pointer { .. }) => {
                buffers.get(*index).is_some_and(|buffer| *offset <= buffer.len())
            }
            (Argument::Null, ParameterKind::Pointer { .. }) => true,
            (Argument::Bytes(value), ParameterKind::Value { bytes, .. }) => value.len() == *bytes,
            _ => false,
        },
    );
    misfit.map_or(Ok(()), |index| refuse(format!("argument {} does not fit its parameter", index + 1)))
}
