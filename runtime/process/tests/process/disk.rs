//! A disk that is full, or nearly.

use std::{fs, path::PathBuf};

use scopetree_process::Process;

use crate::support::*;

/// Mounts a disk of this size, in a second host. `None` in the first.
async fn small_disk(t: &Fixture, size: &str) -> Option<PathBuf> {
    if !t.alone(&["unshare", "--mount"]).await {
        return None;
    }
    let disk = t.dir.join("small");
    fs::create_dir(&disk).unwrap();
    let mut mount = std::process::Command::new("mount");
    mount.args(["-t", "tmpfs", "-o", &format!("size={size}"), "small"]).arg(&disk);
    assert!(mount.status().unwrap().success());
    Some(disk)
}

on! { [supervisor, namespace, watchdog, process_group]
    #[ignore = "needs root, to mount a small disk in a namespace of its own"]
    async fn a_full_disk_drops_output_and_spares_the_job(t) {
        let Some(disk) = small_disk(&t, "256k").await else { return Ok(()) };
        let script = "echo FIRST; head -c 5000000 /dev/zero && echo LAST && exit 7";
        let process = t.finish(t.shell(script).log_dir(disk.join("log"))).await?;
        let (status, chunk) = (process.status(), process.output().read(0, 100)?);
        assert_eq!((status.exit_code(), &*chunk.data), (Some(7), "FIRST\n"));
        assert!(status.capture_error.unwrap().contains("No space left"));
        assert_eq!(process.output().read_tail(0, 100)?.data, "LAST\n");
        let files = fs::read_dir(disk.join("log"))?.flatten().filter(|file| file.file_name() != "status");
        let kept: u64 = files.map(|file| file.metadata().unwrap().len()).sum();
        assert_eq!(chunk.dropped_bytes, 5_000_011 - kept);
        // There is room again for whoever records the result.
        fs::write(disk.join("result"), [0; 32 * 1024])?;
    }

    #[ignore = "needs root, to mount a small disk in a namespace of its own"]
    async fn an_exit_is_saved_on_a_disk_that_the_job_has_filled(t) {
        let Some(disk) = small_disk(&t, "256k").await else { return Ok(()) };
        let script = "cat /dev/zero >small/filler 2>&-; exit 0";
        t.finish(t.shell(script).log_dir(disk.join("log"))).await?;
        assert!(fs::write(disk.join("result"), "x").is_err());
        let status = Process::attach(&t.scope, disk.join("log")).await?.wait_empty().await;
        assert_eq!((status.exit_code(), status.supervisor_lost), (Some(0), false));
    }

    #[ignore = "needs root, to mount a small disk in a namespace of its own"]
    async fn twelve_floods_leave_room_for_a_store(t) {
        let Some(disk) = small_disk(&t, "100m").await else { return Ok(()) };
        let flood = async |number: usize| {
            let command = t.shell("head -c 80000000 /dev/zero; echo LAST");
            let process = t.finish(command.log_dir(disk.join(number.to_string()))).await.unwrap();
            assert_eq!(process.output().read_tail(0, 100).unwrap().data, "LAST\n");
            fs::write(disk.join(format!("store{number}")), vec![0; 512 * 1024]).unwrap();
        };
        futures::future::join_all((0..12).map(flood)).await;
        fs::write(disk.join("store"), vec![0; 4 << 20])?;
        for entry in fs::read_dir(&disk)? {
            let path = entry?.path();
            fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path))?;
        }
        for number in 0..12 {
            flood(number).await;
        }
        fs::write(disk.join("store"), vec![0; 4 << 20])?;
    }
}
