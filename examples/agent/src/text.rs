//! Reading other people's text, and making it safe and short enough for a terminal.

use std::time::Duration;

pub(crate) use scopetree_host::util::escape_json;
use scopetree_host::util::is_high_control;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// UTF-8, or what a byte order mark names: Windows PowerShell writes UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = text.lines().take_while(|line| !line.contains('\u{fffd}')).count() + 1;
        return Err(format!("line {line} is not {}; save it as UTF-8", encoding.name()));
    }
    Ok(text.into_owned())
}

/// Replaces whatever could move the cursor or reorder a line. Newlines and tabs stay.
///
/// It works on each character alone, so it does not matter where a stream was cut into pieces.
pub(crate) fn printable(text: &str) -> String {
    let visible = |character: char| match character {
        '\n' | '\t' => Some(character),
        '\r' => None,
        // Unicode has a picture for each of these.
        '\0'..='\x1f' => char::from_u32(0x2400 + u32::from(character)),
        _ if is_high_control(character) => Some('\u{fffd}'),
        _ => Some(character),
    };
    text.chars().filter_map(visible).collect()
}

/// `text` as one printable line of at most `columns`.
pub(crate) fn one_line(text: &str, columns: usize) -> String {
    let words = text.split_whitespace().take(columns.saturating_add(1));
    clip(&printable(&words.collect::<Vec<_>>().join(" ")), columns)
}

/// Cuts a printable line to at most `columns`, marking the cut.
pub(crate) fn clip(line: &str, columns: usize) -> String {
    if line.width() <= columns {
        return line.to_owned();
    }
    let mut used = 0;
    let fits = |character: &char| {
        // A variation selector can make the character before it wide.
        used += if *character == '\u{fe0f}' { 1 } else { character.width().unwrap_or(0) };
        used < columns
    };
    line.chars().take_while(fits).chain((columns > 0).then_some('…')).collect()
}

/// A duration in at most two units, such as `250ms`, `1.5s` or `9m58s`.
pub(crate) fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        seconds @ 1..10 => format!("{seconds}.{}s", duration.subsec_millis() / 100),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_is_printable() {
        let all: String = ('\0'..='\u{ff}').collect();
        let controls: String = printable(&all).chars().filter(|c| c.is_control()).collect();
        assert_eq!(controls, "\t\n");
        assert_eq!(printable("a\x1b[2Jb\u{202e}é"), "a␛[2Jb\u{fffd}é");
    }

    #[test]
    fn a_line_fits_its_columns() {
        assert_eq!(one_line(" one\n\ttwo ", 7), "one two");
        assert_eq!(one_line("one two", 6), "one t…");
        for columns in 0..12 {
            assert!(one_line("日本語 ❤️❤️ text", columns).width() <= columns);
        }
    }

    #[test]
    fn durations_have_at_most_two_units() {
        let shown = [250, 1500, 42_000, 598_000, 5_400_000, 180_000_000]
            .map(|ms| brief(Duration::from_millis(ms)));
        assert_eq!(shown, ["250ms", "1.5s", "42s", "9m58s", "1h30m", "2d02h"]);
    }
}
