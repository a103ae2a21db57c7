use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::de::DeserializeOwned;

use super::{Kind, NAMESPACE, Object, specs};
use crate::{
    AddressFamily, Announce, Bfd, BgpAdvertisement, BgpRouterSpec, DynamicAsn, Layer2Advertisement,
    LoadBalancerPoolSpec, SecretKey,
};

#[derive(Default)]
pub struct Translation<'a> {
    pub pools: Vec<Translated<'a, LoadBalancerPoolSpec>>,
    /// Each with the password that its peer has in plain text.
    pub routers: Vec<Translated<'a, (BgpRouterSpec, Option<String>)>>,
    pub notes: Vec<Note<'a>>,
}

pub struct Translated<'a, T> {
    pub source: &'a Object,
    /// Or why there is none.
    pub spec: Result<T, String>,
}

/// Something that an object asks for and does not get.
pub struct Note<'a> {
    pub object: &'a Object,
    pub reason: &'static str,
    pub message: String,
}

/// Translates the objects of one namespace: the given one, or else that of the oldest pool.
pub fn translate<'a>(objects: &[&'a Object], namespace: Option<&str>) -> Translation<'a> {
    let first = objects
        .iter()
        .min_by_key(|it| (it.kind != Kind::IpAddressPool, it.created, it.namespace != NAMESPACE, &it.namespace));
    let namespace = namespace.or(first.map(|it| it.namespace.as_str())).unwrap_or(NAMESPACE);
    let (objects, elsewhere): (Vec<_>, Vec<_>) = objects.iter().partition(|it| it.namespace == namespace);
    let mut reader = Reader { objects, notes: Vec::new() };
    for object in elsewhere {
        let remedy = "spec.loadBalancer.metallbNamespace of ClusterNetwork default chooses another";
        reader.note(
            object,
            "OtherNamespace",
            format!("Marline reads MetalLB's resources only in {namespace}; {remedy}"),
        );
    }
    Translation { pools: reader.pools(), routers: reader.routers(), notes: reader.notes }
}

struct Reader<'a> {
    objects: Vec<&'a Object>,
    notes: Vec<Note<'a>>,
}

impl<'a> Reader<'a> {
    fn note(&mut self, object: &'a Object, reason: &'static str, message: String) {
        self.notes.push(Note { object, reason, message });
    }

