//! What it takes to run an upstream Kubernetes cluster: its certificates, its programs' flags and configuration,
//! and the programs themselves.

pub mod components;
pub mod pki;
pub mod programs;

mod assets;

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

pub use assets::Assets;

/// The port of the API server.
pub const API_PORT: u16 = 6443;

/// The choices that shape a cluster.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// The address of the machine with the API server and etcd.
    pub api_address: IpAddr,
    /// One for each family, the primary family first.
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub domain: String,
}

impl Config {
    pub fn api_url(&self) -> String {
        format!("https://{}", std::net::SocketAddr::new(self.api_address, API_PORT))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] std::io::Error),
    #[error("{0}")]
    Programs(String),
}
