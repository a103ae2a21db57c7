//! A node's cgroups, in which its kubelet and runtime make their own. They are below the caller's, so that a lab
//! stays inside the caller's limits.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use serde::{Deserialize, Serialize};

use crate::inside::mount;

const ROOT: &str = "/sys/fs/cgroup";
/// The file in a host's folder that lists its cgroups.
const RECORD: &str = "cgroups.json";
/// In version 2 only leaves hold processes, so the node's own live here.
const LEAF: &str = "init";

#[derive(Serialize, Deserialize)]
struct Hierarchy {
    mount_point: PathBuf,
    /// As mount options; empty for version 2.
    controllers: String,
    /// The node's cgroup, as the machine sees it.
    dir: PathBuf,
}

impl Hierarchy {
    fn is_only_one(&self) -> bool {
        self.mount_point == Path::new(ROOT)
    }
}

/// The caller's own cgroup in each mounted hierarchy, from the text of `/proc/self/cgroup` and `mountinfo`.
fn own(cgroups: &str, mounts: &str) -> Vec<Hierarchy> {
    let hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        mounts.lines().find_map(|mount| {
            let (place, source) = mount.split_once(" - ")?;
            let (&[_, _, _, root, point, ..], &[kind, _, options]) =
                (&place.split(' ').collect::<Vec<_>>()[..], &source.split(' ').collect::<Vec<_>>()[..])
            else {
                return None;
            };
            let matches = match controllers.split(',').next()? {
                "" => kind == "cgroup2",
                first => kind == "cgroup" && options.split(',').any(|option| option == first),
            };
            let below =
                Path::new(path).strip_prefix(root).ok().filter(|_| matches && Path::new(point).starts_with(ROOT))?;
            Some(Hierarchy {
                mount_point: point.into(),
                controllers: controllers.into(),
                dir: Path::new(point).join(below),
            })
        })
    };
    cgroups.lines().filter_map(hierarchy).collect()
}

/// Version 2 gives controllers only to the children of a cgroup that has no processes, which the caller's own has.
/// So the node goes below the nearest one that hands down what a kubelet needs.
fn delegating_ancestor(dir: &Path) -> Result<PathBuf> {
    let delegates = |dir: &&Path| {
        let enabled = fs::read_to_string(dir.join("cgroup.subtree_control")).unwrap_or_default();
        ["cpu", "cpuset", "memory", "pids"].iter().all(|needed| enabled.split_whitespace().any(|it| it == *needed))
    };
    let found = dir.ancestors().take_while(|dir| dir.starts_with(ROOT)).find(delegates);
    let remedy = "Start the lab with `systemd-run --scope --property Delegate=yes marline lab up`";
    found.map(Path::to_owned).with_context(|| {
        format!("no cgroup above {} hands down the cpu, cpuset, memory and pids controllers. {remedy}", dir.display())
    })
}

fn recorded(host: &Path) -> Result<Vec<Hierarchy>> {
    match fs::read(host.join(RECORD)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        // A record that was cut short was never acted on.
        bytes => Ok(serde_json::from_slice(&bytes?).unwrap_or_default()),
    }
}

/// Makes the cgroups of the node in the folder `host`, having first recorded them there.
pub(crate) fn create(host: &Path) -> Result<()> {
    let name = format!("marline-lab-{:016x}", marline_model::fingerprint(host.as_os_str().as_encoded_bytes()));
    let mut hierarchies = own(&fs::read_to_string("/proc/self/cgroup")?, &fs::read_to_string("/proc/self/mountinfo")?);
    anyhow::ensure!(!hierarchies.is_empty(), "a lab needs cgroups, and none are mounted under {ROOT}");
    for hierarchy in &mut hierarchies {
        let parent = if hierarchy.is_only_one() { delegating_ancestor(&hierarchy.dir)? } else { hierarchy.dir.clone() };
        hierarchy.dir = parent.join(&name);
    }
    fs::write(host.join(RECORD), serde_json::to_vec(&hierarchies)?)?;
    for Hierarchy { dir, controllers, .. } in &hierarchies {
        fs::create_dir_all(dir).with_context(|| format!("cannot create the cgroup {}", dir.display()))?;
        if controllers.split(',').any(|controller| controller == "cpuset") {
            // In version 1 a new cpuset has no processors, and takes no process until it has.
            for setting in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(dir.join(setting), fs::read(dir.with_file_name(setting))?)?;
            }
        }
    }
    Ok(())
}

