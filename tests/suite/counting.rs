//! A GPU backend that computes nothing, and notes what it asks of its driver.

use std::cell::RefCell;

use layerdiff::{BackendError, Description};
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// Of so many bytes.
    Store(usize),
    Reserve,
    /// It reads zeros.
    Fetch,
    Launch(Routine),
}

pub struct Counting<'a>(&'a RefCell<Vec<Request>>);

pub fn backend(requests: &RefCell<Vec<Request>>) -> GpuBackend<Counting<'_>> {
    GpuBackend::new(Counting(requests), Description { name: "counting".into(), device: "none".into() }, false)
}

impl Counting<'_> {
    fn note(&self, request: Request) -> Result<(), BackendError> {
        self.0.borrow_mut().push(request);
        Ok(())
    }
}

// SAFETY: it runs no kernel, so nothing touches its buffers.
unsafe impl Driver for Counting<'_> {
    type Memory = ();
    type Function = Routine;

    fn store(&mut self, bytes: &[u8]) -> Result<(), BackendError> {
        self.note(Request::Store(bytes.len()))
    }

    fn reserve(&mut self, _: usize) -> Result<(), BackendError> {
        self.note(Request::Reserve)
    }

    fn fetch(&mut self, (): &(), _: &mut [u8]) -> Result<(), BackendError> {
        self.note(Request::Fetch)
    }

    fn compile(&mut self, routine: Routine) -> Result<Routine, BackendError> {
        Ok(routine)
    }

    unsafe fn launch(&mut self, routine: &Routine, _: Launch<()>) -> Result<(), BackendError> {
        self.note(Request::Launch(*routine))
    }
}
