//! Keeps glibc from copying with `rep movsb` on AMD processors.
//!
//! There the instruction is many times slower when source and destination are nearly aligned with
//! each other, as they are whenever a template puts a few bytes before a prompt. On an EPYC with
//! glibc 2.36 that is 3% of a request's CPU. glibc reads the setting only as a process starts.

use std::os::unix::process::CommandExt;
use std::process::Command;

const VARIABLE: &str = "GLIBC_TUNABLES";
const TUNABLE: &str = "glibc.cpu.x86_rep_movsb_threshold";
/// glibc drops its variable for a privileged program, so another one marks the second start.
const MARK: &str = "EXPEDITER_MEMCPY_SET";

/// Starts this program again in place, with the same process id and descriptors, if that would help.
/// It must be called before any thread starts or any inherited socket is taken.
pub fn restart_if_slow() {
    let tunables = std::env::var(VARIABLE).unwrap_or_default();
    let is_amd = || std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|cpus| cpus.contains("AuthenticAMD"));
    if tunables.contains(TUNABLE) || std::env::var_os(MARK).is_some() || !is_amd() {
        return;
    }
    let mut arguments = std::env::args_os();
    let (Ok(program), Some(name)) = (std::env::current_exe(), arguments.next()) else { return };
    let tunables = format!("{TUNABLE}=0x7fffffff:{tunables}");
    // This returns only if it fails, and then we run as we are.
    let _ = Command::new(program)
        .arg0(name)
        .args(arguments)
        .env(VARIABLE, tunables.trim_end_matches(':'))
        .env(MARK, "1")
        .exec();
}
