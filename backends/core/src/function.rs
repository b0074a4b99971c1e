//! Functions of one or two numbers, as ops and graph files name them. `apply` is each one's definition.

use strum::{Display, EnumIter, EnumString, IntoStaticStr};

/// A function of one number. Its name is that of the variant, in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Unary {
    /// `−x`.
    Neg,
    /// `|x|`.
    Abs,
    /// `x²`.
    Square,
    /// `√x`.
    Sqrt,
    /// `1 / √x`.
    Rsqrt,
    /// `1 / x`.
    Reciprocal,
    /// `eˣ`.
    Exp,
    /// `eˣ − 1`.
    Expm1,
    /// The natural logarithm.
    Log,
    /// `log(1 + x)`.
    Log1p,
    /// The hyperbolic tangent.
    Tanh,
    /// The sine, of radians.
    Sin,
    /// The cosine, of radians.
    Cos,
    /// The error function.
    Erf,
    /// `max(x, 0)`.
    Relu,
    /// `log(1 + eˣ)`.
    Softplus,
    /// The largest whole number that is not above `x`.
    Floor,
    /// −1, 0 or 1.
    Sign,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
}

impl Unary {
    /// Its value at `x`. NaN gives NaN.
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Square => x * x,
            Self::Sqrt => x.sqrt(),
            Self::Rsqrt => x.sqrt().recip(),
            Self::Reciprocal => x.recip(),
            Self::Exp => x.exp(),
            Self::Expm1 => x.exp_m1(),
            Self::Log => x.ln(),
            Self::Log1p => x.ln_1p(),
            Self::Tanh => x.tanh(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Erf => libm::erf(x),
            Self::Relu => Binary::Max.apply(x, 0.0),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Floor => x.floor(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Sigmoid => (1.0 + (-x).exp()).recip(),
        }
    }
}

/// A function of two numbers, `a` and `b`. Its name is that of the variant, in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a − b`.
    Sub,
    /// `a · b`.
    Mul,
    /// `a / b`.
    Div,
    /// The smaller one, or NaN if either is NaN.
    Min,
    /// The larger one, or NaN if either is NaN.
    Max,
    /// `a` to the power of `b`. A negative `a` needs a whole `b`.
    Pow,
    /// 1 if `a > b`, and otherwise 0.
    Greater,
    /// 1 if `a ≥ b`, and otherwise 0.
    GreaterEqual,
    /// 1 if `a = b`, and otherwise 0.
    Equal,
}

impl Binary {
    /// Its value at `a` and `b`.
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Min | Self::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Pow => a.powf(b),
            Self::Greater => f64::from(a > b),
            Self::GreaterEqual => f64::from(a >= b),
            Self::Equal => f64::from(a == b),
        }
    }
}
