//! Stdout, which may be a terminal, may stall, and may be closed at any time.

mod keyboard;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use anstyle::Style;
use parking_lot::Mutex;

pub(crate) use self::keyboard::Keyboard;

const ERASE_LINE: &str = "\r\x1b[2K";

/// What stands on the cursor's line. Stdout, stderr and the approver share one terminal.
static LAST_LINE: Mutex<LastLine> = Mutex::new(LastLine::Empty);

#[derive(PartialEq)]
enum LastLine {
    Empty,
    Unfinished,
    Live(String),
    Question,
}

impl LastLine {
    /// What gets the cursor to the start of an empty line.
    fn ending(&self) -> &'static str {
        match self {
            Self::Empty => "",
            Self::Unfinished | Self::Question => "\n",
            Self::Live(_) => ERASE_LINE,
        }
    }
}

/// What to write to the terminal before a line that does not go through [`print()`].
pub(crate) fn make_room() -> &'static str {
    std::mem::replace(&mut *LAST_LINE.lock(), LastLine::Empty).ending()
}

/// `style`, or none if `stream` is no terminal or the user wants no colour.
pub(crate) fn style_for(stream: &impl RawStream, style: Style) -> Style {
    if AutoStream::choice(stream) == ColorChoice::Never { Style::new() } else { style }
}

/// The width of stdout, if it is a terminal that can redraw a line.
pub(crate) fn columns() -> Option<usize> {
    if !io::stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
        return None;
    }
    #[cfg(unix)]
    if let Ok(size) = rustix::termios::tcgetwinsize(io::stdout())
        && size.ws_col > 0
    {
        return Some(size.ws_col.into());
    }
    Some(80)
}

/// Writes `text` without blocking the runtime, in place of the live line if there is one.
pub(crate) async fn print(text: String) -> io::Result<()> {
    print_with_live_line(text, None).await
}

/// Like [`print()`], and then shows a line that the next write replaces. It must fit [`columns`].
pub(crate) async fn print_with_live_line(mut text: String, live: Option<String>) -> io::Result<()> {
    if io::stdout().is_terminal() {
        text = redraw(&mut LAST_LINE.lock(), text, live);
    }
    if text.is_empty() {
        return Ok(());
    }
    tokio::task::spawn_blocking(move || write_all(text.as_bytes())).await?
}

fn redraw(last: &mut LastLine, text: String, live: Option<String>) -> String {
    let unfinished = text.chars().next_back().map_or(*last == LastLine::Unfinished, |c| c != '\n');
    let next = match live {
        _ if unfinished => LastLine::Unfinished,
        Some(live) => LastLine::Live(live),
        None => LastLine::Empty,
    };
    if text.is_empty() && next == *last {
        return text;
    }
    let before = if *last == LastLine::Unfinished { "" } else { last.ending() };
    let after = if let LastLine::Live(live) = &next { live } else { "" };
    let drawn = format!("{before}{text}{after}");
    *last = next;
    drawn
}

fn write_all(mut bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    loop {
        let step = match bytes {
            [] => stdout.flush().map(|()| None),
            _ => stdout.write(bytes).map(Some),
        };
        match step {
            Ok(None) => return Ok(()),
            Ok(Some(0)) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(Some(written)) => bytes = &bytes[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // The parent may share a descriptor that it has made non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => return Err(error),
        }
    }
}

/// Whether stdout has lost its reader. A write would tell too, but none may be due for hours.
pub(crate) fn is_closed() -> bool {
    #[cfg(unix)]
    {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::OUT)];
        poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    }
    #[cfg(not(unix))]
    false
}
