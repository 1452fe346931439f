fn main() -> std::process::ExitCode {
    m3_cli::convert::main(std::env::args_os().collect(), m3::VERSION).into()
}
