fn main() -> std::process::ExitCode {
    m3::isolate_drivers();
    m3::programs::run::main(std::env::args_os().collect()).into()
}
