//! The cluster-wide tasks. Any number of controllers may run; the one that holds the Lease does the work.

mod addresses;
mod events;
mod key;
mod leader;
mod nodes;
mod pools;

use std::net::SocketAddr;

use marline_client::{Cluster, Source, health};

use crate::events::Events;
use crate::leader::Candidate;

#[derive(Clone, Debug)]
pub struct Options {
    pub source: Source,
    pub health_address: Option<SocketAddr>,
}

/// Runs until SIGTERM or SIGINT.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let stop = marline_client::stop_signal()?;
    let cluster = Cluster::connect(&options.source).await?;
    let candidate = Candidate::new(&cluster);
    let _probes = options
        .health_address
        .map(|address| health::Server::probes(address, candidate.readiness(), || None))
        .transpose()?;
    let events = Events::new(&cluster, candidate.identity());
    // Each term starts from fresh lists, so that it knows every address that the last leader gave out.
    let work = || async {
        tokio::join!(addresses::run(&cluster, &candidate, &events), key::run(&cluster), nodes::run(&cluster, &events));
    };
    tokio::select! {
        error = cluster.hopeless() => return Err(error),
        () = candidate.lead(work) => {}
        () = stop => {}
    }
    candidate.resign().await;
    Ok(())
}
