//! What every backend shares: the [`Backend`] trait, ops as data, precisions and weight formats.

mod attention;
mod backend;
mod factors;
mod field;
mod function;
mod fused;
mod general_rope;
mod op;
mod precision;
mod recurrent;
mod rope;
mod rounding;
mod router;
mod schedule;
mod segment;
mod timeline;
mod weight;

pub use attention::{Attention, ChooseKeys, GeneralAttention};
pub use backend::{Backend, BackendError, Call, Description, Layout, View, ViewMut};
pub use bytes::Bytes;
pub use factors::{Factors, expert_index};
pub use field::{Field, FieldSource};
pub use function::{Binary, Formula, Reduction, Unary};
pub use fused::{Fused, Stage};
pub use general_rope::{Frequencies, GeneralRope, LongFactors};
pub use op::*;
pub use precision::Precision;
pub use recurrent::{Conv, DeltaRule, GatedDelta, SelectiveScan};
pub use rope::{Rope, RopeScaling};
pub use rounding::{Allow, Rounding, UnknownRounding};
pub use router::{ChooseExperts, ExpertScore, ExpertWeights};
pub use schedule::{Append, Place, RowOptions, Schedule, ScheduleBuilder, Step};
pub use segment::{PAGE, Segment};
pub use timeline::{Row, Timeline};
pub use weight::{
    Affine, Bnb4, Encoding, FloatMode, Fp8, Ggml, GgmlType, IntegerLayout, Integers, Microscaled,
    NestedScales, Nvfp4, Weight, WeightError,
};
