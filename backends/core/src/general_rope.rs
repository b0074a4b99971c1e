//! Rotary position embedding with all of its options: where the pairs lie, and frequencies that change in long contexts.

use std::sync::Arc;

use crate::{Field, FieldSource, Rope, RopeScaling, Row};

/// [`Rope`] with more options.
#[derive(Clone, Debug, PartialEq)]
pub struct GeneralRope {
    /// The sizes and the frequencies. Its own amplitude is not used.
    pub rope: Rope,
    /// Whether pair `i` is the columns `(2i, 2i + 1)` of the rotated part, and not `(i, i + rotary_dim / 2)`.
    pub adjacent: bool,
    /// The column of each head at which the rotated part starts.
    pub first: usize,
    /// Is added to each position to give its angles.
    pub offset: f64,
    /// The factor on the cosine and the sine.
    pub amplitude: f64,
    /// Takes the place of the scaling in long contexts.
    pub long: Option<LongFactors>,
    /// M-RoPE: for each pair, which of a token's [three positions](Row::rotary) turns it. If this is empty, the positions
    /// count an image's tokens as they count text.
    pub axes: Arc<[usize]>,
}

/// LongRoPE's second set of frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct LongFactors {
    /// Each divides its pair's frequency, as in [`RopeScaling::Divided`].
    pub factors: Arc<[f32]>,
    /// They apply to all rows of a step that reaches this position.
    pub from: usize,
    /// Whether they apply only to the rows from that position on instead.
    pub by_row: bool,
}

/// The frequencies of a [`GeneralRope`], worked out once for all rows.
#[derive(Clone, Debug)]
pub struct Frequencies {
    short: Vec<f64>,
    long: Option<(LongFactors, Vec<f64>)>,
}

impl Frequencies {
    /// Radians a position for each pair, for the row at `position` of a step that ends before `step_end`.
    pub fn at(&self, position: usize, step_end: usize) -> &[f64] {
        match &self.long {
            Some((long, all)) if long.from < if long.by_row { position + 1 } else { step_end } => all,
            _ => &self.short,
        }
    }
}

impl From<&Rope> for GeneralRope {
    fn from(rope: &Rope) -> Self {
        Self {
            rope: rope.clone(),
            adjacent: false,
            first: 0,
            offset: 0.0,
            amplitude: rope.amplitude(),
            long: None,
            axes: Arc::default(),
        }
    }
}

impl GeneralRope {
    /// Its frequencies, in short contexts and in long ones.
    pub fn frequencies(&self) -> Frequencies {
        let of = |long: &LongFactors| {
            Rope { scaling: RopeScaling::Divided(long.factors.clone()), ..self.rope }.frequencies()
        };
        Frequencies {
            short: self.rope.frequencies(),
            long: self.long.as_ref().map(|long| (long.clone(), of(long))),
        }
    }

    /// This op as M-RoPE, with so many pairs for an image's frames, rows and columns. Those lie in three runs, or else take
    /// turns for as long as they last.
    #[must_use]
    pub fn with_sections(&self, sections: [usize; 3], is_interleaved: bool) -> Self {
        let axis = |pair: usize| match is_interleaved {
            true => Some(pair % 3).filter(|&axis| pair / 3 < sections[axis]).unwrap_or(0),
            false => {
                usize::from(pair >= sections[0])
                    + usize::from(pair >= sections[0].saturating_add(sections[1]))
            }
        };
        Self { axes: (0..self.rope.rotary_dim / 2).map(axis).collect(), ..self.clone() }
    }

    /// What a pair's frequency is multiplied by to give its angle in `row`.
    pub fn position(&self, row: &Row, pair: usize) -> f64 {
        self.offset
            + self.axes.get(pair).map_or(row.position + row.rope_offset, |&axis| row.rotary[axis]) as f64
    }

    /// The two columns of a head that form a pair. The first turns towards the second.
    pub fn pair(&self, index: usize) -> [usize; 2] {
        let within = if self.adjacent {
            [2 * index, 2 * index + 1]
        } else {
            [index, index + self.rope.rotary_dim / 2]
        };
        within.map(|column| self.first + column)
    }

    /// The columns to select from a row of this `width` so that the pairs lie as in a [`Rope`], and those that undo that.
    /// `None` if they lie so already.
    pub fn reordering(&self, width: usize) -> Option<[Vec<usize>; 2]> {
        let Rope { head_dim, rotary_dim, .. } = self.rope;
        (self.adjacent || self.first > 0).then(|| {
            let rotated = (0..2).flat_map(|side| (0..rotary_dim / 2).map(move |pair| self.pair(pair)[side]));
            let head = rotated.chain(0..self.first).chain(self.first + rotary_dim..head_dim);
            let all =
                (0..width).step_by(head_dim).flat_map(|start| head.clone().map(move |column| start + column));
            let (forward, mut back) = (Vec::from_iter(all), vec![0; width]);
            forward.iter().enumerate().for_each(|(place, &column)| back[column] = place);
            [forward, back]
        })
    }

    /// Whether its settings fit each other, and an input of this width.
    pub(crate) fn takes(&self, x: usize) -> bool {
        let Rope { head_dim, rotary_dim, .. } = self.rope;
        x.is_multiple_of(head_dim)
            && (2..=head_dim.saturating_sub(self.first)).contains(&rotary_dim)
            && rotary_dim % 2 == 0
            && self.long.iter().all(|long| long.factors.len() == rotary_dim / 2)
            && self.axes.iter().all(|&axis| axis < 3)
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        use Field::{Count, Flag, Number, Unset};
        let (mut fields, long) = (self.rope.fields(), self.long.as_ref());
        fields.retain(|(key, _)| *key != "amplitude");
        fields.extend([
            ("amplitude", Number(self.amplitude)),
            ("adjacent", Flag(self.adjacent)),
            ("first", Count(self.first)),
            ("offset", Number(self.offset)),
            ("long_factors", long.map_or(Unset, |long| Field::vector(&long.factors))),
            ("long_from", long.map_or(Unset, |long| Count(long.from))),
            ("long_by_row", long.map_or(Unset, |long| Flag(long.by_row))),
            (
                "axes",
                if self.axes.is_empty() {
                    Unset
                } else {
                    Field::Text(self.axes.iter().map(usize::to_string).collect())
                },
            ),
        ]);
        fields
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        let long = |factors| -> Result<_, String> {
            let by_row = from.optional("long_by_row")?.unwrap_or(false);
            Ok(LongFactors { factors, from: from.get("long_from")?, by_row })
        };
        let finite = |key: &str, default: f64| {
            let value = from.optional(key)?.unwrap_or(default);
            if value.is_finite() { Ok(value) } else { Err(from.invalid(key)) }
        };
        let axis =
            |digit: char| digit.to_digit(3).map(|axis| axis as usize).ok_or_else(|| from.invalid("axes"));
        Ok(Self {
            rope: Rope::from_fields(from)?,
            adjacent: from.optional("adjacent")?.unwrap_or(false),
            first: from.optional("first")?.unwrap_or(0),
            offset: finite("offset", 0.0)?,
            amplitude: finite("amplitude", 1.0)?,
            long: from.optional_floats("long_factors")?.map(long).transpose()?,
            axes: from.text("axes").unwrap_or_default().chars().map(axis).collect::<Result<_, _>>()?,
        })
    }
}
