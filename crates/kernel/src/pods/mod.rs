//! The pod network: pods' links, the tunnel between nodes, and the masquerade towards everything else.

mod masquerade;
mod tunnel;
mod veth;

pub use masquerade::Masquerade;
pub use tunnel::Tunnel;
pub use veth::{Attachment, NODE_MAC, attached, detach, gateway, loopback_up, restore_route};

/// The name of the VXLAN link.
pub const TUNNEL: &str = "marline.vxlan";
