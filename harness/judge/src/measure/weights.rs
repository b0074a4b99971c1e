//! Finds the weights that an op really used: another node's, another expert's, or another row of its table.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use layerdiff_core::{Encoding, LayerNorm, Matmul, Op, Precision, Weight, expert_index};
use layerdiff_cpu::fast::dequantize;
use layerdiff_report::Observed;
use ndarray::{Array2, s};

use crate::columns::sequence;
use crate::measure::context::{bias_of, weights_of};
use crate::measure::subject::Subject;
use crate::measure::variants::{Target, budget};

/// The most weights that are decoded to rearrange them.
const MAX_REARRANGED: usize = 1 << 22;

/// An op used the weights or the settings of another node, or read its own in another way.
pub(super) fn other_weights(subject: &Subject) -> Option<Observed> {
    let budget = budget();
    Target::all(subject, &budget).iter().find_map(|target| {
        let widths = Vec::from_iter(target.operands.inputs.iter().map(|x| x.ncols()));
        let own = target.operands.op;
        let others = target
            .place
            .iter()
            .flat_map(|place| place.others())
            .flat_map(|node| borrowed(own, &node.op, node.name()));
        others.chain(rearranged(own)).find_map(|(op, what)| {
            (op.output_width(&widths) == Some(target.operands.width)).then_some(())?;
            Some(target.explain(&op, &[], 1)?.proven("other-weights", target.did(&what)))
        })
    })
}

/// The ops that `own` becomes with what the node called `name` has, each with that in words.
fn borrowed(own: &Op, other: &Op, name: &str) -> Vec<(Op, String)> {
    let shape = |op: &Op| op.matrices().first().map(|weight| (weight.rows(), weight.columns()));
    let matrix = other.matrices().first().filter(|_| shape(own) == shape(other)).cloned();
    let uses = |what: &str| format!("uses the {what} of {name}");
    match (own, other, matrix) {
        (Op::Matmul(own), Op::Matmul(_) | Op::Embed(_), Some(weight)) => {
            let with_bias = bias_of(other).map(|_| (other.clone(), uses("weights and the bias")));
            [(Op::Matmul(Matmul { weight, bias: own.bias.clone() }), uses("weights"))]
                .into_iter()
                .chain(with_bias)
                .collect()
        }
        (Op::Embed(_), Op::Matmul(_) | Op::Embed(_), Some(weight)) => {
            vec![(Op::Embed(weight), uses("weights"))]
        }
        (Op::ExpertMatmul(own), Op::ExpertMatmul(experts), Some(_)) if own.len() == experts.len() => {
            vec![(other.clone(), uses("weights"))]
        }
        (Op::LayerNorm(own), Op::LayerNorm(norm), _) => {
            vec![
                (Op::LayerNorm(LayerNorm { weight: norm.weight.clone(), ..own.clone() }), uses("weights")),
                (other.clone(), uses("weights and the bias")),
            ]
        }
        _ if discriminant(own) != discriminant(other)
            || !own.matrices().is_empty()
            || own.fields().is_empty() =>
        {
            Vec::new()
        }
        (
            Op::RmsNorm(_)
            | Op::Conv(_)
            | Op::GatedDelta(_)
            | Op::SelectiveScan(_)
            | Op::Constant(_)
            | Op::Rescale(_),
            ..,
        ) => {
            let is_alike = weights_of(own).map(|weights| weights.len())
                == weights_of(other).map(|weights| weights.len());
            Vec::from_iter(is_alike.then(|| (other.clone(), uses("weights"))))
        }
        _ => Vec::new(),
    }
}

