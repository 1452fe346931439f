fn main() -> std::process::ExitCode {
    m3::programs::convert::main(std::env::args_os().collect()).into()
}
