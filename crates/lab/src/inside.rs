//! The steps that change the calling process's namespaces. Each needs a new process with a single thread, so the
//! library runs them as `marline lab inside STEP`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd;

use crate::{cgroup, host};

/// The mount namespace is last, since entering it changes what paths mean.
const NAMESPACES: [(&str, CloneFlags); 6] = [
    ("cgroup", CloneFlags::CLONE_NEWCGROUP),
    ("ipc", CloneFlags::CLONE_NEWIPC),
    ("uts", CloneFlags::CLONE_NEWUTS),
    ("net", CloneFlags::CLONE_NEWNET),
    ("pid", CloneFlags::CLONE_NEWPID),
    ("mnt", CloneFlags::CLONE_NEWNS),
];

/// The machine-wide settings that a kubelet writes. A node gets plain files in their place.
const KUBELET_SETTINGS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

/// Makes the namespaces of the host in `dir`, and starts its first process in them.
pub fn create(dir: &Path, tied: bool) -> Result<()> {
    unistd::setsid()?;
    cgroup::join(dir)?;
    unshare(NAMESPACES.iter().map(|(_, flag)| *flag).collect())
        .context("cannot create namespaces; a container must be privileged")?;
    Command::new(std::env::current_exe()?)
        .args(["lab", "inside", "init"])
        .arg(dir)
        .args(tied.then_some("--tied"))
        .spawn()?;
    Ok(())
}

/// The first process of a host. It sets up the file system, prints `ready`, and reaps children for good or, if
/// `tied`, until its input is closed.
pub fn init(dir: &Path, tied: bool) -> Result<()> {
    ensure!(unistd::getpid().as_raw() == 1, "this step runs only as the first process of a new host");
    host::record_self(dir)?;
    let name = dir.file_name().context("the host has no name")?;
    unistd::sethostname(name)?;
    mount("", "/", "", MsFlags::MS_REC | MsFlags::MS_PRIVATE, "")?;
    mount("proc", "/proc", "proc", MsFlags::empty(), "")?;
    umount2("/sys", MntFlags::MNT_DETACH).context("cannot unmount /sys")?;
    mount("sysfs", "/sys", "sysfs", MsFlags::empty(), "")?;
    mount("tmpfs", "/run", "tmpfs", MsFlags::empty(), "mode=755")?;
    overlay(dir, "etc")?;
    let hosts = format!("127.0.0.1 localhost {}\n::1 localhost\n", name.display());
    for (file, text) in [("/etc/resolv.conf", "nameserver 127.0.0.1\n"), ("/etc/hosts", &hosts)] {
        _ = fs::remove_file(file);
        fs::write(file, text)?;
    }
    if cgroup::has_any(dir) {
        prepare_node(dir)?;
    }
    mount("", "/", "", MsFlags::MS_REC | MsFlags::MS_SHARED, "")?;

    let child_ended = SigSet::from(Signal::SIGCHLD);
    child_ended.thread_block()?;
    println!("ready");
    let null = File::options().write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    if tied {
        std::thread::spawn(|| std::process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into()));
    }
    loop {
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status != WaitStatus::StillAlive) {}
        child_ended.wait()?;
    }
}

fn prepare_node(dir: &Path) -> Result<()> {
    cgroup::mount_inside(dir)?;
    overlay(dir, "opt")?;
    for (own, place) in [("lib", "/var/lib"), ("log", "/var/log"), ("cni-conf", "/etc/cni"), ("cni-bin", "/opt/cni")] {
        ensure!(!dir.starts_with(place), "a node has its own {place}. Set MARLINE_LAB_HOME to a folder outside it");
        fs::create_dir_all(dir.join(own))?;
        fs::create_dir_all(place)?;
        mount(dir.join(own), place, "", MsFlags::MS_BIND, "")?;
    }
    fs::create_dir("/run/settings")?;
    for setting in KUBELET_SETTINGS {
        let (real, stand_in) =
            (Path::new("/proc/sys").join(setting), Path::new("/run/settings").join(setting.replace('/', ".")));
        if let Ok(value) = fs::read(&real) {
            fs::write(&stand_in, value)?;
            mount(stand_in, real, "", MsFlags::MS_BIND, "")?;
        }
    }
    Ok(())
}

/// Gives the host a copy-on-write view of one of the machine's top folders.
fn overlay(dir: &Path, folder: &str) -> Result<()> {
    // Relative paths keep the folder's name out of the mount options.
    std::env::set_current_dir(dir)?;
    [folder, &format!("{folder}.work")].iter().try_for_each(fs::create_dir_all)?;
    let options = format!("lowerdir=/{folder},upperdir={folder},workdir={folder}.work");
    let mounted = mount("overlay", format!("/{folder}"), "overlay", MsFlags::empty(), &options);
    mounted.context("a lab needs overlayfs on its folder; set MARLINE_LAB_HOME to one on ext4, XFS or Btrfs")
}

pub(crate) fn mount(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    kind: &str,
    flags: MsFlags,
    options: &str,
) -> Result<()> {
    let target = target.as_ref();
    nix::mount::mount(Some(source.as_ref()), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {}", target.display()))
}

/// Runs a command on the host in `dir`, and gives its exit code.
pub fn enter(dir: &Path, words: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let (pid, working_dir) = (host::running(dir).context("the host is no longer running")?, std::env::current_dir());
    let namespaces = NAMESPACES.iter().map(|(name, flag)| Ok((File::open(format!("/proc/{pid}/ns/{name}"))?, *flag)));
    let namespaces = namespaces.collect::<io::Result<Vec<_>>>()?;
    cgroup::join(dir)?;
    for (namespace, flag) in namespaces {
        setns(namespace, flag).context("cannot enter the host")?;
    }
    _ = working_dir.and_then(std::env::set_current_dir);

    let mut child =
        Command::new(program).args(arguments).spawn().with_context(|| format!("cannot run {}", program.display()))?;
    // The terminal sends its own signals to the child as well. The others are passed on.
    let signals: SigSet =
        [Signal::SIGCHLD, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect();
    signals.thread_block()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8));
        }
        if let signal @ (Signal::SIGTERM | Signal::SIGHUP) = signals.wait()? {
            nix::sys::signal::kill(unistd::Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}
