//! Tries caches that are written or read wrongly by a rule.
//!
//! A rule has three parts, and every combination of them is tried: whether it affects the keys, the values or both, which
//! slots it affects, and where each of those gets its contents from.

use std::collections::BTreeMap;

use layerdiff_core::Row;
use ndarray::Array2;

use crate::arrays::widen_rows;
use crate::ops::attention::measure::terms::{Replayer, SIDES, Side, Slots};
use crate::ops::shared::by_head::{FindingKind, HeadReplay, RowHead, first_few, part};

const CACHE: FindingKind = FindingKind { id: "attention-cache", map: None };
const KV_HEADS: FindingKind = FindingKind { id: "attention-kv-heads", map: None };
/// Shifts and rings up to this length are tried one by one, and longer ones by powers of two.
const MAX_SHIFT: usize = 32;
/// Shifts up to this length are tried on every group of slots, and with every way of filling the gap.
const SHORT_SHIFT: usize = 4;

/// A read of one KV head of one slot.
#[derive(Clone, Copy)]
struct Access<'a> {
    side: Side,
    query: &'a Row,
    /// The row that should have written the slot.
    writer: &'a Row,
    slot: usize,
    kv_head: usize,
}

/// Changes what is read. The slice holds the right contents.
type Misread<'a> = &'a dyn Fn(Access, &mut [f64]);

/// Which caches and slots a rule affects.
struct Target<'a> {
    replayer: &'a Replayer<'a>,
    sides: &'static [Side],
    slots: Slots,
    /// Such as `the values of earlier steps`.
    name: String,
}

impl Target<'_> {
    fn replay(&self, at: RowHead, misread: Misread) -> HeadReplay {
        let (replayer, query) = (self.replayer, self.replayer.row(at));
        let read = |side: Side, slot: usize, x: &mut [f64]| {
            let writer = &replayer.history[slot];
            if self.sides.contains(&side) && (self.slots.has)(query, writer) {
                misread(Access { side, query, writer, slot, kv_head: replayer.kv_head(at) }, x);
            }
        };
        replayer.attend(&replayer.terms_with(at, &read))
    }

    fn offer(&self, free: usize, misread: Misread, text: impl FnOnce(&str) -> String) {
        let free = free + self.slots.free();
        self.replayer.search.offer(CACHE, free, &|at| self.replay(at, misread), || text(&self.name));
    }

    /// Offers a rule by which `source` gives the slot and the KV head that are read. Where there is no such slot, zeros are.
    fn offer_gather(
        &self,
        free: usize,
        source: &dyn Fn(Access) -> Option<(usize, usize)>,
        text: impl FnOnce(&str) -> String,
    ) {
        let misread = |access: Access, x: &mut [f64]| match source(access)
            .filter(|(slot, _)| *slot < access.query.step_end())
        {
            Some((slot, kv_head)) => x.copy_from_slice(self.replayer.slot(access.side, slot, kv_head)),
            None => x.fill(0.0),
        };
        self.offer(free, &misread, text);
    }

    /// As [`Self::offer_gather`], within each KV head.
    fn offer_slots(
        &self,
        free: usize,
        source: &dyn Fn(Access) -> Option<usize>,
        text: impl FnOnce(&str) -> String,
    ) {
        self.offer_gather(free, &|access| Some((source(access)?, access.kv_head)), text);
    }
}

pub(super) fn offer(replayer: &Replayer) {
    let targets = Slots::GROUPS.into_iter().flat_map(|slots| {
        SIDES.map(|(sides, name)| Target {
            replayer,
            sides,
            slots,
            name: format!("the {name}{}", slots.words),
        })
    });
    let (targets, others) = (Vec::from_iter(targets), other_tensors(replayer));
    // The likelier rules come first, as a long cache leaves time for only some.
    targets.iter().for_each(offer_layouts);
    targets.iter().for_each(|target| offer_tensors(target, &others));
    targets.iter().for_each(offer_kv_heads);
    targets.iter().for_each(offer_shifts);
    targets.iter().for_each(offer_columns);
}

