//! The reference agent.

fn main() -> std::process::ExitCode {
    scopetree_agent::main()
}
