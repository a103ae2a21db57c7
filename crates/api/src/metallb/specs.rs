//! The fields of MetalLB's resources that Marline knows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;

use crate::Preference;

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Pool {
    pub addresses: Vec<String>,
    pub auto_assign: Option<bool>,
    #[serde(rename = "avoidBuggyIPs")]
    pub avoid_buggy_ips: Option<bool>,
    pub service_allocation: Allocation,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Allocation {
    pub priority: i32,
    pub namespaces: Vec<String>,
    pub namespace_selectors: Vec<LabelSelector>,
    pub service_selectors: Vec<LabelSelector>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct L2Advertisement {
    pub ip_address_pools: Vec<String>,
    pub ip_address_pool_selectors: Vec<LabelSelector>,
    pub node_selectors: Vec<LabelSelector>,
    pub service_selectors: Vec<LabelSelector>,
    pub preferred_node_selectors: Vec<Preference>,
    pub interfaces: Vec<String>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpAdvertisement {
    pub ip_address_pools: Vec<String>,
    pub ip_address_pool_selectors: Vec<LabelSelector>,
    pub node_selectors: Vec<LabelSelector>,
    pub service_selectors: Vec<LabelSelector>,
    pub peers: Vec<String>,
    pub aggregation_length: Option<i32>,
    pub aggregation_length_v6: Option<i32>,
    pub local_pref: i64,
    pub communities: Vec<String>,
}

/// MetalLB's own programs write an unset field as an empty text or zero.
#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Peer {
    #[serde(rename = "myASN")]
    pub my_asn: i64,
    #[serde(rename = "peerASN")]
    pub peer_asn: i64,
    #[serde(rename = "localASN")]
    pub local_asn: i64,
    #[serde(rename = "dynamicASN")]
    pub dynamic_asn: String,
    pub peer_address: String,
    pub interface: String,
    pub source_address: String,
    #[serde(rename = "routerID")]
    pub router_id: String,
    pub vrf: String,
    pub node_selectors: Vec<LabelSelector>,
    pub peer_port: i32,
    pub hold_time: String,
    pub keepalive_time: String,
    pub connect_time: String,
    pub password: String,
    pub password_secret: SecretReference,
    pub bfd_profile: String,
    pub enable_graceful_restart: bool,
    pub ebgp_multi_hop: bool,
    /// It asks for what is now the default: one family in each session.
    #[serde(rename = "disableMP")]
    pub disable_mp: bool,
    pub dual_stack_address_family: bool,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct SecretReference {
    pub name: String,
    pub namespace: String,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct BfdProfile {
    pub receive_interval: Option<i32>,
    pub transmit_interval: Option<i32>,
    pub detect_multiplier: Option<i32>,
    pub echo_interval: Option<i32>,
    pub echo_mode: bool,
    pub passive_mode: Option<bool>,
    pub minimum_ttl: Option<i32>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Communities {
    pub communities: Vec<Alias>,
}

#[derive(Deserialize)]
pub struct Alias {
    pub name: String,
    pub value: String,
}
