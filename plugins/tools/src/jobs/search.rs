//! Looks for a pattern in any job's output, a page at a time.
//!
//! One page can take seconds with an unlucky pattern, so matching runs on blocking threads.

use std::{sync::Arc, time::Duration};

use regex::{Regex, RegexBuilder};
use scopetree_host::{Chunk, Error, Job, Output, Session};
use tokio::{sync::Semaphore, time::Instant};

pub(super) const PAGE_BYTES: usize = 64 << 10;
/// One `grep` stops at the next line after either, since a job may write faster than it reads.
const MAX_PAGES: usize = 2048;
const GREP_PATIENCE: Duration = Duration::from_secs(20);
/// A longer line is searched in pieces.
const LONGEST_LINE: usize = 64 << 10;
/// How much earlier text a match may reach back into.
const LOOK_BACK: usize = 8 << 10;
const LONGEST_PATTERN: usize = 4096;
const QUOTED_BYTES: usize = 200;

/// The blocking threads that one session's searches may occupy.
struct Threads(Arc<Semaphore>);

impl Default for Threads {
    fn default() -> Self {
        Self(Semaphore::new(4).into())
    }
}

/// A regex in which `^` and `$` match at the ends of lines.
#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    regex: Arc<Regex>,
    threads: Arc<Semaphore>,
}

/// What `until` found.
#[derive(Debug, Clone)]
pub(super) struct Found {
    pub(super) text: String,
    /// The line that it starts in, or the part of that line around it.
    pub(super) line: String,
}

/// The unfinished line that a search by lines carries from one page to the next.
#[derive(Debug, Clone, Default)]
pub(super) struct OpenLine {
    text: String,
    /// Whether `text` is only the end of a very long line.
    is_cut: bool,
    /// Whether an earlier piece of that line has matched.
    has_matched: bool,
}

impl Pattern {
    /// Compiles an argument that may have been left out.
    pub(crate) async fn optional(
        session: &Session,
        argument: &str,
        source: Option<&str>,
    ) -> Result<Option<Self>, Error> {
        let Some(source) = source else { return Ok(None) };
        check_length(argument, source)?;
        let owned = source.to_owned();
        let build = move || RegexBuilder::new(&owned).multi_line(true).build();
        let built = blocking(&session.extension::<Threads>().0, build).await;
        let regex =
            built.and_then(|built| Ok(built?)).map_err(|e| not_a_regex(argument, source, e))?;
        Ok(Some(Self::new(session, regex)))
    }

    /// Compiles a pattern on the spot, and so only a small one.
    pub(crate) fn small_regex(argument: &str, source: &str) -> Result<Regex, Error> {
        check_length(argument, source)?;
        let built = RegexBuilder::new(source).multi_line(true).size_limit(1 << 20).build();
        built.map_err(|error| not_a_regex(argument, source, error))
    }

    pub(crate) fn new(session: &Session, regex: Regex) -> Self {
        Self { regex: regex.into(), threads: session.extension::<Threads>().0.clone() }
    }

    async fn run<T: Send + 'static>(
        &self,
        search: impl FnOnce(&Regex) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let regex = self.regex.clone();
        blocking(&self.threads, move || search(&regex)).await
    }

    /// The matching lines that `page` completes, and the line that it leaves open. Of a line over
    /// `widest` bytes, it gives the part around the match.
    pub(super) async fn lines(
        &self,
        open: &OpenLine,
        page: &str,
        is_last: bool,
        widest: usize,
    ) -> anyhow::Result<(String, OpenLine)> {
        let mut open = open.clone();
        open.text += page;
        self.run(move |regex| open.search(regex, is_last, widest)).await
    }

    /// The `open` line if it matches as it stands. It is then not given again.
    pub(super) async fn unfinished_line(
        &self,
        open: &mut OpenLine,
        widest: usize,
    ) -> anyhow::Result<String> {
        let (line, _) = self.lines(open, "", true, widest).await?;
        open.has_matched |= !line.is_empty();
        Ok(line)
    }
}

fn check_length(argument: &str, source: &str) -> Result<(), Error> {
    if source.len() > LONGEST_PATTERN {
        return Err(Error::invalid(format!("{argument} is longer than {LONGEST_PATTERN} bytes")));
    }
    Ok(())
}

fn not_a_regex(argument: &str, source: &str, error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{argument}: {source:?} is not a regex: {error}"))
}

/// If this is dropped, the thread finishes its one step and keeps its permit until then.
async fn blocking<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    step: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let permit = threads.clone().acquire_owned().await?;
    let stepped = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        step()
    });
    Ok(stepped.await?)
}

