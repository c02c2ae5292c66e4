use mimalloc::MiMalloc;
use shard::allocator::Reusing;

#[global_allocator]
static ALLOCATOR: Reusing<MiMalloc> = Reusing(MiMalloc);

fn main() -> std::process::ExitCode {
    expediter::cli::main()
}
