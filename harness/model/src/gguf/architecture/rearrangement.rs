//! Where llama.cpp's converter moves rows and columns to.

use crate::Result;
use crate::checkpoint::StoredOrder;
use crate::config::Config;

/// The order of the tensor with transformers' `name` and this `shape`. If that is wrong, the graph refuses it.
pub type Rearrangement = fn(&Config, &str, &[usize]) -> Result<StoredOrder>;

/// Reads `rows` runs of `columns` items as `columns` runs of `rows`, where an item is `size` values.
fn transposed(rows: usize, columns: usize, size: usize) -> impl Iterator<Item = usize> {
    let items = (0..rows * columns).map(move |item| item % rows * columns + item / rows);
    items.flat_map(move |item| item * size..(item + 1) * size)
}

/// For a RoPE that rotates adjacent pairs, each head's rows `i` and `i + head / 2` are stored as `2i` and `2i + 1`.
pub fn adjacent_pairs(config: &Config, name: &str, shape: &[usize]) -> Result<StoredOrder> {
    let (head, rows) = (config.required("head_dim", Config::size)?, shape.first().copied().unwrap_or(1));
    if !rows.is_multiple_of(head) || ![".q_proj.", ".k_proj."].iter().any(|part| name.contains(part)) {
        return Ok(StoredOrder::Kept);
    }
    let of_head = |first| transposed(head / 2, 2, 1).map(move |row| first + row);
    Ok(StoredOrder::Rows((0..rows).step_by(head).flat_map(of_head).collect()))
}

/// transformers keeps together the value heads that share a key head. The converter interleaves them: the first of
/// each key head, then the second of each.
pub fn interleaved_value_heads(config: &Config, name: &str, shape: &[usize]) -> Result<StoredOrder> {
    let size = |key| config.required(key, Config::size);
    let (keys, key_dim) = (size("linear_num_key_heads")?, size("linear_key_head_dim")?);
    let (values, value_dim) = (size("linear_num_value_heads")?, size("linear_value_head_dim")?);
    let sharing = values / keys;
    let (before, size) = match name.split_once(".linear_attn.").map(|(_, tensor)| tensor) {
        _ if keys == 1 || sharing == 1 => return Ok(StoredOrder::Kept),
        Some("in_proj_qkv.weight" | "conv1d.weight") => (2 * keys * key_dim, value_dim),
        Some("in_proj_z.weight") => (0, value_dim),
        Some("in_proj_a.weight" | "in_proj_b.weight" | "A" | "dt_bias") => (0, 1),
        Some("out_proj.weight") if shape.last() == Some(&(values * value_dim)) => {
            return Ok(StoredOrder::Columns(transposed(keys, sharing, value_dim).collect()));
        }
        _ => return Ok(StoredOrder::Kept),
    };
    if shape.first() != Some(&(before + values * size)) {
        return Ok(StoredOrder::Kept);
    }
    Ok(StoredOrder::Rows(
        (0..before).chain(transposed(sharing, keys, size).map(|row| before + row)).collect(),
    ))
}