/// Offers caches whose axes are taken for each other, or whose slots are in another order.
fn offer_layouts(target: &Target) {
    let (replayer, heads) = (target.replayer, target.replayer.op.kv_heads);
    // Each gives the first slot and the number of the slots that are laid out together.
    type Extent = (&'static str, fn(Access) -> (usize, usize));
    let extents: [Extent; 3] = [
        ("within each step", |access| (access.writer.step_start, access.writer.own_width)),
        ("over the whole cache", |access| (0, access.query.step_end())),
        ("over all earlier steps", |access| (0, access.query.step_start.max(access.slot + 1))),
    ];
    for (within, extent) in extents {
        let head_major = |access: Access| {
            let (first, length) = extent(access);
            let flat = access.kv_head * length + access.slot - first;
            Some((first + flat / heads, flat % heads))
        };
        let token_major = |access: Access| {
            let (first, length) = extent(access);
            let flat = (access.slot - first) * heads + access.kv_head;
            Some((first + flat % length, flat / length))
        };
        let mixed = |name: &str, from: &str, to: &str| {
            format!("the token and head axes of {name} are mixed up {within}: [{from}] is read as [{to}]")
        };
        target.offer_gather(2, &head_major, |name| mixed(name, "token, head", "head, token"));
        target.offer_gather(2, &token_major, |name| mixed(name, "head, token", "token, head"));
        for is_read in [true, false] {
            let transposed = |access: Access, x: &mut [f64]| {
                let ((first, length), dim) = (extent(access), x.len());
                for (column, x) in x.iter_mut().enumerate() {
                    let flat = if is_read {
                        column * length + access.slot - first
                    } else {
                        (access.slot - first) * dim + column
                    };
                    let (slot, column) =
                        if is_read { (flat / dim, flat % dim) } else { (flat % length, flat / length) };
                    *x = replayer.slot(access.side, first + slot, access.kv_head)[column];
                }
            };
            target.offer(2, &transposed, |name| {
                format!("the token and column axes of {name} are mixed up {within}")
            });
        }
        let mirrored =
            |access: Access| Some(extent(access)).map(|(first, length)| 2 * first + length - 1 - access.slot);
        target.offer_slots(2, &mirrored, |name| format!("{name} are in reverse order {within}"));
        target.offer_slots(2, &|access| Some(extent(access).0), |name| {
            format!("{name} all repeat the first {within}")
        });
        let last = |access: Access| Some(extent(access)).map(|(first, length)| first + length - 1);
        target.offer_slots(2, &last, |name| format!("{name} all repeat the last {within}"));
    }
    target.offer_slots(1, &|_| None, |name| format!("{name} are zeros"));
    target.offer_slots(2, &|access| Some(2 * access.slot), |name| {
        format!("for {name}, slot j holds position 2j")
    });
    target.offer_slots(2, &|access| Some(access.slot / 2), |name| {
        format!("for {name}, slot j holds position j / 2")
    });
    target.offer_slots(2, &|access| Some(access.slot - access.writer.step_start), |name| {
        format!("{name} are read from the start of the cache, without their step's offset")
    });
}

/// Offers caches that are shifted, or that are rings.
fn offer_shifts(target: &Target) {
    let (longest, is_all) = (target.replayer.longest(), target.slots.free() == 0);
    let lengths = (1..=MAX_SHIFT).chain((6..13).map(|power| 1 << power)).chain(target.replayer.op.window);
    for length in lengths
        .filter(|&length| length < longest && (is_all || length <= SHORT_SHIFT || length.is_power_of_two()))
    {
        for shift in [-(length as isize), length as isize] {
            let text = |gap: &'static str| {
                move |name: &str| match target.sides {
                    [Side::Values] => {
                        format!("key j is paired with value j{shift:+}{}{gap}", among(target.slots))
                    }
                    [Side::Keys] => {
                        format!("value j is paired with key j{shift:+}{}{gap}", among(target.slots))
                    }
                    _ => format!("for {name}, slot j holds position j{shift:+}{gap}"),
                }
            };
            let moved = |access: Access| {
                access.slot.checked_add_signed(shift).filter(|&slot| slot < access.query.step_end())
            };
            let wrapped = |access: Access, first: usize, length: usize| {
                Some(first + ((access.slot - first) as isize + shift).rem_euclid(length as isize) as usize)
            };
            target.offer_slots(2, &moved, text(", or zeros where there is none"));
            target.offer_slots(
                2,
                &|access| wrapped(access, 0, access.query.step_end()),
                text(", wrapping around the cache"),
            );
            if length <= SHORT_SHIFT {
                let nearest = |access: Access| {
                    Some(access.slot.saturating_add_signed(shift).min(access.query.step_end() - 1))
                };
                target.offer_slots(2, &nearest, text(""));
                target.offer_slots(2, &|access| moved(access).or(Some(access.slot)), text(""));
                let in_step =
                    |access: Access| wrapped(access, access.writer.step_start, access.writer.own_width);
                target.offer_slots(2, &in_step, text(", wrapping around within its step"));
                let in_earlier =
                    |access: Access| wrapped(access, 0, access.query.step_start.max(access.slot + 1));
                target.offer_slots(2, &in_earlier, text(", wrapping around"));
            }
        }
        if is_all && length > 1 {
            target.offer_slots(2, &|access| Some(access.slot % length), |name| {
                format!(
                    "for {name}, position j is read from slot j modulo {length}, which is never overwritten"
                )
            });
            let newest = |access: Access| {
                Some(access.slot + (access.query.step_end() - 1 - access.slot) / length * length)
            };
            target.offer_slots(2, &newest, |name| {
                format!("{name} lie in a ring of {length} slots, and newer ones have overwritten those that are read")
            });
            target.offer_slots(2, &|access| Some(access.slot.min(length - 1)), |name| {
                format!("for {name}, every slot from {length} on holds position {}", length - 1)
            });
        }
    }
}

