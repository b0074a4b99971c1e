//! The relative errors of a tensor's tokens, in two figures.

/// How far a token is from another, as a relative RMS error, on the median token and on the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    /// On the median token.
    pub median: f64,
    /// On the worst token.
    pub worst: f64,
}

impl Level {
    /// From here on, a layer's output is so far from the reference's that a broken op may be the reason. Whole bf16
    /// models stay below it, and one layer that skips RoPE passes it.
    pub const FAR: Self = Self { median: 0.03, worst: 0.1 };
    /// The same where no layer was recorded. A layer that is broken in one step moves the logits by less than it
    /// moves its own output.
    pub const FAR_WITHOUT_LAYERS: Self = Self { worst: 0.05, ..Self::FAR };

    /// Of these tokens' errors.
    pub fn of(errors: impl IntoIterator<Item = f64>) -> Self {
        let mut errors = Vec::from_iter(errors);
        errors.sort_by(f64::total_cmp);
        let at = |index: usize| errors.get(index).copied().unwrap_or(0.0);
        let last = errors.len().saturating_sub(1);
        Self { median: at(last / 2), worst: at(last) }
    }

    /// The same on every token.
    pub fn flat(error: f64) -> Self {
        Self { median: error, worst: error }
    }

    /// The larger of each figure.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self { median: self.median.max(other.median), worst: self.worst.max(other.worst) }
    }

    /// Each figure times its factor.
    #[must_use]
    pub fn times(self, factors: Self) -> Self {
        Self { median: self.median * factors.median, worst: self.worst * factors.worst }
    }

    /// Whether either figure is past the limit's.
    pub fn exceeds(self, limit: Self) -> bool {
        self.median > limit.median || self.worst > limit.worst
    }
}
