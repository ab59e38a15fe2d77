//! The log's files at one moment. The numbered rules are those of [`crate::shared::layout`].

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
    rc::Rc,
};

use crate::shared::layout::{LOG, Part};

/// A stretch of the output, and where it lies in a file.
struct Piece {
    span: Range<u64>,
    file: Rc<File>,
    position: u64,
}

/// Holds its files open, so what it shows stays readable although the writer moves on.
pub(super) struct View {
    /// Ordered by their start. They overlap while the tail is being moved (rule 4).
    pieces: Vec<Piece>,
}

impl View {
    pub(super) fn open(dir: &Path) -> io::Result<Self> {
        let log = Rc::new(File::open(dir.join(LOG))?);
        loop {
            // Measured before the listing: with no seam listed, all of this is head.
            let length = log.metadata()?.len();
            let piece = |span, position| Piece { span, file: log.clone(), position };
            let (mut pieces, mut seam) = (Vec::new(), None);
            for entry in fs::read_dir(dir)? {
                let entry = entry?;
                match entry.file_name().to_str().and_then(Part::parse) {
                    Some(Part::Seam { head, start }) => seam = Some((head, start)),
                    Some(Part::Tail { start }) => match File::open(entry.path()) {
                        Ok(file) => {
                            let span = start..start.saturating_add(file.metadata()?.len());
                            pieces.push(Piece { span, file: Rc::new(file), position: 0 });
                        }
                        // Dropped since the listing, or moved, which the log's length gives away.
                        // Looking again could go on for as long as a flood does.
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {
                            pieces.push(piece(start..start, 0));
                        }
                        Err(error) => return Err(error),
                    },
                    None => {}
                }
            }
            let has_parts = seam.is_some() || !pieces.is_empty();
            if has_parts && log.metadata()?.len() != length {
                continue;
            }
            let (head, start) = seam.unwrap_or((length, length));
            pieces.push(piece(0..head.min(length), 0));
            pieces.push(piece(start..start.saturating_add(length.saturating_sub(head)), head));
            pieces.sort_by_key(|piece| piece.span.start);
            return Ok(Self { pieces });
        }
    }

    /// The stretches of the output that are kept, in order, with a gap between each two.
    pub(super) fn runs(&self) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for Piece { span, .. } in &self.pieces {
            match runs.last_mut() {
                Some(run) if span.start <= run.end => run.end = run.end.max(span.end),
                _ => runs.push(span.clone()),
            }
        }
        runs
    }

    /// Reads a span that lies within one run.
    pub(super) fn read(&self, span: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(span.end.saturating_sub(span.start) as usize);
        for piece in &self.pieces {
            let at = span.start + bytes.len() as u64;
            if piece.span.contains(&at) && at < span.end {
                let mut file = &*piece.file;
                file.seek(SeekFrom::Start(piece.position + (at - piece.span.start)))?;
                file.take(span.end.min(piece.span.end) - at).read_to_end(&mut bytes)?;
            }
        }
        Ok(bytes)
    }
}
