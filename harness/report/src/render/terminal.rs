//! The answer for one run, as a terminal shows it.

use std::fmt::{self, Formatter};

use super::fault_text::Room;
use crate::summary::Section;
use crate::wording::{escaped, line};

impl fmt::Display for Section {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        line(f, 0, &format!("{}  {}", self.verdict, self.headline))?;
        for fault in &self.faults {
            line(f, 2, &format!("{}   {}", fault.name(), fault.place()))?;
            fault
                .signs(Room::Line)
                .chain(fault.conclusions(&self.headline))
                .try_for_each(|text| line(f, 4, &text))?;
            // A command is never wrapped, so that it can be copied.
            fault.reproduce.iter().try_for_each(|text| writeln!(f, "    reproduce: {}", escaped(text)))?;
        }
        self.footnotes().try_for_each(|text| line(f, 2, text))
    }
}
