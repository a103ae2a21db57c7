//! The address at which nodes reach the API server. The `kubernetes` Service will not do, since Marline is what makes
//! it work.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::ListParams;
use kube::config::Kubeconfig;
use marline_client::{Cluster, Source, explain};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiServer {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl FromStr for ApiServer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (text, default_port) =
            text.strip_prefix("https://").map_or((text, None), |rest| (rest.trim_end_matches('/'), Some(443)));
        let parse = || {
            let authority: http::uri::Authority = text.parse().ok()?;
            let host = authority.host();
            let port = if host == text {
                default_port
            } else {
                authority.port_u16().filter(|port| *port != 0 && !text.contains('@'))
            }?;
            let is_name =
                !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
            let host = if is_name {
                host.to_owned()
            } else {
                host.trim_matches(['[', ']']).parse::<IpAddr>().ok()?.to_string()
            };
            Some(Self { host, port })
        };
        parse().ok_or("write HOST:PORT, such as 192.0.2.1:6443, [2001:db8::1]:6443 or api.example:6443")
    }
}

impl ApiServer {
    /// From a URL that could mean the same on every node: not a tunnel's end, and not a path on a proxy.
    fn shared(url: &str) -> Option<Self> {
        let is_local = |it: &Self| {
            it.host == "localhost" || it.host.parse().is_ok_and(|it: IpAddr| it.is_loopback() || it.is_unspecified())
        };
        url.parse().ok().filter(|it| !is_local(it))
    }

    /// The best of: the address that kubeadm records for joining nodes; the API server's own, if there is one server;
    /// the kubeconfig's, which for several is usually their load balancer; the first server's.
    pub async fn discover(source: Source) -> anyhow::Result<Self> {
        const REMEDY: &str = "cannot find the API server's address, which --api-server HOST:PORT would give";
        let cluster = Cluster::connect(&source).await.context(REMEDY)?;
        let params = ListParams::default().labels("kubernetes.io/service-name=kubernetes");
        let slices = Api::<EndpointSlice>::namespaced(cluster.client.clone(), "default").list(&params).await;
        let slices =
            slices.map_err(|error| anyhow!(explain(&cluster.server, "list endpointslices", &error))).context(REMEDY)?;
        let servers = slices.iter().flat_map(|slice| {
            let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
            slice
                .endpoints
                .iter()
                .filter_map(move |it| Some(SocketAddr::new(it.addresses.first()?.parse().ok()?, port?)))
        });
        let servers: Vec<Self> = servers.filter_map(|address| address.to_string().parse().ok()).collect();

        let info = Api::<ConfigMap>::namespaced(cluster.client.clone(), "kube-public").get("cluster-info").await.ok();
        let recorded = info.and_then(|info| {
            Kubeconfig::from_yaml(info.data?.get("kubeconfig")?).ok()?.clusters.pop()?.cluster?.server
        });
        let best = recorded.and_then(|url| Self::shared(&url));
        let best = best
            .or_else(|| servers.first().filter(|_| servers.len() == 1).cloned())
            .or_else(|| Self::shared(&cluster.server.to_string()));
        let first = || {
            let warn = |first: &Self| {
                eprintln!(
                    "warning: using only the API server at {}; give --api-server an address for all of them",
                    first.host
                )
            };
            servers.first().cloned().inspect(warn)
        };
        best.or_else(first).context(REMEDY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, expected) in [
            ("192.0.2.1:6443", Some("192.0.2.1 6443")),
            ("[2001:db8::1]:6443", Some("2001:db8::1 6443")),
            ("https://api.example:8443/", Some("api.example 8443")),
            ("https://api.example", Some("api.example 443")),
            ("api.example", None),
            ("2001:db8::1:6443", None),
            ("https://api.example:99999", None),
            ("user@api.example:6443", None),
            ("$(X):6443", None),
            (":6443", None),
        ] {
            assert_eq!(
                text.parse().ok().map(|it: ApiServer| format!("{} {}", it.host, it.port)).as_deref(),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn tunnels_and_proxies_are_of_no_use_to_nodes() {
        for url in [
            "https://127.0.0.1:6443/",
            "https://localhost:6443",
            "https://[::1]:6443",
            "https://proxy.example/k8s/clusters/c",
        ] {
            assert_eq!(ApiServer::shared(url), None, "{url}");
        }
    }
}
