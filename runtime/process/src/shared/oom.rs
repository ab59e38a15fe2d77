//! Makes Linux end a job rather than its host when memory runs out.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

/// Counts like holding half of the memory.
const RAISE: i32 = 500;
const HIGHEST: i32 = 1000;

/// Raises the score of a process, named as in `/proc`. Its later children inherit it.
pub(crate) fn raise(process: &str) -> io::Result<Raised> {
    let path = format!("/proc/{process}/oom_score_adj");
    let mut file = File::options().read(true).write(true).open(path)?;
    let mut text = [0; 16];
    let length = file.read(&mut text)?;
    let before: i32 =
        String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)?;
    file.write_at(HIGHEST.min(before + RAISE).to_string().as_bytes(), 0)?;
    Ok(Raised { file, before })
}

pub(crate) struct Raised {
    file: File,
    before: i32,
}

impl Raised {
    pub(crate) fn undo(self) {
        let _ = self.file.write_at(self.before.to_string().as_bytes(), 0);
    }
}
