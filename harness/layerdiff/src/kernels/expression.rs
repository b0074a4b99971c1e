//! The arithmetic in a launch file, such as `min(1024, ceil(width / 128) * 32)`.

use std::fmt;

use super::syntax::{Token, Tokens};

/// What an expression gives. A condition gives 0 or 1.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Number(f64),
    Text(String),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

/// Why an expression has no value.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum NoValue {
    /// It depends on the step, which is not known yet.
    Pending,
    /// The text says what is wrong with it.
    Invalid(String),
}

/// What the names in an expression stand for.
pub(super) trait Names {
    fn value(&self, name: &str) -> Result<Value, NoValue>;

    fn element(&self, tensor: &str, index: &[f64]) -> Result<f64, NoValue>;
}

/// A parsed expression.
#[derive(Clone, Debug)]
pub(super) enum Expression {
    Constant(Value),
    Name(String),
    Element(String, Vec<Self>),
    /// A function or an operator on one or two numbers.
    Apply(Function, Vec<Self>),
    /// `value in [choices]`, which is also how `==` is held.
    Among(Box<Self>, Vec<Self>),
    /// `condition ? a : b`, which is also how `&&` and `||` are held. Only the chosen side is evaluated.
    Choice(Box<[Self; 3]>),
}

type Function = fn(f64, f64) -> f64;

/// Each function's name and its number of arguments.
const FUNCTIONS: [(&str, usize, Function); 14] = [
    ("abs", 1, |x, _| x.abs()),
    ("ceil", 1, |x, _| x.ceil()),
    ("floor", 1, |x, _| x.floor()),
    ("sqrt", 1, |x, _| x.sqrt()),
    ("exp", 1, |x, _| x.exp()),
    ("log", 1, |x, _| x.ln()),
    ("log2", 1, |x, _| x.log2()),
    ("cos", 1, |x, _| x.cos()),
    ("sin", 1, |x, _| x.sin()),
    ("next_power_of_two", 1, |x, _| x.max(1.0).log2().ceil().exp2()),
    ("min", 2, f64::min),
    ("max", 2, f64::max),
    ("pow", 2, f64::powf),
    ("round_up", 2, |x, step| (x / step).ceil() * step),
];

/// The operators between two operands, from those that bind least.
const LEVELS: [&[&str]; 6] =
    [&["||"], &["&&"], &["==", "!=", "in"], &["<=", ">=", "<", ">"], &["+", "-"], &["*", "/", "%"]];
const NOT: Function = |x, _| f64::from(x == 0.0);

impl Expression {
    /// Parses as much of `tokens` as one expression takes.
    pub fn parse(tokens: &mut Tokens) -> Result<Self, String> {
        let first = Self::parse_level(tokens, 0)?;
        if !tokens.take("?") {
            return Ok(first);
        }
        let then = Self::parse(tokens)?;
        tokens.expect(":")?;
        Ok(Self::Choice([first, then, Self::parse(tokens)?].into()))
    }

    fn parse_level(tokens: &mut Tokens, level: usize) -> Result<Self, String> {
        let Some(operators) = LEVELS.get(level) else { return tokens.nested(Self::parse_operand) };
        let mut left = Self::parse_level(tokens, level + 1)?;
        while let Some(&operator) = operators.iter().find(|operator| tokens.take(operator)) {
            left = if operator == "in" {
                tokens.expect("[")?;
                Self::Among(left.into(), tokens.list("]", Self::parse)?)
            } else {
                Self::binary(operator, left, Self::parse_level(tokens, level + 1)?)
            };
        }
        Ok(left)
    }

    fn binary(operator: &str, left: Self, right: Self) -> Self {
        let flag = |number| Self::Constant(Value::Number(number));
        let truth = |operand| Self::Apply(|x, _| f64::from(x != 0.0), vec![operand]);
        let function: Function = match operator {
            "||" => return Self::Choice([left, flag(1.0), truth(right)].into()),
            "&&" => return Self::Choice([left, truth(right), flag(0.0)].into()),
            "==" => return Self::Among(left.into(), vec![right]),
            "!=" => return Self::Apply(NOT, vec![Self::binary("==", left, right)]),
            "<=" => |a, b| f64::from(a <= b),
            ">=" => |a, b| f64::from(a >= b),
            "<" => |a, b| f64::from(a < b),
            ">" => |a, b| f64::from(a > b),
            "+" => |a, b| a + b,
            "-" => |a, b| a - b,
            "*" => |a, b| a * b,
            "/" => |a, b| a / b,
            _ => |a, b| a % b,
        };
        Self::Apply(function, vec![left, right])
    }

    fn parse_operand(tokens: &mut Tokens) -> Result<Self, String> {
        let number = |number| Self::Constant(Value::Number(number));
        Ok(match tokens.next("a number or a name")? {
            Token::Number(value) => number(value),
            Token::Text(text) => Self::Constant(Value::Text(text.to_owned())),
            Token::Word("true") => number(1.0),
            Token::Word("false") => number(0.0),
            Token::Word("inf") => number(f64::INFINITY),
            Token::Word(name) if tokens.take("(") => Self::call(name, tokens.list(")", Self::parse)?)?,
            Token::Word(name) if tokens.take("[") => {
                Self::Element(name.to_owned(), tokens.list("]", Self::parse)?)
            }
            Token::Word(name) => Self::Name(name.to_owned()),
            Token::Symbol("-") => Self::Apply(|x, _| -x, vec![tokens.nested(Self::parse_operand)?]),
            Token::Symbol("!") => Self::Apply(NOT, vec![tokens.nested(Self::parse_operand)?]),
            Token::Symbol("(") => Self::parse(tokens).and_then(|inner| tokens.expect(")").map(|()| inner))?,
            Token::Symbol(other) => return Err(format!("expected a number or a name, and not `{other}`")),
        })
    }

