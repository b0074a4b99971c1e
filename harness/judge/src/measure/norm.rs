//! Solves for the sum of squares by which a norm divided each row or head, and finds what it was taken over.

use layerdiff_core::Op;
use layerdiff_report::Observed;
use ndarray::{Array2, ArrayView1, s};

use crate::measure::area::Element;
use crate::measure::context::Role;
use crate::measure::layouts::{parts, row_rules};
use crate::measure::subject::Subject;
use crate::stats::Fitted;

/// A norm as `(x − centre) · weight / √(mean square) + bias`, where only the mean square is in doubt.
struct Norm<'a> {
    subject: &'a Subject<'a>,
    weight: &'a [f32],
    eps: f64,
    /// The input, centred if the norm does that.
    x: Array2<f64>,
}

/// What a norm may have divided a row's head by the root of. It is given the row and the head's first column.
type MeanSquare<'a> = Box<dyn Fn(usize, usize) -> f64 + 'a>;

/// The norm took its mean square over other columns, another row or another tensor, or by another formula.
pub(super) fn mean_square(subject: &Subject) -> Option<Observed> {
    let mut x = subject.wrong.piece.inputs.first()?.clone();
    let (weight, eps) = match subject.op() {
        Op::RmsNorm(op) => (&op.weight, op.eps),
        Op::LayerNorm(op) => {
            for mut head in x.exact_chunks_mut((1, op.weight.len())) {
                let mean = head.sum() / head.len() as f64;
                head -= mean;
            }
            (&op.weight, op.eps)
        }
        _ => return None,
    };
    let norm = Norm { subject, weight, eps, x };
    norm.by_heads().or_else(|| norm.by_other_groups())
}

fn mean_of_squares(x: ArrayView1<f64>) -> f64 {
    x.dot(&x) / x.len() as f64
}

