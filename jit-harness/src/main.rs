//! The `looplift` command.

fn main() -> std::process::ExitCode {
    looplift_cli::cli::main()
}