    fn call(name: &str, arguments: Vec<Self>) -> Result<Self, String> {
        match FUNCTIONS.iter().find(|(known, ..)| *known == name) {
            Some(&(_, count, function)) if count == arguments.len() => Ok(Self::Apply(function, arguments)),
            Some((_, count, _)) => {
                Err(format!("`{name}` takes {}", layerdiff_report::wording::count(*count, "argument")))
            }
            None => Err(format!(
                "there is no function `{name}`; use {}",
                FUNCTIONS.map(|(name, ..)| name).join(", ")
            )),
        }
    }

    /// Every name in it, of a value or of a tensor.
    pub fn names(&self) -> Vec<&str> {
        let (own, parts) = match self {
            Self::Constant(_) => (Vec::new(), &[][..]),
            Self::Name(name) => (vec![name.as_str()], &[][..]),
            Self::Element(name, index) => (vec![name.as_str()], &index[..]),
            Self::Apply(_, operands) => (Vec::new(), &operands[..]),
            Self::Among(value, choices) => (value.names(), &choices[..]),
            Self::Choice(parts) => (Vec::new(), &parts[..]),
        };
        own.into_iter().chain(parts.iter().flat_map(Self::names)).collect()
    }

    pub fn value(&self, names: &dyn Names) -> Result<Value, NoValue> {
        Ok(Value::Number(match self {
            Self::Constant(value) => return Ok(value.clone()),
            Self::Name(name) => return names.value(name),
            Self::Element(tensor, index) => names.element(
                tensor,
                &index.iter().map(|each| each.number(names)).collect::<Result<Vec<_>, _>>()?,
            )?,
            Self::Apply(function, operands) => function(
                operands[0].number(names)?,
                operands.get(1).map_or(Ok(0.0), |second| second.number(names))?,
            ),
            Self::Among(value, choices) => {
                let (value, mut is_among) = (value.value(names)?, false);
                for choice in choices {
                    is_among |= match (&value, choice.value(names)?) {
                        (Value::Number(number), Value::Text(text)) => return Err(mixed(text, *number)),
                        (Value::Text(text), Value::Number(number)) => return Err(mixed(text, number)),
                        (_, choice) => choice == value,
                    };
                }
                f64::from(is_among)
            }
            Self::Choice(parts) => {
                let [condition, then, otherwise] = &**parts;
                return match condition.number(names) {
                    // The step does not matter if both sides agree, as in `tokens == 1 && false`.
                    Err(NoValue::Pending) => match (then.value(names), otherwise.value(names)) {
                        (Ok(a), Ok(b)) if a == b => Ok(a),
                        _ => Err(NoValue::Pending),
                    },
                    condition => if condition? != 0.0 { then } else { otherwise }.value(names),
                };
            }
        }))
    }

    pub fn number(&self, names: &dyn Names) -> Result<f64, NoValue> {
        match self.value(names)? {
            Value::Number(number) => Ok(number),
            Value::Text(text) => Err(NoValue::Invalid(format!("expected a number, and not '{text}'"))),
        }
    }
}

fn mixed(text: impl fmt::Display, number: f64) -> NoValue {
    NoValue::Invalid(format!("the text '{text}' cannot be compared with the number {number}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Known;

    impl Names for Known {
        fn value(&self, name: &str) -> Result<Value, NoValue> {
            match name {
                "x.width" => Ok(Value::Number(300.0)),
                "kind" => Ok(Value::Text("yarn".into())),
                _ => Err(NoValue::Pending),
            }
        }

        fn element(&self, _: &str, index: &[f64]) -> Result<f64, NoValue> {
            Ok(10.0 * index[0] + index[1])
        }
    }

    fn number(text: &str) -> Result<f64, NoValue> {
        Tokens::whole(text, Expression::parse).map_err(NoValue::Invalid)?.number(&Known)
    }

    #[test]
    fn operators_bind_as_in_c_and_division_is_exact() {
        for (text, expected) in [
            ("1 + 2 * 3 - -4", 11.0),
            ("10 - 3 - 2", 5.0),
            ("7 / 2 + 7 % 4", 6.5),
            ("min(1024, ceil(x.width / 128) * 32)", 96.0),
            ("round_up(33, 32) + next_power_of_two(x.width) + next_power_of_two(64)", 640.0),
            ("1 < 2 == 1 && 0 || 5", 1.0),
            ("0 ? 1 : 0 ? 2 : 3", 3.0),
            ("x.width in [64, 300] && kind != 'linear' && !(kind in ['a'])", 1.0),
            ("table[2, 1 + 2] * 1e-1 + .5", 23.0 * 0.1 + 0.5),
        ] {
            assert_eq!(number(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_condition_that_no_step_can_meet_is_false_before_the_step() {
        assert_eq!(number("tokens == 1 && x.width % 8 == 0"), Ok(0.0));
        assert_eq!(number("tokens == 1 && x.width % 4 == 0"), Err(NoValue::Pending));
        assert_eq!(number("tokens == 1 || x.width % 8 == 0"), Err(NoValue::Pending));
    }

    #[test]
    fn bad_text_is_an_error_however_deep() {
        let (deep, long) = ("(".repeat(200), "1+".repeat(5000) + "1");
        for text in
            ["", "1 +", "2 3", "min(1)", "tan(1)", "kind + 1", "kind == 1", "'open", "1 $ 2", &deep, &long]
        {
            assert!(matches!(number(text), Err(NoValue::Invalid(_))), "{text}");
        }
    }
}