/// Whether the host is a node.
pub(crate) fn has_any(host: &Path) -> bool {
    host.join(RECORD).exists()
}

/// Moves the calling process into a host's cgroups, if it has any.
pub(crate) fn join(host: &Path) -> Result<()> {
    recorded(host)?.iter().try_for_each(|Hierarchy { dir, .. }| {
        let dir = Some(dir.join(LEAF)).filter(|leaf| leaf.exists()).unwrap_or_else(|| dir.clone());
        fs::write(dir.join("cgroup.procs"), "0").with_context(|| format!("cannot join the cgroup {}", dir.display()))
    })
}

/// Mounts the hierarchies in the node, where its own cgroups are the roots.
pub(crate) fn mount_inside(host: &Path) -> Result<()> {
    let hierarchies = recorded(host)?;
    if !hierarchies.iter().any(Hierarchy::is_only_one) {
        mount("tmpfs", ROOT, "tmpfs", MsFlags::empty(), "mode=755")?;
    }
    for hierarchy @ Hierarchy { mount_point, controllers, .. } in &hierarchies {
        fs::create_dir_all(mount_point)?;
        let (kind, options) = match controllers.as_str() {
            "" => ("cgroup2", String::new()),
            named if named.starts_with("name=") => ("cgroup", format!("none,{named}")),
            list => ("cgroup", list.to_owned()),
        };
        mount(kind, mount_point, kind, MsFlags::empty(), &options)?;
        for shared in controllers.split(',').filter(|_| controllers.contains(',')) {
            std::os::unix::fs::symlink(mount_point, Path::new(ROOT).join(shared))?;
        }
        if hierarchy.is_only_one() {
            fs::create_dir(mount_point.join(LEAF))?;
            // The process that created this one may not have ended yet.
            crate::wait_until("the node's cgroup to be empty", std::time::Duration::from_secs(10), || {
                fs::write(mount_point.join(LEAF).join("cgroup.procs"), "0")?;
                let available = fs::read_to_string(mount_point.join("cgroup.controllers"))?;
                let all: String = available.split_whitespace().map(|controller| format!("+{controller} ")).collect();
                Ok(fs::write(mount_point.join("cgroup.subtree_control"), all)?)
            })?;
        }
    }
    Ok(())
}

/// Removes a host's cgroups. A repeated call does nothing.
pub(crate) fn remove(host: &Path) -> Result<()> {
    fn remove_tree(dir: &Path) -> io::Result<()> {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                remove_tree(&entry.path())?;
            }
        }
        fs::remove_dir(dir)
    }
    let left =
        recorded(host)?.into_iter().map(|hierarchy| hierarchy.dir).filter(|dir| dir.starts_with(ROOT) && dir.exists());
    left.into_iter()
        .try_for_each(|dir| remove_tree(&dir).with_context(|| format!("cannot remove the cgroup {}", dir.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dirs(cgroups: &str, mounts: &str) -> Vec<String> {
        own(cgroups, mounts).iter().map(|hierarchy| hierarchy.dir.display().to_string()).collect()
    }

    #[test]
    fn the_own_cgroup_is_found_in_both_versions() {
        let unified = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        assert_eq!(dirs("0::/user.slice/a.scope", unified), ["/sys/fs/cgroup/user.slice/a.scope"]);
        let split = "31 30 0:27 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                     32 30 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                     33 30 0:29 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd";
        assert_eq!(
            dirs("4:pids:/\n3:cpuset:/a\n2:cpu,cpuacct:/box/b\n1:name=systemd:/c\n0::/", split),
            ["/sys/fs/cgroup/cpuset/a", "/sys/fs/cgroup/cpu,cpuacct/b", "/sys/fs/cgroup/systemd/c"]
        );
    }
}
