//! What Marline's daemons and commands share: the connection to the API server, watches, the health port and the
//! signal to stop.

pub mod health;

mod connect;
mod explain;
mod watch;

pub use connect::{Cluster, Source};
pub use explain::explain;
pub use watch::{Change, Mirror};

use kube::Api;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::Config;
use marline_api::{ClusterNetwork, ClusterNetworkSpec, LoadBalancerPool};
use marline_model::balancer::Pool;
use marline_model::node::Node;
use tokio::signal::unix::{SignalKind, signal};

/// A future that ends at the first SIGTERM or SIGINT after this call.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Watches the Nodes, in small pages since each is large.
pub fn nodes(cluster: &Cluster) -> Mirror<Node> {
    cluster.mirror(
        Api::<k8s_openapi::api::core::v1::Node>::all(cluster.client.clone()),
        Config::default().page_size(100),
        Node::from,
    )
}

/// Watches the cluster's settings. Settings that this version cannot read are logged, and the defaults apply.
pub fn settings(cluster: &Cluster) -> Mirror<ClusterNetworkSpec> {
    cluster.mirror(Api::all(cluster.client.clone()), Config::default(), |object: DeserializeGuard<ClusterNetwork>| {
        let unreadable = |error: &_| tracing::error!("cannot read the ClusterNetwork, so the defaults apply: {error}");
        object.0.inspect_err(unreadable).map(|object| object.spec).unwrap_or_default()
    })
}

/// Reads a pool, even one that this version does not understand.
pub fn read_pool(object: &DeserializeGuard<LoadBalancerPool>) -> Pool {
    object.0.as_ref().map_or_else(|invalid| Pool::unreadable(&invalid.error), Pool::from)
}
