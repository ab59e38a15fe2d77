//! Capture, cursors and text.

use std::fs;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use scopetree_process::{Output, Stdin, render};
use tokio::io::AsyncWriteExt;

use crate::support::*;

fn disk_use(output: &Output) -> u64 {
    let files = fs::read_dir(output.path().parent().unwrap()).unwrap();
    files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
}

on! { [supervisor, namespace, watchdog, process_group]
    async fn a_flood_keeps_its_head_and_tail_within_the_cap(t) {
        let script = "echo FIRST; head -c 300000000 /dev/zero; echo LAST; read -r";
        let command = t.shell(script).output_limit(1 << 20).stdin(Stdin::Pipe);
        let process = command.spawn(&t.scope).await?;
        let output = process.output();
        output.wait_past(300_000_010).await?;
        for ended in [false, true] {
            let (head, tail) = (output.read(0, 100)?, output.read_tail(0, 100)?);
            assert_eq!((&*head.data, &*tail.data), ("FIRST\n", "LAST\n"));
            assert_eq!((head.more, tail.more, tail.next_cursor), (true, false, 300_000_011));
            assert!(disk_use(output) <= 1 << 20);
            assert_eq!(tail.dropped_bytes + disk_use(output), 300_000_011);
            assert_eq!(output.has_ended(), ended);
            drop(process.take_stdin());
            process.wait_finished().await;
        }
        let log = fs::read(output.path())?;
        assert!(log.starts_with(b"FIRST\n") && log.ends_with(b"LAST\n"));
    }

    async fn a_reader_racing_the_writer_gets_the_right_bytes_for_each_offset(t) {
        let expected: String = (1..=200_000).map(|number| format!("{number}\n")).collect();
        for limit in [4096, 2 << 20] {
            let process = t.shell("seq 200000").output_limit(limit).spawn(&t.scope).await?;
            let (output, mut cursor) = (process.output(), 0);
            while output.wait_past(cursor).await? > cursor {
                let chunk = output.read_bytes(cursor, 30_000)?;
                assert!(chunk.start == cursor || limit == 4096);
                assert!(chunk.data == expected.as_bytes()[chunk.start as usize..chunk.next_cursor as usize]);
                cursor = chunk.next_cursor;
            }
            assert_eq!(cursor, expected.len() as u64);
            process.wait_finished().await;
            assert_eq!(fs::read(output.path())? == expected.as_bytes(), limit != 4096);
        }
    }

    async fn what_is_half_written_waits_for_the_next_read(t) {
        let script = r"printf 'a\360\237'; read -r; printf '\230\200\033[3'; read -r; printf '1mb\360'";
        let process = t.shell(script).stdin(Stdin::Pipe).spawn(&t.scope).await?;
        let (output, mut stdin, mut cursor) = (process.output(), process.take_stdin().unwrap(), 0);
        for (written, expected) in [(3, "a"), (8, "😀")] {
            output.wait_past(written - 1).await?;
            let chunk = output.read(cursor, 100)?;
            assert_eq!((&*chunk.data, chunk.more), (expected, false));
            cursor = chunk.next_cursor;
            stdin.write_all(b"\n").await?;
        }
        process.wait_finished().await;
        assert_eq!(output.read(cursor, 100)?.data, "b\u{fffd}");
    }

    async fn no_character_is_broken_at_a_gap_or_a_cursor(t) {
        let script = "printf a; for i in {1..1000}; do printf 😀; done";
        let process = t.finish(t.shell(script).output_limit(1024)).await?;
        for cursor in (0..4010).step_by(7) {
            let chunk = process.output().read(cursor, 10)?;
            let tail = process.output().read_tail(cursor, 1000)?;
            assert!(!chunk.data.contains('\u{fffd}') && !tail.data.contains('\u{fffd}'), "{cursor}");
            assert!(chunk.next_cursor > cursor || !chunk.more);
        }
    }

    async fn progress_is_rendered_away_and_the_raw_bytes_stay(t) {
        let script = r"for i in {0..1000}; do printf '\r\033[32m%d/1000\033[0m' $i; done; printf '\nbad \377!'";
        let process = t.finish(t.shell(script)).await?;
        let chunk = process.output().read(0, 100)?;
        assert_eq!((&*chunk.data, chunk.more), ("1000/1000\nbad \u{fffd}!", false));
        let raw = process.output().read_bytes(0, usize::MAX)?.data;
        assert!(raw.starts_with(b"\r\x1b[32m0/1000") && raw.ends_with(b"\xff!"));
    }

    async fn the_last_output_is_never_lost_and_outlasts_its_scope(t) {
        let scope = t.scope.child("batch");
        let batch = (0..50).map(async |number| {
            let process = t.shell(&format!("printf {number}")).spawn(&scope).await.unwrap();
            process.wait().await.unwrap();
            assert_eq!(text(&process), number.to_string());
            process
        });
        let processes = futures::future::join_all(batch).await;
        scope.close().await?;
        assert_eq!(text(&processes[7]), "7");
    }
}