impl OpenLine {
    fn search(self, regex: &Regex, is_last: bool, widest: usize) -> (String, Self) {
        let Self { text, mut is_cut, mut has_matched } = self;
        let mut matches = String::new();
        for piece in text.split_inclusive('\n') {
            let line = piece.trim_end_matches('\n');
            let is_whole = is_last || piece.ends_with('\n');
            if !is_whole && line.len() < LONGEST_LINE {
                return (matches, Self { text: line.to_owned(), is_cut, has_matched });
            }
            // The character before a cut stays as context, so that `^` does not match there.
            let from = if is_cut { line.ceil_char_boundary(1) } else { 0 };
            let kept = line.floor_char_boundary(line.len().saturating_sub(LOOK_BACK));
            // Nor may `$` match where a piece merely stops. The next piece has that match again.
            let found = regex
                .find_at(line, from)
                .filter(|found| is_whole || found.end() < line.len() || found.start() <= kept);
            match found.filter(|_| !has_matched) {
                Some(_) if is_whole && !is_cut && piece.len() <= widest => matches += piece,
                Some(found) => matches += &(excerpt(line, found.start(), widest.min(1024)) + "\n"),
                None => {}
            }
            if !is_whole {
                has_matched |= found.is_some();
                return (
                    matches,
                    Self { text: line[kept..].to_owned(), is_cut: true, has_matched },
                );
            }
            (is_cut, has_matched) = (false, false);
        }
        (matches, Self::default())
    }
}

/// The part of `line` around the offset `at`, with its cuts marked, in less than `width` bytes.
fn excerpt(line: &str, at: usize, width: usize) -> String {
    if line.len() < width {
        return line.to_owned();
    }
    let room = width.saturating_sub(2 * '…'.len_utf8() + 1);
    let start = line.ceil_char_boundary(at.saturating_sub(room / 4));
    let end = line.floor_char_boundary(start + room);
    let mark = |is_cut| if is_cut { "…" } else { "" };
    [mark(start > 0), &line[start..end], mark(end < line.len())].concat()
}

/// The lines from `cursor` on that match, as many as fit. The next cursor is at a line's start.
pub(super) async fn grep(
    output: &dyn Output,
    mut cursor: u64,
    pattern: &Pattern,
    max_bytes: usize,
) -> anyhow::Result<Chunk> {
    let enough = max_bytes - (max_bytes / 2).min(1024);
    let (mut found, mut open) = (String::new(), OpenLine::default());
    let (mut size, mut pages, started) = (PAGE_BYTES, 0, Instant::now());
    loop {
        let mut page = output.read(cursor, size).await?;
        let (matches, next) = pattern.lines(&open, &page.text, !page.more, max_bytes).await?;
        let total = found.len() + matches.len();
        let is_overdue = pages >= MAX_PAGES || started.elapsed() > GREP_PATIENCE;
        let should_stop = total >= enough || (is_overdue && page.text.contains('\n'));
        let all_fit = !page.more && total <= max_bytes;
        // Only the output knows the cursor of a place in its text, so close in on the line's end.
        if should_stop && !all_fit && size > 1 {
            size /= 2;
            continue;
        }
        // The last line is cut to the room that is left, and its match must survive that.
        let room = max_bytes - found.len();
        found += &match matches.len() > room {
            true => pattern.lines(&open, &page.text, !page.more, room).await?.0,
            false => matches,
        };
        pages += 1;
        if should_stop || !page.more || pages == 2 * MAX_PAGES {
            found.truncate(found.floor_char_boundary(max_bytes));
            page.text = found;
            return Ok(page);
        }
        (cursor, open) = (page.next_cursor, next);
    }
}

/// Waits until the job's output matches, from `cursor` on. `None` means that the job ended first.
pub(super) async fn until(
    job: &Job,
    mut cursor: u64,
    pattern: &Pattern,
) -> anyhow::Result<Option<Found>> {
    let (mut recent, mut searched_from) = (String::new(), 0);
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
        let text = recent[..end].to_owned();
        let found = pattern.run(move |regex| find(regex, &text, searched_from.min(end))).await?;
        if found.is_some() {
            return Ok(found);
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
            (true, _) => {}
            (false, true) => return Ok(None),
            (false, false) => tokio::select! {
                () = output.grown(page.next_cursor) => {}
                () = super::ended(job) => {}
            },
        }
    }
}

fn find(regex: &Regex, text: &str, from: usize) -> Option<Found> {
    let found = regex.find_at(text, from)?;
    let start = text[..found.start()].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let matched = found.as_str();
    Some(Found {
        text: matched[..matched.floor_char_boundary(QUOTED_BYTES)].to_owned(),
        line: excerpt(line, found.start() - start, 2 * QUOTED_BYTES),
    })
}
