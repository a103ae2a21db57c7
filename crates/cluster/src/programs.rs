//! Finding or fetching the Kubernetes programs.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::Error;

pub const KUBERNETES: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"];
/// The patch release that each minor version stands for. The last is the default.
const KNOWN: [(u32, u32); 5] = [(30, 3), (31, 4), (32, 3), (33, 4), (34, 3)];
const RELEASES: &str = "https://dl.k8s.io/release";

/// A Kubernetes release, 1.30 or newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub minor: u32,
    pub patch: u32,
}

impl Default for Version {
    fn default() -> Self {
        let [.., (minor, patch)] = KNOWN;
        Self { minor, patch }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}", self.minor, self.patch)
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Option<Vec<u32>> =
            text.trim().trim_start_matches('v').split('.').map(|part| part.parse().ok()).collect();
        match numbers.as_deref() {
            Some(&[1, minor] | &[1, minor, _]) if minor < KNOWN[0].0 => {
                Err(format!("Marline needs Kubernetes 1.{} or newer", KNOWN[0].0))
            }
            Some(&[1, minor, patch]) => Ok(Self { minor, patch }),
            Some(&[1, minor]) => match KNOWN.iter().find(|(known, _)| *known == minor) {
                Some(&(minor, patch)) => Ok(Self { minor, patch }),
                None => Err(format!("name a patch release of 1.{minor}, such as 1.{minor}.0")),
            },
            _ => Err(format!("write a version such as 1.34 or {}", Self::default())),
        }
    }
}

/// The first executable file of this name in `dirs`.
pub fn find(name: &str, dirs: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    dirs.into_iter().map(|dir| dir.join(name)).find(runs)
}

/// The folders of `PATH`, and those that `sudo` or a user's `PATH` may lack.
pub fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from))
        .collect()
}

/// The folder in `cache` with the [`KUBERNETES`] programs. If there is none yet, they come from conda-forge where
/// micromamba is installed, and else from the Kubernetes project, checked against its checksums.
pub fn fetch(version: Version, cache: &Path, progress: &dyn Fn(&str)) -> Result<PathBuf, Error> {
    let dir = cache.join(format!("kubernetes-{version}"));
    let attempt = || -> Result<(), Box<dyn std::error::Error>> {
        fs::create_dir_all(cache)?;
        let lock = File::create(cache.join(".lock"))?;
        lock.lock()?;
        if dir.exists() {
            return Ok(());
        }
        // The folder appears only when it is complete.
        let staging = cache.join(".staging");
        _ = fs::remove_dir_all(&staging);
        fs::create_dir_all(staging.join("bin"))?;
        let fetched = match find("micromamba", search_path()) {
            Some(micromamba) => {
                progress(&format!("Fetching Kubernetes {version} from conda-forge"));
                from_conda_forge(&micromamba, version, &staging)
            }
            None => {
                progress(&format!("Downloading Kubernetes {version}"));
                release_url(version)
                    .and_then(|url| KUBERNETES.iter().try_for_each(|name| download(&url, name, &staging.join("bin"))))
            }
        };
        let moved = fetched.and_then(|()| fs::rename(staging.join("bin"), &dir));
        fs::remove_dir_all(&staging)?;
        Ok(moved?)
    };
    attempt().map_err(|error| Error::Programs(format!("cannot fetch Kubernetes {version}: {error}")))?;
    Ok(dir)
}

fn from_conda_forge(micromamba: &Path, version: Version, staging: &Path) -> io::Result<()> {
    let prefix = staging.join("conda");
    let mut command = Command::new(micromamba);
    command
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix);
    let output = command.args(["server", "client"].map(|part| format!("kubernetes-{part}={version}"))).output()?;
    if !output.status.success() {
        return Err(io::Error::other(format!("micromamba failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    KUBERNETES.iter().try_for_each(|name| fs::rename(prefix.join("bin").join(name), staging.join("bin").join(name)))
}

/// Kubernetes' name of this machine's architecture.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn release_url(version: Version) -> io::Result<String> {
    match architecture() {
        name @ ("amd64" | "arm64") => Ok(format!("{RELEASES}/v{version}/bin/linux/{name}")),
        other => Err(io::Error::other(format!("the Kubernetes project publishes no programs for {other}"))),
    }
}

fn download(folder_url: &str, name: &str, dir: &Path) -> io::Result<()> {
    #[expect(deprecated, reason = "the other provider needs a large C library, for post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(provider));
    let config = ureq::Agent::config_builder().tls_config(tls.build()).timeout_connect(Some(Duration::from_secs(20)));
    let agent = config.timeout_global(Some(Duration::from_secs(1800))).build().new_agent();
    let get = |url: &str| {
        agent
            .get(url)
            .call()
            .map(|it| it.into_body().into_reader())
            .map_err(|error| io::Error::other(format!("{url}: {error}")))
    };

    let (url, mut checksum) = (format!("{folder_url}/{name}"), String::new());
    get(&format!("{url}.sha256"))?.take(1024).read_to_string(&mut checksum)?;
    let (mut body, mut file) = (get(&url)?, File::create(dir.join(name))?);
    let (mut digest, mut buffer) = (ring::digest::Context::new(&ring::digest::SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = body.read(&mut buffer)? {
        digest.update(&buffer[..length]);
        file.write_all(&buffer[..length])?;
    }
    if checksum.split_whitespace().next() != Some(&hex::encode(digest.finish())) {
        return Err(io::Error::other(format!("{url} does not match its checksum")));
    }
    file.set_permissions(Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn versions_are_read_or_refused_with_the_reason() {
        for (text, expected) in [
            ("1.34", Ok("1.34.3")),
            ("v1.33.9", Ok("1.33.9")),
            ("1.29.4", Err("Marline needs Kubernetes 1.30 or newer")),
            ("1.99", Err("name a patch release of 1.99, such as 1.99.0")),
            ("1.34/../x", Err("write a version such as 1.34 or 1.34.3")),
        ] {
            assert_eq!(text.parse::<Version>().map(|it| it.to_string()).as_deref().map_err(String::as_str), expected);
        }
    }

    #[test]
    fn a_download_becomes_a_program_only_if_it_matches_its_checksum() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let checksum = hex::encode(ring::digest::digest(&ring::digest::SHA256, b"program"));
        std::thread::spawn(move || {
            for body in [&checksum, "program", &checksum, "tampered"] {
                let (mut stream, _) = listener.accept().unwrap();
                BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .for_each(drop);
                write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                    .unwrap();
            }
        });
        let dir = tempfile::tempdir().unwrap();
        download(&url, "good", dir.path()).unwrap();
        assert_eq!(fs::read(find("good", [dir.path().to_owned()]).unwrap()).unwrap(), b"program");
        assert_eq!(
            download(&url, "bad", dir.path()).unwrap_err().to_string(),
            format!("{url}/bad does not match its checksum")
        );
        assert_eq!(find("bad", [dir.path().to_owned()]), None);
    }
}
