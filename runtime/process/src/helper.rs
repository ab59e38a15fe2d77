// The root of the supervisor program. `build.rs` compiles it; the library lints its modules.
mod shared;
mod supervisor;
use supervisor::main;
