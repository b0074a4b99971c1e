//! A number that was fitted to an engine's output, and how it is printed.

use std::fmt;

use layerdiff_report::wording::number;

/// A fitted number and its standard error. It prints with only the digits that the data determine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fitted {
    pub value: f64,
    pub error: f64,
}

impl Fitted {
    /// The errors come from scales, which are wider than standard deviations, so few of them are enough.
    const STANDARD_ERRORS: f64 = 3.0;

    /// One that is off by at most `margin`.
    pub fn within(value: f64, margin: f64) -> Self {
        Self { value, error: margin / Self::STANDARD_ERRORS }
    }

    /// The most that it may be off.
    pub fn margin(self) -> f64 {
        Self::STANDARD_ERRORS * self.error
    }

    /// Whether it may be `value`.
    pub fn may_be(self, value: f64) -> bool {
        (self.value - value).abs() <= self.margin() + 1e-7 * value.abs()
    }

    /// The number with the fewest digits that it may be.
    pub fn rounded(self) -> f64 {
        let mut candidates = [0.0].into_iter().chain((1..8).map(|digits| with_digits(self.value, digits)));
        candidates.find(|&value| self.may_be(value)).unwrap_or(self.value)
    }
}

impl fmt::Display for Fitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_rough = self.margin() > 0.05 * self.value.abs() && self.rounded() != 0.0;
        write!(f, "{}{}", if is_rough { "about " } else { "" }, number(self.rounded()))
    }
}

/// `value`, rounded to this many significant `digits`.
pub(crate) fn with_digits(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

/// A measured number, to three digits.
pub(crate) fn roughly(value: f64) -> String {
    let is_near_one = (value - 1.0).abs() < 0.1;
    number(with_digits(value, if is_near_one { 5 } else { 3 }))
}

#[cfg(test)]
mod tests {
    use super::Fitted;

    #[test]
    fn a_number_keeps_the_digits_that_its_error_allows() {
        assert_eq!(Fitted { value: 1.9987, error: 1e-3 }.to_string(), "2");
        assert_eq!(Fitted { value: 1.9987, error: 1e-5 }.to_string(), "1.9987");
        assert_eq!(Fitted::within(2.2, 0.5).to_string(), "about 2");
    }
}
