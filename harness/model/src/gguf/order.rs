//! Where llama.cpp's converter moves rows and columns to.

use crate::checkpoint::Order;
use crate::decoder::Decoder;

/// The order of the tensor with transformers' `name` and this `shape`. If that is wrong, the graph refuses it.
pub type Rearrangement = fn(&Decoder, &str, &[usize]) -> Order;

/// Reads `rows` runs of `columns` items as `columns` runs of `rows`, where an item is `size` values.
fn transposed(rows: usize, columns: usize, size: usize) -> impl Iterator<Item = usize> {
    let items = (0..rows * columns).map(move |item| item % rows * columns + item / rows);
    items.flat_map(move |item| item * size..(item + 1) * size)
}

/// For a RoPE that rotates adjacent pairs, each head's rows `i` and `i + head / 2` are stored as `2i` and `2i + 1`.
pub fn adjacent_pairs(decoder: &Decoder, name: &str, shape: &[usize]) -> Order {
    let head = decoder.layers[0].attention.rope.head_dim;
    match shape.first() {
        Some(&rows)
            if rows.is_multiple_of(head)
                && [".q_proj.", ".k_proj."].iter().any(|part| name.contains(part)) =>
        {
            let heads = (0..rows).step_by(head);
            Order::Rows(
                heads.flat_map(|first| transposed(head / 2, 2, 1).map(move |row| first + row)).collect(),
            )
        }
        _ => Order::Kept,
    }
}

/// transformers keeps together the value heads that share a key head. The converter deals them out: the first of
/// each key head, then the second of each.
pub fn dealt_value_heads(decoder: &Decoder, name: &str, shape: &[usize]) -> Order {
    let linear = decoder.layers.iter().find_map(|layer| layer.linear_attention);
    let (Some(linear), Some((_, tensor))) = (linear, name.split_once(".linear_attn.")) else {
        return Order::Kept;
    };
    let (keys, sharing) = (linear.key_heads, linear.value_heads / linear.key_heads);
    let (before, size) = match tensor {
        _ if keys == 1 || sharing == 1 => return Order::Kept,
        "in_proj_qkv.weight" | "conv1d.weight" => (2 * keys * linear.key_dim, linear.value_dim),
        "in_proj_z.weight" => (0, linear.value_dim),
        "in_proj_a.weight" | "in_proj_b.weight" | "A" | "dt_bias" => (0, 1),
        "out_proj.weight" if shape.last() == Some(&(linear.value_heads * linear.value_dim)) => {
            return Order::Columns(transposed(keys, sharing, linear.value_dim).collect());
        }
        _ => return Order::Kept,
    };
    if shape.first() != Some(&(before + linear.value_heads * size)) {
        return Order::Kept;
    }
    Order::Rows((0..before).chain(transposed(sharing, keys, size).map(|row| before + row)).collect())
}
