//! Compares two runs of one engine on the same tokens, under the limits that hold for two traces.

use std::ops::Range;

use layerdiff_core::{Allow, Precision};
use layerdiff_model::split_layer;
use layerdiff_trace::logits::LOGITS;
use layerdiff_trace::{StepTensor, Values};

use super::align::Pair;
use super::limits::{Doubt, Jump, Limits, Noise, UNRELATED};
use super::measure::Sides;
use super::routing::{self, IDS};
use super::walk::{is_not_carried, may_have_experts};
use super::{TapDistance, noise};
use crate::engine::{Place, Rows};

/// Among fewer tokens, near ties between experts may happen to move most.
const MIN_FOR_MAJORITY: usize = 8;
const TIES: &str =
    "rounding or a near tie between experts can do this; run in f32, or tap every op and the chosen ids";
const SMALL: &str = "rounding seldom grows this fast, but it can; run in f32, or tap every op and give MODEL";
const FAR: &str = "the runs are far apart with no one jump; run in f32, or tap every op and give MODEL";

/// Where a run leaves the other by more than rounding usually does.
#[derive(Clone, Debug)]
pub(crate) struct Leap {
    pub place: Place,
    /// The relative error there, and the limit that it passed. A wrong choice of experts has neither.
    pub excess: Option<(f64, f64)>,
    /// Why it is no proof of a fault.
    pub doubt: Option<&'static str>,
}

/// How two runs differ.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contrast {
    /// The first value whose bits differ.
    pub first: Option<Place>,
    /// The first fault, or else the first doubt.
    pub leap: Option<Leap>,
    /// In the order in which they ran.
    pub taps: Vec<TapDistance>,
    /// Taps whose shapes or layouts differ between the runs.
    pub unlike: Vec<String>,
    /// Where a near tie sent a token to other experts. From there on, it and later tokens are not compared.
    pub tipped: Option<Place>,
}

