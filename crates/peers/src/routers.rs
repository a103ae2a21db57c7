//! BIRD and FRR on a lab's host, each for as long as its value is kept.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use marline_lab::{Host, run, wait_until};
use nix::sys::signal::Signal;

use crate::unpacked;

const PATIENCE: Duration = Duration::from_secs(60);

/// Has the kernel spread connections over a route's next hops, and not only clients.
fn hash_by_port(host: Host) -> Result<()> {
    host.sh("echo 1 | tee /proc/sys/net/ipv[46]/fib_multipath_hash_policy").map(drop)
}

pub struct Bird<'a>(Host<'a>);

impl<'a> Bird<'a> {
    /// The lines that have BIRD put its routes into the kernel, with all their next hops.
    pub const FORWARDING: &'static str = "
        protocol kernel { merge paths; ipv4 { export where source = RTS_BGP; }; }
        protocol kernel { merge paths; ipv6 { export where source = RTS_BGP; }; }";

    pub fn start(host: Host<'a>, configuration: &str) -> Result<Self> {
        hash_by_port(host)?;
        let common = "log stderr all; router id 192.0.2.1; protocol device { scan time 1; }";
        fs::write(host.path("/run/bird.conf")?, format!("{common}\n{configuration}"))?;
        let program = unpacked(host, "bird2", "usr/sbin/bird")?;
        run(host.command(&program).args(["-p", "-c", "/run/bird.conf"]), "")?;
        host.spawn("bird", &[&*program.to_string_lossy(), "-f", "-c", "/run/bird.conf", "-s", "/run/bird.ctl"])?;
        let bird = Self(host);
        wait_until("BIRD", PATIENCE, || bird.ask("show status"))?;
        Ok(bird)
    }

    pub fn ask(&self, command: &str) -> Result<String> {
        run(self.0.command(unpacked(self.0, "bird2", "usr/sbin/birdcl")?).args(["-s", "/run/bird.ctl", command]), "")
    }
}

impl Drop for Bird<'_> {
    fn drop(&mut self) {
        _ = self.0.stop("bird", Signal::SIGTERM);
    }
}

pub struct Frr<'a>(Host<'a>);

impl<'a> Frr<'a> {
    const DAEMONS: [&'static str; 3] = ["zebra", "bfdd", "bgpd"];

    pub fn start(host: Host<'a>, configuration: &str) -> Result<Self> {
        hash_by_port(host)?;
        // The host has its own /etc and /run.
        host.sh("grep -q ^frrvty: /etc/group || echo frrvty:x:64179:root >>/etc/group
            mountpoint -q /var/tmp || mount -t tmpfs tmpfs /var/tmp
            mkdir -p /run/frr /etc/frr; touch /etc/frr/vtysh.conf")?;
        fs::copy(unpacked(host, "frr", "etc/pam.d/frr")?, host.path("/etc/pam.d/frr")?)?;
        let frr = Self(host);
        for daemon in Self::DAEMONS {
            let program = unpacked(host, "frr", &format!("usr/lib/frr/{daemon}"))?;
            let words = [
                "env",
                &frr.libraries()?,
                &program.to_string_lossy(),
                "-u",
                "root",
                "-g",
                "root",
                "-P",
                "0",
                "-f",
                "/dev/null",
                "--log",
                "stdout",
            ];
            host.spawn(daemon, &words)?;
            wait_until(daemon, PATIENCE, || host.sh(&format!("test -S /run/frr/{daemon}.vty")))?;
        }
        fs::write(host.path("/run/frr.conf")?, configuration)?;
        frr.shell(&["-f", "/run/frr.conf"])?;
        Ok(frr)
    }

    fn libraries(&self) -> Result<String> {
        let folder: PathBuf = unpacked(self.0, "frr", &format!("usr/lib/{}-linux-gnu/frr", std::env::consts::ARCH))?;
        Ok(format!("LD_LIBRARY_PATH={}", folder.display()))
    }

    fn shell(&self, words: &[&str]) -> Result<String> {
        let mut command = self.0.command("env");
        run(
            command
                .args([&self.libraries()?, "VTYSH_HISTFILE=/dev/null"])
                .arg(unpacked(self.0, "frr", "usr/bin/vtysh")?)
                .args(words),
            "",
        )
    }

    /// The answer to a command that can give JSON.
    pub fn ask(&self, command: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.shell(&["-c", &format!("{command} json")])?)?)
    }
}

impl Drop for Frr<'_> {
    fn drop(&mut self) {
        Self::DAEMONS.iter().rev().for_each(|daemon| _ = self.0.stop(daemon, Signal::SIGTERM));
        _ = self.0.sh("rm -r /run/frr");
    }
}
