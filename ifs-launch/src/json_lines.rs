//! Sends and receives messages as lines of JSON, between processes of this one program.

use std::io::{self, BufRead, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn send(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    sink.write_all(&line)?;
    sink.flush()
}

/// Gives `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(source: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = Vec::new();
    if source.read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    // The line is not parsed as an `Option`, which would take the `null` of a unit struct for the end.
    serde_json::from_slice(&line).map(Some).context("a garbled message; is ifs the same version on every node?")
}
