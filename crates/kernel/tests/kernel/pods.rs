use marline_kernel::nft::Lazy;
use marline_kernel::pods::{Masquerade, Tunnel};
use marline_kernel::route::Netlink;
use marline_kernel::sysctl;
use marline_model::net::{Family, Mac};
use marline_model::pods::{Overlay, Peer};

use crate::{sealed, sh};

/// Node 1 and these peers, each at the given address of `underlay`.
fn overlay(underlay: &str, peers: &[(u8, u8)]) -> Overlay {
    let peer = |&(node, host): &(u8, u8)| Peer {
        address: format!("{underlay}{host}").parse().unwrap(),
        // Node 3 stands for another plugin's, with its own port and VNI.
        port: if node == 3 { 8472 } else { 4789 },
        vni: if node == 3 { 1 } else { 7 },
        mac: Mac([2, 0, 0, 0, 0, node]),
        ranges: [format!("10.0.{node}.0/24"), format!("fd00:{node}::/64")].map(|range| range.parse().unwrap()).into(),
    };
    Overlay {
        local: peer(&(1, 1)),
        address_is_local: true,
        mtu: 1400,
        peers: peers.iter().map(peer).collect(),
        problems: Vec::new(),
    }
}

/// The number of changes, none of which may fail.
async fn apply(tunnel: &mut Tunnel, netlink: &Netlink, overlay: &Overlay) -> usize {
    tunnel.apply(netlink, overlay).await.unwrap().into_iter().collect::<Result<Vec<_>, _>>().unwrap().len()
}

fn state() -> String {
    let listings = "ip route show proto 77; ip -6 route show proto 77; ip neigh show nud permanent; bridge fdb show dev marline.vxlan";
    sh(&format!("({listings}; ip -br addr show scope global) | sed 's/ *$//' | LC_ALL=C sort"))
}

#[test]
fn the_tunnel_follows_its_peers_and_is_adopted_unchanged() {
    for underlay in ["192.0.2.", "2001:db8::"] {
        sealed(async || {
            sh("ip link set lo up");
            let (netlink, mut tunnel) = (Netlink::open().unwrap(), Tunnel::default());
            apply(&mut tunnel, &netlink, &overlay(underlay, &[(2, 2), (3, 3), (4, 4)])).await;
            let wanted = overlay(underlay, &[(2, 9), (3, 3)]);
            // One peer moves, and one leaves with its two neighbours and two routes.
            assert_eq!(apply(&mut tunnel, &netlink, &wanted).await, 1 + 5);
            let changed = state();
            assert!(changed.contains(&format!("02:00:00:00:00:03 dst {underlay}3 port 8472 vni 1")), "{changed}");
            assert_eq!(apply(&mut Tunnel::default(), &netlink, &wanted).await, 0);

            tunnel.remove(&netlink).await.unwrap();
            assert_eq!(sh("ip route show proto 77; ip -6 route show proto 77; ip link show type vxlan"), "");
            apply(&mut tunnel, &netlink, &wanted).await;
            assert_eq!(state(), changed);
        });
    }
}

#[test]
fn the_tunnel_mends_what_is_its_own_and_leaves_the_rest() {
    sealed(async || {
        sh(
            "ip link set lo up; ip route add blackhole 10.9.0.0/16; ip link add site up type bridge; ip route add fd00::/8 dev site",
        );
        let (netlink, mut tunnel, wanted) =
            (Netlink::open().unwrap(), Tunnel::default(), overlay("192.0.2.", &[(2, 2)]));
        apply(&mut tunnel, &netlink, &wanted).await;
        let right = state();
        for damage in [
            "ip link del marline.vxlan",
            "ip link set marline.vxlan down",
            "ip route flush proto 77",
            "ip addr flush marline.vxlan",
        ] {
            sh(damage);
            tunnel.forget();
            apply(&mut tunnel, &netlink, &wanted).await;
            assert_eq!(state(), right, "{damage}");
        }
        assert_eq!(sh("ip route show 10.9.0.0/16").trim(), "blackhole 10.9.0.0/16");
    });
}

#[test]
fn a_peer_that_the_kernel_refuses_does_not_stop_the_others() {
    sealed(async || {
        // A gateway cannot be one of the node's own addresses.
        sh("ip link set lo up; ip address add 10.0.2.0/32 dev lo");
        let (netlink, mut tunnel, wanted) =
            (Netlink::open().unwrap(), Tunnel::default(), overlay("192.0.2.", &[(2, 2), (4, 4)]));
        let errors: Vec<_> =
            tunnel.apply(&netlink, &wanted).await.unwrap().into_iter().filter_map(Result::err).collect();
        assert!(
            errors.len() == 1 && errors[0].to_string().starts_with("cannot add a route to 10.0.2.0/24"),
            "{errors:?}"
        );
        assert!(state().contains("10.0.4.0/24"));
        sh("ip address delete 10.0.2.0/32 dev lo");
        apply(&mut tunnel, &netlink, &wanted).await;
        assert!(state().contains("10.0.2.0/24"));
    });
}

#[test]
fn masquerade_follows_the_pod_ranges() {
    sealed(async || {
        let mut masquerade = Lazy::<Masquerade>::default();
        for peers in [&[(2, 2), (4, 4)][..], &[(0, 9), (2, 2), (3, 3)], &[(2, 2), (5, 5)]] {
            masquerade.get().unwrap().sync(&overlay("192.0.2.", peers)).unwrap();
            assert_eq!(masquerade.get().unwrap().sync(&overlay("192.0.2.", peers)).unwrap(), 0);
        }
        insta::assert_snapshot!(sh("nft list table ip marline-pods"));
        assert_eq!(masquerade.remove().unwrap(), 2);
        assert_eq!(sh("nft list ruleset"), "");
    });
}

#[test]
fn forwarding_keeps_router_advertisements_working() {
    sealed(async || {
        sh(
            "cd /proc/sys/net/ipv6/conf; ip link add name a type veth peer name b; echo 0 >all/forwarding; echo 1 >a/accept_ra; echo 0 >b/accept_ra",
        );
        sysctl::enable_forwarding(Family::V6).unwrap();
        assert_eq!(sh("cd /proc/sys/net/ipv6/conf; cat all/forwarding a/accept_ra b/accept_ra"), "1\n2\n0\n");
    });
}
