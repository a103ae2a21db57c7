use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Marline's settings for the whole cluster. The object must be named `default`; without it, every setting
/// has its default.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "marline.dev",
    version = "v1",
    kind = "ClusterNetwork",
    category = "marline",
    doc = "Marline's settings for the whole cluster.",
    derive = "PartialEq",
    validation = Rule::new("self.metadata.name == 'default'").message("a ClusterNetwork must be named default"),
    printcolumn = r#"{"name":"Routing","type":"string","jsonPath":".spec.routing"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterNetworkSpec {
    /// How pods on different nodes reach each other. `Auto`, the default, leaves the choice to Marline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing: Option<Routing>,
    /// Which parts of Marline run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<Parts>,
    /// Settings of the Service proxy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<ServiceSettings>,
    /// Settings of the load balancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<LoadBalancerSettings>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct LoadBalancerSettings {
    /// Announce from nodes with the label `node.kubernetes.io/exclude-from-external-load-balancers` too. The default
    /// is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub include_excluded_nodes: Option<bool>,
    /// Values of `loadBalancerClass` to serve besides `marline.dev/load-balancer`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<String>,
    /// Leave Services without a `loadBalancerClass` to another load balancer. The default is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_class: Option<bool>,
    /// The namespace in which MetalLB's resources count. The default is that of the oldest IPAddressPool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metallb_namespace: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct ServiceSettings {
    /// Where NodePorts answer: `Primary` for a Node's first address of each family, and CIDRs for any of its
    /// addresses in them, 127.0.0.1 included. A family that no entry concerns uses the primary address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 64)))]
    pub node_port_addresses: Vec<String>,
    /// The CIDRs that pods' addresses come from. Needed only beside another pod network.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 64)))]
    pub pod_ranges: Vec<String>,
    /// The connection tracking table is grown to this many entries for each processor core, and to at least
    /// 131,072. The default is 32,768; 0 leaves its size alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 4_194_304))]
    pub conntrack_entries_per_core: Option<u32>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    Auto,
    #[serde(rename = "VXLAN")]
    Vxlan,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Parts {
    /// The pod network. `Auto`, the default, stays off on a node that has another CNI configuration.
    /// The node label `marline.dev/pod-network` overrides this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_network: Option<Switch>,
    /// The Service proxy. `Auto`, the default, stays off on a node where kube-proxy runs.
    /// The node label `marline.dev/services` overrides this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<Switch>,
    /// Allocating and announcing LoadBalancer addresses. `Auto`, the default, stays off while MetalLB's
    /// controller runs. The node label `marline.dev/load-balancer` overrides this for announcing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<Switch>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Switch {
    #[default]
    Auto,
    Enabled,
    Disabled,
}
