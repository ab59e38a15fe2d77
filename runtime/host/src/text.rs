use std::borrow::Cow;

/// The candidate that `wanted` is most likely a misspelling of, for a "did you mean" hint.
pub fn nearest<'a>(wanted: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = shorten(wanted, 128).to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&wanted, candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Keeps about `max_bytes` from the start, and says how much was left out.
pub(crate) fn shorten(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    format!("{kept}… [{} more bytes]", text.len() - kept.len()).into()
}