impl Norm<'_> {
    fn unscaled(&self, at: Element) -> f64 {
        self.x[at] * f64::from(self.weight[at.1 % self.weight.len()])
    }

    /// The finding, if dividing each run of `size` columns by the root of `mean_square` explains the result.
    fn confirm(
        &self,
        size: usize,
        mean_square: &dyn Fn(usize, usize) -> f64,
        text: String,
    ) -> Option<Observed> {
        let (subject, (height, width)) = (self.subject, self.x.dim());
        let factors = Array2::from_shape_fn((height, width / size), |(row, run)| {
            mean_square(row, run * size).sqrt().recip()
        });
        let found = subject.explain(2, |at| {
            let (y, variance) = subject.computed(self.unscaled(at) * factors[[at.0, at.1 / size]]);
            (y + subject.bias(at.1), 2.0 * variance + subject.computed(subject.bias(at.1)).1)
        })?;
        Some(found.proven("norm-sum", text))
    }

    /// The factor that each wrong row's heads were multiplied by, with the row and the head's first column.
    fn factors(&self) -> Vec<(Element, Fitted)> {
        let (subject, n) = (self.subject, self.weight.len());
        let heads = subject
            .area
            .rows
            .iter()
            .flat_map(|&row| (0..subject.width()).step_by(n).map(move |first| (row, first)));
        let fit = |(row, first): Element| {
            let (mut product, mut square) = (0.0, 0.0);
            for at in (first..first + n).map(|column| (row, column)) {
                let weighted = subject.weight(at) * self.unscaled(at);
                (product, square) = (
                    product + weighted * (subject.wrong.got[at] - subject.bias(at.1)),
                    square + weighted * self.unscaled(at),
                );
            }
            let value = product / square;
            value.is_finite().then(|| {
                (
                    (row, first),
                    Fitted { value, error: square.sqrt().recip().hypot(value * subject.roundoff() / 4.0) },
                )
            })
        };
        heads.filter_map(fit).take(256).collect()
    }

    /// Tries the candidate that is nearest to the measured factors. Of those that are about as near, the first is taken.
    fn by_heads(&self) -> Option<Observed> {
        let (factors, n) = (self.factors(), self.weight.len());
        // The sum of the squares before each column makes any run's sum cheap.
        let mut sums = Array2::<f64>::zeros((self.x.nrows(), self.x.ncols() + 1));
        self.x
            .indexed_iter()
            .for_each(|((row, column), x)| sums[[row, column + 1]] = sums[[row, column]] + x * x);
        let mut candidates = self.formulas();
        candidates.extend(self.of_some_columns(&sums));
        let distance = |mean_square: &MeanSquare| {
            let each = |&((row, first), fit): &(Element, Fitted)| {
                ((mean_square(row, first).sqrt().recip() - fit.value) / fit.error).powi(2)
            };
            Some(factors.iter().map(each).sum::<f64>()).filter(|sum| sum.is_finite()).unwrap_or(f64::INFINITY)
        };
        let distances = Vec::from_iter(candidates.iter().map(|(_, mean_square)| distance(mean_square)));
        let least = distances.iter().copied().reduce(f64::min)?;
        let (text, mean_square) =
            &candidates[distances.iter().position(|&distance| distance <= least + 4.0)?];
        // A few rows can be met by one of so many candidates by chance.
        (factors.len() >= 4 && least < 2.0 * factors.len() as f64).then_some(())?;
        self.confirm(n, mean_square, text.clone())
    }

    fn formulas(&self) -> Vec<(String, MeanSquare<'_>)> {
        let (subject, n, eps) = (self.subject, self.weight.len(), self.eps);
        type Formula = (&'static str, fn(ArrayView1<f64>, f64) -> f64);
        let formulas: [Formula; 9] = [
            ("the input is not divided by its RMS", |_, _| 1.0),
            ("the input is divided by its mean square, without the root", |x, eps| {
                (mean_of_squares(x) + eps).powi(2)
            }),
            ("the input is multiplied by its RMS, not divided", |x, eps| (mean_of_squares(x) + eps).recip()),
            ("the input is multiplied by its mean square, not divided by the root of that", |x, eps| {
                (mean_of_squares(x) + eps).powi(-2)
            }),
            ("the input is divided by its mean size, not by its RMS", |x, _| {
                x.abs().mean().unwrap_or(1.0).powi(2)
            }),
            ("the mean is taken of the sizes, not of the squares", |x, eps| {
                x.abs().mean().unwrap_or(1.0) + eps
            }),
            ("the input is divided by its largest size, not by its RMS", |x, _| {
                x.fold(0.0, |most: f64, x| most.max(x * x))
            }),
            ("the variance stands in for the mean square", |x, eps| x.var(0.0) + eps),
            ("the variance over n − 1 stands in for the mean square", |x, eps| {
                x.var(0.0) * x.len() as f64 / (x.len() as f64 - 1.0) + eps
            }),
        ];
        let head = move |row: usize, first: usize| self.x.slice(s![row, first..first + n]);
        let mut all = Vec::<(String, MeanSquare)>::new();
        for (text, formula) in formulas {
            all.push((text.to_owned(), Box::new(move |row, first| formula(head(row, first), eps))));
        }
        all.push((
            "the input is multiplied by the weights before its RMS is taken".to_owned(),
            Box::new(move |row, first| {
                (first..first + n).map(|at| self.unscaled((row, at)).powi(2)).sum::<f64>() / n as f64 + eps
            }),
        ));
        if n < subject.width() {
            all.push((
                "every head is divided by the RMS of head 0".to_owned(),
                Box::new(move |row, _| mean_of_squares(head(row, 0)) + eps),
            ));
        }
        for step in [2, 4] {
            for (divisor, over) in [(n, "all"), (n.div_ceil(step), "those")] {
                let text = format!(
                    "only one column in {step} enters the sum of squares, which is divided by the number of {over} columns"
                );
                all.push((
                    text,
                    Box::new(move |row, first| {
                        head(row, first).slice(s![..;step]).pow2().sum() / divisor as f64 + eps
                    }),
                ));
            }
        }
        let is_centred = matches!(subject.op(), Op::LayerNorm(_));
        for tensor in subject.alike().filter(|tensor| matches!(tensor.role, Role::Input | Role::Other)) {
            let of_row = move |row: Option<usize>, first: usize| {
                let x = row.map(|row| tensor.values.slice(s![row, first..first + n]).mapv(f64::from));
                x.map_or(f64::NAN, |x| eps + if is_centred { x.var(0.0) } else { mean_of_squares(x.view()) })
            };
            if tensor.role == Role::Other {
                all.push((
                    format!("each row is divided by the RMS of {}, and not by its own, as when the norm comes before an op that it should follow", tensor.name),
                    Box::new(move |row, first| of_row(Some(subject.row(row).index), first)),
                ));
                continue;
            }
            for rule in row_rules(subject.context.run) {
                let text = format!("each row is divided by the RMS of {}", rule.words);
                all.push((text, Box::new(move |row, first| of_row(rule.source(&subject.row(row)), first))));
            }
        }
        all
    }

    /// The sums that start or stop early, or that leave out one tile. Round numbers of columns come first.
    fn of_some_columns<'s>(&self, sums: &'s Array2<f64>) -> Vec<(String, MeanSquare<'s>)> {
        let (n, eps) = (self.weight.len(), self.eps);
        let mut cuts = Vec::from_iter(1..n);
        cuts.sort_by_key(|cut| std::cmp::Reverse(cut.trailing_zeros()));
        let ends = cuts.into_iter().take(1024).flat_map(|cut| [(cut, n), (0, cut)]);
        let tiles = [128, 64, 32, 16, 8].into_iter().flat_map(|tile| {
            (1..n.saturating_sub(1) / tile).take(128).map(move |at| (at * tile, (at + 1) * tile))
        });
        let mut all = Vec::<(String, MeanSquare)>::new();
        for (start, end) in ends.chain(tiles) {
            let sum = move |row: usize, first: usize, share: f64| {
                sums[[row, first + n]] - sums[[row, first]]
                    + (share - 1.0) * (sums[[row, first + end]] - sums[[row, first + start]])
            };
            let columns = format!("columns {start}-{} of {n}", end - 1);
            for (share, divisor, verb) in [
                (0.0, n, "are left out of"),
                (0.0, n - (end - start), "are left out of"),
                (2.0, n, "count twice in"),
            ] {
                let text = format!("{columns} {verb} the sum of squares, which is divided by {divisor}");
                all.push((text, Box::new(move |row, first| sum(row, first, share) / divisor as f64 + eps)));
            }
        }
        all
    }

    /// Runs of another length are normalised together, as when each shard of a row is on its own.
    fn by_other_groups(&self) -> Option<Observed> {
        let (width, n) = (self.x.ncols(), self.weight.len());
        parts(width, None).into_iter().rev().chain([width]).filter(|&size| size != n).take(24).find_map(|size| {
            [true, false].into_iter().find_map(|is_own| {
                let divisor = if is_own { size } else { n };
                let mean_square = |row: usize, first: usize| self.x.slice(s![row, first..first + size]).pow2().sum() / divisor as f64 + self.eps;
                let text = format!("each run of {size} columns has a sum of squares of its own, which is divided by {divisor}; the model normalises {n} together");
                self.confirm(size, &mean_square, text)
            })
        })
    }
}
