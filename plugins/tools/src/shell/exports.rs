//! Reads what `export -p` prints, in bash and in POSIX shells.

use std::{collections::BTreeMap, iter::Peekable};

pub(super) type Variables = BTreeMap<Vec<u8>, Vec<u8>>;

/// The exported variables that have a value. Arrays are left out, as they are from an environment.
pub(super) fn parse(listing: &[u8]) -> Variables {
    let mut variables = Variables::new();
    let mut bytes = listing.iter().copied().peekable();
    while bytes.peek().is_some() {
        let words = line(&mut bytes);
        let (flags, assignment) = match &words[..] {
            [_export, assignment] => (&[][..], assignment),
            [_declare, flags, assignment] => (&flags[..], assignment),
            _ => continue,
        };
        if !flags.iter().any(|flag| flag.eq_ignore_ascii_case(&b'a'))
            && let Some(equals) = assignment.iter().position(|byte| *byte == b'=')
        {
            variables.insert(assignment[..equals].to_vec(), assignment[equals + 1..].to_vec());
        }
    }
    variables
}

/// The words up to the next newline outside quotes, with their quoting undone.
fn line(bytes: &mut Peekable<impl Iterator<Item = u8>>) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), Vec::new());
    while let Some(byte) = bytes.next().filter(|byte| *byte != b'\n') {
        match byte {
            b' ' => words.push(std::mem::take(&mut word)),
            b'\\' => word.extend(bytes.next()),
            b'\'' => word.extend(bytes.by_ref().take_while(|byte| *byte != b'\'')),
            b'"' => quoted(bytes, b'"', &mut word, Iterator::next),
            b'$' if bytes.next_if_eq(&b'\'').is_some() => quoted(bytes, b'\'', &mut word, c_escape),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words
}

fn quoted<I: Iterator<Item = u8>>(
    bytes: &mut I,
    close: u8,
    word: &mut Vec<u8>,
    escape: fn(&mut I) -> Option<u8>,
) {
    while let Some(byte) = bytes.next().filter(|byte| *byte != close) {
        word.extend(if byte == b'\\' { escape(bytes) } else { Some(byte) });
    }
}

fn c_escape(bytes: &mut Peekable<impl Iterator<Item = u8>>) -> Option<u8> {
    Some(match bytes.next()? {
        b'a' => 0x07,
        b'b' => 0x08,
        b'e' | b'E' => 0x1b,
        b'f' => 0x0c,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'v' => 0x0b,
        first @ b'0'..=b'7' => {
            let rest = std::iter::from_fn(|| bytes.next_if(|byte| (b'0'..=b'7').contains(byte)));
            rest.take(2).fold(first - b'0', |value, digit| value << 3 | (digit - b'0'))
        }
        other => other,
    })
}

#[cfg(all(test, unix))]
mod tests {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::Command};

    #[test]
    fn every_byte_survives_the_listing_of_each_shell() {
        let values: [Vec<u8>; 4] =
            [(1..=255).collect(), b"a 'b' \"c\" $d \\ `e`\\".into(), "é\n1".into(), Vec::new()];
        for shell in [&["bash"][..], &["bash", "--posix"], &["sh"]] {
            for value in &values {
                let mut command = Command::new(shell[0]);
                command.args(&shell[1..]).args(["-c", "export UNSET; export -p"]);
                command.env("A", OsStr::from_bytes(value)).env("B", "after");
                let variables = super::parse(&command.output().unwrap().stdout);
                assert_eq!(&variables[&b"A"[..]], value, "{shell:?}");
                assert_eq!(variables[&b"B"[..]], b"after");
                assert!(!variables.contains_key(&b"UNSET"[..]));
            }
        }
    }
}
