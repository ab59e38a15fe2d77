//! The `scopetree` binary, built where the tests can find it.

fn main() -> std::process::ExitCode {
    scopetree_agent::main()
}
