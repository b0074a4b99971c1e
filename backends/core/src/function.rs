//! Functions of numbers, as ops and graph files name them. `apply` is each one's definition.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use strum::{Display, EnumIter, EnumString, IntoEnumIterator, IntoStaticStr};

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
    /// Every function of this kind.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::iter()
    }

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
    /// Every function of this kind.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::iter()
    }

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

/// A function of any number of values. Its name is that of the variant, in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their sum over their number.
    Mean,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

impl Reduction {
    /// Every function of this kind.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::iter()
    }

    /// Its value for `values`. It is NaN if any of them is, or if there are none.
    pub fn apply(self, values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let (join, divisor) = match self {
            Self::Sum => (Binary::Add, 1),
            Self::Mean => (Binary::Add, values.len()),
            Self::Max => (Binary::Max, 1),
            Self::Min => (Binary::Min, 1),
        };
        values.reduce(|a, b| join.apply(a, b)).unwrap_or(f64::NAN) / divisor as f64
    }
}

/// Functions that apply in turn to one number, such as `add 1; div 8192; floor; log1p`.
///
/// Each is a [`Unary`], or a [`Binary`] with its second operand. The empty formula changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Formula(Arc<[FormulaStep]>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum FormulaStep {
    Unary(Unary),
    Binary(Binary, f64),
}

impl Formula {
    /// The most functions in a formula, which bounds the work that a damaged file can ask for.
    const MAX_STEPS: usize = 256;

    /// Its value at `x`.
    pub fn apply(&self, x: f64) -> f64 {
        self.0.iter().fold(x, |x, step| match *step {
            FormulaStep::Unary(function) => function.apply(x),
            FormulaStep::Binary(function, b) => function.apply(x, b),
        })
    }
}

impl FromStr for Formula {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let step = |text: &str| match Vec::from_iter(text.split_whitespace())[..] {
            [name] => name.parse().ok().map(FormulaStep::Unary),
            [name, b] => {
                Some(FormulaStep::Binary(name.parse().ok()?, b.parse().ok().filter(|b: &f64| b.is_finite())?))
            }
            _ => None,
        };
        let steps: Option<Arc<[_]>> = text.trim().split_terminator(';').map(step).collect();
        let steps = steps.ok_or("write functions with semicolons between them, such as `add 1; log`")?;
        if steps.len() <= Self::MAX_STEPS { Ok(Self(steps)) } else { Err("it has too many functions") }
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.0.iter().map(|step| match step {
            FormulaStep::Unary(function) => function.to_string(),
            FormulaStep::Binary(function, b) => format!("{function} {b}"),
        });
        f.write_str(&Vec::from_iter(steps).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::Formula;

    /// Llama 4 multiplies its queries by `log1p(floor((position + 1) / 8192)) · 0.1 + 1`.
    #[test]
    fn a_formula_applies_its_functions_in_turn_and_is_written_as_it_is_read() {
        let text = "add 1; div 8192; floor; log1p; mul 0.1; add 1";
        let formula: Formula = text.parse().unwrap();
        assert_eq!([8190.0, 8191.0].map(|x| formula.apply(x)), [1.0, 1.0 + 0.1 * std::f64::consts::LN_2]);
        assert_eq!(formula.to_string(), text);
        assert_eq!(" ".parse::<Formula>().unwrap().apply(7.0), 7.0);
    }

    #[test]
    fn a_damaged_formula_is_refused() {
        for text in ["add", "floor 2", "add 1 2", "add nan", "add 1;; floor", "cube", &"neg;".repeat(257)] {
            assert!(text.parse::<Formula>().is_err(), "{text}");
        }
    }
}
