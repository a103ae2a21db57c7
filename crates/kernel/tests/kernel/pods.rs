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
            tunnel.apply(&netlink, &overlay(underlay, &[(2, 2), (3, 3), (4, 4)])).await.unwrap();
            let wanted = overlay(underlay, &[(2, 9), (3, 3)]);
            // One peer moves, and one leaves with its two neighbours and two routes.
            assert_eq!(tunnel.apply(&netlink, &wanted).await.unwrap(), 1 + 5);
            let changed = state();
            assert!(changed.contains(&format!("02:00:00:00:00:03 dst {underlay}3 port 8472 vni 1")), "{changed}");
            assert_eq!(Tunnel::default().apply(&netlink, &wanted).await.unwrap(), 0);

            tunnel.remove(&netlink).await.unwrap();
            assert_eq!(sh("ip route show proto 77; ip -6 route show proto 77; ip link show type vxlan"), "");
            tunnel.apply(&netlink, &wanted).await.unwrap();
            assert_eq!(state(), changed);
        });
    }
}

#[test]
fn the_tunnel_mends_what_is_its_own_and_leaves_the_rest() {
    sealed(async || {
        sh("ip link set lo up; ip route add blackhole 10.9.0.0/16");
        let (netlink, mut tunnel, wanted) =
            (Netlink::open().unwrap(), Tunnel::default(), overlay("192.0.2.", &[(2, 2)]));
        tunnel.apply(&netlink, &wanted).await.unwrap();
        let right = state();
        for damage in [
            "ip link del marline.vxlan",
            "ip link set marline.vxlan down",
            "ip route flush proto 77",
            "ip addr flush marline.vxlan",
        ] {
            sh(damage);
            tunnel.forget();
            tunnel.apply(&netlink, &wanted).await.unwrap();
            assert_eq!(state(), right, "{damage}");
        }
        assert_eq!(sh("ip route show 10.9.0.0/16").trim(), "blackhole 10.9.0.0/16");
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
