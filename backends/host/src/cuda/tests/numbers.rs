use half::{bf16, f16};

use super::*;

fn both(narrow: f16, wide: bf16) -> i32 {
    let bits = |is_nan, bits: u16| if is_nan { 0x7FFF } else { i32::from(bits) };
    bits(narrow.is_nan(), narrow.to_bits()) | bits(wide.is_nan(), wide.to_bits()) << 16
}

fn narrow(word: i32) -> f16 {
    f16::from_bits(word as u16)
}

fn wide(word: i32) -> bf16 {
    bf16::from_bits(word as u16)
}

fn float(word: i32) -> f32 {
    f32::from_bits(word as u32)
}

fn bits(value: f32) -> i32 {
    if value.is_nan() { i32::MAX } else { value.to_bits() as i32 }
}

fn bytewise(a: i32, b: i32, function: fn(u8, u8) -> u8) -> i32 {
    i32::from_le_bytes(std::array::from_fn(|at| function(a.to_le_bytes()[at], b.to_le_bytes()[at])))
}

#[test]
fn halves_and_intrinsics_give_the_bits_that_their_definitions_do() {
    let mut subject = Subject::new("numbers.cu", "numbers");
    let mut apply = |choice, inputs: &[[i32; 3]]| {
        let dispatch = subject.dispatch(choice, inputs.len() as u64, 1);
        Vec::from_iter(subject.launch(dispatch, inputs.as_flattened()).unwrap().into_iter().step_by(3))
    };
    // The low half of the first word takes every value.
    let mut random = fastrand::Rng::with_seed(1);
    let inputs =
        Vec::from_iter((0..1 << 16).map(|low| [random.i32(..) << 16 | low, random.i32(..), random.i32(..)]));
    let mut check = |choice, formula: fn(i32, i32, i32) -> i32| {
        for (result, &[a, b, c]) in apply(choice, &inputs).into_iter().zip(&inputs) {
            let result = if choice == 0 { bits(float(result)) } else { result };
            assert_eq!(result, formula(a, b, c), "case {choice} of {a:#x}, {b:#x} and {c:#x}");
        }
    };
    check(0, |a, _, _| bits(narrow(a).into()));
    check(1, |a, _, _| both(f16::from_f32(float(a)), bf16::from_f32(float(a))));
    check(2, |a, b, _| both(narrow(a) + narrow(b), wide(a) + wide(b)));
    check(3, |a, b, _| both(narrow(a) * narrow(b), wide(a) * wide(b)));
    check(8, |a, _, _| float(a).round_ties_even() as i32);
    check(9, |a, b, c| {
        (0..4).fold(c, |sum, at| sum.wrapping_add((a << (8 * at) >> 24) * (b << (8 * at) >> 24)))
    });
    check(10, |a, b, _| bytewise(a, b, |a, b| (a as i8).saturating_sub(b as i8) as u8));
    check(11, |a, b, _| bytewise(a, b, |a, b| if a > b { 0xFF } else { 0 }));
    check(12, |a, b, c| {
        let bytes = [a.to_le_bytes(), b.to_le_bytes()].concat();
        i32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(c >> shift & 7) as usize]))
    });

    // 1.5 · (1 + 3 ulps) is a tie that goes down. The least positive number breaks it, but only in one rounding.
    assert_eq!(
        apply(4, &[[0x3E00, 0x3C03, 0], [0x3E00, 0x3C03, 1]])[..]
            .iter()
            .map(|x| x & 0xFFFF)
            .collect::<Vec<_>>(),
        [0x3E04, 0x3E05]
    );
    assert_eq!(
        apply(4, &[[0x3FC0, 0x3F83, 0], [0x3FC0, 0x3F83, 1]])[..].iter().map(|x| x >> 16).collect::<Vec<_>>(),
        [0x3FC4, 0x3FC5]
    );
    let floats = |values: &[f32]| Vec::from_iter(values.iter().map(|&value| [bits(value), 0, 0]));
    assert_eq!(apply(5, &floats(&[1.9999, -1e9])), [0x3FFF_3FFF, 0xCE6E_FBFF_u32 as i32]);
    // E4M3 reaches from 2⁻⁹ to 448, and saturates.
    assert_eq!(apply(6, &[[0x01, 0, 0], [0x38, 0, 0], [0xFE, 0, 0]]), [1.0 / 512.0, 1.0, -448.0].map(bits));
    assert_eq!(
        apply(7, &floats(&[1.0 / 512.0, 1.0625, 1.1875, -1e9, f32::NAN])),
        [0x01, 0x38, 0x3A, 0xFE, 0x7F]
    );
}