#[test]
fn rendering() {
    for (raw, expected) in [
        ("a\r\nb\r\n", "a\nb\n"),
        ("50%\r100%\r\x1b[K", "100%"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x07\tb", "link\tb"),
        ("\x1b]never ends\nnext", "\nnext"),
        ("a\n\x08spin |\x08/", "a\nspin /"),
    ] {
        assert_eq!(render(raw.as_bytes()), expected);
    }
}

fn logged(bytes: &[u8]) -> (tempfile::TempDir, Output) {
    let dir = tempfile::tempdir().unwrap();
    let output = Output::open(dir.path());
    fs::write(output.path(), bytes).unwrap();
    (dir, output)
}

fn pages(output: &Output, size: usize) -> Vec<String> {
    let (mut pages, mut cursor) = (Vec::new(), 0);
    loop {
        let chunk = output.read(cursor, size).unwrap();
        assert!(chunk.next_cursor > cursor || !chunk.more);
        cursor = chunk.next_cursor;
        pages.push(chunk.data);
        if !chunk.more {
            assert_eq!(cursor, output.written().unwrap());
            return pages;
        }
    }
}

const AWKWARD_BYTES: &[u8] = b"\x1b\x1b[]\\\x07\x08\r\nm1\xc3\xa9\xe2\xf0\x9f\x80";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pages_of_any_size_add_up_to_the_text(
        words in vec(prop::sample::select(&["a", "é", "日", "😀", "\n", "\r\n", "\x1b[1;31m"][..]), 0..60),
        size in 0..20_usize,
    ) {
        let raw = words.concat();
        let (_dir, output) = logged(raw.as_bytes());
        prop_assert_eq!(pages(&output, size).concat(), render(raw.as_bytes()));
        prop_assert!(render(raw.as_bytes()).ends_with(&output.read_tail(0, size).unwrap().data));
    }

    #[test]
    fn any_read_ends_and_is_the_text_of_its_span(
        raw in vec(prop_oneof![any::<u8>(), prop::sample::select(AWKWARD_BYTES)], 0..40),
    ) {
        let (_dir, output) = logged(&raw);
        let length = raw.len() as u64;
        for (cursor, size) in (0..length + 2).flat_map(|at| [0, 1, 2, 3, 7, 99].map(|size| (at, size))) {
            let (forward, tail) = (output.read(cursor, size)?, output.read_tail(cursor, size)?);
            prop_assert!(forward.next_cursor > cursor || !forward.more);
            prop_assert_eq!((forward.more, tail.next_cursor), (forward.next_cursor < length, length));
            prop_assert!((cursor.min(length)..=cursor + 3).contains(&forward.start));
            for chunk in [forward, tail] {
                prop_assert_eq!(chunk.data, render(&raw[chunk.start as usize..chunk.next_cursor as usize]));
            }
        }
    }

    /// The reference drops the colours and lets the standard library decode the rest.
    #[test]
    fn pages_of_any_bytes_and_colours_agree_with_lossy_decoding(
        runs in vec(vec(prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8, Just(b'\n')], 0..12), 0..8),
        size in 0..24_usize,
    ) {
        let (_dir, output) = logged(&runs.join(&b"\x1b[0;1m"[..]));
        let expected: String = runs.iter().map(|run| String::from_utf8_lossy(run)).collect();
        prop_assert_eq!(pages(&output, size).concat(), expected);
    }

    #[test]
    fn any_bytes_give_bounded_text_without_escapes(raw in vec(any::<u8>(), 0..400), size in 12..60_usize) {
        let (_dir, output) = logged(&raw);
        for page in pages(&output, size).into_iter().chain([output.read_tail(0, size).unwrap().data]) {
            prop_assert!(page.len() <= size && !page.contains(['\x1b', '\r', '\0']), "{page:?}");
        }
    }
}
