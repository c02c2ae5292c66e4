//! Fetches the peers into a folder. Nothing is installed on the host, and no service starts.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const DEBIAN_PACKAGES: [&str; 2] = ["nginx", "haproxy"];
/// Pinned, because their flags change between releases.
pub const SMG_VERSION: &str = "1.13.0";
pub const VLLM_ROUTER_VERSION: &str = "0.1.17";

/// A command for nginx or HAProxy, unpacked with whichever of their libraries the host lacks.
pub fn from_debian(folder: &Path, program: &str) -> Result<Command> {
    let root = once(folder.join("debian"), unpack_debian)?;
    let mut libraries = OsString::from(root.join("usr/lib"));
    libraries.push(format!("/{}-linux-gnu", std::env::consts::ARCH));
    let mut command = Command::new(root.join("usr/sbin").join(program));
    command.env("LD_LIBRARY_PATH", libraries);
    Ok(command)
}

/// A command for SMG or vllm-router.
pub fn from_pypi(folder: &Path, program: &str) -> Result<Command> {
    let venv = once(folder.join("venv"), |venv| {
        output(Command::new("python3").args(["-m", "venv"]).arg(venv))?;
        let packages = [format!("smg=={SMG_VERSION}"), format!("vllm-router=={VLLM_ROUTER_VERSION}")];
        output(Command::new(venv.join("bin/python")).args(["-m", "pip", "install", "--quiet"]).args(packages))?;
        Ok(())
    })?;
    let mut command = Command::new(venv.join("bin/python"));
    command.arg(venv.join("bin").join(program));
    Ok(command)
}

/// An installation that was interrupted has no mark, and is made again.
fn once(folder: PathBuf, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let mark = folder.join("installed");
    if !mark.exists() {
        eprintln!("Installing into {}", folder.display());
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        install(&folder)?;
        fs::write(mark, "")?;
    }
    Ok(folder)
}

fn unpack_debian(root: &Path) -> Result<()> {
    let mut simulate = Command::new("apt-get");
    simulate.args(["install", "--simulate", "--no-install-recommends"]).args(DEBIAN_PACKAGES).env("LC_ALL", "C");
    let plan = output(&mut simulate).context("cannot find nginx and HAProxy; `apt-get update` may help")?;
    let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let downloads = tempfile::tempdir()?;
    let libraries = missing.filter(|package| package.starts_with("lib"));
    output(Command::new("apt-get").arg("download").args(DEBIAN_PACKAGES).args(libraries).current_dir(&downloads))?;
    for package in fs::read_dir(&downloads)? {
        output(Command::new("dpkg-deb").arg("--extract").arg(package?.path()).arg(root))?;
    }
    Ok(())
}

/// What the command writes to both streams, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{program} failed ({}):\n{}", output.status, text.trim_end());
    Ok(text)
}
