//! The VXLAN link. Nothing is learned or flooded: each peer is a route, a neighbour and a forwarding entry.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use futures::TryStreamExt;
use ipnet::IpNet;
use marline_model::net::{Family, Mac};
use marline_model::pods::{Overlay, Peer};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage};
use rtnetlink::{LinkUnspec, LinkVxlan, NeighbourAddRequest};

use super::TUNNEL;
use crate::error::{During, Result};
use crate::route::{Netlink, Route, already_gone, interface};
use crate::{netfilter, sysctl};

/// Something on the tunnel. Earlier kinds must exist before later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Entry {
    Address(IpNet),
    Forward { mac: Mac, to: SocketAddr, vni: u32 },
    Neighbour(IpAddr, Mac),
    Route(Route),
}

impl Entry {
    /// Whether adding `other` overwrites this entry.
    fn is_replaced_by(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Forward { mac, .. }, Self::Forward { mac: other, .. }) => mac == other,
            (Self::Neighbour(address, _), Self::Neighbour(other, _)) => address == other,
            (Self::Route(route), Self::Route(other)) => route.to == other.to,
            _ => false,
        }
    }
}

/// The tunnel, and a copy of what is on it.
#[derive(Default)]
pub struct Tunnel {
    known: Option<Known>,
}

struct Known {
    /// What the link was set up for.
    local: (Peer, bool, u32),
    index: u32,
    entries: BTreeSet<Entry>,
}

impl Tunnel {
    /// Makes the next [`Self::apply`] ask the kernel, because something else may have changed it.
    pub fn forget(&mut self) {
        self.known = None;
    }

    /// Makes the kernel match `overlay`, and returns the result of each entry that had to change. One that fails does
    /// not stop the others, and is tried again by the next call.
    pub async fn apply(&mut self, netlink: &Netlink, overlay: &Overlay) -> Result<Vec<Result<()>>> {
        let local = (overlay.local.clone(), overlay.address_is_local, overlay.mtu);
        let (index, entries) = match self.known.take().filter(|known| known.local == local) {
            Some(known) => (known.index, known.entries),
            None => {
                let index = ensure_link(netlink, overlay).await?;
                (index, read(netlink, index, &overlay.local).await?)
            }
        };
        let wanted = wanted(index, overlay);
        let added: Vec<_> = wanted.difference(&entries).collect();
        let mut results = Vec::new();
        for entry in &added {
            results.push(put(netlink, index, entry).await);
        }
        let obsolete: Vec<_> =
            entries.difference(&wanted).filter(|old| !added.iter().any(|new| old.is_replaced_by(new))).collect();
        for entry in obsolete.into_iter().rev() {
            results.push(delete(netlink, index, entry).await);
        }
        self.known = results.iter().all(Result::is_ok).then_some(Known { local, index, entries: wanted });
        Ok(results)
    }

    /// Deletes the tunnel and the routes of the pod ranges. A repeated call does nothing.
    pub async fn remove(&mut self, netlink: &Netlink) -> Result<()> {
        self.forget();
        netlink.delete_link(TUNNEL).await?;
        for route in netlink.routes().await?.iter().filter(|route| route.link.is_none()) {
            netlink.delete_route(route).await?;
        }
        Ok(())
    }
}

fn wanted(index: u32, overlay: &Overlay) -> BTreeSet<Entry> {
    let mut entries = BTreeSet::new();
    for range in &overlay.local.ranges {
        entries.insert(Entry::Address(range.addr().into()));
        // Packets for addresses that no pod has must not follow the default route.
        entries.insert(Entry::Route(Route { to: *range, link: None, via: None, source: None }));
    }
    for peer in &overlay.peers {
        entries.insert(Entry::Forward { mac: peer.mac, to: SocketAddr::new(peer.address, peer.port), vni: peer.vni });
        for range in &peer.ranges {
            // With this source, answers to the node's own packets come back through the tunnel too.
            let own = overlay.local.ranges.iter().map(IpNet::addr).find(|own| Family::of(*own).has(range.addr()));
            let Some(source) = own else { continue };
            // The gateway only leads to the peer's MAC address. Older kernels refuse a global IPv6 one if any other
            // route covers it.
            let [a, b, c, d, e, f] = peer.mac.0;
            let via = if source.is_ipv4() {
                range.addr()
            } else {
                [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e, f].into()
            };
            entries.insert(Entry::Neighbour(via, peer.mac));
            entries.insert(Entry::Route(Route { to: *range, link: Some(index), via: Some(via), source: Some(source) }));
        }
    }
    entries
}

