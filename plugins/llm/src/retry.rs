//! Whether to repeat a failed call, and when.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(120);

/// What a failure says about trying again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    Never,
    /// No connection was made.
    Unreachable,
    /// Trouble that passes, perhaps with the wait that the server asked for.
    After(Option<Duration>),
}

/// A decision, with the words to add to the failure's message.
#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    Wait(Duration, String),
    GiveUp(String),
}

/// The retries of one call.
pub(crate) struct Backoff {
    limit: u32,
    used: u32,
    delay: Duration,
}

impl Backoff {
    pub(crate) fn new(limit: u32, first: Duration) -> Self {
        Self { limit, used: 0, delay: first.min(LONGEST_BACKOFF) }
    }

    pub(crate) fn next(&mut self, retry: Retry, has_answered: bool) -> Next {
        let asked = match retry {
            Retry::After(asked) => asked.unwrap_or_default(),
            Retry::Unreachable if has_answered => Duration::ZERO,
            Retry::Unreachable | Retry::Never => return Next::GiveUp(String::new()),
        };
        if asked > LONGEST_RETRY_AFTER {
            return Next::GiveUp(format!(" (it asks for a wait of {} s)", asked.as_secs()));
        }
        if self.used == self.limit {
            let note = (self.used > 0).then(|| format!(" (tried {} times)", self.used + 1));
            return Next::GiveUp(note.unwrap_or_default());
        }
        // Only ever longer, so that sessions drift apart and none comes back too early.
        let wait = asked.max(self.delay) + self.delay.mul_f64(fastrand::f64() / 4.0);
        self.used += 1;
        self.delay = (self.delay * 2).min(LONGEST_BACKOFF);
        let Self { used, limit, .. } = self;
        Next::Wait(wait, format!(" (retry {used} of {limit} in {:.1} s)", wait.as_secs_f64()))
    }
}

/// Reads `retry-after-ms`, or `Retry-After` as seconds or a date.
pub(crate) fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |text: &str| {
        let number = text.parse().ok().filter(|n: &f64| n.is_finite() && *n >= 0.0)?;
        Some(Duration::try_from_secs_f64(number).unwrap_or(Duration::MAX))
    };
    let date = |text: &str| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
    if let Some(thousandfold) = header("retry-after-ms").and_then(seconds) {
        return Some(thousandfold / 1000);
    }
    let value = header(RETRY_AFTER.as_str())?;
    seconds(value).or_else(|| {
        // By the server's own clock, which may differ from ours.
        let now = header(DATE.as_str()).and_then(date).unwrap_or(now);
        Some(date(value)?.duration_since(now).try_into().unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(headers: &[(&'static str, &str)]) -> Option<f64> {
        let pairs = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
        let now = "2015-10-21T07:28:00Z".parse().unwrap();
        retry_after(&pairs.collect(), now).map(|wait| wait.as_secs_f64())
    }

    #[test]
    fn retry_after_is_read_in_every_form() {
        let later = "Wed, 21 Oct 2015 07:28:30 GMT";
        assert_eq!(asked(&[("retry-after", "7")]), Some(7.0));
        assert_eq!(asked(&[("retry-after", "1"), ("retry-after-ms", "250")]), Some(0.25));
        assert_eq!(asked(&[("retry-after", later)]), Some(30.0));
        let skewed = [("retry-after", later), ("date", "Wed, 21 Oct 2015 07:28:25 GMT")];
        assert_eq!(asked(&skewed), Some(5.0));
        assert_eq!(asked(&[("retry-after", "Tue, 20 Oct 2015 07:28:30 GMT")]), Some(0.0));
        for nonsense in ["", "soon", "-1", "NaN", "inf"] {
            assert_eq!(asked(&[("retry-after", nonsense)]), None, "{nonsense}");
        }
        assert!(asked(&[("retry-after", "1e99")]).unwrap() > 1e9);
    }

    #[test]
    fn waits_double_up_to_a_cap_and_then_end() {
        let mut backoff = Backoff::new(4, Duration::from_secs(10));
        for least in [10.0, 20.0, 30.0, 30.0] {
            let Next::Wait(wait, _) = backoff.next(Retry::After(None), false) else { panic!() };
            assert!((least..=least * 1.25).contains(&wait.as_secs_f64()), "{wait:?}");
        }
        assert_eq!(
            backoff.next(Retry::After(None), false),
            Next::GiveUp(" (tried 5 times)".into())
        );
    }

    #[test]
    fn only_an_endpoint_that_once_answered_is_waited_for() {
        let mut backoff = Backoff::new(1, Duration::ZERO);
        assert!(matches!(backoff.next(Retry::Unreachable, false), Next::GiveUp(_)));
        assert!(matches!(backoff.next(Retry::Unreachable, true), Next::Wait(..)));
    }
}
