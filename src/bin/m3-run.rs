fn main() -> std::process::ExitCode {
    m3::isolate_drivers();
    m3_cli::run::main(std::env::args_os().collect(), m3::VERSION).into()
}
