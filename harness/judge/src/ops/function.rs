//! The functions of one value and of two, element by element.

use layerdiff_core::{Activation, Binary, Op, Precision, Unary};
use layerdiff_cpu::reference;
use ndarray::{Array2, Zip};

use crate::ops::shared::{
    E, Edge, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, forms, square, stored,
};
use crate::ops::{activation, add, mul};
use crate::stats::Expectation;

/// The absolute error that CUDA's fast logarithm and that of WGSL may have near 1.
const OF_LOG: f64 = 8.0 * E;

/// The square of a function's own error at `x`, where its result is `y`, apart from storing that. `u` is the unit roundoff.
type OwnVariance = fn(f64, f64, f64) -> f64;

pub(super) fn unary_rules(function: Unary) -> OpRules<'static> {
    let pole = |at| Some(Edge::Pole { input: 0, at });
    let (edge, own): (_, OwnVariance) = match function {
        Unary::Neg | Unary::Abs | Unary::Relu => return OpRules::exact(OutputKind::Scaled),
        Unary::Floor => return jumping(Edge::Whole),
        Unary::Sign => return jumping(Edge::Zero),
        Unary::Sigmoid => return activation::rules(Activation::Sigmoid),
        Unary::Square => (None, |_, _, _| 0.0),
        Unary::Sqrt => (pole(0.0), |_, y, _| square(4.0 * E * y)),
        // The root may be rounded before the division.
        Unary::Rsqrt => (pole(0.0), |_, y, u| square(4.0 * E * y) + square(u * y)),
        Unary::Reciprocal => (pole(0.0), |_, y, _| square(4.0 * E * y)),
        Unary::Exp => (None, |x, y, _| square(of_exp(x) * y)),
        // Many kernels take the exponential or the logarithm in f32, and add or subtract the 1 there.
        Unary::Expm1 => (None, |x, y, _| square(of_exp(x) * (y + 1.0)) + square(2.0 * E * y)),
        Unary::Log => (pole(0.0), |_, y, _| square(4.0 * E * y) + square(OF_LOG)),
        Unary::Log1p => (pole(-1.0), |_, y, _| square(4.0 * E * y) + square(OF_LOG)),
        // The exponential and the logarithm may each be rounded.
        Unary::Softplus => (None, |_, y, u| 2.0 * square(u * y) + square(8.0 * E * y) + square(OF_LOG)),
        // Those that are made of exponentials or of a polynomial have an absolute error.
        Unary::Tanh | Unary::Erf => (None, |_, y, _| square(8.0 * E * y) + square(6.0 * E)),
        Unary::Sin | Unary::Cos => (None, |x, _, _| square(4.0 * E * x) + square(6.03 * E)),
    };
    let expect = move |piece: &Piece, value: Array2<f64>| {
        let precision = piece.precision;
        let variance = Zip::from(&value).and(&piece.inputs[0]).map_collect(|&y, &x| {
            let of_input = from_rounding(precision, x, y, |x| function.apply(x));
            stored(precision, y) + of_input + own(x, y, precision.unit_roundoff())
        });
        Expectation::unbiased(value, variance, precision)
    };
    let rules = OpRules::new(OutputKind::Elementwise, &[], UNBIASED, move |piece, effort| {
        expect(piece, effort.replay(piece))
    });
    OpRules { edge, ..rules }
}

pub(super) fn binary_rules(function: Binary) -> OpRules<'static> {
    // Each gives the square of its own relative error, from `a`, `b` and the unit roundoff.
    let (edge, own): (_, fn(f64, f64, f64) -> f64) = match function {
        Binary::Add | Binary::Sub => return add::rules(),
        Binary::Mul => return mul::rules(),
        Binary::Min | Binary::Max => return OpRules::exact(OutputKind::Scaled),
        Binary::Greater | Binary::GreaterEqual | Binary::Equal => return jumping(Edge::Tie),
        // It may be a product with a reciprocal that was rounded.
        Binary::Div => (Edge::Pole { input: 1, at: 0.0 }, |_, _, u| square(4.0 * E) + square(u)),
        // It may be exp(b · log a), or products of which each is rounded.
        Binary::Pow => (Edge::Power, |a, b, u| {
            let exponent = if a == 0.0 { 0.0 } else { b * a.abs().ln() };
            square(of_exp(2.0 * exponent)) + square(b * OF_LOG) + square(u) * b.abs().min(4.0) / 2.0
        }),
    };
    let expect = move |piece: &Piece, value: Array2<f64>| {
        let precision = piece.precision;
        let variance =
            Zip::from(&value).and(&piece.inputs[0]).and(&piece.inputs[1]).map_collect(|&y, &a, &b| {
                // A whole exponent is the model's own number, and no rounded activation.
                let is_exact = function == Binary::Pow && b.fract() == 0.0;
                let of_b =
                    if is_exact { 0.0 } else { from_rounding(precision, b, y, |b| function.apply(a, b)) };
                let of_inputs = from_rounding(precision, a, y, |a| function.apply(a, b)) + of_b;
                stored(precision, y) + of_inputs + y * y * own(a, b, precision.unit_roundoff())
            });
        Expectation::unbiased(value, variance, precision)
    };
    let rules = OpRules::new(OutputKind::Elementwise, &[], UNBIASED, move |piece, effort| {
        expect(piece, effort.replay(piece))
    });
    OpRules { edge: Some(edge), ..rules }
}