fn among(slots: Slots) -> String {
    if slots.free() == 0 { String::new() } else { format!(" among the slots{}", slots.words) }
}

/// The other tensors of this layer and of the one before that are as wide as a cache, with their names, on the rows of the history.
fn other_tensors<'a>(replayer: &Replayer<'a>) -> Vec<(&'a str, Array2<f64>)> {
    let all = replayer.search.wrong.neighbours.iter().rev();
    let wide = all.filter(|other| replayer.op.cache_widths().contains(&other.values.ncols()));
    wide.map(|other| (other.name.as_str(), widen_rows(&other.values, replayer.history))).collect()
}

/// Offers caches that hold another tensor.
fn offer_tensors(target: &Target, others: &[(&str, Array2<f64>)]) {
    let (replayer, op) = (target.replayer, target.replayer.op);
    let [side] = target.sides else {
        let swap = |access: Access, x: &mut [f64]| {
            let other = if access.side == Side::Keys { Side::Values } else { Side::Keys };
            x.copy_from_slice(replayer.slot(other, access.slot, access.kv_head));
        };
        if op.head_dim == op.value_dim {
            target.offer(1, &swap, |name| format!("{name} have changed places"));
        }
        let wide = |side: usize| others.iter().filter(move |(_, all)| all.ncols() == op.cache_widths()[side]);
        for (keys, values) in wide(0).flat_map(|keys| wide(1).map(move |values| (keys, values))) {
            let read = |access: Access, x: &mut [f64]| {
                let (all, at) = ([&keys.1, &values.1], RowHead { row: access.slot, head: access.kv_head });
                x.copy_from_slice(part(all[access.side as usize], at, x.len()));
            };
            target.offer(3, &read, |name| format!("{name} are taken from {} and {}", keys.0, values.0));
        }
        return;
    };
    for (other, values) in
        others.iter().filter(|(_, values)| values.ncols() == op.cache_widths()[*side as usize])
    {
        let read = |access: Access, x: &mut [f64]| {
            x.copy_from_slice(part(values, RowHead { row: access.slot, head: access.kv_head }, x.len()));
        };
        target.offer(1, &read, |name| format!("{name} are taken from {other}"));
    }
}

