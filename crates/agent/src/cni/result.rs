//! Results, in the runtime's version of the specification.

use std::net::IpAddr;

use ipnet::IpNet;
use marline_kernel::pods::{NODE_MAC, gateway};
use marline_model::net::Family;
use serde_json::{Value, json};

use super::call::{Call, Version};
use super::protocol::{Attached, Code, Failure};

/// The result of the plugins before this one, or an empty one.
fn start(call: &Call) -> Value {
    let mut result = call.previous.clone().unwrap_or_else(|| json!({"dns": {}}));
    result["cniVersion"] = call.version.name().into();
    result
}

/// Appends to one of the result's lists, and returns the position.
fn push(result: &mut Value, list: &str, entry: Value) -> usize {
    let mut entries = result[list].as_array().cloned().unwrap_or_default();
    entries.push(entry);
    let position = entries.len() - 1;
    result[list] = entries.into();
    position
}

fn ip(call: &Call, address: IpNet, interface: usize) -> Value {
    let mut ip = json!({"address": address, "interface": interface});
    if call.version < Version::V1_0 {
        ip["version"] = if address.addr().is_ipv4() { "4" } else { "6" }.into();
    }
    ip
}

pub fn of_add(call: &Call, attached: &Attached) -> Value {
    let mut result = start(call);
    let mut outer = json!({"name": attached.link, "mac": NODE_MAC.to_string()});
    let mut inner = json!({"name": call.interface, "mac": attached.mac.to_string(), "sandbox": call.netns});
    if call.version >= Version::V1_1 {
        (outer["mtu"], inner["mtu"]) = (attached.mtu.into(), attached.mtu.into());
    }
    push(&mut result, "interfaces", outer);
    let interface = push(&mut result, "interfaces", inner);
    for &address in &attached.addresses {
        let (family, mut entry) = (Family::of(address), ip(call, address.into(), interface));
        entry["gateway"] = json!(gateway(family));
        push(&mut result, "ips", entry);
        push(&mut result, "routes", json!({"dst": family.everything(), "gw": gateway(family)}));
    }
    result
}

pub fn of_loopback(call: &Call) -> Value {
    let mut result = start(call);
    if call.previous.is_none() {
        let interface =
            push(&mut result, "interfaces", json!({"name": "lo", "mac": "00:00:00:00:00:00", "sandbox": call.netns}));
        push(&mut result, "ips", ip(call, IpNet::new_assert([127, 0, 0, 1].into(), 8), interface));
    }
    result
}

/// The addresses that the runtime believes the call's interface to have.
pub fn addresses(call: &Call) -> Result<Vec<IpAddr>, Failure> {
    let previous = call.previous.as_ref().ok_or_else(|| Failure::new(Code::Invalid, "CHECK needs a prevResult"))?;
    let on_interface = |ip: &&Value| {
        ip["interface"]
            .as_u64()
            .is_none_or(|position| previous["interfaces"][position as usize]["name"] == call.interface.as_str())
    };
    let ips = previous["ips"].as_array().into_iter().flatten().filter(on_interface);
    Ok(ips.filter_map(|ip| ip["address"].as_str()?.parse().ok()).map(|address: IpNet| address.addr()).collect())
}