/// Those of a function whose result is a whole number, which jumps at `edge`.
fn jumping(edge: Edge) -> OpRules<'static> {
    OpRules { edge: Some(edge), ..OpRules::exact(OutputKind::Whole) }
}

/// The relative error that WGSL allows its exponential of `x`.
fn of_exp(x: f64) -> f64 {
    E * (6.0 + 4.0 * x.abs())
}

/// The square of how far `y = function(x)` moves if a fused kernel sees `x` before the rounding that the trace shows.
fn from_rounding(precision: Precision, x: f64, y: f64, function: impl Fn(f64) -> f64) -> f64 {
    let step = stored(precision, x).sqrt();
    let moves = [x - step, x + step].map(|x| square(function(x) - y));
    moves.into_iter().filter(|moved| moved.is_finite()).fold(0.0, f64::max)
}

const SMOOTH: [Activation; 3] = [Activation::Gelu, Activation::GeluTanh, Activation::Silu];

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("function-skipped", "the function is not applied")
        .gives(|site, _| matches!(site.piece.op, Op::Unary(_)).then(|| site.x().clone())),
    Mistake::new("function-without-one", "expm1 or log1p is computed as a plain exp or log").gives(
        |site, _| match site.piece.op {
            Op::Unary(Unary::Expm1) => site.as_op(Op::Unary(Unary::Exp)),
            Op::Unary(Unary::Log1p) => site.as_op(Op::Unary(Unary::Log)),
            _ => None,
        },
    ),
    Mistake::new("relu-smooth", "the activation is GELU or SiLU, where the model's is ReLU")
        .with_forms(|_| forms(SMOOTH.len()))
        .gives(|site, guess| instead_of(site, Unary::Relu, |x| reference::activation(SMOOTH[guess.form], x))),
    Mistake::new("floor-truncates", "negative values are rounded towards zero, as a cast to an integer does")
        .gives(|site, _| instead_of(site, Unary::Floor, f64::trunc)),
    Mistake::new("softplus-overflow", "exp overflows inside softplus; return x itself above 20").gives(
        |site, _| {
            let (precision, exact) = (site.piece.precision, |x| Unary::Softplus.apply(x));
            let overflows = |x: f64| precision.round(x.exp() as f32).is_infinite();
            instead_of(site, Unary::Softplus, |x| if overflows(x) { f64::INFINITY } else { exact(x) })
        },
    ),
    Mistake::new("operands-swapped", "the two operands are swapped").gives(|site, _| {
        matches!(site.piece.op, Op::Binary(_)).then(|| site.with_inputs(|inputs| inputs.swap(0, 1)))
    }),
    Mistake::new("clamp-skipped", "a clamp is left out, so values pass the model's limit").gives(
        |site, _| matches!(site.piece.op, Op::Binary(Binary::Min | Binary::Max)).then(|| site.x().clone()),
    ),
    Mistake::new("comparison-tie", "> is used for ≥, or the reverse").gives(|site, _| match site.piece.op {
        Op::Binary(Binary::Greater) => site.as_op(Op::Binary(Binary::GreaterEqual)),
        Op::Binary(Binary::GreaterEqual) => site.as_op(Op::Binary(Binary::Greater)),
        _ => None,
    }),
    Mistake::new("pow-negative-base", "pow gives NaN for a negative base, as WGSL's and Metal's fast one do")
        .gives(|site, _| {
            let Op::Binary(Binary::Pow) = site.piece.op else { return None };
            Some(
                Zip::from(site.right())
                    .and(site.x())
                    .map_collect(|&y, &a| if a < 0.0 { f64::NAN } else { y }),
            )
        }),
];

fn instead_of(site: &Site, right: Unary, wrong: impl Fn(f64) -> f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::Unary(function) if *function == right).then(|| site.x().mapv(wrong))
}