    /// The objects of a kind, with a note for each field that is unknown.
    fn all<T: DeserializeOwned + Default>(&mut self, kind: Kind) -> Vec<Translated<'a, T>> {
        let sources: Vec<_> = self.objects.iter().copied().filter(|it| it.kind == kind).collect();
        let read = |source: &'a Object| {
            let mut unknown = Vec::new();
            let mut ignored = |path: serde_ignored::Path| unknown.push(path.to_string().replace("?.", ""));
            let spec = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&source.spec, &mut ignored));
            for field in unknown.iter().take(16) {
                self.note(
                    source,
                    "UnsupportedField",
                    format!("Marline does not know spec.{field:.100}, so it has no effect"),
                );
            }
            let spec = spec.map(Option::unwrap_or_default).map_err(|error| match error.path().to_string() {
                // The error quotes the value.
                field if field.starts_with("password") => format!("spec.{field} has the wrong type"),
                field => format!("spec.{field:.100}: {:.200}", error.inner().to_string()),
            });
            Translated { source, spec }
        };
        sources.into_iter().map(read).collect()
    }

    /// Those that can be read, with a note for each of the others.
    fn valid<T: DeserializeOwned + Default>(&mut self, kind: Kind) -> Vec<(&'a Object, T)> {
        let all = self.all(kind).into_iter();
        all.filter_map(|it| Some((it.source, it.spec.map_err(|why| self.note(it.source, "Invalid", why)).ok()?)))
            .collect()
    }

    /// The names of the pools that an advertisement concerns.
    fn chosen(&mut self, source: &'a Object, names: &[String], selectors: &[LabelSelector]) -> Vec<&'a str> {
        let pools: Vec<_> = self.objects.iter().copied().filter(|it| it.kind == Kind::IpAddressPool).collect();
        for missing in names.iter().filter(|name| !pools.iter().any(|pool| pool.name == **name)).take(16) {
            self.note(
                source,
                "NotFound",
                format!("spec.ipAddressPools names {missing:.253}, and there is no such IPAddressPool"),
            );
        }
        let Ok(selectors) = selectors.iter().cloned().map(Selector::try_from).collect::<Result<Vec<_>, _>>() else {
            self.note(source, "Invalid", "spec.ipAddressPoolSelectors has an invalid expression".into());
            return Vec::new();
        };
        let all = names.is_empty() && selectors.is_empty();
        let chosen =
            |pool: &&Object| all || names.contains(&pool.name) || selectors.iter().any(|it| it.matches(&pool.labels));
        pools.into_iter().filter(chosen).map(|pool| pool.name.as_str()).collect()
    }

    fn pools(&mut self) -> Vec<Translated<'a, LoadBalancerPoolSpec>> {
        let mut layer2: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (source, it) in self.valid::<specs::L2Advertisement>(Kind::L2Advertisement) {
            let advertisement = Layer2Advertisement {
                interfaces: it.interfaces,
                node_selectors: it.node_selectors,
                preferred_node_selectors: it.preferred_node_selectors,
                service_selectors: it.service_selectors,
            };
            for pool in self.chosen(source, &it.ip_address_pools, &it.ip_address_pool_selectors) {
                layer2.entry(pool).or_default().push(advertisement.clone());
            }
        }
        let aliases = self.valid::<specs::Communities>(Kind::Community).into_iter().flat_map(|(_, it)| it.communities);
        let aliases: BTreeMap<_, _> = aliases.map(|alias| (alias.name, alias.value)).collect();
        let mut bgp: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (source, it) in self.valid::<specs::BgpAdvertisement>(Kind::BgpAdvertisement) {
            if let Some(alias) = it.communities.iter().find(|it| !it.contains(':') && !aliases.contains_key(*it)) {
                self.note(source, "NotFound", format!("No Community defines {alias:.253}, so nothing is announced"));
                continue;
            }
            let advertisement = BgpAdvertisement {
                routers: it.peers,
                node_selectors: it.node_selectors,
                service_selectors: it.service_selectors,
                communities: it.communities.iter().map(|it| aliases.get(it).unwrap_or(it).clone()).collect(),
                local_preference: set(it.local_pref),
                aggregation_length: it.aggregation_length,
                aggregation_length_v6: it.aggregation_length_v6,
            };
            for pool in self.chosen(source, &it.ip_address_pools, &it.ip_address_pool_selectors) {
                bgp.entry(pool).or_default().push(advertisement.clone());
            }
        }
        let translate = |Translated { source, spec }: Translated<'a, specs::Pool>| {
            let (layer2, bgp) = (layer2.remove(&*source.name), bgp.remove(&*source.name));
            Translated { source, spec: spec.map(|it| pool(it, layer2.unwrap_or_default(), bgp.unwrap_or_default())) }
        };
        self.all(Kind::IpAddressPool).into_iter().map(translate).collect()
    }

    fn routers(&mut self) -> Vec<Translated<'a, (BgpRouterSpec, Option<String>)>> {
        let mut profiles = BTreeMap::new();
        for (source, it) in self.valid::<specs::BfdProfile>(Kind::BfdProfile) {
            if it.echo_mode || it.echo_interval.is_some() {
                let message = "Marline has no BFD echo, so spec.echoMode and spec.echoInterval have no effect";
                self.note(source, "UnsupportedField", message.into());
            }
            let bfd = Bfd {
                receive_milliseconds: it.receive_interval,
                transmit_milliseconds: it.transmit_interval,
                multiplier: it.detect_multiplier,
                passive: it.passive_mode,
                minimum_ttl: it.minimum_ttl,
            };
            profiles.insert(source.name.as_str(), bfd);
        }
        let translate = |Translated { source, spec }: Translated<'a, specs::Peer>| Translated {
            source,
            spec: spec.and_then(|peer| router(peer, &source.namespace, &profiles)),
        };
        self.all(Kind::BgpPeer).into_iter().map(translate).collect()
    }
}

fn set<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

fn pool(pool: specs::Pool, layer2: Vec<Layer2Advertisement>, bgp: Vec<BgpAdvertisement>) -> LoadBalancerPoolSpec {
    // To MetalLB, any address with a length stands for its whole subnet.
    let whole = |text: String| text.trim().parse::<IpNet>().map_or(text, |net| net.trunc().to_string());
    LoadBalancerPoolSpec {
        addresses: pool.addresses.into_iter().map(whole).collect(),
        auto_assign: pool.auto_assign,
        avoid_buggy_ips: pool.avoid_buggy_ips,
        priority: set(pool.service_allocation.priority),
        namespaces: pool.service_allocation.namespaces,
        namespace_selectors: pool.service_allocation.namespace_selectors,
        service_selectors: pool.service_allocation.service_selectors,
        announce: if layer2.is_empty() && bgp.is_empty() { vec![Announce::None] } else { Vec::new() },
        layer2,
        bgp,
        ..LoadBalancerPoolSpec::default()
    }
}