/// Creates or adopts the link, and returns its index. Only a change that the kernel cannot make in place replaces it.
async fn ensure_link(netlink: &Netlink, overlay: &Overlay) -> Result<u32> {
    let local = &overlay.local;
    let source = if overlay.address_is_local { local.address } else { Family::of(local.address).address(0) };
    let source_setting = match source {
        IpAddr::V4(address) => InfoVxlan::Local(address),
        IpAddr::V6(address) => InfoVxlan::Local6(address),
    };
    let fixed = [InfoVxlan::Id(local.vni), InfoVxlan::Port(local.port), InfoVxlan::Learning(false)];
    let fits = |link: &LinkMessage| {
        let settings = vxlan_settings(link);
        let actual_source = settings.iter().find(|it| matches!(it, InfoVxlan::Local(_) | InfoVxlan::Local6(_)));
        fixed.iter().all(|it| settings.contains(it))
            && actual_source == (!source.is_unspecified()).then_some(&source_setting)
    };
    let link = netlink.link(TUNNEL).await?.filter(fits).as_ref().map(interface);
    if link.is_none() {
        netlink.delete_link(TUNNEL).await?;
        let settings = InfoData::Vxlan(fixed.into_iter().chain([source_setting]).collect());
        let new = LinkVxlan::new(TUNNEL, local.vni)
            .set_info_data(settings)
            .address(local.mac.0.into())
            .mtu(overlay.mtu)
            .build();
        let created = netlink.handle.link().add(new).execute().await.during(format_args!("create the tunnel {TUNNEL}"));
        created.map_err(|error| error.needing("VXLAN (module vxlan)"))?;
    }
    let index = netlink.index(TUNNEL).await?;
    sysctl::prepare_link(TUNNEL, local.ranges.iter().any(|range| range.addr().is_ipv6()))?;
    if !link.as_ref().is_some_and(|link| link.running && link.mtu == overlay.mtu && link.mac == Some(local.mac)) {
        let mut change = LinkUnspec::new_with_index(index).mtu(overlay.mtu).up();
        // Setting the address, even to what it is, clears the neighbours.
        if link.is_some_and(|link| link.mac != Some(local.mac)) {
            change = change.address(local.mac.0.into());
        }
        let started = netlink.handle.link().set(change.build()).execute().await;
        started.during(format_args!("start the tunnel {TUNNEL} on UDP port {}", local.port))?;
    }
    Ok(index)
}

fn vxlan_settings(link: &LinkMessage) -> &[InfoVxlan] {
    let infos = link
        .attributes
        .iter()
        .filter_map(|it| if let LinkAttribute::LinkInfo(infos) = it { Some(infos) } else { None });
    let settings =
        infos.flatten().find_map(|it| if let LinkInfo::Data(InfoData::Vxlan(all)) = it { Some(all) } else { None });
    settings.map_or(&[], Vec::as_slice)
}

async fn read(netlink: &Netlink, index: u32, local: &Peer) -> Result<BTreeSet<Entry>> {
    let addresses = netlink.addresses().await?.into_iter().filter(|(link, _)| *link == index);
    let routes = netlink.routes().await?.into_iter().filter(|route| route.link.is_none_or(|link| link == index));
    let mut entries: BTreeSet<_> =
        addresses.map(|(_, it)| Entry::Address(it)).chain(routes.map(Entry::Route)).collect();
    for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
        let messages = netlink.handle.neighbours().get().set_address_family(family).execute();
        let ours = messages.try_filter_map(async |it| Ok(neighbour(&it, local).filter(|_| it.header.ifindex == index)));
        entries.extend(ours.try_collect::<Vec<_>>().await.during("list the neighbours")?);
    }
    Ok(entries)
}

fn neighbour(message: &NeighbourMessage, local: &Peer) -> Option<Entry> {
    // The kernel leaves out a port or VNI that is the link's own.
    let (mut address, mut mac, mut port, mut vni) = (None, None, local.port, local.vni);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => address = Some(IpAddr::from(*it)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => address = Some(IpAddr::from(*it)),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => address = netfilter::address(bytes),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok().map(Mac),
            NeighbourAttribute::Port(it) => port = *it,
            NeighbourAttribute::Vni(it) => vni = *it,
            _ => {}
        }
    }
    let (address, mac) = (address.filter(|address| !address.is_multicast())?, mac?);
    Some(match message.header.family {
        AddressFamily::Bridge => Entry::Forward { mac, to: SocketAddr::new(address, port), vni },
        _ => Entry::Neighbour(address, mac),
    })
}

fn forward_request(netlink: &Netlink, index: u32, mac: Mac, to: SocketAddr, vni: u32) -> NeighbourAddRequest {
    let mut request =
        netlink.handle.neighbours().add_bridge(index, &mac.0).destination(to.ip()).flags(NeighbourFlags::Own).replace();
    request.message_mut().attributes.extend([NeighbourAttribute::Port(to.port()), NeighbourAttribute::Vni(vni)]);
    request
}

async fn put(netlink: &Netlink, index: u32, entry: &Entry) -> Result<()> {
    match *entry {
        Entry::Address(address) => netlink.put_address(index, address).await,
        Entry::Forward { mac, to, vni } => forward_request(netlink, index, mac, to, vni)
            .execute()
            .await
            .during(format_args!("add the tunnel's peer {to}")),
        Entry::Neighbour(address, mac) => netlink.put_neighbour(index, address, mac).await,
        Entry::Route(route) => netlink.put_route(&route).await,
    }
}

async fn delete(netlink: &Netlink, index: u32, entry: &Entry) -> Result<()> {
    let mut request = match *entry {
        Entry::Address(address) => return netlink.delete_address(index, address).await,
        Entry::Route(route) => return netlink.delete_route(&route).await,
        Entry::Forward { mac, to, vni } => forward_request(netlink, index, mac, to, vni),
        Entry::Neighbour(address, _) => netlink.handle.neighbours().add(index, address),
    };
    let deleted = netlink.handle.neighbours().del(request.message_mut().clone()).execute().await;
    already_gone(deleted.during("delete one of the tunnel's peers"))
}
