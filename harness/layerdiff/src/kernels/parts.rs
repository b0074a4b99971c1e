//! The strings of a launch file that are more than an expression: arguments, buffers, and names with a case's values.

use layerdiff_core::Precision;
use layerdiff_gpu::runner::Scalar;

use super::expression::{Expression, Names, NoValue};
use super::syntax::{Token, Tokens};

/// The type of a number, as a launch file gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    /// `T`, which is the type of the case's activations.
    Activations,
    Fixed(Scalar),
}

impl Type {
    fn named(name: &str) -> Result<Self, String> {
        const KNOWN: &str = "T, f16, bf16, f32, f64, bool, i8 to i64 or u8 to u64";
        match name {
            "T" => Ok(Self::Activations),
            _ => name.parse().map(Self::Fixed).map_err(|_| format!("`{name}` is not a type; use {KNOWN}")),
        }
    }

    fn parse(tokens: &mut Tokens) -> Result<Self, String> {
        match tokens.next("a type")? {
            Token::Word(name) => Self::named(name),
            _ => Err("expected a type, such as f16".to_owned()),
        }
    }

    pub fn scalar(self, activations: Precision) -> Scalar {
        match (self, activations) {
            (Self::Fixed(scalar), _) => scalar,
            (_, Precision::F32) => Scalar::F32,
            (_, Precision::F16) => Scalar::F16,
            (_, Precision::Bf16) => Scalar::Bf16,
        }
    }
}

/// What one parameter of a kernel is given.
#[derive(Clone, Debug)]
pub(super) enum Given {
    /// `x` or `x: f16`.
    Tensor(String, Option<Type>),
    /// `u32: width`, or for an array or a struct `i32: width, tokens, f32: eps`. A type holds up to the next one.
    Numbers(Vec<(Type, Expression)>),
    /// `null`.
    Null,
}

impl Given {
    pub fn parse(tokens: &mut Tokens) -> Result<Self, String> {
        let mut current = match tokens.label().map(|label| (label, Type::named(label))) {
            Some((_, Ok(first))) => first,
            Some((name, Err(not_a_type))) => {
                let stored =
                    Type::parse(tokens).map_err(|problem| format!("{not_a_type}, or else {problem}"))?;
                return Ok(Self::Tensor(name.to_owned(), Some(stored)));
            }
            None => {
                return match Expression::parse(tokens)? {
                    Expression::Name(name) if name == "null" => Ok(Self::Null),
                    Expression::Name(name) => Ok(Self::Tensor(name, None)),
                    _ => Err("a number needs its type first, as in \"u32: width\"".to_owned()),
                };
            }
        };
        let mut numbers = vec![(current, Expression::parse(tokens)?)];
        while tokens.take(",") {
            current = tokens.label().map_or(Ok(current), Type::named)?;
            numbers.push((current, Expression::parse(tokens)?));
        }
        Ok(Self::Numbers(numbers))
    }
}

/// A buffer that is no operand of the op, such as `f16[t: tokens, j: keys] = j > start + t ? -inf : 0`.
#[derive(Clone, Debug)]
pub(super) struct Table {
    pub element: Type,
    /// The name of each axis's index, if it has one, and its length.
    pub axes: Vec<(Option<String>, Expression)>,
    /// Without one, the buffer starts as NaN, for one launch to write and the next to read.
    pub formula: Option<Expression>,
}

impl Table {
    pub fn parse(tokens: &mut Tokens) -> Result<Self, String> {
        let element = Type::parse(tokens)?;
        tokens.expect("[")?;
        let axes =
            tokens.list("]", |tokens| Ok((tokens.label().map(str::to_owned), Expression::parse(tokens)?)))?;
        let formula = tokens.take("=").then(|| Expression::parse(tokens)).transpose()?;
        Ok(Self { element, axes, formula })
    }

    /// The names in it, apart from its own indices.
    pub fn names(&self) -> Vec<&str> {
        let mut names = self.formula.as_ref().map_or(Vec::new(), Expression::names);
        names.retain(|name| self.axes.iter().all(|(index, _)| index.as_deref() != Some(name)));
        names.into_iter().chain(self.axes.iter().flat_map(|(_, length)| length.names())).collect()
    }
}

/// Text with expressions in braces, such as `sdpa_vector_{T}_{head_dim}`.
#[derive(Clone, Debug, Default)]
pub(super) struct Template(Vec<(String, Option<Expression>)>);

impl Template {
    pub fn parse(mut text: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        while let Some((plain, rest)) = text.split_once('{') {
            let (inside, rest) = rest.split_once('}').ok_or("a brace is not closed")?;
            parts.push((plain.to_owned(), Some(Tokens::whole(inside, Expression::parse)?)));
            text = rest;
        }
        parts.push((text.to_owned(), None));
        Ok(Self(parts))
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.iter().flat_map(|(_, expression)| expression).flat_map(Expression::names).collect()
    }

    pub fn text(&self, names: &dyn Names) -> Result<String, NoValue> {
        let part = |(plain, expression): &(String, Option<Expression>)| match expression {
            Some(expression) => Ok(format!("{plain}{}", expression.value(names)?)),
            None => Ok(plain.clone()),
        };
        self.0.iter().map(part).collect()
    }
}