/// The ops that `own` becomes if it reads its weights with a wrong shape or stride.
fn rearranged(own: &Op) -> Box<dyn Iterator<Item = (Op, String)> + '_> {
    if let Op::Conv(op) = own {
        let (taps, channels) = (op.taps, op.channels());
        let read = |index: &dyn Fn(usize, usize) -> Option<usize>| {
            let weight = (0..op.weight.len())
                .map(|at| index(at / channels, at % channels).map_or(0.0, |at| op.weight[at]));
            Op::Conv(layerdiff_core::Conv { weight: weight.collect(), taps })
        };
        let without = |lost: usize| {
            (
                read(&|tap, channel| (tap != lost).then_some(tap * channels + channel)),
                format!("leaves out the tap that lies {} token(s) back", taps - 1 - lost),
            )
        };
        let transposed = read(&|tap, channel| {
            Some((tap * channels + channel) % taps * channels + (tap * channels + channel) / taps)
        });
        let transposed =
            (transposed, "reads weights that are stored as [channels, taps] as [taps, channels]".to_owned());
        return Box::new(Vec::from_iter((0..taps).map(without).chain([transposed])).into_iter());
    }
    let Some((rows, columns)) = own.matrices().first().map(|weight| (weight.rows(), weight.columns())) else {
        return Box::new(std::iter::empty());
    };
    /// The index of a value that is zero.
    const PADDING: usize = usize::MAX;
    type Index = Box<dyn Fn(usize, usize) -> usize>;
    let mut layouts: Vec<(String, Index)> = vec![
        (
            format!("reads its weights as [{columns}, {rows}], not [{rows}, {columns}]"),
            Box::new(move |row, column| column * rows + row),
        ),
        (
            format!("reads a transposed copy of its weights as [{rows}, {columns}]"),
            Box::new(move |row, column| {
                (row * columns + column) % rows * columns + (row * columns + column) / rows
            }),
        ),
    ];
    let padded = [32, 64, 128].map(|tile| columns.next_multiple_of(tile));
    for stride in BTreeSet::from_iter([columns + 1, columns - 1, rows].into_iter().chain(padded))
        .into_iter()
        .filter(|&stride| stride != columns)
    {
        layouts.push((
            format!("reads its weights with a row stride of {stride}, not {columns}"),
            Box::new(move |row, column| row * stride + column),
        ));
    }
    for stride in BTreeSet::from_iter([4, 8, 16].map(|pad| columns + pad).into_iter().chain(padded))
        .split_off(&(columns + 1))
    {
        layouts.push((
            format!("reads weights whose rows are padded to {stride} values with a row stride of {columns}"),
            Box::new(move |row, column| match row * columns + column {
                at if at % stride < columns => at / stride * columns + at % stride,
                _ => PADDING,
            }),
        ));
    }
    layouts.push((
        "reads its weights at an offset of one value".to_owned(),
        Box::new(move |row, column| row * columns + column + 1),
    ));
    let is_small = own.matrices().len() * rows * columns <= MAX_REARRANGED;
    let decoded = Vec::from_iter(
        own.matrices().iter().filter(|_| is_small).map(|weight| Vec::from_iter(dequantize(weight))),
    );
    Box::new(layouts.into_iter().filter_map(move |(words, index)| {
        let read = |values: &Vec<f32>| {
            let values = Vec::from_iter(
                (0..values.len())
                    .map(|at| index(at / columns, at % columns))
                    .map(|at| if at == PADDING { 0.0 } else { values[at % values.len()] }),
            );
            Weight::new(
                "rearranged",
                rows,
                columns,
                Encoding::Dense(Precision::F32, Precision::F32.encode(&values).into()),
            )
            .ok()
        };
        let op = match own {
            Op::Matmul(op) => Op::Matmul(Matmul { weight: read(decoded.first()?)?, bias: op.bias.clone() }),
            Op::Embed(_) => Op::Embed(read(decoded.first()?)?),
            Op::ExpertMatmul(_) if is_small => {
                Op::ExpertMatmul(decoded.iter().map(read).collect::<Option<_>>()?)
            }
            _ => return None,
        };
        Some((op, words))
    }))
}

/// Says how each id that should have been used maps to the one that was.
pub(super) fn id_map(noun: &str, pairs: &BTreeSet<(usize, usize)>) -> String {
    let (right, used): (Vec<usize>, Vec<usize>) = pairs.iter().copied().unzip();
    let (first, is_many) = (used[0] as isize - right[0] as isize, pairs.len() > 2);
    let wraps = |&period: &usize| pairs.iter().all(|&(right, used)| used == right % period);
    if is_many && pairs.iter().all(|&(right, used)| used as isize - right as isize == first) {
        format!("{noun} i {} {} is used for {noun} i", if first < 0 { "−" } else { "+" }, first.abs())
    } else if is_many && used.iter().all(|&id| id == used[0]) {
        format!("{noun} {} is used for {noun}s {}", used[0], sequence(&right))
    } else if let Some(period) = pairs
        .iter()
        .map(|(right, used)| right.abs_diff(*used))
        .filter(|&by| by > 0)
        .min()
        .filter(|period| is_many && wraps(period))
    {
        format!("{noun} i modulo {period} is used for {noun} i")
    } else {
        let shown = Vec::from_iter(pairs.iter().take(8).map(|(right, used)| format!("{used} for {right}")));
        format!(
            "other {noun}s are used: {}{}",
            shown.join(", "),
            if pairs.len() > shown.len() { " and so on" } else { "" }
        )
    }
}

