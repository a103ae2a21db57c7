use marline_model::net::Family;
use marline_model::pods::Overlay;

use crate::nft::{Chain, Field, Layout, Nft, Owner, Point, Rule, Set, Table, Type};
use crate::{Result, sysctl};

/// After the standard priority, so that an administrator's own source NAT for pods comes first.
const PRIORITY: i32 = 105;
static NODE_PODS: Set = Set::ranges("node_pods", &[Type::Address]);
static CLUSTER_PODS: Set = Set::ranges("cluster_pods", &[Type::Address]);

/// The tables `marline-pods`, which give pods the node's address towards everything but other pods.
pub struct Masquerade(Nft);

impl Owner for Masquerade {
    const TABLE: &'static str = "marline-pods";

    fn new(nft: Nft) -> Self {
        Self(nft)
    }
}

impl Masquerade {
    /// Returns how many changes it took.
    pub fn sync(&mut self, overlay: &Overlay) -> Result<usize> {
        let cluster = overlay.cluster_ranges();
        let sync = |family: Family| {
            let rule = Rule::new(family)
                .within(&[Field::Saddr], &NODE_PODS)
                .outside(&[Field::Daddr], &CLUSTER_PODS)
                .masquerade();
            let chains = vec![Chain::new("postrouting", [rule]).nat(Point::Postrouting, PRIORITY)];
            let elements =
                NODE_PODS.ranges_of(family, &overlay.local.ranges).chain(CLUSTER_PODS.ranges_of(family, &cluster));
            self.0.sync(
                Table { family, name: Self::TABLE },
                &Layout { sets: vec![&NODE_PODS, &CLUSTER_PODS], chains },
                elements,
            )
        };
        let used = |family: &Family| overlay.local.ranges.iter().any(|range| family.has(range.addr()));
        sysctl::families().into_iter().filter(used).map(sync).sum()
    }
}
