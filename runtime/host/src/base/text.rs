use std::borrow::Cow;

/// Keeps about `max_bytes` from the start, and says how much was left out.
pub(crate) fn shorten(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    format!("{kept}… [{} more bytes]", text.len() - kept.len()).into()
}
