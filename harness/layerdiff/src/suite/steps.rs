//! Ways to change the steps of a case for a kernel that takes only some, such as single tokens or whole tiles.

/// Where steps do not depend on each other, further pieces of them would show nothing new.
const MAX_PIECES: usize = 32;

/// A condition that every step is made to meet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StepRule {
    /// A narrower step is widened to the first width, and one that is wider than the second is cut into pieces.
    Between(usize, usize),
    /// Widths and starts are rounded up.
    MultipleOf(usize),
    /// A step that would reach past this position starts earlier.
    EndsBy(usize),
}

impl StepRule {
    /// Changes nothing.
    pub const ANY: Self = Self::Between(1, usize::MAX);

    /// Every rule, with those that change the least first.
    pub fn all() -> Vec<Self> {
        let (least, most) = ([2, 4, 5, 8, 9, 16, 17, 32, 33, 64], [512, 256, 128, 64, 32, 16, 8, 4, 2, 1]);
        let mut all = Vec::from(most.map(|most| Self::Between(1, most)));
        all.extend(least.map(|least| Self::Between(least, usize::MAX)));
        all.extend((11..17).rev().map(|power| Self::EndsBy(1 << power)));
        all.extend((1..9).map(|power| Self::MultipleOf(1 << power)));
        for least in least {
            all.extend(most.into_iter().filter(|&most| most >= least).map(|most| Self::Between(least, most)));
        }
        all
    }

    /// Each step is its first position and its width. One that followed the step before it still does.
    pub fn apply(self, steps: &[(usize, usize)], has_history: bool) -> Vec<(usize, usize)> {
        let (mut changed, mut old_end, mut end) = (Vec::new(), 0, 0);
        for &(start, width) in steps {
            let widths = match self {
                Self::Between(least, most) => {
                    (0..width).step_by(most).map(|done| (width - done).clamp(least, most)).collect()
                }
                Self::MultipleOf(tile) => vec![width.next_multiple_of(tile)],
                Self::EndsBy(_) => vec![width],
            };
            end = if start == old_end { end } else { start };
            old_end = start + width;
            for width in widths {
                let start = match self {
                    Self::Between(..) => end,
                    Self::MultipleOf(tile) => end.next_multiple_of(tile),
                    Self::EndsBy(limit) => end.min(limit.saturating_sub(width)),
                };
                changed.push((start, width));
                end = start + width;
            }
        }
        // The last steps are kept too, as they may lie at the furthest positions.
        if !has_history && changed.len() > MAX_PIECES.max(steps.len()) {
            changed.drain(MAX_PIECES * 3 / 4..changed.len() - MAX_PIECES / 4);
        }
        changed
    }
}
