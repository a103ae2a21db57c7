use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The addresses of the pool, and how the network learns where they are.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "marline.dev",
    version = "v1",
    kind = "LoadBalancerPool",
    shortname = "lbpool",
    category = "marline",
    doc = "Addresses for Services of type LoadBalancer.",
    status = "LoadBalancerPoolStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Addresses","type":"string","jsonPath":".spec.addresses"}"#,
    printcolumn = r#"{"name":"Assigned","type":"integer","jsonPath":".status.assigned"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct LoadBalancerPoolSpec {
    /// Single addresses, ranges (`192.0.2.10-192.0.2.20`) and CIDRs, in IPv4 and IPv6. At most 1,024 entries,
    /// each of any size. Every address of a CIDR is given out, its first and last too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), inner(length(max = 128)))]
    pub addresses: Vec<String>,
    /// How the addresses are announced. `Layer2`, the default, answers ARP and NDP from one node.
    /// `None` only allocates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    #[x_kube(validation = Rule::new("self.all(x, x == 'None') || self.all(x, x != 'None')")
        .message("None cannot be combined with another way to announce"))]
    pub announce: Vec<Announce>,
    /// Whether Services that ask for no particular pool or address are served. The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_assign: Option<bool>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announce {
    Layer2,
    None,
}

/// What the controller made of the pool.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct LoadBalancerPoolStatus {
    /// How many of the pool's addresses Services have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assigned: Option<i64>,
    /// How many are free, up to the largest 64-bit integer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available: Option<i64>,
    /// `Ready` says whether the pool gives out addresses, or why not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
