//! Answering the CNI plugin.

use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use ipnet::IpNet;
use marline_kernel::pods::{self, Attachment};
use marline_kernel::route::Netlink;
use marline_model::listed;
use marline_model::pods::{Lease, Leases, is_link_name};

use crate::Options;
use crate::cni::protocol::{self, Attached, Code, Failure, Incoming, Reply, Request};
use crate::files::{self, StateFile};

/// What new pods get.
#[derive(Clone)]
pub struct Offer {
    pub ranges: Vec<IpNet>,
    pub mtu: u32,
    pub node_ipv6: Option<IpAddr>,
}

/// This node's pods. A lease is on disk before its link exists and until the link is gone, so a crash at any point
/// leaves at most a lease with no link, which the next start frees.
pub struct Attachments {
    /// Or why there can be no new pods.
    pub offer: Result<Offer, String>,
    leases: Leases,
    file: StateFile,
    run_dir: PathBuf,
}

impl Attachments {
    pub async fn load(options: &Options, netlink: &Netlink) -> anyhow::Result<Self> {
        _ = files::private_dir(&options.state_dir);
        let file = StateFile::new(&options.state_dir, "pods.json");
        let offer = Err("The Marline agent is waiting for the API server".into());
        let mut attachments =
            Self { offer, leases: file.load()?.unwrap_or_default(), file, run_dir: options.run_dir.clone() };
        attachments.adopt(netlink).await?;
        Ok(attachments)
    }

    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Frees the leases whose links are gone, as after a reboot, and takes in links that have no lease.
    async fn adopt(&mut self, netlink: &Netlink) -> marline_kernel::Result<()> {
        let attached = pods::attached(netlink).await?;
        let gone: Vec<_> =
            self.leases.links().filter(|link| !attached.contains_key(*link)).map(str::to_owned).collect();
        gone.iter().for_each(|link| _ = self.leases.release(link));
        for (link, addresses) in attached {
            if self.leases.get(&link).is_none() {
                self.leases.insert(link, Lease { addresses, ..Lease::default() });
            }
        }
        Ok(())
    }

    /// Puts back the routes to pods that something has removed, and returns the result of each.
    pub async fn mend(
        &self,
        netlink: &Netlink,
        node_ipv6: Option<IpAddr>,
    ) -> marline_kernel::Result<Vec<marline_kernel::Result<()>>> {
        let mut results = Vec::new();
        for (link, routed) in pods::attached(netlink).await? {
            for address in
                self.leases.get(&link).iter().flat_map(|lease| &lease.addresses).filter(|it| !routed.contains(it))
            {
                results.push(pods::restore_route(netlink, &link, *address, node_ipv6).await);
            }
        }
        Ok(results)
    }

    pub async fn read_notes(&mut self, netlink: &Netlink) {
        for link in protocol::notes(&self.run_dir) {
            if !is_link_name(&link) || self.delete(netlink, &link).await.is_ok() {
                _ = protocol::discard_note(&self.run_dir, &link);
            }
        }
    }

    pub async fn serve(&mut self, netlink: &Netlink, Incoming { request, netns, caller }: Incoming) {
        // A note is older than this request, and must not undo it later.
        self.read_notes(netlink).await;
        let reply = self.answer(netlink, request, netns).await;
        if !caller.reply(&reply).await
            && let Ok(Some(attached)) = reply
        {
            // The runtime has given up on this ADD, and its DEL may have come first.
            _ = self.delete(netlink, &attached.link).await;
        }
    }

    async fn answer(&mut self, netlink: &Netlink, request: Request, netns: Option<OwnedFd>) -> Reply {
        let netns = || {
            netns.as_ref().map(OwnedFd::as_fd).ok_or_else(|| Failure::new(Code::Environment, "no namespace was passed"))
        };
        match request {
            Request::Add { link, interface, netns: path, pod } => {
                let lease = Lease { addresses: Vec::new(), pod, netns: Some(path), interface: Some(interface.clone()) };
                let attachment = Attachment { link: &link, netns: netns()?, interface: &interface, addresses: &[] };
                return self.add(netlink, attachment, lease).await.map(Some);
            }
            Request::Del { link } => self.delete(netlink, &link).await?,
            Request::Check { link, interface, expected } => {
                let unknown = || Failure::new(Code::UnknownContainer, "Marline has not connected this container");
                let addresses = &self.leases.get(&link).ok_or_else(unknown)?.addresses;
                if !addresses.iter().all(|address| expected.contains(address)) {
                    let message =
                        format!("the container has {}, but prevResult has {}", listed(addresses), listed(expected));
                    return Err(Failure::new(Code::Mismatch, message));
                }
                let attachment = Attachment { link: &link, netns: netns()?, interface: &interface, addresses };
                attachment.fault(netlink).await?.map_or(Ok(()), |fault| Err(Failure::new(Code::Mismatch, fault)))?;
            }
            // A full range is not reported: the node would turn NotReady, and lose the pods that it has.
            Request::Status => _ = self.offer.as_ref().map_err(|why| Failure::new(Code::Unavailable, why))?,
            Request::Gc { valid } => {
                self.adopt(netlink).await?;
                let is_stale = |link: &&str| valid.as_ref().is_some_and(|valid| !valid.iter().any(|it| it == link));
                let mut results = Vec::new();
                for link in self.leases.links().filter(is_stale).map(str::to_owned).collect::<Vec<_>>() {
                    results.push(self.delete(netlink, &link).await);
                }
                results.into_iter().collect::<Result<(), _>>()?;
            }
        }
        Ok(None)
    }

    async fn add(&mut self, netlink: &Netlink, attachment: Attachment<'_>, lease: Lease) -> Result<Attached, Failure> {
        let Offer { ranges, mtu, node_ipv6 } = self.offer.clone().map_err(|why| Failure::new(Code::TryLater, why))?;
        let link = attachment.link;
        if self.leases.get(link).is_some() || self.leases.choose(&ranges).is_err() {
            // Namespaces can go without a DEL.
            self.adopt(netlink).await?;
        }
        if self.leases.get(link).is_some() {
            return Err(Failure::new(
                Code::Kernel,
                format!("the container already has an interface {}", attachment.interface),
            ));
        }
        let addresses =
            self.leases.choose(&ranges).map_err(|error| Failure::new(Code::Exhausted, error.to_string()))?;
        self.leases.insert(link.to_owned(), Lease { addresses: addresses.clone(), ..lease });
        let created = match self.file.save(&self.leases) {
            Ok(()) => Attachment { addresses: &addresses, ..attachment }
                .create(netlink, mtu, node_ipv6)
                .await
                .map_err(Failure::from),
            Err(error) => Err(Failure::new(Code::Io, format!("{error:#}"))),
        };
        if let Err(failure) = created {
            _ = self.delete(netlink, link).await;
            return Err(failure);
        }
        Ok(Attached { link: link.to_owned(), mac: attachment.mac(), mtu, addresses })
    }

    async fn delete(&mut self, netlink: &Netlink, link: &str) -> marline_kernel::Result<()> {
        pods::detach(netlink, link).await?;
        // A full disk must not keep pods from ending. The next start frees what the file still lists.
        if self.leases.release(link).is_some()
            && let Err(error) = self.file.save(&self.leases)
        {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }
}
