//! A weight matrix of an op, as rows of the checkpoint's tensors.

use std::sync::Arc;

use layerdiff_core::Weight;
use serde_json::Value;

use super::indices;
use super::json::{self, Budget, Object, Parsed};
use super::tensors::Tensors;

/// Stands for an expert's index in the name of a tensor.
pub const EXPERT: &str = "{}";
/// What a matrix takes of the [`Budget`], so that a file can name two million of them.
const COST: usize = 64;

/// A matrix as the file describes it. As a template, it describes that of every expert.
pub enum Matrix<'a> {
    Stored {
        tensor: &'a str,
        shape: Vec<usize>,
        index: Option<usize>,
        is_transposed: bool,
        rows: Option<Arc<[usize]>>,
    },
    Joined(Vec<Self>),
}

impl<'a> Matrix<'a> {
    pub fn read(value: &'a Value, budget: &Budget, depth: usize) -> Parsed<Self> {
        let (object, depth) = (Object::new(value)?, json::deeper(depth)?);
        let parts = |value| json::list(value, |part| Self::read(part, budget, depth));
        let matrix = match object.optional("join", parts)? {
            Some(parts) => Self::Joined(parts),
            None => Self::Stored {
                tensor: object.required("tensor", json::text)?,
                shape: object.required("shape", json::shape)?,
                index: object.optional("index", json::whole)?,
                is_transposed: object.optional("transposed", json::flag)?.unwrap_or_default(),
                rows: object.optional("rows", |value| indices::read(value, budget))?.map(Arc::from),
            },
        };
        object.finish().map(|()| matrix)
    }

    /// The matrix, still mapped and packed. For a template, it is that of one `expert`.
    pub fn load(&self, expert: Option<usize>, tensors: &mut Tensors, budget: &Budget) -> Parsed<Weight> {
        budget.spend(COST)?;
        let (tensor, shape, index, is_transposed, rows) = match self {
            Self::Stored { tensor, shape, index, is_transposed, rows } => {
                (tensor, shape, index, is_transposed, rows)
            }
            Self::Joined(parts) => {
                let parts: Vec<_> =
                    parts.iter().map(|part| part.load(expert, tensors, budget)).collect::<Parsed<_>>()?;
                budget.spend(parts.iter().map(Weight::rows).sum::<usize>() / COST)?;
                return Weight::joined(&parts).map_err(|_| "join: it needs matrices of one width".to_owned());
            }
        };
        let (name, index) = match expert {
            Some(expert) if tensor.contains(EXPERT) => (tensor.replace(EXPERT, &expert.to_string()), *index),
            _ => (tensor.to_string(), index.or(expert.filter(|_| shape.len() == 3))),
        };
        let index = match (&shape[..], index) {
            ([_, _], None) => 0,
            (&[count, _, _], Some(index)) if index < count => index,
            (&[count, _, _], Some(index)) => {
                return Err(format!("{name} is a stack of {count}, with no matrix {index}"));
            }
            _ => return Err(format!("{name} needs a shape of two axes, or three axes and an index")),
        };
        let matrix = tensors.matrices(&name, shape, *is_transposed)?[index].clone();
        let Some(rows) = rows else { return Ok(matrix) };
        budget.spend(rows.len() / COST)?;
        matrix
            .picked(rows)
            .map_err(|_| format!("rows: they must be some of the {} rows of {name}", matrix.rows()))
    }
}
