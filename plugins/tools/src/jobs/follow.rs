//! `notify_on` and `stall_after`: follows a job's output, and sends its session updates.

use std::time::Duration;

use scopetree_host::{Job, Session, UpdateReason};
use tokio::{sync::oneshot, time::Instant};

use super::search::{OpenLine, PAGE_BYTES, Pattern};

/// How long a match waits for those that follow it, to make one update.
const GATHER: Duration = Duration::from_millis(200);
/// How often a busy job's output is looked at.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A job may send this many updates a second apart. After that it earns one per `REFILL`.
const BURST: u32 = 5;
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const REFILL: Duration = Duration::from_secs(30);
const UPDATE_BYTES: usize = 2 << 10;
const LINE_BYTES: usize = 400;

/// What to tell of.
pub(crate) struct Triggers {
    pub(crate) pattern: Option<Pattern>,
    pub(crate) stall_after: Option<Duration>,
}

impl Triggers {
    /// Follows `job`, and resolves at its first update.
    ///
    /// For `in_foreground`, the call's reply would show the job's end, so that sends nothing more.
    pub(crate) fn follow(
        self,
        session: &Session,
        job: &Job,
        in_foreground: Duration,
    ) -> impl Future<Output = ()> + Send + use<> {
        let (first, on_first) = oneshot::channel();
        if self.pattern.is_some() || self.stall_after.is_some() {
            let mut follower = Follower {
                session: session.clone(),
                job: job.clone(),
                triggers: self,
                first: Some(first),
                limit: RateLimit::new(),
                cursor: 0,
                open: OpenLine::default(),
                matches: Matches::default(),
            };
            session.follow_job(job, async move {
                if let Err(error) = follower.run(in_foreground).await {
                    let text =
                        format!("its output cannot be read, so no more updates come: {error:#}");
                    follower.send(UpdateReason::Stalled, &text);
                }
            });
        }
        async {
            if on_first.await.is_err() {
                std::future::pending().await
            }
        }
    }
}

struct Follower {
    session: Session,
    job: Job,
    triggers: Triggers,
    first: Option<oneshot::Sender<()>>,
    limit: RateLimit,
    cursor: u64,
    open: OpenLine,
    matches: Matches,
}

impl Follower {
    async fn run(&mut self, in_foreground: Duration) -> anyhow::Result<()> {
        let started = Instant::now();
        // When the present silence began, unless it has been told of.
        let mut silent_since = Some(started);
        while !self.job.state().has_ended() {
            let before = self.cursor;
            let has_more = self.read_on(false).await?;
            if self.cursor > before {
                silent_since = Some(Instant::now());
            }
            let stall = silent_since.zip(self.triggers.stall_after);
            let stall_due = stall.and_then(|(since, limit)| since.checked_add(limit));
            let due = self.matches.since.map(|since| since + GATHER).or(stall_due);
            let due = due.map(|due| due.max(self.limit.next()));
            if due.is_some_and(|due| due <= Instant::now()) {
                match silent_since.take_if(|_| self.matches.since.is_none()) {
                    Some(since) => self.tell_of_silence(since).await?,
                    None => self.tell_of_matches(),
                }
            } else if !has_more {
                self.idle(due).await;
            }
        }
        if self.first.is_none() || started.elapsed() >= in_foreground {
            let rest = async {
                while self.read_on(true).await? {}
                anyhow::Ok(())
            };
            // The matches so far must go out before the host stops waiting for them.
            tokio::time::timeout(SHORTEST_GAP / 2, rest).await.unwrap_or(Ok(()))?;
            self.tell_of_matches();
        }
        Ok(())
    }

    /// Takes in the next page, and says whether there is another.
    async fn read_on(&mut self, has_ended: bool) -> anyhow::Result<bool> {
        let output = self.job.output();
        let Some(pattern) = &self.triggers.pattern else {
            self.cursor = output.tail(self.cursor, 1).await?.next_cursor;
            return Ok(false);
        };
        let page = output.read(self.cursor, PAGE_BYTES).await?;
        let (lines, open) =
            pattern.lines(&self.open, &page.text, has_ended && !page.more, LINE_BYTES).await?;
        self.matches.add(&lines);
        (self.cursor, self.open) = (page.next_cursor, open);
        // A prompt has no newline, and is what most needs an answer.
        if !page.more && !page.text.is_empty() {
            let line = pattern.unfinished_line(&mut self.open, LINE_BYTES).await?;
            self.matches.add(&line);
        }
        Ok(page.more)
    }

    async fn idle(&self, until: Option<Instant>) {
        let output = self.job.output();
        let grown = async {
            output.grown(self.cursor).await;
            tokio::time::sleep(LOOK_EVERY).await;
        };
        tokio::select! {
            () = grown => {}
            () = super::ended(&self.job) => {}
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
        }
    }

    fn tell_of_matches(&mut self) {
        let Matches { mut text, left_out, since } = std::mem::take(&mut self.matches);
        if left_out > 0 {
            text += &format!("[{left_out} more lines matched; job_output with grep finds them]\n");
        }
        if since.is_some() {
            self.send(UpdateReason::Matched, &text);
        }
    }

    async fn tell_of_silence(&mut self, since: Instant) -> anyhow::Result<()> {
        let silence = format!("no output for {:.1}s", since.elapsed().as_secs_f64());
        let text = match self.job.output().tail(0, LINE_BYTES).await?.text {
            last if last.is_empty() => silence,
            last => format!("{silence}, after:\n{last}"),
        };
        self.send(UpdateReason::Stalled, &text);
        Ok(())
    }

    fn send(&mut self, reason: UpdateReason, text: &str) {
        self.session.send_update(&self.job, reason, text);
        self.limit.spend();
        if let Some(first) = self.first.take() {
            let _ = first.send(());
        }
    }
}

/// The matching lines that wait to be sent: the first few, and a count of the rest.
#[derive(Default)]
struct Matches {
    text: String,
    left_out: u64,
    since: Option<Instant>,
}

impl Matches {
    fn add(&mut self, lines: &str) {
        for line in lines.lines() {
            self.since.get_or_insert_with(Instant::now);
            if self.left_out == 0 && self.text.len() + line.len() < UPDATE_BYTES {
                self.text.extend([line, "\n"]);
            } else {
                self.left_out += 1;
            }
        }
    }
}

/// A token bucket.
struct RateLimit {
    next: Instant,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl RateLimit {
    fn new() -> Self {
        Self { next: Instant::now(), full_at: Instant::now() }
    }

    fn next(&self) -> Instant {
        self.next
    }

    fn spend(&mut self) {
        let now = Instant::now();
        self.full_at = self.full_at.max(now) + REFILL;
        let until_a_token = (self.full_at - now).saturating_sub(REFILL * (BURST - 1));
        self.next = now + until_a_token.max(SHORTEST_GAP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_gets_a_burst_and_then_two_updates_a_minute() {
        let (mut limit, started) = (RateLimit::new(), Instant::now());
        let mut seconds = Vec::new();
        for _ in 0..8 {
            tokio::time::sleep_until(limit.next()).await;
            limit.spend();
            seconds.push(started.elapsed().as_secs());
        }
        assert_eq!(seconds, [0, 1, 2, 3, 4, 30, 60, 90]);
    }
}
