//! Fits the one real value of a model: once for the whole op, or else for each head, step or row.

use std::collections::BTreeMap;

use crate::ops::shared::by_head::{FindingKind, HeadReplay, RowHead, Search};
use crate::ops::shared::scale::square;
use crate::replay::spread;
use crate::stats::Fitted;

/// A model with one free value.
type Family<'a> = &'a dyn Fn(f64, RowHead) -> HeadReplay;

/// The first few of `items`, and how many more there are.
pub(crate) fn first_few(items: &[String], separator: &str) -> String {
    const SHOWN: usize = 6;
    let shown = items[..items.len().min(SHOWN)].join(separator);
    if items.len() > SHOWN { format!("{shown}{separator}and {} more", items.len() - SHOWN) } else { shown }
}

impl Search<'_> {
    /// The value near one of `starts` with which `family` reproduces `heads`, if there is one.
    pub fn fit(&self, heads: &[RowHead], starts: &[f64], family: Family) -> Option<Fitted> {
        let few = spread(heads, 6);
        self.spend(starts.len() * few.len()).then_some(())?;
        let ranked = starts.iter().map(|&start| (self.total_misfit(&few, start, family), start));
        let rough = self.refine(&few, ranked.min_by(|a, b| a.0.total_cmp(&b.0))?.1, family)?;
        few.iter().all(|&at| self.fits(at, &family(rough.value, at))).then_some(())?;
        if few.len() == heads.len() {
            Some(rough)
        } else {
            self.refine(&spread(heads, 64), rough.value, family)
        }
    }

    fn total_misfit(&self, heads: &[RowHead], value: f64, family: Family) -> f64 {
        heads.iter().map(|&at| self.misfit(at, &family(value, at).values)).sum()
    }

    /// Improves `value` by Gauss-Newton steps, each of which is shortened until it helps.
    fn refine(&self, heads: &[RowHead], mut value: f64, family: Family) -> Option<Fitted> {
        /// The errors of a head are not independent, so a value may be off by this many standard errors.
        const STANDARD_ERRORS: f64 = 6.0;
        let (mut misfit, mut curvature) = (self.total_misfit(heads, value, family), 0.0);
        for _ in 0..12 {
            self.spend(3 * heads.len()).then_some(())?;
            let (nudge, mut along) = (1e-5 * value.abs().max(1e-2), 0.0);
            curvature = 0.0;
            for &at in heads {
                let [here, moved] = [value, value + nudge].map(|value| family(value, at).values);
                for (i, (got, weight)) in self.got(at).iter().zip(self.weights(at)).enumerate() {
                    let slope = (moved[i] - here[i]) / nudge;
                    along += weight * slope * (got - here[i]);
                    curvature += weight * square(slope);
                }
            }
            let steps = [1.0, 0.25, 0.05].into_iter().map(|share| value + share * along / curvature);
            let mut tried = steps.map(|next| (self.total_misfit(heads, next, family), next));
            let Some((less, next)) = tried.find(|(less, _)| *less < misfit) else { break };
            let has_settled = misfit - less < 1e-3 * misfit;
            (misfit, value) = (less, next);
            if has_settled {
                break;
            }
        }
        let noise = (misfit / (heads.len() * self.dim) as f64).max(0.02);
        let error = STANDARD_ERRORS * (noise / curvature).sqrt();
        (error.is_finite() && value.is_finite()).then_some(Fitted::within(value, error))
    }

    /// Offers `family` with one value. `text` gets that in words.
    pub fn offer_fitted(
        &self,
        kind: FindingKind,
        starts: &[f64],
        family: Family,
        text: &dyn Fn(&str) -> String,
    ) {
        if let Some(fitted) = self.fit(&self.wrong_heads, starts, family).filter(is_determined) {
            self.offer(kind, 2, &|at| family(fitted.value, at), || text(&fitted.to_string()));
        }
    }

    /// Offers `family` with one value, and then with one for each head, step or row. Where nothing is wrong, the value
    /// is `right`.
    pub fn offer_fitted_in_groups(
        &self,
        kind: FindingKind,
        (right, starts): (f64, &[f64]),
        family: Family,
        text: &dyn Fn(&str) -> String,
    ) {
        self.offer_fitted(kind, starts, family, text);
        let groupings: [(&str, &dyn Fn(RowHead) -> usize); 3] = [
            ("in head", &|at| at.head),
            ("in step", &|at| self.row(at).step),
            ("at position", &|at| self.row(at).position),
        ];
        for (words, group_of) in groupings {
            let mut groups = BTreeMap::<usize, Vec<RowHead>>::new();
            self.wrong_heads.iter().for_each(|&at| groups.entry(group_of(at)).or_default().push(at));
            // With a value for nearly every wrong head, families that do alike could not be told apart.
            if groups.len() < 2 || self.wrong_heads.len() < 2 * groups.len() {
                continue;
            }
            let fit =
                |(&group, heads): (&usize, &Vec<RowHead>)| Some((group, self.fit(heads, starts, family)?));
            let Some(values) = groups.iter().map(fit).collect::<Option<BTreeMap<usize, Fitted>>>() else {
                continue;
            };
            if !values.values().all(is_determined) {
                continue;
            }
            let model = |at| family(values.get(&group_of(at)).map_or(right, |fitted| fitted.value), at);
            self.offer(kind, 2 + values.len(), &model, || {
                let each =
                    Vec::from_iter(values.iter().map(|(group, value)| format!("{value} {words} {group}")));
                format!("{}, where c is {}", text("c"), first_few(&each, ", "))
            });
        }
    }
}

/// Whether the data say more of a value than that it is large.
fn is_determined(fitted: &Fitted) -> bool {
    fitted.margin() < 0.5 * fitted.value.abs().max(1.0)
}
