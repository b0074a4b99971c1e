//! The cpu backend with some ops taken away or made wrong.

use layerdiff::{Backend, BackendError, Call, Cpu, Description, Op, Precision, ViewMut};

#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Run,
    Refuse,
    /// Moves one element of the token at position 7 by 1% of its row's RMS.
    Nudge,
}

/// The function is asked about each op, in graph order.
pub struct Altered<F>(pub F);

impl<F: FnMut(&Op) -> Treatment> Backend for Altered<F> {
    type Buffer = Vec<f32>;
    type Kernel = (<Cpu as Backend>::Kernel, Treatment);

    fn describe(&self) -> Description {
        Description { name: "altered".to_owned(), ..Cpu.describe() }
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        match self.0(op) {
            Treatment::Refuse => Err(BackendError::Unsupported),
            treatment => Ok((Cpu.prepare(op, precision)?, treatment)),
        }
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Vec<f32>, BackendError> {
        Cpu.upload(values, precision)
    }

    fn run(
        &mut self,
        (kernel, treatment): &Self::Kernel,
        call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        let (buffer, layout) = (call.output.buffer, call.output.layout);
        let nudged = (call.start..).take(layout.rows).position(|position| position == 7);
        Cpu.run(kernel, Call { output: ViewMut { buffer, layout }, ..call })?;
        if let (Treatment::Nudge, Some(row)) = (treatment, nudged) {
            let row = &mut buffer[layout.offset + row * layout.stride..][..layout.columns];
            let rms = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32).sqrt();
            // Far from the first values, which a snapshot prints.
            row[layout.columns * 2 / 3] += 0.01 * rms;
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Cpu.download(buffer)
    }
}
