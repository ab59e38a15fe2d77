//! Looks for a pattern in any job's output, a page at a time.

use regex::{Regex, RegexBuilder};
use scopetree_host::{Chunk, Error, Job, Output};

const PAGE_BYTES: usize = 64 << 10;
/// One `grep` reads no more pages than this, since a job may write faster than it reads.
const MAX_PAGES: usize = 2048;
/// A longer line is searched in pieces.
const LONGEST_LINE: usize = 64 << 10;
/// How much earlier text a match of `until` may reach back into.
const LOOK_BACK: usize = 8 << 10;
const LONGEST_PATTERN: usize = 4096;
const QUOTED_BYTES: usize = 200;

/// `^` and `$` match at the ends of lines.
pub(super) fn pattern(argument: &str, source: &str) -> Result<Regex, Error> {
    if source.len() > LONGEST_PATTERN {
        return Err(Error::invalid(format!("{argument} is longer than {LONGEST_PATTERN} bytes")));
    }
    let built = RegexBuilder::new(source).multi_line(true).build();
    built.map_err(|error| Error::invalid(format!("{argument}: {source:?} is not a regex: {error}")))
}

/// The lines from `cursor` on that match, as many as fit. The next cursor is at a line's start.
pub(super) async fn grep(
    output: &dyn Output,
    mut cursor: u64,
    pattern: &Regex,
    max_bytes: usize,
) -> anyhow::Result<Chunk> {
    let enough = max_bytes - (max_bytes / 2).min(1024);
    let (mut found, mut open_line) = (String::new(), String::new());
    let (mut size, mut pages) = (PAGE_BYTES, 0);
    loop {
        let mut page = output.read(cursor, size).await?;
        let text = open_line.clone() + &page.text;
        let complete = match text.rfind('\n').map_or(0, |newline| newline + 1) {
            start if page.more && text.len() - start < LONGEST_LINE => start,
            _ => text.len(),
        };
        let lines = text[..complete].split_inclusive('\n');
        let matches: String =
            lines.filter(|line| pattern.is_match(line.trim_end_matches('\n'))).collect();
        let total = found.len() + matches.len();
        let all_fit = !page.more && total <= max_bytes;
        // Only the output knows the cursor of a place in its text, so close in on the line's end.
        if total >= enough && !all_fit && size > 1 {
            size /= 2;
            continue;
        }
        found += &matches;
        pages += 1;
        if total >= enough || !page.more || pages == MAX_PAGES {
            found.truncate(found.floor_char_boundary(max_bytes));
            page.text = found;
            return Ok(page);
        }
        (cursor, open_line) = (page.next_cursor, text[complete..].to_owned());
        tokio::task::yield_now().await;
    }
}

/// Waits until the job's output matches, from its start on, and returns the match. `None` means
/// that the job ended without one.
pub(super) async fn until(job: &Job, pattern: &Regex) -> anyhow::Result<Option<String>> {
    let (mut cursor, mut recent, mut searched_from) = (0, String::new(), 0);
    loop {
        let (ended, output) = (job.state().has_ended(), job.output());
        let page = output.read(cursor, PAGE_BYTES).await?;
        let settled = recent.len();
        recent += &page.text;
        // Where a page merely stops, `$` must not match.
        let end = match recent.rfind('\n') {
            Some(newline) if page.more && recent.len() - newline < LOOK_BACK => newline + 1,
            _ => recent.len(),
        };
        if let Some(found) = pattern.find_at(&recent[..end], searched_from.min(end)) {
            let found = found.as_str();
            return Ok(Some(found[..found.floor_char_boundary(QUOTED_BYTES)].to_owned()));
        }
        // An unfinished line may yet be rewritten by `\r`, so its page is read again.
        if page.more || page.text.ends_with('\n') {
            cursor = page.next_cursor;
        } else {
            recent.truncate(settled);
        }
        if recent.len() > 2 * LOOK_BACK {
            recent.drain(..recent.floor_char_boundary(recent.len() - 2 * LOOK_BACK));
            // One character stays as context, so that `^` does not match at the cut.
            searched_from = recent.ceil_char_boundary(1);
        }
        match (page.more, ended) {
            (true, _) => tokio::task::yield_now().await,
            (false, true) => return Ok(None),
            (false, false) => tokio::select! {
                () = output.grown(page.next_cursor) => {}
                () = super::ended(job) => {}
            },
        }
    }
}
