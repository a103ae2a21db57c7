//! A pod's link: a veth pair with a host route, and no bridge.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::IpNet;
use marline_model::net::{Family, Mac};
use marline_model::pods::is_link_name;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use crate::error::{During, Error, Result};
use crate::route::{Netlink, Route, interface, link_name};
use crate::sysctl;

/// The node's end of every pod's link has this address. Setting one also keeps udev from changing it.
pub const NODE_MAC: Mac = Mac([0x02, 0x4d, 0x4c, 0, 0, 1]);
const LOOPBACK: u32 = 1;

/// Every pod's gateway, which is the node's end of its link.
pub fn gateway(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 1, 1).into(),
        Family::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into(),
    }
}

/// One interface of one pod.
#[derive(Clone, Copy)]
pub struct Attachment<'a> {
    /// The name of the node's end.
    pub link: &'a str,
    pub netns: BorrowedFd<'a>,
    /// The name of the pod's end.
    pub interface: &'a str,
    pub addresses: &'a [IpAddr],
}

impl Attachment<'_> {
    /// The address of the pod's end.
    pub fn mac(&self) -> Mac {
        Mac::derived(self.link)
    }

    /// Connects the pod, or leaves nothing behind. The node talks to it from `node_ipv6`, if that is usable.
    pub async fn create(&self, node: &Netlink, mtu: u32, node_ipv6: Option<IpAddr>) -> Result<()> {
        let pod = Netlink::open_in(self.netns)?;
        let single_queue = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
        let mut inner = LinkUnspec::new_with_name(self.interface)
            .address(self.mac().0.into())
            .mtu(mtu)
            .setns_by_fd(self.netns.as_raw_fd())
            .build();
        inner.attributes.extend(single_queue.clone());
        let pair = LinkMessageBuilder::<LinkVeth>::new(self.link, self.interface)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(inner)));
        let mut pair = pair.address(NODE_MAC.0.into()).mtu(mtu).build();
        pair.attributes.extend(single_queue);
        let created = node
            .handle
            .link()
            .add(pair)
            .execute()
            .await
            .during(format_args!("create the pod's interface {}", self.interface));
        created.map_err(|error| error.needing("veth links (module veth)"))?;
        let configured = self.configure(node, &pod, node_ipv6).await;
        if configured.is_err() {
            // The first error is the one to report; DEL tries again.
            _ = node.delete_link(self.link).await;
        }
        configured
    }

    async fn configure(&self, node: &Netlink, pod: &Netlink, node_ipv6: Option<IpAddr>) -> Result<()> {
        let (outer, inner) = (node.index(self.link).await?, pod.index(self.interface).await?);
        sysctl::prepare_link(self.link, self.addresses.iter().any(IpAddr::is_ipv6))?;
        let up = |index| LinkUnspec::new_with_index(index).up().build();
        pod.set_link("lo", up(LOOPBACK)).await?;
        pod.set_link(self.interface, up(inner)).await?;
        node.set_link(self.link, up(outer)).await?;
        // The kernel applies a change of carrier late, unless it is asked about the link.
        node.index(self.link).await?;
        pod.index(self.interface).await?;
        for &address in self.addresses {
            let family = Family::of(address);
            let gateway = gateway(family);
            node.put_address(outer, IpNet::new_assert(gateway, if family == Family::V4 { 32 } else { 64 })).await?;
            pod.put_address(inner, address.into()).await?;
            pod.put_neighbour(inner, gateway, NODE_MAC).await?;
            pod.put_route(&Route { to: family.everything(), link: Some(inner), via: Some(gateway), source: None })
                .await?;
            route_to_pod(node, outer, address, node_ipv6).await?;
        }
        Ok(())
    }

    /// What is wrong with the attachment, if anything is. Changes that later plugins may make do not count.
    pub async fn fault(&self, node: &Netlink) -> Result<Option<String>> {
        let pod = Netlink::open_in(self.netns)?;
        let mut indexes = Vec::new();
        for (netlink, name) in [(node, self.link), (&pod, self.interface)] {
            match netlink.link(name).await?.as_ref().map(interface) {
                Some(link) if link.running => indexes.push(link.index),
                Some(_) => return Ok(Some(format!("link {name} is down"))),
                None => return Ok(Some(format!("link {name} is gone"))),
            }
        }
        let (routes, addresses) = (node.routes().await?, pod.addresses().await?);
        Ok(self.addresses.iter().find_map(|&address| {
            if !addresses.contains(&(indexes[1], address.into())) {
                return Some(format!("the pod's interface {} lacks its address {address}", self.interface));
            }
            let routed = routes.iter().any(|route| (route.to, route.link) == (address.into(), Some(indexes[0])));
            (!routed).then(|| format!("the node has no route to {address}"))
        }))
    }
}

async fn route_to_pod(node: &Netlink, link: u32, address: IpAddr, node_ipv6: Option<IpAddr>) -> Result<()> {
    // IPv6 would prefer the tunnel's address. An IPv4 route would be deleted with its source, so it has none.
    let route = Route { to: address.into(), link: Some(link), via: None, source: None };
    match node.put_route(&Route { source: node_ipv6.filter(|_| address.is_ipv6()), ..route }).await {
        Ok(()) => Ok(()),
        Err(_) => node.put_route(&route).await,
    }
}

/// Puts back the node's route to one of a pod's addresses.
pub async fn restore_route(node: &Netlink, link: &str, address: IpAddr, node_ipv6: Option<IpAddr>) -> Result<()> {
    route_to_pod(node, node.index(link).await?, address, node_ipv6).await
}

/// Removes a pod's link, and with it both ends' addresses and routes. A repeated call does nothing.
pub async fn detach(node: &Netlink, link: &str) -> Result<()> {
    if !is_link_name(link) {
        return Err(Error::new(format!("delete link {link}, which is no pod's"), nix::Error::EINVAL));
    }
    node.delete_link(link).await
}

/// The pods' links that exist, each with the addresses that are routed to it.
pub async fn attached(node: &Netlink) -> Result<BTreeMap<String, Vec<IpAddr>>> {
    let (links, routes) = (node.links().await?, node.routes().await?);
    let routed = |index| routes.iter().filter(|route| route.link == Some(index)).map(|route| route.to.addr()).collect();
    let links = links.iter().filter(|link| is_link_name(link_name(link)));
    Ok(links.map(|link| (link_name(link).to_owned(), routed(link.header.index))).collect())
}

/// Brings up the loopback interface of a network namespace.
pub async fn loopback_up(netns: BorrowedFd<'_>) -> Result<()> {
    Netlink::open_in(netns)?.set_link("lo", LinkUnspec::new_with_index(LOOPBACK).up().build()).await
}
