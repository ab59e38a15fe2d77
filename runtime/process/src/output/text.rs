//! Turns terminal output into plain text.

use anstream::adapter::strip_str;

/// An escape sequence that is still open after this many bytes is not waited for.
pub(super) const LONGEST_SEQUENCE: usize = 256;

/// Renders bytes as a reader would want them: no colour or other control sequences, only the last
/// state of a line that `\r` rewrote, and U+FFFD for bytes that are not UTF-8.
///
/// ```
/// assert_eq!(scopetree_process::render(b"10%\r\x1b[32mdone\x1b[0m\r\n"), "done\n");
/// ```
pub fn render(raw: &[u8]) -> String {
    let decoded = String::from_utf8_lossy(raw);
    let mut text = String::with_capacity(decoded.len());
    // Line by line, so that a sequence that never ends hides no more than its line.
    for (index, line) in decoded.split('\n').enumerate() {
        if index > 0 {
            text.push('\n');
        }
        let start = text.len();
        for state in line.rsplit('\r') {
            for (index, typed) in state.split('\x08').enumerate() {
                if index > 0 && text.len() > start {
                    text.pop();
                }
                text.extend(strip_str(typed));
            }
            if text.len() > start {
                break;
            }
        }
    }
    text
}

/// The length of `raw` less an unfinished character or escape sequence at its end.
pub(super) fn whole(raw: &[u8]) -> usize {
    let near = raw.len().saturating_sub(LONGEST_SEQUENCE);
    if let Some(at) = raw[near..].iter().rposition(|byte| matches!(byte, 0x1b | b'\n' | b'\r'))
        && raw[near + at] == 0x1b
    {
        // An open sequence swallows the next letter.
        let probe = String::from_utf8_lossy(&raw[near + at..]) + "x";
        if strip_str(&probe).next().is_none() {
            return near + at;
        }
    }
    let unfinished = |at: &usize| {
        str::from_utf8(&raw[*at..]).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    (raw.len().saturating_sub(3)..raw.len()).find(unfinished).unwrap_or(raw.len())
}
