// The root of the supervisor program. `build.rs` compiles it; the library lints its modules.
// Every job would pay for Rust's own entry point, which reads `/proc/self/maps`.
#![no_main]
mod shared;
mod supervisor;

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    supervisor::main().is_err().into()
}
