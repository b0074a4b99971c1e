//! Safetensors files as lists that a test can change.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// A tensor's key, type, shape and bytes.
pub type Tensor = (String, Dtype, Vec<usize>, Vec<u8>);

pub fn load(path: &str) -> Vec<Tensor> {
    let bytes = std::fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(key, view)| (key, view.dtype(), view.shape().to_vec(), view.data().to_vec())).collect()
}

pub fn save(path: &str, tensors: &[Tensor], engine: &str) {
    let views = tensors
        .iter()
        .map(|(key, dtype, shape, bytes)| (key, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    let metadata = [("engine".to_owned(), engine.to_owned())].into();
    safetensors::serialize_to_file(views, Some(metadata), path.as_ref()).unwrap();
}
