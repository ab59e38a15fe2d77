//! Compiles the supervisor, which the library embeds.

use std::{env, fs, path::PathBuf, process::Command};

/// The supervisor declares its own system calls, with the numbers that these share on Linux.
const ARCHITECTURES: &[&str] =
    &["aarch64", "arm", "loongarch64", "powerpc64", "riscv64", "s390x", "x86", "x86_64"];

fn main() {
    for source in ["src/helper.rs", "src/shared", "src/supervisor"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let var = |name| env::var(name).unwrap_or_default();
    let image = PathBuf::from(var("OUT_DIR")).join("supervisor");
    // An empty image tells the library to use process groups.
    let go_without = || fs::write(&image, []).expect("OUT_DIR is writable");
    let is_supported = match var("CARGO_CFG_TARGET_OS").as_str() {
        "linux" => ARCHITECTURES.contains(&var("CARGO_CFG_TARGET_ARCH").as_str()),
        "macos" => true,
        "freebsd" => var("CARGO_CFG_TARGET_POINTER_WIDTH") == "64",
        _ => false,
    };
    if !is_supported {
        return go_without();
    }

    let mut rustc = Command::new(var("RUSTC"));
    rustc.args(["src/helper.rs", "--edition=2024", "--cap-lints=allow", "-o"]).arg(&image);
    rustc.args(["--target", &var("TARGET")]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    // A static host needs a static supervisor. An instrumented one would litter profiles.
    let flags = var("CARGO_ENCODED_RUSTFLAGS");
    let flags = flags.replace("-C\x1f", "-C").replace("-Z\x1f", "-Z");
    let instruments = |flag: &str| {
        ["-Cinstrument-coverage", "-Cprofile-", "-Zsanitizer"].iter().any(|f| flag.starts_with(f))
    };
    rustc.args(flags.split('\x1f').filter(|flag| !flag.is_empty() && !instruments(flag)));
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ccodegen-units=1"]);
    // It runs with no environment, so it could not find a shared `std`.
    rustc.arg("-Cprefer-dynamic=no");

    // Every job pays for loading libgcc_s, so link its unwinder in where the toolchain can.
    let mut lean = Command::new(rustc.get_program());
    lean.args(rustc.get_args()).args(["-Clto", "-lstatic:-bundle,+whole-archive=gcc_eh"]);
    if var("CARGO_CFG_TARGET_ENV") == "gnu" && lean.output().is_ok_and(|lean| lean.status.success())
    {
        return;
    }
    let built = rustc.output().expect("cargo names a compiler that runs");
    if built.status.success() {
        return;
    }
    let errors = String::from_utf8_lossy(&built.stderr);
    // `cargo check` for another target works without its linker, and must go on working. So must
    // a build on a system where the supervisor is not tested.
    let is_tested = var("TARGET") == var("HOST") && var("CARGO_CFG_TARGET_OS") == "linux";
    assert!(!is_tested, "the supervisor did not compile:\n{errors}");
    let reason = errors.lines().next().unwrap_or_default();
    println!("cargo::warning=no supervisor for this target, so jobs use process groups: {reason}");
    go_without();
}
