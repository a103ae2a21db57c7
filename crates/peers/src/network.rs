//! Other networks for a lab.

use std::fs;

use anyhow::{Context, Result};
use marline_lab::topology::Role;
use marline_lab::{Host, Lab};
use marline_model::net::Family;
use serde_json::{Value, json};

/// A second LAN, 198.18.2.0/24, on the router's `eth2` and on some nodes' `eth1`, for as long as this is kept.
pub struct SecondLan<'a> {
    lan: Host<'a>,
    ports: Vec<String>,
}

impl<'a> SecondLan<'a> {
    pub fn connect(lab: &'a Lab, nodes: &[u8]) -> Result<Self> {
        let mut second = Self { lan: lab.at(Role::Lan), ports: Vec::new() };
        second.lan.ip("link add second up type bridge")?;
        let nodes = nodes.iter().map(|number| (Role::Node(*number), "eth1", 10 + number));
        for (role, link, last) in nodes.chain([(Role::Router, "eth2", 1)]) {
            let (host, port) = (lab.at(role), format!("{role}-2"));
            second.lan.ip(&format!(
                "link add name {port} master second up type veth peer name {link} netns {}",
                host.pid()?
            ))?;
            second.ports.push(port);
            // Replies to clients leave by the first LAN.
            host.sh(&format!("echo 2 >/proc/sys/net/ipv4/conf/{link}/rp_filter"))?;
            host.ip(&format!("address add 198.18.2.{last}/24 dev {link}\nlink set {link} up"))?;
        }
        Ok(second)
    }

    pub fn set_carrier(&self, node: &str, up: bool) -> Result<()> {
        self.lan.ip(&format!("link set dev {node}-2 {}", if up { "up" } else { "down" })).map(drop)
    }
}

impl Drop for SecondLan<'_> {
    fn drop(&mut self) {
        self.ports
            .iter()
            .map(String::as_str)
            .chain(["second"])
            .for_each(|link| _ = self.lan.ip(&format!("link delete dev {link}")));
    }
}

/// Gives a lab that has no pod network the CNI project's bridge plugin, with static routes between the nodes.
pub fn install_bridge_plugin(lab: &Lab) -> Result<()> {
    for node in lab.nodes() {
        let ranges = marline_lab::wait_until("the podCIDRs", std::time::Duration::from_secs(60), || {
            let ranges = lab.kubectl(&["get", "node", &node.name(), "-o", "jsonpath={.spec.podCIDRs}"], "")?;
            serde_json::from_str::<Vec<String>>(&ranges).context("the Node has none")
        })?;
        let family = |range: &str| if range.contains(':') { Family::V6 } else { Family::V4 };
        for (other, range) in lab
            .nodes()
            .filter(|other| other.role != node.role)
            .flat_map(|other| ranges.iter().map(move |it| (other, it)))
        {
            other.ip(&format!("route add {range} via {}", node.address(family(range))))?;
        }
        let ipam = json!({
            "type": "host-local",
            "ranges": ranges.iter().map(|range| json!([{"subnet": range}])).collect::<Value>(),
            "routes": ranges.iter().map(|range| json!({"dst": family(range).everything().to_string()})).collect::<Value>(),
        });
        let plugin = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
        node.sh("mkdir -p /opt/cni/bin /etc/cni/net.d")?;
        for name in ["bridge", "host-local", "loopback"] {
            let program = crate::unpacked(node, "containernetworking-plugins", &format!("usr/lib/cni/{name}"))?;
            fs::copy(program, node.path(&format!("/opt/cni/bin/{name}"))?)?;
        }
        let configuration = json!({"cniVersion": "1.0.0", "name": "bridge", "plugins": [plugin]});
        fs::write(node.path("/etc/cni/net.d/10-bridge.conflist")?, configuration.to_string())?;
    }
    Ok(())
}
