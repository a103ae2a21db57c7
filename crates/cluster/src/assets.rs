use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use crate::pki::{Authority, Credential, Subject};
use crate::{Config, Error};

/// The layout of the folder, which its file `format` states.
const FORMAT: u32 = 1;
/// The only client that extension API servers believe about who is calling.
pub(crate) const AGGREGATOR: &str = "front-proxy-client";

/// A cluster's folder of certificates, under `tls`, and kubeconfigs, under `auth`.
pub struct Assets {
    dir: PathBuf,
    pub(crate) config: Config,
    authority: Authority,
}

impl Assets {
    /// Makes new authorities and the control plane's credentials. No existing file is overwritten.
    pub fn create(dir: &Path, config: Config) -> Result<Self, Error> {
        let assets = Self { dir: dir.to_owned(), config, authority: Authority::new("kubernetes-ca")? };
        let (config, kubernetes) = (&assets.config, &assets.authority);
        assets.write("format", &format!("{FORMAT}\n"))?;

        let machine = ["localhost", "127.0.0.1", "::1", &config.api_address.to_string()].map(String::from);
        let mut hosts = Vec::from(["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from));
        hosts.push(format!("kubernetes.default.svc.{}", config.domain));
        hosts.extend(
            config
                .service_ranges
                .iter()
                .filter_map(|range| range.hosts().find(|it| *it != range.addr()))
                .map(|it| it.to_string()),
        );
        hosts.extend(machine.clone());
        assets.save("tls/k8s/ca", &kubernetes.credential())?;
        assets.save("tls/k8s/apiserver", &kubernetes.issue(&Subject::server("kube-apiserver", hosts))?)?;
        assets.save(
            "tls/k8s/kubelet-client",
            &kubernetes.issue(&Subject::client("kube-apiserver-kubelet-client", None))?,
        )?;
        let service_accounts = rcgen::KeyPair::generate()?;
        assets.write("tls/k8s/service-account.key", &service_accounts.serialize_pem())?;
        assets.write("tls/k8s/service-account.pub", &service_accounts.public_key_pem())?;

        let aggregation = Authority::new("kubernetes-front-proxy-ca")?;
        assets.save("tls/k8s/aggregation-ca", &aggregation.credential())?;
        assets.save("tls/k8s/aggregation-client", &aggregation.issue(&Subject::client(AGGREGATOR, None))?)?;

        let etcd = Authority::new("etcd-ca")?;
        assets.save("tls/etcd/etcd-client-ca", &etcd.credential())?;
        assets.save("tls/etcd/etcd-client", &etcd.issue(&Subject::client("etcd-client", None))?)?;
        for role in ["server", "peer"] {
            // etcd also connects to itself with these.
            let subject = Subject { client: true, ..Subject::server(&format!("etcd-{role}"), machine.to_vec()) };
            assets.save(&format!("tls/etcd/{role}"), &etcd.issue(&subject)?)?;
            assets.write(&format!("tls/etcd/{role}-ca.crt"), &etcd.credential().certificate)?;
        }

        assets.add_kubeconfig("admin", &Subject::client("kubernetes-admin", Some("system:masters")))?;
        assets.add_kubeconfig("controller-manager", &Subject::client("system:kube-controller-manager", None))?;
        assets.add_kubeconfig("scheduler", &Subject::client("system:kube-scheduler", None))?;
        Ok(assets)
    }

    /// Makes a kubelet's kubeconfig and serving certificate.
    pub fn add_node(&self, node: &str, addresses: &[IpAddr]) -> Result<(), Error> {
        let (user, hosts) =
            (format!("system:node:{node}"), addresses.iter().map(IpAddr::to_string).chain([node.to_owned()]));
        self.save(&format!("tls/nodes/{node}"), &self.authority.issue(&Subject::server(&user, hosts.collect()))?)?;
        self.add_kubeconfig(&format!("nodes/{node}"), &Subject::client(&user, Some("system:nodes")))
    }

    /// Writes `auth/NAME.conf`.
    pub fn add_kubeconfig(&self, name: &str, subject: &Subject) -> Result<(), Error> {
        let (credential, cluster, user) = (self.authority.issue(subject)?, &self.config.name, &subject.name);
        let encode = |pem: &str| BASE64_STANDARD.encode(pem);
        let server = json!({"server": self.config.api_url(), "certificate-authority-data": encode(&self.authority.credential().certificate)});
        let login = json!({"client-certificate-data": encode(&credential.certificate), "client-key-data": encode(&credential.key)});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": cluster, "cluster": server}],
            "users": [{"name": user, "user": login}],
            "contexts": [{"name": cluster, "context": {"cluster": cluster, "user": user}}],
            "current-context": cluster,
        });
        self.write(&format!("auth/{name}.conf"), &format!("{kubeconfig:#}\n"))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.join(file)
    }

    fn save(&self, stem: &str, credential: &Credential) -> Result<(), Error> {
        self.write(&format!("{stem}.crt"), &credential.certificate)?;
        self.write(&format!("{stem}.key"), &credential.key)
    }

    fn write(&self, file: &str, text: &str) -> Result<(), Error> {
        let (path, mode) =
            (self.path(file), if file.ends_with(".key") || file.ends_with(".conf") { 0o600 } else { 0o644 });
        let write = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            OpenOptions::new().write(true).create_new(true).mode(mode).open(&path)?.write_all(text.as_bytes())
        };
        write().map_err(|error| Error::Write(path.clone(), error))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn keys_are_private_and_never_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        let (pod_ranges, service_ranges) =
            (vec!["10.244.0.0/16".parse().unwrap()], vec!["fd00::/112".parse().unwrap()]);
        let config = Config {
            name: "test".into(),
            api_address: [192, 0, 2, 1].into(),
            pod_ranges,
            service_ranges,
            domain: "cluster.local".into(),
        };
        let assets = Assets::create(dir.path(), config.clone()).unwrap();
        for file in ["tls/k8s/ca.key", "tls/k8s/service-account.key", "tls/etcd/peer.key", "auth/admin.conf"] {
            assert_eq!(assets.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{file}");
        }
        let key = fs::read(assets.path("tls/k8s/ca.key")).unwrap();
        assert!(Assets::create(dir.path(), config).is_err());
        assert_eq!(fs::read(assets.path("tls/k8s/ca.key")).unwrap(), key);
    }
}
