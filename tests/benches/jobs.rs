//! What a job costs through `scopetree mcp`, beside the bare operation.
//!
//! Each row starts a new server on a new state directory. See docs/benchmarks/jobs.md.

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("this benchmark reads /proc, so it needs Linux");
}

#[cfg(target_os = "linux")]
fn main() {
    // `cargo test --benches` runs this too, without `--bench`.
    if std::env::args().any(|argument| argument == "--bench") {
        rows::short_command();
        rows::large_output();
        rows::parked_jobs();
    }
}

#[cfg(target_os = "linux")]
mod rows {
    use std::{
        fs,
        process::{Command, Stdio},
        time::{Duration, Instant},
    };

    use scopetree_tests::{Sandbox, mcp::McpClient, sandbox};
    use serde_json::{Value, json};

    pub(super) fn short_command() {
        const WARM_UP: usize = 50;
        const ROUNDS: usize = 1000;
        let sandbox = sandbox!();
        let (mut client, mut bash) = (server(&sandbox), bash(&sandbox, "true"));
        let mut times = Times::default();
        for _ in 0..WARM_UP + ROUNDS {
            time(&mut times.ours, || shell(&mut client, "true"));
            settle();
            time(&mut times.bare, || assert!(bash.status().unwrap().success()));
            settle();
        }
        times.ours.drain(..WARM_UP);
        times.bare.drain(..WARM_UP);
        times.report("true", 3.0);
    }

    pub(super) fn large_output() {
        const BYTES: u64 = 300_000_000;
        const ROUNDS: usize = 7;
        let sandbox = sandbox!();
        let source = format!("yes 'a line of build output, of the usual length' | head -c {BYTES}");
        let (mut client, file) = (server(&sandbox), sandbox.cwd().join("out"));
        let mut piped = bash(&sandbox, &format!("{source} | cat >out"));
        shell(&mut client, "true");
        let (idle, mut times) = (client.footprint(), Times::default());
        for _ in 0..ROUNDS {
            let reply = time(&mut times.ours, || shell(&mut client, &source));
            assert_eq!(reply["next_cursor"], BYTES);
            // Neither side waits for the disk to take what the other wrote.
            fs::remove_file(reply["log_path"].as_str().unwrap()).unwrap();
            time(&mut times.bare, || assert!(piped.status().unwrap().success()));
            assert_eq!(file.metadata().unwrap().len(), BYTES);
            fs::remove_file(&file).unwrap();
        }
        times.report("output", 1.5);
        verdict("growth output_mib", mib(client.footprint().peak_kib, idle.resident_kib), 16.0);
    }

    pub(super) fn parked_jobs() {
        const JOBS: usize = 200;
        let sandbox = sandbox!();
        let mut client = server(&sandbox);
        shell(&mut client, "true");
        std::thread::sleep(Duration::from_millis(200));
        let (idle, started) = (client.footprint(), Instant::now());
        let park = json!({ "command": "sleep 600", "background": true });
        let jobs: Vec<_> =
            (0..JOBS).map(|_| client.call("shell", park.clone())["job"].take()).collect();
        println!("parked: {JOBS} jobs started in {:.0?}", started.elapsed());
        let listed = client.call("job_list", json!({}));
        let running =
            listed["jobs"].as_array().unwrap().iter().filter(|job| job["state"] == "running");
        assert_eq!(running.count(), JOBS);
        let parked = client.footprint();
        println!("parked: from {idle:?} to {parked:?}");
        for job in jobs {
            assert_eq!(client.call("job_stop", json!({ "job": job }))["state"], "stopped");
        }
        std::thread::sleep(Duration::from_millis(200));
        let kept = client.footprint().descriptors.saturating_sub(idle.descriptors);
        verdict("growth parked_mib", mib(parked.resident_kib, idle.resident_kib), 8.0);
        verdict("growth parked_threads", parked.threads.saturating_sub(idle.threads) as f64, 8.0);
        verdict("growth descriptors_after", kept as f64, 0.0);
    }

    fn server(sandbox: &Sandbox) -> McpClient {
        McpClient::start(sandbox.command(["mcp"]).into_std().stderr(Stdio::inherit()))
    }

    fn shell(client: &mut McpClient, command: &str) -> Value {
        let reply = client.call("shell", json!({ "command": command }));
        assert_eq!(reply["state"], "completed", "{reply}");
        reply
    }

    /// Named by its path: with a bare name and its own `PATH`, std would take a slower way to spawn.
    fn bash(sandbox: &Sandbox, script: &str) -> Command {
        let mut command = sandbox.program("/bin/bash").into_std();
        command.args(["-c", script]).stdout(Stdio::inherit()).stderr(Stdio::inherit());
        command
    }

    /// What the server does after its reply must not slow the bare operation.
    fn settle() {
        std::thread::sleep(Duration::from_millis(2));
    }

    fn time<T>(samples: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let value = work();
        samples.push(started.elapsed());
        value
    }

    #[derive(Default)]
    struct Times {
        ours: Vec<Duration>,
        bare: Vec<Duration>,
    }

    impl Times {
        fn report(self, name: &str, required: f64) {
            let [ours, bare] =
                [("ours", self.ours), ("bare", self.bare)].map(|(side, mut times)| {
                    times.sort();
                    let (median, p95) = (times[times.len() / 2], times[times.len() * 95 / 100]);
                    println!("{name}: {side} median {median:.2?}, p95 {p95:.2?}");
                    median
                });
            verdict(&format!("ratio {name}"), ours.div_duration_f64(bare), required);
        }
    }

    fn mib(now_kib: u64, before_kib: u64) -> f64 {
        now_kib.saturating_sub(before_kib) as f64 / 1024.0
    }

    fn verdict(name: &str, value: f64, required: f64) {
        let verdict = if value <= required { "met" } else { "MISSED" };
        println!("{name} {value:.2} (at most {required}: {verdict})");
    }
}
