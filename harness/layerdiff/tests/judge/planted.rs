//! The cpu backend with one wrong kernel.

use layerdiff::{Backend, BackendError, Call, Cpu, Description, Op, Precision, Segment, View, ViewMut};

/// One call of a kernel, which a bug may change before, during or after the right computation.
pub struct Launch<'a> {
    pub op: Op,
    pub precision: Precision,
    pub tokens: &'a [u32],
    pub start: usize,
    pub segments: Vec<Segment>,
    /// Whole buffers, and where the rows lie in them.
    pub inputs: Vec<(&'a mut Vec<f32>, layerdiff::Layout)>,
    pub state: Vec<&'a mut Vec<f32>>,
    pub output: (&'a mut Vec<f32>, layerdiff::Layout),
    /// Earlier calls of this backend.
    pub calls: usize,
}

impl Launch<'_> {
    /// Computes the op rightly, from a copy of the inputs in which `change` has been made to each value.
    pub fn run_on(&mut self, change: impl Fn(usize, (usize, usize), f32) -> f32) {
        let mut copies = Vec::from_iter(self.inputs.iter().map(|(buffer, at)| ((*buffer).clone(), *at)));
        for (input, (buffer, at)) in copies.iter_mut().enumerate() {
            for (place, index) in elements(*at) {
                buffer[index] = change(input, place, buffer[index]);
            }
        }
        let call = Call {
            segments: &self.segments,
            tokens: self.tokens,
            start: self.start,
            inputs: copies.iter().map(|(buffer, layout)| View { buffer, layout: *layout }).collect(),
            state: self.state.iter_mut().map(|buffer| &mut **buffer).collect(),
            output: ViewMut { buffer: self.output.0, layout: self.output.1 },
        };
        let kernel = Cpu.prepare(&self.op, self.precision).unwrap();
        Cpu.run(&kernel, call).unwrap();
    }

    pub fn run(&mut self) {
        self.run_on(|_, _, x| x);
    }

    /// Computes the op rightly, and then makes `change` to each result.
    pub fn run_and(&mut self, change: impl Fn(&Self, (usize, usize), f32) -> f32) {
        self.run();
        for (place, index) in elements(self.output.1) {
            self.output.0[index] = self.precision.round(change(self, place, self.output.0[index]));
        }
    }

    /// A row of an input.
    pub fn row(&self, input: usize, row: usize) -> &[f32] {
        let (buffer, at) = &self.inputs[input];
        &buffer[at.offset + row * at.stride..][..at.columns]
    }

    pub fn columns(&self) -> usize {
        self.inputs[0].1.columns
    }
}

fn elements(at: layerdiff::Layout) -> impl Iterator<Item = ((usize, usize), usize)> {
    (0..at.rows).flat_map(move |row| {
        (0..at.columns).map(move |column| ((row, column), at.offset + row * at.stride + column))
    })
}

pub type Bug = fn(&mut Launch);

pub struct Planted {
    bug: Bug,
    calls: usize,
    takes_segments: bool,
}

pub fn planted(bug: Bug) -> Planted {
    Planted { bug, calls: 0, takes_segments: false }
}

/// As `planted`, for a kernel that takes several sequences and a paged cache.
pub fn planted_in_batches(bug: Bug) -> Planted {
    Planted { takes_segments: true, ..planted(bug) }
}

impl Backend for Planted {
    /// A cell, so that a bug can write to an input.
    type Buffer = std::cell::RefCell<Vec<f32>>;
    type Kernel = (Op, Precision);

    fn describe(&self) -> Description {
        Description { name: "planted".to_owned(), ..Cpu.describe() }
    }

    fn takes_segments(&self) -> bool {
        self.takes_segments
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Ok((op.clone(), precision))
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Self::Buffer, BackendError> {
        Ok(values.to_vec().into())
    }

    fn run(
        &mut self,
        (op, precision): &Self::Kernel,
        call: Call<'_, Self::Buffer>,
    ) -> Result<(), BackendError> {
        let mut inputs =
            Vec::from_iter(call.inputs.iter().map(|view| (view.buffer.borrow_mut(), view.layout)));
        (self.bug)(&mut Launch {
            op: op.clone(),
            precision: *precision,
            tokens: call.tokens,
            start: call.start,
            segments: call.segments.to_vec(),
            inputs: inputs.iter_mut().map(|(buffer, layout)| (&mut **buffer, *layout)).collect(),
            state: call.state.into_iter().map(|buffer| buffer.get_mut()).collect(),
            output: (call.output.buffer.get_mut(), call.output.layout),
            calls: self.calls,
        });
        self.calls += 1;
        Ok(())
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.borrow().clone())
    }
}