/// Each wrong result of an expert is that of another expert.
pub(super) fn other_experts(subject: &Subject) -> Option<Observed> {
    const COMPARED: usize = 16;
    let (Op::ExpertMatmul(experts), [x, ids]) = (subject.op(), &subject.wrong.piece.inputs[..]) else {
        return None;
    };
    let (length, columns) = (experts[0].rows(), experts[0].columns());
    let heads = Vec::from_iter(
        experts.iter().map(|expert| dequantize(&expert.row_range(0, COMPARED.min(length))).mapv(f64::from)),
    );
    let (mut used, mut pairs) = (BTreeMap::new(), BTreeSet::new());
    for (row, slot) in
        BTreeSet::from_iter(subject.area.support.iter().map(|&(row, column)| (row, column / length)))
    {
        let start = slot * columns % x.ncols();
        let (x, got) = (
            x.slice(s![row, start..start + columns]),
            subject.wrong.got.slice(s![row, slot * length..slot * length + heads[0].nrows()]),
        );
        let distances = heads.iter().map(|head| (head.dot(&x) - got).pow2().sum()).enumerate();
        let (nearest, _) = distances
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .filter(|(_, distance)| *distance < 0.01 * got.dot(&got))?;
        used.insert((subject.row(row).index, slot), nearest as f32);
        pairs.insert((expert_index(ids[[row, slot]], experts.len())?, nearest));
    }
    let budget = budget();
    let target = Target::all(subject, &budget).into_iter().next()?;
    let read = |row: &layerdiff_core::Row, slot: usize| {
        used.get(&(row.index, slot)).copied().unwrap_or(target.operands.inputs[1][[row.index, slot]])
    };
    let found = target.explain(subject.op(), &[(1, &read)], used.len())?;
    Some(found.proven("other-experts", id_map("expert", &pairs)))
}

/// Each wrong row of a lookup is another row of its table.
pub(super) fn other_table_rows(subject: &Subject) -> Option<Observed> {
    const CHUNK: usize = 1024;
    let (table, noun, offset) = match subject.op() {
        Op::Embed(table) => (table, "token", None),
        Op::PositionEmbed { table, offset } => (table, "table row", Some(*offset)),
        _ => return None,
    };
    let rows = &subject.area.rows;
    let elements =
        Vec::from_iter(rows.iter().map(|&row| subject.area.in_row(row)).map(|all| &all[..all.len().min(64)]));
    let (mut values, mut used) = (subject.wrong.right.clone(), vec![None; rows.len()]);
    for (chunk, weights) in table.row_chunks(CHUNK).iter().enumerate() {
        let decoded: Array2<f32> = dequantize(weights);
        for (index, slot) in used.iter_mut().enumerate().filter(|(_, slot)| slot.is_none()) {
            let fits = |&at: &usize| {
                subject.fits(elements[index], |(_, column)| (decoded[[at, column]].into(), 0.0))
            };
            if let Some(at) = (0..decoded.nrows()).find(fits) {
                *slot = Some(chunk * CHUNK + at);
                values.row_mut(rows[index]).assign(&decoded.row(at).mapv(f64::from));
            }
        }
    }
    let right = |row: usize| {
        offset.map_or(subject.row(row).token as usize, |offset| offset + subject.row(row).position)
    };
    let pairs: BTreeSet<_> =
        rows.iter().zip(used).map(|(&row, used)| Some((right(row), used?))).collect::<Option<_>>()?;
    let found = subject.explain(rows.len(), |at| (values[at], 0.0))?;
    Some(found.proven("other-table-rows", id_map(noun, &pairs)))
}