impl Contrast {
    /// The layer whose output is furthest off, and its relative error.
    pub fn worst_layer(&self) -> Option<(usize, f64)> {
        let output = |tap: &TapDistance| match split_layer(&tap.tap)? {
            (_, layer, "") if tap.worst > 0.0 => Some((layer, tap.worst)),
            _ => None,
        };
        self.taps.iter().rev().filter_map(output).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// What rounding does to an engine.
#[derive(Clone, Copy)]
pub(crate) struct Yardstick {
    pub precision: Precision,
    pub allow: Allow,
}

impl Yardstick {
    /// The relative error that an op or two leave, in a run of this many positions.
    pub fn floor(self, positions: usize) -> f64 {
        noise::floor(self.precision, self.allow, positions)
    }

    /// Whether the engine rounds to 16 bits or fewer anywhere.
    pub fn is_coarse(self) -> bool {
        self.floor(0) >= Precision::F16.unit_roundoff()
    }

    /// Whether near ties between experts are common enough to expect in such a run.
    pub fn may_reroute(self, rows: &Rows) -> bool {
        let names = Vec::from_iter(rows.names.iter().map(String::as_str));
        self.is_coarse() && may_have_experts(&names)
    }

    /// Compares `got` with `expected` at `positions`.
    pub fn contrast(self, expected: &Rows, got: &Rows, positions: Range<usize>) -> Contrast {
        let mut unlike = Vec::new();
        loop {
            let contrast = self.walk([expected, got], positions.clone(), unlike);
            // One path may only lay an inner tensor out differently, and that must not widen the later limits.
            match &contrast.leap {
                Some(leap) if is_not_carried(&leap.place.tap, &contrast.taps) => {
                    unlike = [contrast.unlike, vec![leap.place.tap.clone()]].concat();
                }
                _ => return contrast,
            }
        }
    }

    fn walk(self, runs: [&Rows; 2], mut positions: Range<usize>, unlike: Vec<String>) -> Contrast {
        let names = Vec::from_iter(runs[1].names.iter().map(String::as_str));
        let floor = self.floor(positions.end);
        let is_shown = |run: &&Rows| {
            names
                .iter()
                .any(|name| name.ends_with(IDS) && positions.clone().all(|at| run.tensor(name, at).is_some()))
        };
        let may_reroute = self.may_reroute(runs[1]) && !runs.iter().all(is_shown);
        let mut limits = Limits::new(Noise { floor, may_reroute, has_tokens: true, may_be_quantized: false });
        let (mut contrast, mut reordered) = (Contrast { unlike, ..Contrast::default() }, Vec::new());

        for &name in &names {
            let place = |position| {
                let step = runs[1].tensor(name, position).or(runs[1].tensor(LOGITS, position));
                Place { tap: name.to_owned(), step: step.map_or(0, |tensor| tensor.step), position }
            };
            if !name.ends_with(IDS) && !contrast.unlike.iter().any(|tap| tap == name) {
                let shared =
                    positions.clone().filter(|at| !routing::is_by_expert(name) || !reordered.contains(at));
                let shared = shared
                    .filter_map(|at| Some((at, [runs[0].tensor(name, at)?, runs[1].tensor(name, at)?])));
                contrast.add(name, &Vec::from_iter(shared), runs, (&mut limits, may_reroute), place);
            }
            // The ids may be listed after what the experts gave, so they are read as soon as the scores have been.
            let is_router = !runs[1].tensors(&format!("{name}{IDS}")).is_empty();
            let lone_ids = name.strip_suffix(IDS).filter(|router| runs[1].tensors(router).is_empty());
            if let Some(router) = lone_ids.or(is_router.then_some(name)) {
                let [ids, scores] = [&format!("{router}{IDS}"), router].map(|name| sides(runs, name));
                let routing =
                    routing::compare(&ids, &scores, &Vec::from_iter(positions.clone().map(pair)), floor);
                let [tipped, wrong] =
                    [routing.tipped, routing.wrong].map(|pair| pair.map(|pair| pair.position));
                // After a near tie, the later tokens of the two runs have other histories.
                let wrong = wrong.filter(|&wrong| tipped.is_none_or(|tipped| wrong < tipped));
                let chosen = |position| Place { tap: format!("{router}{IDS}"), ..place(position) };
                contrast.first = contrast.first.or(wrong.or(tipped).map(chosen));
                contrast.note(wrong.map(|at| Leap { place: chosen(at), excess: None, doubt: None }));
                if let Some(position) = tipped.filter(|_| contrast.leap.is_none()) {
                    (contrast.tipped, positions.end) = (Some(chosen(position)), position);
                }
                reordered = routing.unlike;
            }
        }
        contrast
    }
}

impl Contrast {
    fn add(
        &mut self,
        name: &str,
        shared: &[(usize, [&StepTensor; 2])],
        runs: [&Rows; 2],
        (limits, may_reroute): (&mut Limits, bool),
        place: impl Fn(usize) -> Place,
    ) {
        let measured =
            match sides(runs, name).measure(&Vec::from_iter(shared.iter().map(|(at, _)| pair(*at)))) {
                Ok(Some(measured)) => measured,
                Ok(None) => return,
                Err(_) if name == LOGITS => {
                    return self.note(Some(Leap { place: place(shared[0].0), excess: None, doubt: None }));
                }
                Err(_) => return self.unlike.push(name.to_owned()),
            };
        if self.first.is_none() {
            let differs = |(at, [a, b]): &&(usize, [&StepTensor; 2])| match (bytes(a, *at), bytes(b, *at)) {
                (first, second) if first.0 == second.0 => first.1 != second.1,
                _ => a.row(*at).values != b.row(*at).values,
            };
            self.first = shared.iter().find(differs).map(|(position, _)| place(*position));
        }
        let (limit, jump) = limits.judge(name, &measured, None);
        let worst = measured.level.worst;
        let past = |limit: f64, doubt| {
            let &(pair, error) =
                measured.errors.iter().find(|token| token.1 > limit || token.1.is_infinite())?;
            Some(Leap { place: place(pair.position), excess: Some((error, limit)), doubt })
        };
        let may_be_ties = may_reroute && measured.errors.len() < MIN_FOR_MAJORITY && worst < UNRELATED;
        let doubt = |jump: Jump| {
            (jump.doubt.is_some() || may_be_ties).then_some(match jump.doubt {
                _ if may_reroute => TIES,
                Some(Doubt::Far) => FAR,
                _ => SMALL,
            })
        };
        self.note(jump.and_then(|jump| past(jump.limit, doubt(jump))));
        self.taps.push(TapDistance::new(name, &measured, limit, None, jump.is_some()));
    }

    /// The first fault takes the place of any doubt.
    fn note(&mut self, leap: Option<Leap>) {
        let Some(leap) = leap else { return };
        if self.leap.as_ref().is_none_or(|earlier| earlier.doubt.is_some() && leap.doubt.is_none()) {
            self.leap = Some(leap);
        }
    }
}

fn sides(runs: [&Rows; 2], name: &str) -> Sides {
    Sides(runs.map(|run| run.tensors(name).to_vec()))
}

fn pair(position: usize) -> Pair {
    Pair { rows: [position; 2], step: 0, position }
}

fn bytes(tensor: &StepTensor, position: usize) -> (Precision, &[u8]) {
    let Values::Whole(precision, bytes) = &tensor.values else { return (Precision::F32, &[]) };
    let length = tensor.width * precision.size();
    (*precision, &bytes[(position - tensor.rows.start) * length..][..length])
}
