//! The report on a job: its totals, the advice that follows from them, and the page that shows both.

mod advice;
mod page;
mod plots;
mod totals;

use std::path::Path;

use anyhow::{Context, Result};
use ifs_client::Client;
use ifs_proto::control::Command;
use ifs_proto::figures::Figures;

use crate::output;
use totals::Totals;

pub struct Report {
    figures: Figures,
    pub totals: Totals,
}

impl Report {
    pub fn fetch(client: &mut Client) -> Result<Self> {
        Ok(Self::of(client.call(&Command::Figures)?))
    }

    fn of(figures: Figures) -> Self {
        let mut totals = Totals::of(&figures);
        totals.advice = advice::of(&figures, &totals);
        Self { figures, totals }
    }

    pub fn text(&self) -> String {
        let lines = self.totals.lines().into_iter().map(|(name, value)| format!("{name}: {value}"));
        Vec::from_iter(lines.chain(self.totals.advice.iter().map(|it| format!("\n{}", output::text(it))))).join("\n")
    }

    pub fn write_page(&self, file: &Path) -> Result<()> {
        std::fs::write(file, page::render(&self.figures, &self.totals)?)
            .with_context(|| format!("cannot write {file:?}"))
    }
}

#[cfg(test)]
mod tests;