/// Reads one of Go's durations, such as `1m30s`.
fn seconds(field: &str, text: &str) -> Result<Option<i32>, String> {
    let duration = text.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative());
    match duration.and_then(|it| i32::try_from(std::time::Duration::from(it).as_secs()).ok()) {
        None if !text.is_empty() => Err(format!("spec.{field} {text:.40} is no duration; write one such as 90s")),
        seconds => Ok(seconds),
    }
}

fn router(
    peer: specs::Peer,
    namespace: &str,
    profiles: &BTreeMap<&str, Bfd>,
) -> Result<(BgpRouterSpec, Option<String>), String> {
    if !peer.vrf.is_empty() {
        return Err("Marline does not support spec.vrf, so it does not connect to this peer".into());
    }
    if !peer.password.is_empty() && !peer.password_secret.name.is_empty() {
        return Err("spec.password and spec.passwordSecret are both set; remove one".into());
    }
    let dynamic_asn = match peer.dynamic_asn.as_str() {
        "" => None,
        "internal" => Some(DynamicAsn::Internal),
        "external" => Some(DynamicAsn::External),
        _ => return Err("spec.dynamicASN must be internal or external".into()),
    };
    let profile = |name: String| {
        profiles
            .get(&*name)
            .cloned()
            .ok_or_else(|| format!("spec.bfdProfile names {name:.253}, and there is no such BFDProfile"))
    };
    let own_family = if peer.peer_address.contains(':') { AddressFamily::IPv6 } else { AddressFamily::IPv4 };
    let both = peer.dual_stack_address_family && !peer.disable_mp;
    let keepalive_seconds = seconds("keepaliveTime", &peer.keepalive_time)?.and_then(set);
    let secret_namespace = set(peer.password_secret.namespace).unwrap_or_else(|| namespace.into());
    if secret_namespace != namespace {
        return Err(format!("spec.passwordSecret must be in the peer's own namespace, {namespace}"));
    }
    let spec = BgpRouterSpec {
        families: if both || peer.peer_address.is_empty() { Vec::new() } else { vec![own_family] },
        address: set(peer.peer_address),
        interface: set(peer.interface),
        port: set(peer.peer_port),
        asn: set(peer.peer_asn),
        dynamic_asn,
        local_asn: set(peer.local_asn).unwrap_or(peer.my_asn),
        node_selectors: peer.node_selectors,
        source_address: set(peer.source_address),
        router_id: set(peer.router_id),
        multihop: set(peer.ebgp_multi_hop),
        password_secret: set(peer.password_secret.name).map(|name| SecretKey {
            name,
            namespace: Some(secret_namespace),
            key: None,
        }),
        hold_seconds: seconds("holdTime", &peer.hold_time)?
            .and_then(set)
            .or(keepalive_seconds.map(|it| it.saturating_mul(3))),
        keepalive_seconds,
        connect_seconds: seconds("connectTime", &peer.connect_time)?.and_then(set),
        graceful_restart: Some(peer.enable_graceful_restart),
        bfd: set(peer.bfd_profile).map(profile).transpose()?,
        ..BgpRouterSpec::default()
    };
    Ok((spec, set(peer.password)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(kind: Kind, name: &str, spec: Value) -> Object {
        let (namespace, name) = name.split_once('/').unwrap_or((NAMESPACE, name));
        let metadata = json!({"name": name, "namespace": namespace, "labels": {"name": name}});
        Object::new(kind, serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    /// The pools, the routers and the notes.
    fn translated(objects: &[Object]) -> (Value, Value, Vec<String>) {
        let translation = translate(&objects.iter().collect::<Vec<_>>(), None);
        let pools = translation
            .pools
            .into_iter()
            .map(|it| (it.source.name.clone(), it.spec.map_or_else(Value::from, |it| json!(it))));
        let routers = translation
            .routers
            .into_iter()
            .map(|it| (it.source.name.clone(), it.spec.map_or_else(Value::from, |it| json!(it))));
        let notes = translation.notes.iter().map(|it| format!("{}: {}", it.object.name, it.message));
        (pools.collect(), routers.collect(), notes.collect())
    }

    #[test]
    fn advertisements_reach_the_pools_that_they_name_or_select() {
        let allocation = json!({"priority": 5, "namespaces": ["shop"]});
        let by_label = json!([{"matchLabels": {"name": "b"}}]);
        let (pools, _, notes) = translated(&[
            object(Kind::IpAddressPool, "a", json!({"addresses": ["192.0.2.17/28"], "serviceAllocation": allocation})),
            object(Kind::IpAddressPool, "b", json!({"addresses": ["192.0.2.1-192.0.2.2"], "avoidBuggyIPs": true})),
            object(Kind::IpAddressPool, "c", json!({"addresses": ["2001:db8::/64"], "autoAssign": false})),
            object(Kind::L2Advertisement, "l2", json!({"ipAddressPools": ["a"], "interfaces": ["eth1"]})),
            object(Kind::Community, "names", json!({"communities": [{"name": "vpn", "value": "large:1:2:3"}]})),
            object(
                Kind::BgpAdvertisement,
                "bgp",
                json!({"ipAddressPoolSelectors": by_label, "communities": ["vpn", "1:2"], "localPref": 7}),
            ),
        ]);
        let expected = json!({
            "a": {"addresses": ["192.0.2.16/28"], "priority": 5, "namespaces": ["shop"], "layer2": [{"interfaces": ["eth1"]}]},
            "b": {"addresses": ["192.0.2.1-192.0.2.2"], "avoidBuggyIPs": true, "bgp": [{"communities": ["large:1:2:3", "1:2"], "localPreference": 7}]},
            "c": {"addresses": ["2001:db8::/64"], "autoAssign": false, "announce": ["None"]},
        });
        assert_eq!((pools, notes), (expected, vec![]));
    }

    #[test]
    fn an_advertisement_with_no_spec_concerns_every_pool_of_the_pools_namespace() {
        let (pools, _, _) = translated(&[
            object(Kind::IpAddressPool, "lb/a", json!({"addresses": ["192.0.2.1/32"], "serviceAllocation": null})),
            object(Kind::L2Advertisement, "stray", Value::Null),
            object(Kind::L2Advertisement, "lb/all", Value::Null),
        ]);
        assert_eq!(pools, json!({"a": {"addresses": ["192.0.2.1/32"], "layer2": [{}]}}));
    }

    #[test]
    fn peers_keep_metallbs_defaults() {
        let plain = json!({"myASN": 1, "peerASN": 2, "peerAddress": "192.0.2.1", "holdTime": "0s", "passwordSecret": {}, "password": "p"});
        let full = json!({
            "myASN": 1, "localASN": 4_200_000_000_i64, "dynamicASN": "external", "interface": "eth1", "keepaliveTime": "1m10s",
            "passwordSecret": {"name": "s"}, "bfdProfile": "fast", "enableGracefulRestart": true,
        });
        let (_, routers, _) = translated(&[
            object(Kind::BgpPeer, "plain", plain),
            object(Kind::BgpPeer, "full", full),
            object(Kind::BfdProfile, "fast", json!({"receiveInterval": 50})),
        ]);
        let expected = json!({
            "plain": [{"address": "192.0.2.1", "asn": 2, "localASN": 1, "families": ["IPv4"], "gracefulRestart": false}, "p"],
            "full": [{
                "interface": "eth1", "dynamicASN": "External", "localASN": 4_200_000_000_i64, "holdSeconds": 210, "keepaliveSeconds": 70,
                "passwordSecret": {"name": "s", "namespace": "metallb-system"}, "gracefulRestart": true, "bfd": {"receiveMilliseconds": 50},
            }, null],
        });
        assert_eq!(routers, expected);
    }

    #[test]
    fn nothing_is_ignored_without_a_word() {
        let (pools, routers, notes) = translated(&[
            object(Kind::IpAddressPool, "new", json!({"addresses": [], "serviceAllocation": {"zones": ["a"]}})),
            object(Kind::IpAddressPool, "wrong", json!({"autoAssign": "no"})),
            object(Kind::IpAddressPool, "tenant/stray", json!({})),
            object(Kind::L2Advertisement, "l2", json!({"ipAddressPools": ["typo"]})),
            object(Kind::BgpAdvertisement, "bgp", json!({"communities": ["vpn"]})),
            object(Kind::BfdProfile, "echo", json!({"echoMode": true})),
            object(Kind::BgpPeer, "vrf", json!({"vrf": "red"})),
            object(Kind::BgpPeer, "slow", json!({"holdTime": "soon"})),
            object(Kind::BgpPeer, "pin", json!({"password": 1234})),
        ]);
        assert_eq!(pools["wrong"], "spec.autoAssign: invalid type: string \"no\", expected a boolean");
        let expected = json!({
            "vrf": "Marline does not support spec.vrf, so it does not connect to this peer",
            "slow": "spec.holdTime soon is no duration; write one such as 90s",
            "pin": "spec.password has the wrong type",
        });
        assert_eq!(routers, expected);
        let beginnings = [
            "stray: Marline reads MetalLB's resources only in metallb-system",
            "l2: spec.ipAddressPools names typo",
            "bgp: No Community defines vpn",
            "new: Marline does not know spec.serviceAllocation.zones",
            "echo: Marline has no BFD echo",
        ];
        assert!(
            notes.len() == beginnings.len() && notes.iter().zip(beginnings).all(|(note, it)| note.starts_with(it)),
            "{notes:#?}"
        );
    }
}
