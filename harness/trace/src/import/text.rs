//! Blocks of text in llama.cpp's debug layout: a header, the corners of a tensor, and its sum.

use super::dump::Dump;
use crate::tensor::{Values, checked_count, printed_indices};

pub(super) const MARKERS: [&str; 2] = ["cb_eval:", "ggml_debug:"];
/// What llama-eval-callback logs before the ids.
pub(super) const COUNT_OF_IDS: &str = "number of input tokens =";
/// Entries at each end of an axis, unless a row shows otherwise.
const USUAL_EDGE: usize = 3;

/// One printed tensor.
pub(super) struct TextBlock<'a> {
    pub name: &'a str,
    /// The op and its sources.
    pub call: &'a str,
    /// Outermost axis first.
    pub shape: Vec<usize>,
    /// Whether a Python script printed it from transformers, and not llama.cpp itself.
    pub is_torch: bool,
    rows: Vec<Vec<f32>>,
    edge: usize,
    sum: Option<f64>,
}

pub(super) fn has_blocks(bytes: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(1 << 20)]);
    MARKERS.iter().any(|marker| start.contains(marker))
}

/// The blocks of a text. Those with a damaged header are noted in `dump` as left out.
pub(super) fn blocks<'a>(text: &'a str, dump: &mut Dump) -> Vec<TextBlock<'a>> {
    let (mut blocks, mut is_open) = (Vec::<TextBlock>::new(), false);
    for line in text.lines() {
        if let Some((_, header)) = MARKERS.iter().find_map(|marker| line.split_once(marker)) {
            let block = TextBlock::start(header);
            is_open = block.is_some();
            if !is_open {
                dump.leave_out(DAMAGED, header.split('=').next().unwrap_or_default().trim());
            }
            blocks.extend(block);
        } else if let Some(block) = blocks.last_mut().filter(|block| is_open && block.sum.is_none()) {
            block.read_line(line.trim());
        }
    }
    blocks
}

const DAMAGED: &str = "the text is cut short or garbled there";

impl<'a> TextBlock<'a> {
    /// Reads `NAME = (TYPE) CALL = {SHAPE}`.
    fn start(header: &'a str) -> Option<Self> {
        let (name, rest) = header.split_once(" = (")?;
        let (call, shape) = rest.split_once(')')?.1.rsplit_once(" = {")?;
        let shape = shape.split_once('}')?.0;
        let torch = shape.strip_prefix("torch.Size([").and_then(|shape| shape.strip_suffix("])"));
        let lengths = torch.unwrap_or(shape).split(',').map(|length| length.trim().parse().ok());
        let mut shape: Vec<usize> = lengths.collect::<Option<_>>()?;
        if torch.is_none() {
            shape.reverse();
        }
        let is_sound = matches!((torch, shape.len()), (Some(_), 3) | (_, 4)) && !name.trim().is_empty();
        // A step without outputs has tensors without rows.
        (is_sound && (shape.contains(&0) || checked_count(&shape).is_some())).then(|| Self {
            name: name.trim(),
            call: call.trim(),
            shape,
            is_torch: torch.is_some(),
            rows: Vec::new(),
            edge: USUAL_EDGE,
            sum: None,
        })
    }

    /// Any line that is neither a row nor the sum is somebody else's message.
    fn read_line(&mut self, line: &str) {
        if let Some(sum) = line.strip_prefix("sum =") {
            self.sum = sum.trim().parse().ok();
        } else if let Some(row) =
            line.strip_prefix('[').and_then(|row| row.trim_end_matches(',').strip_suffix(']'))
        {
            let items = || row.split(',').map(str::trim);
            if let Ok(values) = items().filter(|&item| item != "...").map(str::parse).collect() {
                self.rows.push(values);
                self.edge = items().position(|item| item == "...").unwrap_or(self.edge);
            }
        }
    }

    /// The printed values. A block that is not whole is noted as left out.
    pub fn values(&self, dump: &mut Dump) -> Option<Values> {
        if self.shape.contains(&0) {
            return None;
        }
        let values = self.placed();
        if values.is_none() {
            dump.leave_out(DAMAGED, self.name);
        }
        values
    }

    fn placed(&self) -> Option<Values> {
        // The Python script prints the first batch, with all axes after the second as one.
        let [outer, blocks, rows, width] = match self.shape[..] {
            [_, rows, ref rest @ ..] if self.is_torch => [1, 1, rows, rest.iter().product()],
            ref ne => ne.try_into().ok()?,
        };
        let shown = |length| printed_indices(length, self.edge);
        let starts = (0..outer).flat_map(|i| shown(blocks).map(move |j| i * blocks + j));
        let starts = starts.flat_map(|block| shown(rows).map(move |row| (block * rows + row) * width));
        let is_whole = self.edge > 0
            && starts.clone().take(self.rows.len() + 1).count() == self.rows.len()
            && self.rows.iter().all(|row| row.len() == shown(width).count());
        let sum = self.sum.filter(|_| is_whole)?;
        let entries = starts.zip(&self.rows).flat_map(|(start, row)| {
            shown(width).zip(row).map(move |(column, &value)| (start + column, value))
        });
        Some(Values::Printed { entries: entries.collect(), sum })
    }
}
