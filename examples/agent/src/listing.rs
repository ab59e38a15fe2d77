//! What the commands that only print have in common.

use std::io;

use scopetree_host::JobStatus;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::exit::{Exit, Failure};
use crate::text::{clip, escape_json, one_line};

pub(crate) fn json_line(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(escape_json(&serde_json::to_string(value)?) + "\n")
}

pub(crate) async fn print(text: String) -> Result<Exit, Failure> {
    crate::console::print(text).await.map_or_else(write_failure, |()| Ok(Exit::Success))
}

/// Lines of at most `columns`, in which the cells of `rows` are aligned.
pub(crate) fn table_lines(rows: &[Vec<String>], columns: usize) -> Vec<String> {
    let printable = |row: &Vec<String>| row.iter().map(|cell| one_line(cell, columns)).collect();
    let rows: Vec<Vec<_>> = rows.iter().map(printable).collect();
    let widest = |place: usize| rows.iter().map(|row| row[place].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(widest).collect();
    let line = |row: &Vec<String>| {
        let pad =
            |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 2 - cell.width());
        clip(row.iter().zip(&widths).map(pad).collect::<String>().trim_end(), columns)
    };
    rows.iter().map(line).collect()
}

/// A reader that has seen enough, as `head` has, is no failure.
pub(crate) fn write_failure(error: io::Error) -> Result<Exit, Failure> {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(Exit::Success),
        _ => Err(Failure::failed(format!("cannot write to stdout: {error}"))),
    }
}

/// A job's state with its exit, such as `failed (exit 2)`.
pub(crate) fn state_of(job: &JobStatus) -> String {
    match (job.exit_code, job.signal) {
        (Some(code), _) if code != 0 => format!("{} (exit {code})", job.state),
        (None, Some(signal)) => format!("{} (signal {signal})", job.state),
        _ => job.state.to_string(),
    }
}