/// Solves for the KV head that each query head reads.
fn offer_kv_heads(target: &Target) {
    let (search, op) = (target.replayer.search, target.replayer.op);
    let reading = |at: RowHead, kv_head: usize| {
        target.replay(at, &|access, x| {
            x.copy_from_slice(target.replayer.slot(access.side, access.slot, kv_head))
        })
    };
    let mut found = BTreeMap::new();
    for &at in search.wrong_heads.iter().rev() {
        if found.contains_key(&at.head) {
            continue;
        }
        let fitting =
            (0..op.kv_heads).find(|&kv_head| search.spend(1) && search.fits(at, &reading(at, kv_head)));
        let Some(kv_head) = fitting else { return };
        found.insert(at.head, kv_head);
    }
    let offer = |free: usize, kv_head: &dyn Fn(usize) -> usize, rule: String| {
        let model = |at: RowHead| reading(at, kv_head(at.head));
        search.offer(KV_HEADS, free + target.slots.free(), &model, || format!("for {}, {rule}", target.name));
    };
    offer(1, &|head| head % op.kv_heads, format!("query head h reads KV head h modulo {}", op.kv_heads));
    let first = found.values().next().copied().unwrap_or(0);
    offer(1, &|_| first, format!("every query head reads KV head {first}"));
    let each = Vec::from_iter(
        found.iter().map(|(head, kv_head)| format!("query head {head} reads KV head {kv_head}")),
    );
    offer(
        1 + found.len(),
        &|head| found.get(&head).copied().unwrap_or(head / op.group()),
        first_few(&each, ", "),
    );
}

/// Offers heads whose columns are in another order, or are cut short.
fn offer_columns(target: &Target) {
    // The columns of all values are those of the result, which the measurements of any op describe.
    if target.slots.free() == 0 && target.sides.contains(&Side::Values) {
        return;
    }
    type Order = (&'static str, fn(usize, usize) -> usize);
    let orders: [Order; 3] = [
        ("interleaved, as for RoPE's other pairing", |column, dim| column / 2 + column % 2 * (dim / 2)),
        ("split into even and odd ones, as for RoPE's other pairing", |column, dim| {
            (2 * column) % dim + usize::from(2 * column >= dim && dim % 2 == 0)
        }),
        ("in two halves that have changed places", |column, dim| (column + dim / 2) % dim),
    ];
    for (words, order) in orders {
        let read = |access: Access, x: &mut [f64]| {
            let right = target.replayer.slot(access.side, access.slot, access.kv_head);
            x.iter_mut().enumerate().for_each(|(column, x)| *x = right[order(column, right.len())]);
        };
        target.offer(2, &read, |name| format!("in {name}, each head's columns are {words}"));
    }
    let dim = target.replayer.dim(target.sides[0]);
    let cuts = (1..dim).filter(|&cut| cut % (dim / 16).next_power_of_two() == 0 || dim - cut <= SHORT_SHIFT);
    for (cut, is_tail) in cuts.flat_map(|cut| [(cut, true), (cut, false)]) {
        let lost = if is_tail { cut..dim } else { 0..cut };
        let read =
            |_: Access, x: &mut [f64]| x.iter_mut().take(lost.end).skip(lost.start).for_each(|x| *x = 0.0);
        target.offer(2, &read, |name| {
            format!("in {name}, columns {}-{} of each head count as 0", lost.start, lost.end - 1)
        });
    }
}
